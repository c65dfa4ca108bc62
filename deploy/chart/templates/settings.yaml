apiVersion: v1
kind: ConfigMap
{{ include "gpu-spawner.metadata" (list . "gpu-spawner" .Release.Namespace) }}
  {{- if include "gpu-spawner.dispatches" . }}
  # This follows from `hubs`, as the admission policies do, so it is not a setting that could disagree.
  # Only a hub's own servers are then free of the rule for namespaces that are not listed.
  annotations:
    gpu-spawner/hub-namespaces: {{ include "gpu-spawner.hubNamespaces" . | fromJsonArray | join "," | quote }}
  {{- end }}
data:
  {{- range $key, $value := .Values.settings }}
  {{ $key }}: |
    {{- /* A string is YAML already, as it is in the ConfigMap itself. */}}
    {{- kindIs "string" $value | ternary $value (toYaml $value) | nindent 4 }}
  {{- end }}
  {{- if and (include "gpu-spawner.checksUsers" .) (not (hasKey .Values.settings "trustedUserNamespaces")) }}
  trustedUserNamespaces: {{ include "gpu-spawner.served" . | quote }}
  {{- end }}
