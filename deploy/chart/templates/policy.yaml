{{- if and .Values.policy.enabled (include "gpu-spawner.dispatches" .) }}
{{- $ownGpus := .Values.settings.gpuResources | default list }}
{{- if kindIs "string" $ownGpus }}
{{- $ownGpus = regexFindAll "[\\w./-]+" $ownGpus -1 }}
{{- end -}}
# It judges who asks, since any label or annotation could be forged. Controllers make pods for
# anybody, so it also judges the objects that tell them to.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "gpu-spawner.metadata" (list . "gpu-spawner" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [replicationcontrollers]
        operations: [CREATE, UPDATE]
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [daemonsets, deployments, replicasets, statefulsets]
        operations: [CREATE, UPDATE]
      - apiGroups: [batch]
        apiVersions: [v1]
        resources: [cronjobs, jobs]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: not-from-a-controller
      expression: >-
        !(request.userInfo.username in {{ toJson .Values.policy.controllers }})
    # Where a hub runs the dispatcher they share an account, and the hub may lose our spawner.
    - name: not-from-the-queue
      expression: >-
        !(request.userInfo.username == {{ include "gpu-spawner.dispatcherUser" . | toJson }} &&
        object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == "AppWrapper"))
    # A hub tries its pod before queueing it, so that other policies' refusals come at once.
    - name: not-a-hubs-dry-run
      expression: >-
        !(request.dryRun && request.userInfo.username in {{ include "gpu-spawner.hubUsers" . }})
    - name: new-or-changed
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    - name: pod
      expression: >-
        request.kind.kind == "Pod" ? dyn(object).spec
        : request.kind.kind == "CronJob" ? dyn(object).spec.jobTemplate.spec.template.spec
        : dyn(object).spec.template.spec
    # The API server accepts no request for a device without an equal limit.
    - name: limits
      expression: >-
        (variables.pod.containers + variables.pod.?initContainers.orValue([]))
        .map(container, container.?resources.?limits.orValue({}))
    - name: gpuPrefixes
      expression: >-
        ["nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu", "amd.com/cpx_", "amd.com/dpx_",
        "amd.com/qpx_", "amd.com/spx_", "amd.com/tpx_", "gpu.intel.com/i915", "gpu.intel.com/xe", "intel.com/gpu", "habana.ai/gaudi"]
    - name: notGpuSuffixes
      expression: >-
        ["_monitoring", "gpumem", "gpucores", "gpumem-percentage"]
  validations:
    - expression: >-
        !variables.limits.exists(limits, limits.exists(name,
          string(limits[name]) != "0" && (
            name in {{ toJson $ownGpus }} ||
            variables.gpuPrefixes.exists(prefix, name.startsWith(prefix)) &&
            !variables.notGpuSuffixes.exists(suffix, name.endsWith(suffix)))))
      reason: Forbidden
      message: &refusal >-
        GPUs in this namespace are given out by a queue. Submit this in an AppWrapper. If it is a
        notebook server, ask your hub's admin to run `gpu-spawner doctor`.
    # What a claim is for is in another object, which a policy cannot read.
    - expression: >-
        size(variables.pod.?resourceClaims.orValue([])) == 0 &&
        !variables.limits.exists(limits, limits.exists(name,
          name.startsWith("deviceclass.resource.kubernetes.io/")))
      reason: Forbidden
      message: *refusal
{{ include "gpu-spawner.enforce" (list . "gpu-spawner") }}
  matchResources:
    namespaceSelector:
      matchLabels:
        gpu-spawner/queue: required
      {{- if .Values.webhook.enabled }}
      # There the webhook puts every GPU pod in the queue, whoever creates it.
      matchExpressions:
        - {key: gpu-spawner/serving, operator: NotIn, values: [enabled]}
      {{- end }}
{{- end }}
