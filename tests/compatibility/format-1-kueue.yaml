# What one request becomes under Kueue in format 1, with the AppWrapper controller and without it.
# The namespace is left out, so that a test can create these in its own.
# Never edit this file: a later format gets a file of its own.
apiVersion: workload.codeflare.dev/v1beta2
kind: AppWrapper
metadata:
  annotations:
    gpu-spawner/digest: e017690e6ac3dfe2cdd1d12ae21c200d3e1cf152db338f966f606f4e115ae622
    gpu-spawner/requeue: 'false'
    workload.codeflare.dev.appwrapper/retryLimit: '0'
    workload.codeflare.dev.appwrapper/warmupGracePeriodDuration: 1800s
  labels:
    gpu-spawner/request: work
    kueue.x-k8s.io/max-exec-time-seconds: '3600'
    kueue.x-k8s.io/queue-name: vision
  name: work
spec:
  components:
  - template:
      apiVersion: v1
      kind: Pod
      metadata:
        annotations: {}
        labels:
          gpu-spawner/request: work
        name: work
      spec:
        containers:
        - image: busybox
          name: main
          resources:
            limits:
              nvidia.com/gpu: '1'
  suspend: true
---
apiVersion: v1
kind: Pod
metadata:
  annotations:
    gpu-spawner/digest: e017690e6ac3dfe2cdd1d12ae21c200d3e1cf152db338f966f606f4e115ae622
    gpu-spawner/requeue: 'false'
  labels:
    gpu-spawner/request: work
    kueue.x-k8s.io/max-exec-time-seconds: '3600'
    kueue.x-k8s.io/queue-name: vision
  name: work
spec:
  containers:
  - image: busybox
    name: main
    resources:
      limits:
        nvidia.com/gpu: '1'
  schedulingGates:
  - name: kueue.x-k8s.io/admission
