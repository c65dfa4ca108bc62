{{/*
Binds a role. Takes a dict:
  root   the chart's context
  role   the role's name
  users  user names, service accounts' included
  in     namespaces. RBAC has no patterns, so one with a * makes the binding cluster-wide
  kind   "Role", if it is not a ClusterRole
  name   the binding's name, if it is not the role's
*/}}
{{- define "gpu-spawner.bind" -}}
{{- $everywhere := contains "*" (join "," .in) }}
{{- range $namespace := ternary (list "") .in $everywhere }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ ternary "ClusterRoleBinding" "RoleBinding" $everywhere }}
{{ include "gpu-spawner.metadata" (list $.root ($.name | default $.role) $namespace) }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $.kind | default "ClusterRole" }}
  name: {{ $.role }}
subjects:
  {{- range uniq $.users }}
  {{- if hasPrefix "system:serviceaccount:" . }}
  {{- $parts := splitList ":" . }}
  - {kind: ServiceAccount, namespace: {{ index $parts 2 | quote }}, name: {{ last $parts | quote }}}
  {{- else }}
  - {kind: User, apiGroup: rbac.authorization.k8s.io, name: {{ quote . }}}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ name), and puts the admission policy of that name in force. More of `spec` may follow. */}}
{{- define "gpu-spawner.enforce" -}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "gpu-spawner.metadata" (list (first .) (last .) "") }}
spec:
  policyName: {{ last . }}
  validationActions: [Deny]
{{- end }}
