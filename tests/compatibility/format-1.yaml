# What a hub and a dispatcher store in format 1, less secrets and the parts of pods that are not ours.
# A notebook and a model server run on a node that was added, and a second notebook waits for quota.
# Never edit this file: a later format gets a file of its own.
apiVersion: mcad.ibm.com/v1beta1
kind: AppWrapper
metadata:
  annotations:
    gpu-spawner/attended: '2026-12-25T20:00:58.616081+00:00'
    gpu-spawner/requeue: 'false'
    hub.jupyter.org/servername: ''
    hub.jupyter.org/username: ada
  creationTimestamp: '2026-12-25T20:00:57Z'
  generation: 1
  labels:
    gpu-spawner/hub: 6860ed09dc198edc
    gpu-spawner/team: vision
    hub.jupyter.org/servername: ''
    hub.jupyter.org/username: ada
    teams: vision
  name: jupyter-ada
  namespace: hub
  uid: cb46f869-956f-4173-96bd-014a6aea289d
spec:
  priority: 0
  resources:
    GenericItems:
    - generictemplate:
        apiVersion: v1
        kind: Pod
        metadata:
          name: jupyter-ada
          namespace: hub
        spec:
          containers:
          - image: quay.io/jupyterhub/singleuser:latest
            name: notebook
            resources:
              limits:
                nvidia.com/gpu: '1'
              requests:
                nvidia.com/gpu: '1'
          tolerations:
          - effect: NoSchedule
            key: nvidia.com/gpu
            operator: Exists
      replicas: 1
  schedulingSpec:
    dispatchDuration:
      limit: 28800
status:
  admittedat: '2026-12-25T20:00:58.649875Z'
  canrun: true
  charged:
    nvidia.com/gpu: 1
    pods: 1
  conditions:
  - lastTransitionMicroTime: '2026-12-25T20:00:57.110859Z'
    lastUpdateMicroTime: '2026-12-25T20:00:57.110859Z'
    status: 'True'
    type: Init
  - lastTransitionMicroTime: '2026-12-25T20:00:57.110859Z'
    lastUpdateMicroTime: '2026-12-25T20:00:57.110859Z'
    reason: AwaitingHeadOfLine
    status: 'True'
    type: Queueing
  - lastTransitionMicroTime: '2026-12-25T20:00:57.110859Z'
    lastUpdateMicroTime: '2026-12-25T20:00:57.110859Z'
    reason: FrontOfQueue.
    status: 'True'
    type: HeadOfLine
  - lastTransitionMicroTime: '2026-12-25T20:00:57.110859Z'
    lastUpdateMicroTime: '2026-12-25T20:00:57.110859Z'
    message: 'Insufficient resources: no node has room for it, so it waits for new nodes in gpus.'
    reason: AppWrapperNotRunnable.
    status: 'True'
    type: Backoff
  - lastTransitionMicroTime: '2026-12-25T20:00:58.649875Z'
    lastUpdateMicroTime: '2026-12-25T20:00:58.649875Z'
    reason: AppWrapperRunnable
    status: 'True'
    type: Dispatched
  - lastTransitionMicroTime: '2026-12-25T20:00:58.851506Z'
    lastUpdateMicroTime: '2026-12-25T20:00:58.851506Z'
    reason: PodsRunning
    status: 'True'
    type: Running
  controllerfirsttimestamp: '2026-12-25T20:00:57.110687Z'
  generation: 1
  isdispatched: true
  objects:
  - v1/Pod/jupyter-ada
  placed: true
  queuejobstate: Running
  running: 1
  state: Running
  team: vision
  teams: teams=vision
  totalgpu: 1
---
apiVersion: mcad.ibm.com/v1beta1
kind: AppWrapper
metadata:
  annotations:
    gpu-spawner/attended: ''
    gpu-spawner/requeue: 'false'
    hub.jupyter.org/servername: ''
    hub.jupyter.org/username: bo
  creationTimestamp: '2026-12-25T20:00:59Z'
  generation: 1
  labels:
    gpu-spawner/hub: 6860ed09dc198edc
    gpu-spawner/team: vision
    hub.jupyter.org/servername: ''
    hub.jupyter.org/username: bo
    teams: vision
  name: jupyter-bo
  namespace: hub
  uid: 5f4784f7-a274-44b9-adf1-860944268a6d
spec:
  priority: 0
  resources:
    GenericItems:
    - generictemplate:
        apiVersion: v1
        kind: Pod
        metadata:
          name: jupyter-bo
          namespace: hub
        spec:
          containers:
          - image: quay.io/jupyterhub/singleuser:latest
            name: notebook
            resources:
              limits:
                nvidia.com/gpu: '1'
              requests:
                nvidia.com/gpu: '1'
          tolerations:
          - effect: NoSchedule
            key: nvidia.com/gpu
            operator: Exists
      replicas: 1
  schedulingSpec:
    dispatchDuration:
      limit: 28800
status:
  conditions:
  - lastTransitionMicroTime: '2026-12-25T20:00:59.315257Z'
    lastUpdateMicroTime: '2026-12-25T20:00:59.315257Z'
    status: 'True'
    type: Init
  - lastTransitionMicroTime: '2026-12-25T20:00:59.315257Z'
    lastUpdateMicroTime: '2026-12-25T20:00:59.315257Z'
    reason: AwaitingHeadOfLine
    status: 'True'
    type: Queueing
  - lastTransitionMicroTime: '2026-12-25T20:00:59.315257Z'
    lastUpdateMicroTime: '2026-12-25T20:00:59.315257Z'
    reason: FrontOfQueue.
    status: 'True'
    type: HeadOfLine
  - lastTransitionMicroTime: '2026-12-25T20:00:59.315257Z'
    lastUpdateMicroTime: '2026-12-25T20:00:59.315257Z'
    message: 'Waiting for quota: it asks for 1 nvidia.com/gpu, and quota node root in tree teams is using 2 of 2.'
    reason: AppWrapperNotRunnable.
    status: 'True'
    type: Backoff
  controllerfirsttimestamp: '2026-12-25T20:00:59.200469Z'
  message: 'Waiting for quota: it asks for 1 nvidia.com/gpu, and quota node root in tree teams is using 2 of 2.'
  notice: 'Waiting for quota: the shared quota root is using 2 of its 2 GPUs.'
  queuejobstate: Backoff
  reason: waits-for-quota
  state: Pending
  team: vision
  totalgpu: 1
---
apiVersion: v1
kind: Pod
metadata:
  annotations:
    gpu-spawner/item: Pod/jupyter-ada
    gpu-spawner/teams: teams=vision
    gpu-spawner/wrapper-uid: cb46f869-956f-4173-96bd-014a6aea289d
  creationTimestamp: '2026-12-25T20:00:58Z'
  generation: 1
  labels:
    appwrapper.mcad.ibm.com: jupyter-ada
  name: jupyter-ada
  namespace: hub
  ownerReferences:
  - apiVersion: mcad.ibm.com/v1beta1
    controller: true
    kind: AppWrapper
    name: jupyter-ada
    uid: cb46f869-956f-4173-96bd-014a6aea289d
  uid: c694b146-5df1-48d2-86ae-3b29562486fe
spec:
  containers:
  - image: quay.io/jupyterhub/singleuser:latest
    name: notebook
    resources:
      limits:
        nvidia.com/gpu: '1'
      requests:
        nvidia.com/gpu: '1'
  nodeName: gpus-7fqxc
  tolerations:
  - effect: NoSchedule
    key: nvidia.com/gpu
    operator: Exists
status:
  phase: Running
---
apiVersion: v1
kind: Pod
metadata:
  annotations:
    gpu-spawner/status: '{"state":"Running","canrun":true,"totalgpu":1,"controllerfirsttimestamp":"2026-12-25T20:00:59.113282Z","team":"vision","teams":"teams=vision","admittedat":"2026-12-25T20:00:59.113575Z","placed":true}'
    gpu-spawner/teams: teams=vision
  creationTimestamp: '2026-12-25T20:00:59Z'
  generation: 2
  labels:
    gpu-spawner/gated: 'true'
    serving.kserve.io/inferenceservice: model
  name: model
  namespace: hub
  uid: 6c352d77-cb48-4a7d-9009-9b509dd3ed48
spec:
  containers:
  - image: busybox
    name: main
    resources:
      limits:
        cpu: 100m
        memory: 64Mi
        nvidia.com/gpu: '1'
      requests:
        cpu: 100m
        memory: 64Mi
        nvidia.com/gpu: '1'
  nodeName: gpus-7fqxc
  tolerations:
  - operator: Exists
status:
  phase: Running
---
apiVersion: v1
data:
  namespaces: 'hub: {teams: [vision]}'
  timeLimit: 8h
kind: ConfigMap
metadata:
  creationTimestamp: '2026-12-25T20:00:53Z'
  name: gpu-spawner
  namespace: hub
  uid: 6ed89bc7-8de5-435d-a91b-812fb286e59d
---
apiVersion: v1
data:
  learned.json: '{"MachineSet/hub/gpus":{"labels":{},"room":{"cpu":8000,"ephemeral-storage":107374182400,"memory":33285996544,"nvidia.com/gpu":2,"pods":110},"shape":{"cpu":8000,"ephemeral-storage":1125899906842624,"memory":34359738368,"nvidia.com/gpu":2,"pods":110},"taints":[]}}'
kind: ConfigMap
metadata:
  creationTimestamp: '2026-12-25T20:00:58Z'
  name: gpu-spawner-pools
  namespace: hub
  uid: e4789bb8-bfd9-46d8-8243-a8eda71f2615
---
apiVersion: v1
data:
  profile: |
    gpu: 1
    last_selected_image: ''
    last_selected_size: ''
kind: ConfigMap
metadata:
  creationTimestamp: '2026-12-25T20:00:57Z'
  labels:
    app: jupyterhub
  name: jupyterhub-singleuser-profile-ada
  namespace: hub
  uid: ba8156b1-04ba-414b-bdb5-6552f9b4da0a
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  annotations:
    gpu-spawner/namespaces: hub
    gpu-spawner/reclaim: 'true'
    gpu-spawner/scale-up: 'true'
  creationTimestamp: '2026-12-25T20:00:54Z'
  labels:
    gpu-spawner/dispatcher: 'true'
  name: gpu-spawner
  namespace: hub
  uid: ecf6e51f-da5f-48c0-b29b-11376e0a6693
spec:
  holderIdentity: dispatcher-ac0df4f7
  leaseDurationSeconds: 15
  renewTime: '2026-12-25T20:00:58.924080Z'
---
apiVersion: machine.openshift.io/v1beta1
kind: MachineSet
metadata:
  annotations:
    gpu-spawner/additions: '{"replicas":1,"added":1,"asked":[],"uncounted":[],"paused_until":0.0}'
    gpu-spawner/max-replicas: '3'
    machine.openshift.io/GPU: '2'
    machine.openshift.io/memoryMb: '32768'
    machine.openshift.io/vCPU: '8'
  creationTimestamp: '2026-12-25T20:00:53Z'
  generation: 2
  name: gpus
  namespace: hub
  uid: c62ed1cd-a111-4a4c-9e7c-fe6502a6ea0b
spec:
  replicas: 1
  template:
    spec:
      metadata:
        labels: {}
      taints:
      - effect: NoSchedule
        key: nvidia.com/gpu
        value: present
status:
  readyReplicas: 1
  replicas: 1
---
apiVersion: v1
kind: Node
metadata:
  annotations:
    machine.openshift.io/machine: hub/gpus-7fqxc
    node.alpha.kubernetes.io/ttl: '0'
  creationTimestamp: '2026-12-25T20:00:57Z'
  labels:
    kubernetes.io/hostname: gpus-7fqxc
    kubernetes.io/os: linux
  name: gpus-7fqxc
  uid: 5225ccae-82a1-4e37-9aa5-065b97d7c8fe
spec:
  taints:
  - effect: NoSchedule
    key: nvidia.com/gpu
    value: present
status:
  allocatable:
    cpu: '8'
    ephemeral-storage: 100Gi
    memory: 31Gi
    nvidia.com/gpu: '2'
    pods: '110'
---
apiVersion: ibm.com/v1
kind: QuotaSubtree
metadata:
  creationTimestamp: '2026-12-25T20:00:53Z'
  generation: 1
  labels:
    tree: teams
  name: root
  namespace: hub
  uid: 2b47a13e-8b79-45e2-851b-6589c3637bc2
spec:
  children:
  - name: root
    quotas:
      hardLimit: false
      requests:
        nvidia.com/gpu: 2
---
apiVersion: ibm.com/v1
kind: QuotaSubtree
metadata:
  creationTimestamp: '2026-12-25T20:00:53Z'
  generation: 1
  labels:
    tree: teams
  name: teams
  namespace: hub
  uid: 306c403c-d531-4374-9541-188d0e798163
spec:
  children:
  - name: vision
    quotas:
      hardLimit: false
      requests:
        nvidia.com/gpu: 2
  parent: root
