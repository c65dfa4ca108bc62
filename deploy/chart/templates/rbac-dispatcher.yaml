{{- $grant := dict "root" . "users" (list (include "gpu-spawner.dispatcherUser" .)) }}
{{- $served := include "gpu-spawner.served" . | fromJsonArray }}
{{- $dispatcher := .Values.dispatcher }}
{{- /* A hub wraps only pods, so the other kinds are for namespaces with work of their own. */}}
{{- $batch := $dispatcher.namespaces -}}
# In the namespaces that it serves.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-admit" "") }}
rules:
  - apiGroups: [mcad.ibm.com]
    resources: [appwrappers]
    verbs: [get]
  - apiGroups: [mcad.ibm.com]
    resources: [appwrappers/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, create, delete]
  # The claim that stands in for a pod's limit, on a node that gives out GPUs through DRA.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, create]
  {{- if .Values.webhook.enabled }}
  # Lifting a model pod's scheduling gate.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- end }}
{{- include "gpu-spawner.bind" (merge (dict "role" "gpu-spawner-admit" "in" $served) $grant) }}
{{- if $batch }}
---
# In dispatcher.namespaces: the other kinds that a wrapper may hold.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-batch" "") }}
rules:
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, create, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates]
    verbs: [get, create, delete]
  # With patch, one that somebody scales past its admission is scaled back, and not requeued.
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [get, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, create, patch, delete]
  {{- range $dispatcher.extraResources }}
  - {{ merge (dict "verbs" (list "get" "create" "patch" "delete")) . | toJson }}
  {{- end }}
{{- include "gpu-spawner.bind" (merge (dict "role" "gpu-spawner-batch" "in" $batch) $grant) }}
{{- end }}
---
# Across the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-dispatcher" "") }}
rules:
  # Reporting a fault on the quota tree or pool that has it, and hearing autoscalers' answers.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list, watch]
  - apiGroups: [ibm.com]
    resources: [quotasubtrees]
    verbs: [get]
  - apiGroups: [ibm.com]
    resources: [quotasubtrees/status]
    verbs: [patch]
  - apiGroups: [machine.openshift.io, cluster.x-k8s.io]
    resources: [machinesets, machinedeployments]
    verbs: [get]
  {{- if $batch }}
  # Seeing when wrapped work ends.
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  {{- range $dispatcher.extraResources }}
  - {{ merge (dict "verbs" (list "list" "watch")) . | toJson }}
  {{- end }}
  {{- end }}
  {{- if $dispatcher.scaleUp }}
  # Resizing a pool, and closing and marking the nodes that it gives back.
  - apiGroups: [machine.openshift.io]
    resources: [machinesets, machines]
    verbs: [patch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments, machines]
    verbs: [patch]
  {{- end }}
  {{- if or $dispatcher.scaleUp (and (include "gpu-spawner.dispatches" .) (.Capabilities.APIVersions.Has "karpenter.sh/v1")) }}
  # Under Karpenter, also labelling nodes. Without scaleUp, policy-nodes.yaml allows only that.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
{{- include "gpu-spawner.bind" (merge (dict "role" "gpu-spawner-dispatcher" "in" (list "*")) $grant) }}
---
# In its own namespace. RBAC cannot limit a create by name.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-leader" .Release.Namespace) }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpu-spawner]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpu-spawner-pools, gpu-spawner-line, gpu-spawner-use]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpu-spawner]
    verbs: [get]
  - apiGroups: [gpu-spawner.internal]
    resources: [reservations, budgets]
    verbs: [get]
  - apiGroups: [gpu-spawner.internal]
    resources: [reservations/status, budgets/status]
    verbs: [update]
{{- include "gpu-spawner.bind" (merge (dict "kind" "Role" "role" "gpu-spawner-leader" "in" (list .Release.Namespace)) $grant) }}
