{{- if and (include "gpu-spawner.dispatches" .) (.Capabilities.APIVersions.Has "karpenter.sh/v1") (not .Values.dispatcher.scaleUp) }}
# The dispatcher may patch nodes for the sake of one label. RBAC cannot limit a patch to that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-nodes" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [UPDATE]
  matchConditions:
    - name: dispatcher
      expression: request.userInfo.username == {{ include "gpu-spawner.dispatcherUser" . | quote }}
  validations:
    - expression: >-
        object.spec == oldObject.spec &&
        ["annotations", "finalizers", "ownerReferences"].all(field,
        dyn(object.metadata)[?field] == dyn(oldObject.metadata)[?field]) &&
        [object, oldObject].all(node, node.metadata.?labels.orValue({}).all(key,
        key == "gpu-spawner/hostname" ||
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]))
      reason: Forbidden
      message: >-
        Without dispatcher.scaleUp, the dispatcher may change only a node's label
        gpu-spawner/hostname.
{{ include "gpu-spawner.enforce" (list . "gpu-spawner-nodes") }}
{{- end }}
