{{- if .Values.dispatcher.enabled }}
{{- $metadata := include "gpu-spawner.metadata" (list . "gpu-spawner-dispatcher" .Release.Namespace) -}}
apiVersion: v1
kind: ServiceAccount
{{ $metadata }}
{{- if .Values.dispatcher.replicas }}
---
{{ include "gpu-spawner.deployment" (list . "dispatcher" (dict "path" "/healthz" "port" "metrics")) }}
          args:
            - dispatcher
            - --host=0.0.0.0
            - --port=8080
            {{- include "gpu-spawner.dispatcherFlags" . | fromJsonArray | toYaml | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 8080}
{{- end }}
{{- end }}
