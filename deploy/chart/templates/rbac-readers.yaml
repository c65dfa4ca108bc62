{{- $hubs := include "gpu-spawner.hubUsers" . | fromJsonArray }}
{{- $users := prepend $hubs (include "gpu-spawner.dispatcherUser" .) }}
{{- if .Values.webhook.enabled }}
{{- $users = append $users (printf "system:serviceaccount:%s:gpu-spawner-webhook" .Release.Namespace) }}
{{- end -}}
# Every process judges from the same view of the cluster, so all read the same things.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gpu-spawner.metadata" (list . "gpu-spawner-reader" "") }}
rules:
  # Room, and what ties a pod to certain nodes.
  - apiGroups: [""]
    resources: [nodes, pods, persistentvolumes, resourcequotas]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims, resourceclaimtemplates]
    verbs: [list, watch]
  # Nodes that could be added.
  - apiGroups: [machine.openshift.io]
    resources: [machinesets, machines]
    verbs: [list, watch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments, machines]
    verbs: [list, watch]
  - apiGroups: [karpenter.sh]
    resources: [nodepools]
    verbs: [list, watch]
  # The line and its quota, under each back end.
  - apiGroups: [mcad.ibm.com, workload.codeflare.dev]
    resources: [appwrappers]
    verbs: [list, watch]
  - apiGroups: [ibm.com, quota.codeflare.dev]
    resources: [quotasubtrees]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads, localqueues, clusterqueues, cohorts, resourceflavors]
    verbs: [list, watch]
  - apiGroups: [gpu-spawner.internal]
    resources: [reservations, budgets]
    verbs: [list, watch]
  # Which dispatchers are running, and whether Kueue is.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
  # The shared settings, what was learned about pools, the line, recent use, deleted users, and the sign of an autoscaler.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpu-spawner, gpu-spawner-pools, gpu-spawner-line, gpu-spawner-use, gpu-spawner-deleted-users, cluster-autoscaler-status]
    verbs: [list, watch]
  # Which resources Kueue leaves out of its quota.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kueue-manager-config]
    verbs: [list, watch]
{{- include "gpu-spawner.bind" (dict "root" . "role" "gpu-spawner-reader" "users" $users "in" (list "*")) }}
