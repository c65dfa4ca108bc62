{{/*
The Deployment of the dispatcher or the webhook. Takes (list $ component probe), where the probe is an httpGet.
It ends inside its one container, so that the caller can go on with the container's `args` and `ports`.
*/}}
{{- define "gpu-spawner.deployment" -}}
{{- $root := first . }}
{{- $component := index . 1 }}
{{- $probe := last . }}
{{- $values := $root.Values }}
{{- $image := $values.image }}
{{- $repository := required "Set image.repository to your build of deploy/Dockerfile." $image.repository -}}
apiVersion: apps/v1
kind: Deployment
{{ include "gpu-spawner.metadata" (list $root (print "gpu-spawner-" $component) $root.Release.Namespace) }}
spec:
  replicas: {{ (get $values $component).replicas }}
  selector:
    matchLabels:
      {{- include "gpu-spawner.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpu-spawner.selector" $component | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: gpu-spawner-{{ $component }}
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
              {{- include "gpu-spawner.selector" $component | nindent 14 }}
      imagePullSecrets: {{ toJson $image.pullSecrets }}
      priorityClassName: {{ quote $values.priorityClassName }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      containers:
        - name: {{ $component }}
          image: {{ printf "%s:%s" $repository ($image.tag | default $root.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $image.pullPolicy }}
          resources: {{ toJson (get $values $component).resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # This allows for the first read of a large cluster.
          startupProbe:
            httpGet: {{ toJson $probe }}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {{ toJson $probe }}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {{ toJson $probe }}
            timeoutSeconds: 5
            failureThreshold: 6
{{- end }}
