{{/* What the two Deployments share. Each takes (list $ component). */}}

{{- define "gpu-spawner.podMetadata" -}}
labels:
  {{- include "gpu-spawner.selector" (last .) | nindent 2 }}
{{- with (first .).Values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "gpu-spawner.pod" -}}
{{- $values := (first .).Values -}}
serviceAccountName: gpu-spawner-{{ last . }}
# The image names its user, so that OpenShift is free to assign another.
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "gpu-spawner.selector" (last .) | nindent 8 }}
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
priorityClassName: {{ quote $values.priorityClassName }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
{{- end }}

{{- define "gpu-spawner.container" -}}
{{- $root := first . }}
{{- $image := $root.Values.image }}
{{- $repository := required "Set image.repository to your build of deploy/Dockerfile." $image.repository -}}
name: {{ last . }}
image: {{ printf "%s:%s" $repository ($image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ toJson (get $root.Values (last .)).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes an httpGet. The start-up probe allows for the first read of a large cluster. */}}
{{- define "gpu-spawner.probes" -}}
startupProbe:
  httpGet: {{ toJson . }}
  periodSeconds: 2
  failureThreshold: 150
readinessProbe:
  httpGet: {{ toJson . }}
  timeoutSeconds: 5
livenessProbe:
  httpGet: {{ toJson . }}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
