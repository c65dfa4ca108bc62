{{- if .Values.hubs -}}
# Where a hub's servers run.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-servers" "") }}
rules:
  - apiGroups: [mcad.ibm.com, workload.codeflare.dev]
    resources: [appwrappers]
    verbs: [get, create, update, patch, delete]
  # A queued server's environment, and the variables of a stored profile.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
  # A server's GPUs, on nodes that give them out through DRA.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, create]
  # A server's place in Kueue's line.
  - apiGroups: [visibility.kueue.x-k8s.io]
    resources: [localqueues/pendingworkloads]
    verbs: [get]
---
# In a hub's own namespace: its users' stored profiles, and its report for `doctor`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-profiles" "") }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, update]
{{- range $hub := .Values.hubs }}
{{- $user := include "gpu-spawner.hubUser" $hub }}
{{- $scopes := dict "servers" ($hub.userNamespaces | default $hub.namespace) "profiles" $hub.namespace }}
{{- range $role, $scope := $scopes }}
{{- $name := printf "gpu-spawner-%s-%s" $role (sha256sum $user | trunc 8) }}
{{- include "gpu-spawner.bind" (dict "root" $ "role" (print "gpu-spawner-" $role) "name" $name "users" (list $user) "in" (list $scope)) }}
{{- end }}
{{- end }}
{{- end }}
