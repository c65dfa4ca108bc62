# What a tenant writes. The webhook adds the equal request, and gives the pods their toleration.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: classifier
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 3
    model:
      modelFormat: {name: onnx}
      protocolVersion: v2
      storageUri: pvc://models/classifier
      resources:
        limits:
          nvidia.com/gpu: 1
