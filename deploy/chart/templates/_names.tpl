{{/* A cluster has one queue, so names are fixed and do not depend on the release. */}}

{{- define "gpu-spawner.labels" -}}
app.kubernetes.io/name: gpu-spawner
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a component's name. */}}
{{- define "gpu-spawner.selector" -}}
app.kubernetes.io/name: gpu-spawner
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ name namespace). A cluster-wide object has the namespace "". */}}
{{- define "gpu-spawner.metadata" -}}
metadata:
  name: {{ index . 1 }}
  {{- with index . 2 }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "gpu-spawner.labels" (first .) | nindent 4 }}
{{- end }}

{{/* Takes an entry of `hubs`, and gives its user name. */}}
{{- define "gpu-spawner.hubUser" -}}
{{ .user | default (printf "system:serviceaccount:%s:%s" .namespace (.serviceAccount | default "hub")) }}
{{- end }}

{{/* The user names of all the hubs, as a JSON list. */}}
{{- define "gpu-spawner.hubUsers" -}}
{{- $users := list }}
{{- range .Values.hubs }}
{{- $users = append $users (include "gpu-spawner.hubUser" .) }}
{{- end }}
{{- $users | uniq | toJson }}
{{- end }}

{{/* The user name of whichever process dispatches. */}}
{{- define "gpu-spawner.dispatcherUser" -}}
{{- if .Values.dispatcher.enabled -}}
system:serviceaccount:{{ .Release.Namespace }}:gpu-spawner-dispatcher
{{- else if eq (len .Values.hubs) 1 -}}
{{ include "gpu-spawner.hubUser" (first .Values.hubs) }}
{{- else -}}
{{ fail "With dispatcher.enabled=false, list exactly one hub in `hubs`: the one that dispatches." }}
{{- end }}
{{- end }}

{{/* Not empty unless it is Kueue or MCAD that admits work. */}}
{{- define "gpu-spawner.dispatches" -}}
{{- if or .Values.dispatcher.replicas (not .Values.dispatcher.enabled) }}yes{{ end }}
{{- end }}

{{/* The namespaces and patterns where hubs' servers run, as a JSON list. */}}
{{- define "gpu-spawner.hubNamespaces" -}}
{{- $found := list }}
{{- range .Values.hubs }}
{{- $found = append $found (.userNamespaces | default .namespace) }}
{{- end }}
{{- $found | uniq | toJson }}
{{- end }}

{{/* Takes a JSON list of namespaces and patterns, and gives the CEL for a request in one. */}}
{{- define "gpu-spawner.isIn" -}}
{{ . }}.exists(pattern, pattern.endsWith("*") ? request.namespace.startsWith(pattern.replace("*", "")) : request.namespace == pattern)
{{- end }}

{{/* The namespaces and patterns that the dispatcher serves, as a JSON list. */}}
{{- define "gpu-spawner.served" -}}
{{- $ofHubs := include "gpu-spawner.hubNamespaces" . | fromJsonArray }}
{{- $served := concat .Values.dispatcher.namespaces $ofHubs }}
{{- /* The dispatcher takes its own namespace's name to mean that a hub's servers run there. */}}
{{- if and (has .Release.Namespace $served) (not (has .Release.Namespace $ofHubs)) }}
{{- fail (printf "dispatcher.namespaces has %s, the queue's own namespace. Run that work in another, or install the chart in another." .Release.Namespace) }}
{{- end }}
{{- if not $served }}
{{- fail "The dispatcher would serve no namespace. Set `hubs`, or dispatcher.namespaces." }}
{{- end }}
{{- $served | uniq | toJson }}
{{- end }}

{{/* The dispatcher's flags, wherever it runs, as a JSON list. */}}
{{- define "gpu-spawner.dispatcherFlags" -}}
{{- $flags := list }}
{{- range include "gpu-spawner.served" . | fromJsonArray }}
{{- $flags = append $flags (print "--namespace=" .) }}
{{- end }}
{{- with .Values.dispatcher }}
{{- if .scaleUp }}
{{- $flags = append $flags "--scale-up" }}
{{- end }}
{{- if .reclaim }}
{{- $flags = concat $flags (list "--reclaim" (print "--reclaim-notice=" .reclaimNotice)) }}
{{- end }}
{{- end }}
{{- toJson $flags }}
{{- end }}

{{/* Takes a kind, such as PyTorchJob, and gives its resource by the usual rules for plurals. */}}
{{- define "gpu-spawner.resource" -}}
{{- $stem := regexReplaceAll "([^aeiou])y$" (lower .) "${1}ie" }}
{{- regexReplaceAll "(s|x|ch|sh)$" $stem "${1}e" }}s
{{- end }}

{{/* Not empty if the policy gpu-spawner-users is installed. */}}
{{- define "gpu-spawner.checksUsers" -}}
{{- if and (include "gpu-spawner.dispatches" .) .Values.settings.fairShareHalfLife (ne (toString .Values.policy.checkUsers) "false") }}yes{{ end }}
{{- end }}
