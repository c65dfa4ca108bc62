"""Putting a GPU pod in the queue, and keeping it there.

For our dispatcher the pod gets a scheduling gate, and for Kueue the label of its namespace's queue.
MCAD admits only wrappers, and nobody would lift a gate there, so the pod is left alone.
"""

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.appwrapper.gated_pod import STATUS_ANNOTATION
from gpu_spawner.formats.k8s.pod import (
    GATE,
    GATED_LABEL,
    ITEM_ANNOTATION,
    TEAMS_ANNOTATION,
    UID_ANNOTATION,
    WRAPPER_LABEL,
)
from gpu_spawner.formats.k8s.pod_edits import forbid_eviction
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL
from gpu_spawner.queue.backends.base import Capability
from gpu_spawner.queue.backends.kueue_quota import local_queue

# The ledger reads these, so only the dispatcher may change them.
GUARDED = {
    "labels": (GATED_LABEL, WRAPPER_LABEL),
    "annotations": (STATUS_ANNOTATION, TEAMS_ANNOTATION, UID_ANNOTATION, ITEM_ANNOTATION),
}
# What the back end can do, or None while the API server has not said which back end it has.
Capabilities = frozenset[Capability] | None

_EXEMPT = "Exempt this pod from that one."


def enqueue(pod: Json, backend: Capabilities, namespace: str, settings: Settings) -> None:
    """Edit a new GPU pod so that it waits for its back end."""
    meta, spec, labels = pod["metadata"], pod["spec"], _labels(pod)
    if backend and Capability.LOCAL_QUEUES in backend:
        meta["labels"] = labels | {QUEUE_LABEL: local_queue(settings, namespace)}
        forbid_eviction(meta)
    elif backend and Capability.DISPATCHER in backend:
        meta["labels"] = labels | {GATED_LABEL: "true"}
        forged = [STATUS_ANNOTATION] if WRAPPER_LABEL in labels else GUARDED["annotations"]
        annotations = meta.get("annotations") or {}
        meta["annotations"] = {k: v for k, v in annotations.items() if k not in forged}
        forbid_eviction(meta)
        # The API server rejects a gate beside nodeName. Such a pod gets a clearer refusal from us.
        if not _is_gated(pod) and not spec.get("nodeName"):
            spec["schedulingGates"] = [*(spec.get("schedulingGates") or ()), {"name": GATE}]


def objection_to_new(pod: Json, backend: Capabilities, namespace: str, settings: Settings) -> str:
    """Return why a new GPU pod would not wait for its back end, or nothing if it would."""
    if backend is None:
        return "the API server has not said which queue it has. Try again."
    if Capability.DISPATCHER in backend:
        if pod["spec"].get("nodeName"):
            return "spec.nodeName would take it round the GPU queue. Use a nodeSelector instead."
        if not (_is_gated(pod) and GATED_LABEL in _labels(pod)):
            return f"another webhook removed its scheduling gate {GATE}. {_EXEMPT}"
    elif Capability.LOCAL_QUEUES in backend:
        if fault := settings.faults.get("namespaces"):
            # Its team is unknown, and `default` may be a queue that it is not meant to use.
            return fault
        if _labels(pod).get(QUEUE_LABEL) != local_queue(settings, namespace):
            return f"another webhook changed its label {QUEUE_LABEL}. {_EXEMPT}"
    return ""


def objection_to_edit(old: Json, new: Json, backend: Capabilities) -> str:
    """Return why an edit would take a pod out of its queue or its quota, or nothing."""
    if _is_gated(old) and not _is_gated(new):
        return (
            f"only the dispatcher may lift the gate {GATE}, which it does once quota admits the "
            f"pod. Its annotation {STATUS_ANNOTATION} says why it waits."
        )
    for field, keys in GUARDED.items():
        before, after = (pod["metadata"].get(field) or {} for pod in (old, new))
        for key in keys:
            if before.get(key) != after.get(key):
                return f"metadata.{field}: only the dispatcher may change {key}. Leave it as it is."
    relabelled = _labels(old).get(QUEUE_LABEL) != _labels(new).get(QUEUE_LABEL)
    if relabelled and (backend is None or Capability.LOCAL_QUEUES in backend):
        return (
            f"metadata.labels: {QUEUE_LABEL} follows from the namespace's team. Leave it as it is."
        )
    return ""


def _is_gated(pod: Json) -> bool:
    return {"name": GATE} in (pod["spec"].get("schedulingGates") or ())


def _labels(pod: Json) -> Json:
    return pod["metadata"].get("labels") or {}
