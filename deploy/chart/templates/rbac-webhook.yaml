{{- if .Values.webhook.enabled -}}
# The webhook writes nothing but the templates through which pods claim GPUs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-webhook" "") }}
rules:
  - apiGroups: [serving.kserve.io]
    resources:
      - servingruntimes
      - clusterservingruntimes
      - inferenceservices
      - llminferenceservices
      - llminferenceserviceconfigs
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [servingruntimes-config]
    verbs: [list, watch]
{{- $user := printf "system:serviceaccount:%s:gpu-spawner-webhook" .Release.Namespace }}
{{- include "gpu-spawner.bind" (dict "root" . "role" "gpu-spawner-webhook" "users" (list $user) "in" (list "*")) }}
{{- end }}
