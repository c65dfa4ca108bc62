apiVersion: v1
kind: ConfigMap
{{ include "gpu-spawner.metadata" (list . "gpu-spawner" .Release.Namespace) }}
data:
  {{- range $key, $value := .Values.settings }}
  {{ $key }}: |
    {{- /* A string is YAML already, as it is in the ConfigMap itself. */}}
    {{- kindIs "string" $value | ternary $value (toYaml $value) | nindent 4 }}
  {{- end }}
  {{- if and (include "gpu-spawner.checksUsers" .) (not (hasKey .Values.settings "trustedUserNamespaces")) }}
  trustedUserNamespaces: {{ include "gpu-spawner.served" . | quote }}
  {{- end }}
