# `python -m tests.deploy.webhooks` writes this from gpu_spawner.serving.registration.
- apiVersion: admissionregistration.k8s.io/v1
  kind: MutatingWebhookConfiguration
  metadata:
    name: gpu-spawner
  webhooks:
  - name: gpu-models.serving.gpu-spawner.internal
    admissionReviewVersions:
    - v1
    sideEffects: None
    timeoutSeconds: 10
    failurePolicy: Fail
    clientConfig:
      service:
        namespace: $NAMESPACE
        name: gpu-spawner-webhook
        path: /mutate
    rules:
    - apiGroups:
      - serving.kserve.io
      apiVersions:
      - '*'
      resources:
      - servingruntimes
      - clusterservingruntimes
      - inferenceservices
      - llminferenceservices
      operations:
      - CREATE
      - UPDATE
    namespaceSelector:
      matchLabels:
        gpu-spawner/serving: enabled
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - $NAMESPACE
    matchConditions:
    - name: condition-1
      expression: request.operation == 'CREATE' && (object.?spec.?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains('/')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains('/'))) || object.?spec.?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || size(object.?spec.?resourceClaims.orValue([])) > 0 || ['predictor', 'transformer',
        'explainer', 'template', 'worker'].exists(part, object.?spec[?part].?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains('/')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains('/'))) || object.?spec[?part].?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || size(object.?spec[?part].?resourceClaims.orValue([])) > 0) || ['template', 'worker'].exists(part,
        object.?spec.?prefill[?part].?containers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || object.?spec.?prefill[?part].?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || size(object.?spec.?prefill[?part].?resourceClaims.orValue([])) > 0) || object.?spec.?predictor.?workerSpec.hasValue()
        || object.metadata.?annotations[?'serving.kserve.io/exp-dra-device-class'].hasValue()
        || ['model', 'sklearn', 'xgboost', 'tensorflow', 'pytorch', 'triton', 'onnx', 'huggingface',
        'pmml', 'lightgbm', 'paddle'].exists(key, object.?spec.?predictor[?key].?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || object.?spec.?predictor[?key].?resources.?requests.orValue({}).exists(name,
        name.contains('/'))))
    reinvocationPolicy: IfNeeded
  - name: other-models.serving.gpu-spawner.internal
    admissionReviewVersions:
    - v1
    sideEffects: None
    timeoutSeconds: 3
    failurePolicy: Ignore
    clientConfig:
      service:
        namespace: $NAMESPACE
        name: gpu-spawner-webhook
        path: /mutate
    rules:
    - apiGroups:
      - serving.kserve.io
      apiVersions:
      - '*'
      resources:
      - servingruntimes
      - clusterservingruntimes
      - inferenceservices
      - llminferenceservices
      operations:
      - CREATE
      - UPDATE
    namespaceSelector:
      matchLabels:
        gpu-spawner/serving: enabled
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - $NAMESPACE
    matchConditions:
    - name: condition-1
      expression: '!(request.operation == ''CREATE'' && (object.?spec.?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || object.?spec.?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name, name.contains(''/'')))
        || size(object.?spec.?resourceClaims.orValue([])) > 0 || [''predictor'', ''transformer'',
        ''explainer'', ''template'', ''worker''].exists(part, object.?spec[?part].?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || object.?spec[?part].?initContainers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || size(object.?spec[?part].?resourceClaims.orValue([])) > 0)
        || [''template'', ''worker''].exists(part, object.?spec.?prefill[?part].?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || object.?spec.?prefill[?part].?initContainers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || size(object.?spec.?prefill[?part].?resourceClaims.orValue([]))
        > 0) || object.?spec.?predictor.?workerSpec.hasValue() || object.metadata.?annotations[?''serving.kserve.io/exp-dra-device-class''].hasValue()
        || [''model'', ''sklearn'', ''xgboost'', ''tensorflow'', ''pytorch'', ''triton'', ''onnx'',
        ''huggingface'', ''pmml'', ''lightgbm'', ''paddle''].exists(key, object.?spec.?predictor[?key].?resources.?limits.orValue({}).exists(name,
        name.contains(''/'')) || object.?spec.?predictor[?key].?resources.?requests.orValue({}).exists(name,
        name.contains(''/'')))))'
    reinvocationPolicy: IfNeeded
  - name: gpu-pods.serving.gpu-spawner.internal
    admissionReviewVersions:
    - v1
    sideEffects: NoneOnDryRun
    timeoutSeconds: 10
    failurePolicy: Fail
    clientConfig:
      service:
        namespace: $NAMESPACE
        name: gpu-spawner-webhook
        path: /mutate
    rules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      resources:
      - pods
      operations:
      - CREATE
    namespaceSelector:
      matchLabels:
        gpu-spawner/serving: enabled
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - $NAMESPACE
    matchConditions:
    - name: condition-1
      expression: '!(request.userInfo.username in [''$DISPATCHER''])'
    - name: condition-2
      expression: object.spec.?containers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || object.spec.?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || size(object.spec.?resourceClaims.orValue([])) > 0
    reinvocationPolicy: IfNeeded
  - name: cpu-pods.serving.gpu-spawner.internal
    admissionReviewVersions:
    - v1
    sideEffects: None
    timeoutSeconds: 3
    failurePolicy: Ignore
    clientConfig:
      service:
        namespace: $NAMESPACE
        name: gpu-spawner-webhook
        path: /mutate
    rules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      resources:
      - pods
      operations:
      - CREATE
    namespaceSelector:
      matchLabels:
        gpu-spawner/serving: enabled
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - $NAMESPACE
    matchConditions:
    - name: condition-1
      expression: '[''serving.kserve.io/inferenceservice'', ''modelmesh-service''].exists(key,
        object.metadata.?labels[?key].hasValue())'
    - name: condition-2
      expression: '!(object.spec.?containers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name, name.contains(''/'')))
        || object.spec.?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name, name.contains(''/'')))
        || size(object.spec.?resourceClaims.orValue([])) > 0)'
    reinvocationPolicy: IfNeeded
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingWebhookConfiguration
  metadata:
    name: gpu-spawner
  webhooks:
  - name: gpu-models.serving.gpu-spawner.internal
    admissionReviewVersions:
    - v1
    sideEffects: None
    timeoutSeconds: 10
    failurePolicy: Fail
    clientConfig:
      service:
        namespace: $NAMESPACE
        name: gpu-spawner-webhook
        path: /validate
    rules:
    - apiGroups:
      - serving.kserve.io
      apiVersions:
      - '*'
      resources:
      - servingruntimes
      - clusterservingruntimes
      - inferenceservices
      - llminferenceservices
      operations:
      - CREATE
      - UPDATE
    namespaceSelector:
      matchLabels:
        gpu-spawner/serving: enabled
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - $NAMESPACE
    matchConditions:
    - name: condition-1
      expression: request.operation == 'CREATE' && (object.?spec.?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains('/')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains('/'))) || object.?spec.?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || size(object.?spec.?resourceClaims.orValue([])) > 0 || ['predictor', 'transformer',
        'explainer', 'template', 'worker'].exists(part, object.?spec[?part].?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains('/')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains('/'))) || object.?spec[?part].?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || size(object.?spec[?part].?resourceClaims.orValue([])) > 0) || ['template', 'worker'].exists(part,
        object.?spec.?prefill[?part].?containers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || object.?spec.?prefill[?part].?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || size(object.?spec.?prefill[?part].?resourceClaims.orValue([])) > 0) || object.?spec.?predictor.?workerSpec.hasValue()
        || object.metadata.?annotations[?'serving.kserve.io/exp-dra-device-class'].hasValue()
        || ['model', 'sklearn', 'xgboost', 'tensorflow', 'pytorch', 'triton', 'onnx', 'huggingface',
        'pmml', 'lightgbm', 'paddle'].exists(key, object.?spec.?predictor[?key].?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || object.?spec.?predictor[?key].?resources.?requests.orValue({}).exists(name,
        name.contains('/'))))
  - name: other-models.serving.gpu-spawner.internal
    admissionReviewVersions:
    - v1
    sideEffects: None
    timeoutSeconds: 3
    failurePolicy: Ignore
    clientConfig:
      service:
        namespace: $NAMESPACE
        name: gpu-spawner-webhook
        path: /validate
    rules:
    - apiGroups:
      - serving.kserve.io
      apiVersions:
      - '*'
      resources:
      - servingruntimes
      - clusterservingruntimes
      - inferenceservices
      - llminferenceservices
      operations:
      - CREATE
      - UPDATE
    namespaceSelector:
      matchLabels:
        gpu-spawner/serving: enabled
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - $NAMESPACE
    matchConditions:
    - name: condition-1
      expression: '!(request.operation == ''CREATE'' && (object.?spec.?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || object.?spec.?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name, name.contains(''/'')))
        || size(object.?spec.?resourceClaims.orValue([])) > 0 || [''predictor'', ''transformer'',
        ''explainer'', ''template'', ''worker''].exists(part, object.?spec[?part].?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || object.?spec[?part].?initContainers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || size(object.?spec[?part].?resourceClaims.orValue([])) > 0)
        || [''template'', ''worker''].exists(part, object.?spec.?prefill[?part].?containers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || object.?spec.?prefill[?part].?initContainers.orValue([]).exists(c,
        c.?resources.?limits.orValue({}).exists(name, name.contains(''/'')) || c.?resources.?requests.orValue({}).exists(name,
        name.contains(''/''))) || size(object.?spec.?prefill[?part].?resourceClaims.orValue([]))
        > 0) || object.?spec.?predictor.?workerSpec.hasValue() || object.metadata.?annotations[?''serving.kserve.io/exp-dra-device-class''].hasValue()
        || [''model'', ''sklearn'', ''xgboost'', ''tensorflow'', ''pytorch'', ''triton'', ''onnx'',
        ''huggingface'', ''pmml'', ''lightgbm'', ''paddle''].exists(key, object.?spec.?predictor[?key].?resources.?limits.orValue({}).exists(name,
        name.contains(''/'')) || object.?spec.?predictor[?key].?resources.?requests.orValue({}).exists(name,
        name.contains(''/'')))))'
  - name: gpu-pods.serving.gpu-spawner.internal
    admissionReviewVersions:
    - v1
    sideEffects: None
    timeoutSeconds: 10
    failurePolicy: Fail
    clientConfig:
      service:
        namespace: $NAMESPACE
        name: gpu-spawner-webhook
        path: /validate
    rules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      resources:
      - pods
      operations:
      - CREATE
    namespaceSelector:
      matchLabels:
        gpu-spawner/serving: enabled
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - $NAMESPACE
    matchConditions:
    - name: condition-1
      expression: '!(request.userInfo.username in [''$DISPATCHER''])'
    - name: condition-2
      expression: object.spec.?containers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || object.spec.?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || size(object.spec.?resourceClaims.orValue([])) > 0
  - name: gate.serving.gpu-spawner.internal
    admissionReviewVersions:
    - v1
    sideEffects: None
    timeoutSeconds: 10
    failurePolicy: Fail
    clientConfig:
      service:
        namespace: $NAMESPACE
        name: gpu-spawner-webhook
        path: /validate
    rules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      resources:
      - pods
      - pods/status
      operations:
      - UPDATE
    namespaceSelector:
      matchLabels:
        gpu-spawner/serving: enabled
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - $NAMESPACE
    matchConditions:
    - name: condition-1
      expression: '!(request.userInfo.username in [''$DISPATCHER''])'
    - name: condition-2
      expression: oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'gpu-spawner/quota')
        != object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'gpu-spawner/quota')
        || ['gpu-spawner/gated', 'appwrapper.mcad.ibm.com'].exists(key, object.metadata.?labels[?key]
        != oldObject.metadata.?labels[?key]) || ['gpu-spawner/status', 'gpu-spawner/teams',
        'gpu-spawner/wrapper-uid', 'gpu-spawner/item'].exists(key, object.metadata.?annotations[?key]
        != oldObject.metadata.?annotations[?key])
    objectSelector:
      matchExpressions:
      - key: gpu-spawner/gated
        operator: Exists
  - name: queue.serving.gpu-spawner.internal
    admissionReviewVersions:
    - v1
    sideEffects: None
    timeoutSeconds: 10
    failurePolicy: Fail
    clientConfig:
      service:
        namespace: $NAMESPACE
        name: gpu-spawner-webhook
        path: /validate
    rules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      resources:
      - pods
      - pods/status
      operations:
      - UPDATE
    namespaceSelector:
      matchLabels:
        gpu-spawner/serving: enabled
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - $NAMESPACE
    matchConditions:
    - name: condition-1
      expression: object.spec.?containers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || object.spec.?initContainers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
        name.contains('/')) || c.?resources.?requests.orValue({}).exists(name, name.contains('/')))
        || size(object.spec.?resourceClaims.orValue([])) > 0
    - name: condition-2
      expression: object.metadata.?labels[?'kueue.x-k8s.io/queue-name'] != oldObject.metadata.?labels[?'kueue.x-k8s.io/queue-name']
    objectSelector:
      matchExpressions:
      - key: kueue.x-k8s.io/queue-name
        operator: Exists
