# The annotation is the most GPUs that one pod may have. Pin the images before you use these.
# KServe picks the highest priority for a format, and its own runtimes have up to 3.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: triton
  annotations:
    opendatahub.io/gpu-setting: "2"
spec:
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: true, priority: 10}
    - {name: tensorrt, version: "8", autoSelect: true, priority: 10}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: nvcr.io/nvidia/tritonserver:24.12-py3
      args: [tritonserver, --model-store=/mnt/models, --http-port=8080, --grpc-port=9000]
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {memory: 8Gi}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: huggingface
  annotations:
    # As many as the largest node has, or can have once its pool grows.
    opendatahub.io/gpu-setting: autodetect
spec:
  supportedModelFormats:
    - {name: huggingface, version: "1", autoSelect: true, priority: 10}
  protocolVersions: [v1, v2]
  containers:
    - name: kserve-container
      image: kserve/huggingfaceserver:latest-gpu
      args: ["--model_name={{.Name}}"]
      resources:
        requests: {cpu: "2", memory: 8Gi}
        limits: {memory: 24Gi}
---
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: sklearn
  annotations:
    # This server cannot use a GPU, so one would sit idle.
    opendatahub.io/gpu-setting: "0"
spec:
  supportedModelFormats:
    - {name: sklearn, version: "1", autoSelect: true, priority: 10}
  protocolVersions: [v1, v2]
  containers:
    - name: kserve-container
      image: kserve/sklearnserver:latest
      args: ["--model_name={{.Name}}", --model_dir=/mnt/models, --http_port=8080]
      resources:
        requests: {cpu: 500m, memory: 1Gi}
        limits: {memory: 2Gi}
