{{- if .Values.hubs -}}
# Where a hub's servers run.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-servers" "") }}
rules:
  - apiGroups: [mcad.ibm.com, workload.codeflare.dev]
    resources: [appwrappers]
    verbs: [get, create, update, patch, delete]
  # The controls on the GPU page, and the record of who used them.
  - apiGroups: [mcad.ibm.com]
    resources: [appwrappers/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # A queued server's environment, and the variables of a stored profile.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
  # A server's GPUs, on nodes that give them out through DRA.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, create]
  # A server's place in Kueue's line.
  - apiGroups: [visibility.kueue.x-k8s.io]
    resources: [localqueues/pendingworkloads]
    verbs: [get]
  # Keeping that place after a restart, by deactivating the Workload until its user is back.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [patch]
---
# In a hub's own namespace: its users' stored profiles and lists of jobs, and its report for `doctor`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-profiles" "") }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
---
# In our own namespace: the reservations and budgets that a hub's admins make on the GPU page.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-reserve" .Release.Namespace) }}
rules:
  - apiGroups: [gpu-spawner.internal]
    resources: [reservations]
    verbs: [create, delete]
  - apiGroups: [gpu-spawner.internal]
    resources: [budgets]
    verbs: [get, create, update, patch, delete]
  # Recording what is spent while no dispatcher runs.
  - apiGroups: [gpu-spawner.internal]
    resources: [budgets/status]
    verbs: [update]
  # Telling the dispatcher of the users whom it has deleted.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpu-spawner-deleted-users]
    verbs: [get, update]
---
# It is made here, because a right to create ConfigMaps cannot be held to one name.
apiVersion: v1
kind: ConfigMap
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-deleted-users" .Release.Namespace) }}
{{- $users := include "gpu-spawner.hubUsers" . | fromJsonArray }}
{{- range $hub := .Values.hubs }}
{{- $user := include "gpu-spawner.hubUser" $hub }}
{{- $scopes := dict "servers" ($hub.userNamespaces | default $hub.namespace) "profiles" $hub.namespace }}
{{- range $role, $scope := $scopes }}
{{- $name := printf "gpu-spawner-%s-%s" $role (sha256sum $user | trunc 8) }}
{{- include "gpu-spawner.bind" (dict "root" $ "role" (print "gpu-spawner-" $role) "name" $name "users" (list $user) "in" (list $scope)) }}
{{- end }}
{{- end }}
{{- include "gpu-spawner.bind" (dict "root" . "kind" "Role" "role" "gpu-spawner-reserve" "users" $users "in" (list .Release.Namespace)) }}
{{- end }}
