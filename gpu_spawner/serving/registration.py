"""The webhook configurations: which requests reach us, and which may pass when we are down.

Pods are the backstop, so creating a GPU pod always fails closed. Runtimes and InferenceServices
fail closed only when they are created with GPUs. An outage stops no edit and no other object.
"""

from collections.abc import Sequence

from gpu_spawner.formats.k8s.pod import GATE, GATED_LABEL
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.kserve.inference_service import MESH_LABEL, MODEL_KEYS, SERVICE_LABEL
from gpu_spawner.formats.kserve.llm_inference_service import DEVICE_CLASS
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL
from gpu_spawner.serving.queueing import GUARDED

NAMESPACE_LABEL = "gpu-spawner/serving"

_SERVING = [
    "servingruntimes",
    "clusterservingruntimes",
    "inferenceservices",
    "llminferenceservices",
]


def _device_in(container: str) -> str:
    """Return CEL that matches any device, as the names of GPUs can change once it is installed."""
    sides = (f"{container}.?resources.?{side}.orValue({{}})" for side in ("limits", "requests"))
    return " || ".join(f"{side}.exists(name, name.contains('/'))" for side in sides)


def _device_in_pod(spec: str) -> str:
    lists = (f"{spec}.?{field}.orValue([])" for field in ("containers", "initContainers"))
    limits = (f"{found}.exists(c, {_device_in('c')})" for found in lists)
    return " || ".join([*limits, f"size({spec}.?resourceClaims.orValue([])) > 0"])


_NEW_WITH_DEVICE = (
    "request.operation == 'CREATE' && ("
    f"{_device_in_pod('object.?spec')} || "
    "['predictor', 'transformer', 'explainer', 'template', 'worker'].exists(part, "
    f"{_device_in_pod('object.?spec[?part]')}) || "
    f"['template', 'worker'].exists(part, {_device_in_pod('object.?spec.?prefill[?part]')}) || "
    "object.?spec.?predictor.?workerSpec.hasValue() || "
    f"object.metadata.?annotations[?'{DEVICE_CLASS}'].hasValue() || "
    f"{list(MODEL_KEYS)}.exists(key, {_device_in('object.?spec.?predictor[?key]')}))"
)
_OF_A_MODEL = f"{[SERVICE_LABEL, MESH_LABEL]}.exists(key, object.metadata.?labels[?key].hasValue())"
_CHANGES_THE_QUEUE = " != ".join(
    f"{pod}.metadata.?labels[?'{QUEUE_LABEL}']" for pod in ("object", "oldObject")
)


def _changes_what_is_guarded() -> str:
    def gated(pod: str) -> str:
        return f"{pod}.spec.?schedulingGates.orValue([]).exists(gate, gate.name == '{GATE}')"

    changes = [
        f"{list(keys)}.exists(key, "
        f"object.metadata.?{field}[?key] != oldObject.metadata.?{field}[?key])"
        for field, keys in GUARDED.items()
    ]
    return " || ".join([f"{gated('oldObject')} != {gated('object')}", *changes])


def configurations(client: Json, namespace: str, dispatchers: Sequence[str]) -> list[Json]:
    """Return the mutating and the validating configuration, for a webhook in `namespace`.

    `client` is a clientConfig without a path. `dispatchers` are user names.
    """
    not_dispatcher = f"!(request.userInfo.username in {list(dispatchers)})"
    new_pods, has_device = _rule("", ["pods"], "CREATE"), _device_in_pod("object.spec")

    def hook(name: str, path: str, rule: Json, on_failure: str, *conditions: str) -> Json:
        if "url" in client:
            target = client | {"url": f"{client['url'].rstrip('/')}/{path}"}
        else:
            target = client | {"service": client["service"] | {"path": f"/{path}"}}
        own = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [namespace]}
        return {
            "name": f"{name}.serving.gpu-spawner.internal",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun" if (name, path) == ("gpu-pods", "mutate") else "None",
            "timeoutSeconds": 10 if on_failure == "Fail" else 3,
            "failurePolicy": on_failure,
            "clientConfig": target,
            "rules": [rule],
            "namespaceSelector": {
                "matchLabels": {NAMESPACE_LABEL: "enabled"},
                "matchExpressions": [own],
            },
            "matchConditions": [
                {"name": f"condition-{number}", "expression": expression}
                for number, expression in enumerate(conditions, 1)
            ],
        }

    def hooks(path: str) -> list[Json]:
        models = _rule("serving.kserve.io", _SERVING, "CREATE", "UPDATE")
        return [
            hook("gpu-models", path, models, "Fail", _NEW_WITH_DEVICE),
            # These may inherit GPUs from a runtime, or add some in an edit.
            hook("other-models", path, models, "Ignore", f"!({_NEW_WITH_DEVICE})"),
            hook("gpu-pods", path, new_pods, "Fail", not_dispatcher, has_device),
        ]

    def guard(name: str, label: str, *conditions: str) -> Json:
        # A write to the status can change labels and annotations too.
        edits = _rule("", ["pods", "pods/status"], "UPDATE")
        labelled = {"matchExpressions": [{"key": label, "operator": "Exists"}]}
        return hook(name, "validate", edits, "Fail", *conditions) | {"objectSelector": labelled}

    guards = [
        guard("gate", GATED_LABEL, not_dispatcher, _changes_what_is_guarded()),
        guard("queue", QUEUE_LABEL, has_device, _CHANGES_THE_QUEUE),
    ]
    # These only gain a preference for nodes without GPUs, which they can do without.
    cpu_pods = hook("cpu-pods", "mutate", new_pods, "Ignore", _OF_A_MODEL, f"!({has_device})")
    mutating = [one | {"reinvocationPolicy": "IfNeeded"} for one in (*hooks("mutate"), cpu_pods)]
    return [
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": f"{kind}WebhookConfiguration",
            "metadata": {"name": "gpu-spawner"},
            "webhooks": webhooks,
        }
        for kind, webhooks in (("Mutating", mutating), ("Validating", hooks("validate") + guards))
    ]


def _rule(group: str, resources: list[str], *operations: str) -> Json:
    return {
        "apiGroups": [group],
        "apiVersions": ["*"],
        "resources": resources,
        "operations": list(operations),
    }
