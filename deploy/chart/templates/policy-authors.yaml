{{- /* With no dispatcher of ours, the wrappers are MCAD's. `--reuse-values` leaves the value unset. */}}
{{- if and (include "gpu-spawner.dispatches" .) (ne (toString .Values.policy.checkAuthors) "false") }}
{{- $more := .Values.settings.allowedKinds | default list }}
{{- if kindIs "string" $more }}
{{- $more = regexFindAll "[\\w.-]+/[\\w./-]+" $more -1 }}
{{- end }}
{{- $usual := list "v1/Pod" "v1/Service" "v1/ConfigMap" "batch/v1/Job" "apps/v1/Deployment" "apps/v1/StatefulSet" "resource.k8s.io/v1/ResourceClaim" "resource.k8s.io/v1/ResourceClaimTemplate" }}
{{- $kinds := concat $usual $more | uniq }}
# The dispatcher creates a wrapper's objects with its own permissions, which it must not lend.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-authors" "") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [mcad.ibm.com]
        apiVersions: [v1beta1]
        resources: [appwrappers]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: served
      expression: >-
        {{ include "gpu-spawner.served" . | include "gpu-spawner.isIn" }}
    # A hub's annotations and the garbage collector's finalizers leave the spec as it is.
    - name: new-or-changed
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    # An item that lacks either field is never created, and the dispatcher says why.
    - name: kinds
      expression: >-
        dyn(object).spec.resources.?GenericItems.orValue([])
        .map(item, item.?generictemplate.orValue({}))
        .filter(held, has(held.apiVersion) && has(held.kind))
        .map(held, held.apiVersion + "/" + held.kind)
  validations:
    - expression: variables.kinds.all(kind, kind in {{ toJson $kinds }})
      reason: Forbidden
      message: >-
        spec.resources.GenericItems may hold only {{ join ", " $kinds }}. Remove the others, or ask
        an admin to add them to the chart's settings.allowedKinds.
    # One for each kind, because an expression's cost limit allows only two checks.
    {{- range $kind := $kinds }}
    {{- $group := ternary (splitList "/" $kind | first) "" (gt (len (splitList "/" $kind)) 2) }}
    {{- $resource := include "gpu-spawner.resource" (base $kind) }}
    - expression: >-
        !({{ quote $kind }} in variables.kinds) ||
        authorizer.group({{ quote $group }}).resource({{ quote $resource }})
        .namespace(request.namespace).check("create").allowed()
      reason: Forbidden
      message: >-
        spec.resources.GenericItems holds a {{ $kind }}, and you may not create {{ $resource }} in
        this namespace. Remove it, or ask an admin for that permission.
    {{- end }}
{{ include "gpu-spawner.enforce" (list . "gpu-spawner-authors") }}
{{- end }}
