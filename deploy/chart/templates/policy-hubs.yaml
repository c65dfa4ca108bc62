{{- if and .Values.hubs (include "gpu-spawner.dispatches" .) (ne (toString .Values.policy.checkAuthors) "false") }}
{{- $amongServers := include "gpu-spawner.hubNamespaces" . | include "gpu-spawner.isIn" -}}
# Where a hub's servers run, the dispatcher believes a wrapper that has a hub's label about its
# team, its priority, its user and its time limit. So only a hub may write one.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-hubs" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # This matches an edit if the label is there either before it or after it.
    objectSelector:
      matchExpressions: [{key: gpu-spawner/hub, operator: Exists}]
    resourceRules:
      - apiGroups: [mcad.ibm.com]
        apiVersions: [v1beta1]
        resources: [appwrappers]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: where-servers-run
      expression: >-
        {{ $amongServers }}
    - name: not-from-a-hub
      expression: >-
        !(request.userInfo.username in {{ include "gpu-spawner.hubUsers" . }})
  validations:
    - expression: >-
        oldObject != null && object.spec == oldObject.spec &&
        object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({}) &&
        object.metadata.?annotations.orValue({}) == oldObject.metadata.?annotations.orValue({})
      reason: Forbidden
      message: >-
        metadata.labels: only a hub may write a wrapper that has the label gpu-spawner/hub. Leave
        the label out of your own. If you are a hub, an admin must list your account in the
        chart's `hubs`.
{{ include "gpu-spawner.enforce" (list . "gpu-spawner-hubs") }}
---
# A server's pod outlives its wrapper, and is then charged to the teams in its own annotation.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-teams" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: appwrapper.mcad.ibm.com, operator: Exists}]
    resourceRules:
      # A write to the status can change labels and annotations too.
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/status]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: where-servers-run
      expression: >-
        {{ $amongServers }}
    - name: not-from-the-dispatcher
      expression: request.userInfo.username != {{ include "gpu-spawner.dispatcherUser" . | toJson }}
  variables:
    # For the new pod and then the old, the teams that it would be believed about.
    - name: teams
      expression: >-
        (oldObject == null ? [object] : [object, oldObject]).map(pod,
        pod.metadata.?labels[?"appwrapper.mcad.ibm.com"].hasValue() &&
        pod.metadata.?annotations[?"gpu-spawner/item"].orValue("").startsWith("Pod/")
        ? pod.metadata.annotations[?"gpu-spawner/teams"].orValue("") : "")
  validations:
    - expression: >-
        oldObject == null ? variables.teams[0] == "" : variables.teams[0] == variables.teams[1]
      reason: Forbidden
      message: >-
        metadata.annotations: only the dispatcher may write gpu-spawner/teams and gpu-spawner/item.
        Leave them, and the label appwrapper.mcad.ibm.com, as they are, or out of a new pod.
{{ include "gpu-spawner.enforce" (list . "gpu-spawner-teams") }}
{{- end }}
