apiVersion: v1
kind: ConfigMap
{{ include "gpu-spawner.metadata" (list . "gpu-spawner" .Release.Namespace) }}
data:
  {{- range $key, $value := .Values.settings }}
  {{ $key }}: |
    {{- toYaml $value | nindent 4 }}
  {{- end }}
