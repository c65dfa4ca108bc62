"""Putting a GPU pod behind the scheduling gate, and keeping it there."""

from gpu_spawner.formats.appwrapper.gated_pod import STATUS_ANNOTATION
from gpu_spawner.formats.k8s.pod import (
    GATE,
    GATED_LABEL,
    ITEM_ANNOTATION,
    TEAMS_ANNOTATION,
    UID_ANNOTATION,
    WRAPPER_LABEL,
)
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL

# WAS Putting a GPU pod behind the scheduling gate, and keeping it there.
# The ledger reads these, so only the dispatcher may change them.
LABELS = (GATED_LABEL, WRAPPER_LABEL)
ANNOTATIONS = (STATUS_ANNOTATION, TEAMS_ANNOTATION, UID_ANNOTATION, ITEM_ANNOTATION)


def is_closed(pod: Json) -> bool:
    return {"name": GATE} in (pod["spec"].get("schedulingGates") or ())


def close(pod: Json) -> None:
    meta, spec = pod["metadata"], pod["spec"]
    meta["labels"] = (meta.get("labels") or {}) | {GATED_LABEL: "true"}
    forged = [STATUS_ANNOTATION] if WRAPPER_LABEL in meta["labels"] else ANNOTATIONS
    meta["annotations"] = {
        k: v for k, v in (meta.get("annotations") or {}).items() if k not in forged
    }
    # The API server rejects a gate beside nodeName. Such a pod gets a clearer refusal from us.
    if not is_closed(pod) and not spec.get("nodeName"):
        spec["schedulingGates"] = [*(spec.get("schedulingGates") or ()), {"name": GATE}]


def objection_to_new(pod: Json) -> str:
    if pod["spec"].get("nodeName"):
        return "spec.nodeName would take it round the GPU queue. Use a nodeSelector instead."
    if not (is_closed(pod) and GATED_LABEL in (pod["metadata"].get("labels") or ())):
        return f"another webhook removed its scheduling gate {GATE}. Exempt this pod from that one."
    return ""


def objection_to_edit(old: Json, new: Json) -> str:
    if is_closed(old) and not is_closed(new):
        return (
            f"only the dispatcher may lift the gate {GATE}, which it does once quota admits the "
            f"pod. Its annotation {STATUS_ANNOTATION} says why it waits."
        )
    for field, keys in (("labels", LABELS), ("annotations", ANNOTATIONS)):
        before, after = (pod["metadata"].get(field) or {} for pod in (old, new))
        for key in keys:
            if before.get(key) != after.get(key):
                return f"metadata.{field}: only the dispatcher may change {key}. Leave it as it is."
    return ""


# WAS Under Kueue, a GPU pod carries the label of its namespace's queue, and keeps it.
def _of(pod: Json) -> object:
    return (pod["metadata"].get("labels") or {}).get(QUEUE_LABEL)


def put(pod: Json, queue: str) -> None:
    pod["metadata"]["labels"] = (pod["metadata"].get("labels") or {}) | {QUEUE_LABEL: queue}


def objection_to_new_label(pod: Json, queue: str) -> str:
    if _of(pod) != queue:
        return f"another webhook changed its label {QUEUE_LABEL}. Exempt this pod from that one."
    return ""


def objection_to_relabelling(old: Json, new: Json) -> str:
    if _of(old) != _of(new):
        return (
            f"metadata.labels: {QUEUE_LABEL} follows from the namespace's team. Leave it as it is."
        )
    return ""
