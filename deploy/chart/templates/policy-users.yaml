{{- if include "gpu-spawner.checksUsers" . }}
{{- $dispatcher := include "gpu-spawner.dispatcherUser" . }}
{{- $hubs := include "gpu-spawner.hubUsers" . | fromJsonArray }}
{{- $trusted := concat (list $dispatcher) (.Values.policy.submitters | default list) $hubs }}
# Fair share goes by the user that a wrapper names, so only a hub may name somebody else.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-users" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [mcad.ibm.com]
        apiVersions: [v1beta1]
        resources: [appwrappers, appwrappers/status]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: served
      expression: >-
        {{ include "gpu-spawner.served" . | include "gpu-spawner.isIn" }}
    - name: not-trusted
      expression: >-
        !(request.userInfo.username in {{ toJson (uniq $trusted) }})
  variables:
    # For the new object and then the old, each place where a user can be named.
    - name: names
      expression: >-
        (oldObject == null ? [dyn(object)] : [dyn(object), dyn(oldObject)]).map(one, [
        string(one.metadata.?annotations[?"gpu-spawner/user"].orValue("")),
        string(one.metadata.?annotations[?"hub.jupyter.org/username"].orValue("")),
        string(one.?status.?user.orValue(""))])
  validations:
    - expression: oldObject == null || variables.names[0] == variables.names[1]
      reason: Forbidden
      message: >-
        A wrapper's user cannot be changed. Leave the annotations gpu-spawner/user and
        hub.jupyter.org/username, and status.user, as they are, or submit a new wrapper.
    # To change a spec is to write a wrapper, or anybody could put their work in another's place.
    - expression: >-
        (oldObject != null && object.spec == oldObject.spec) ||
        variables.names[0].all(name, name in ["", request.userInfo.username])
      reason: Forbidden
      messageExpression: >-
        "metadata.annotations: you may write only wrappers that name you or nobody. Set " +
        "gpu-spawner/user to " + request.userInfo.username + ", and leave out hub.jupyter.org/username."
{{ include "gpu-spawner.enforce" (list . "gpu-spawner-users") }}
{{- end }}
