{{- if .Values.dispatcher.enabled }}
{{- $component := list . "dispatcher" }}
{{- $metadata := include "gpu-spawner.metadata" (list . "gpu-spawner-dispatcher" .Release.Namespace) -}}
apiVersion: v1
kind: ServiceAccount
{{ $metadata }}
{{- if .Values.dispatcher.replicas }}
---
apiVersion: apps/v1
kind: Deployment
{{ $metadata }}
spec:
  replicas: {{ .Values.dispatcher.replicas }}
  selector:
    matchLabels:
      {{- include "gpu-spawner.selector" "dispatcher" | nindent 6 }}
  template:
    metadata:
      {{- include "gpu-spawner.podMetadata" $component | nindent 6 }}
    spec:
      {{- include "gpu-spawner.pod" $component | nindent 6 }}
      containers:
        - args:
            - dispatcher
            - --host=0.0.0.0
            - --port=8080
            {{- include "gpu-spawner.dispatcherFlags" . | fromJsonArray | toYaml | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 8080}
          {{- include "gpu-spawner.container" $component | nindent 10 }}
          {{- include "gpu-spawner.probes" (dict "path" "/healthz" "port" "metrics") | nindent 10 }}
{{- end }}
{{- end }}
