{{- if .Values.webhook.enabled }}
{{- if not .Values.dispatcher.namespaces }}
{{- fail "The webhook gates pods for the dispatcher to admit. List the models' namespaces in dispatcher.namespaces." }}
{{- end }}
{{- $metadata := include "gpu-spawner.metadata" (list . "gpu-spawner-webhook" .Release.Namespace) -}}
apiVersion: v1
kind: ServiceAccount
{{ $metadata }}
---
{{ include "gpu-spawner.deployment" (list . "webhook" (dict "path" "/healthz" "port" "https" "scheme" "HTTPS")) }}
          args:
            - serving
            - webhook
            - --host=0.0.0.0
            - --port=8443
            - --cert=/tls/tls.crt
            - --key=/tls/tls.key
          ports:
            - {name: https, containerPort: 8443}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
          # The API server goes on calling a replica for a moment after it is told to stop.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
      volumes:
        - name: tls
          secret: {secretName: gpu-spawner-webhook}
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  selector:
    {{- include "gpu-spawner.selector" "webhook" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ $metadata }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "gpu-spawner.selector" "webhook" | nindent 6 }}
{{- end }}
