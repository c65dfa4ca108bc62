{{- /* One file, because the Secret and the configurations must get the same new authority. */}}
{{- if .Values.webhook.enabled }}
{{- $url := trimSuffix "/" .Values.webhook.url }}
{{- $host := printf "gpu-spawner-webhook.%s.svc" .Release.Namespace }}
{{- if $url }}
{{- $host = regexReplaceAll ":[0-9]+$" (urlParse $url).host "" }}
{{- end }}

{{- /* An upgrade keeps the certificate, or the API server would distrust the running replicas. */}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace "gpu-spawner-webhook" }}
{{- $tls := $existing.data }}
{{- if ne $host (dig "metadata" "annotations" "gpu-spawner/host" "" $existing) }}
{{- $hosts := list $host }}
{{- $isAddress := regexMatch "^[0-9.]+$" $host }}
{{- $ca := genCA "gpu-spawner" 3650 }}
{{- $leaf := genSignedCert "gpu-spawner-webhook" (ternary $hosts list $isAddress) (ternary list $hosts $isAddress) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) }}
{{- end -}}
apiVersion: v1
kind: Secret
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-webhook" .Release.Namespace) }}
  annotations:
    gpu-spawner/host: {{ quote $host }}
type: kubernetes.io/tls
data:
  {{- toYaml $tls | nindent 2 }}

{{- $text := .Files.Get "files/webhooks.yaml" | replace "$NAMESPACE" (quote .Release.Namespace) }}
{{- range $text | replace "$DISPATCHER" (include "gpu-spawner.dispatcherUser" .) | fromYamlArray }}
{{- range .webhooks }}
{{- if $url }}
{{- $_ := set . "clientConfig" (dict "url" (print $url .clientConfig.service.path)) }}
{{- end }}
{{- $_ := set .clientConfig "caBundle" (get $tls "ca.crt") }}
{{- end }}
---
apiVersion: {{ .apiVersion }}
kind: {{ .kind }}
{{ include "gpu-spawner.metadata" (list $ .metadata.name "") }}
webhooks:
  {{- toYaml .webhooks | nindent 2 }}
{{- end }}
{{- end }}
