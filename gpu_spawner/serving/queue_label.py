"""Under Kueue, a GPU pod carries the label of its namespace's queue, and keeps it."""

from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.kueue.submitted import QUEUE_LABEL


def _of(pod: Json) -> object:
    return (pod["metadata"].get("labels") or {}).get(QUEUE_LABEL)


def put(pod: Json, queue: str) -> None:
    pod["metadata"]["labels"] = (pod["metadata"].get("labels") or {}) | {QUEUE_LABEL: queue}


def objection_to_new(pod: Json, queue: str) -> str:
    if _of(pod) != queue:
        return f"another webhook changed its label {QUEUE_LABEL}. Exempt this pod from that one."
    return ""


def objection_to_edit(old: Json, new: Json) -> str:
    if _of(old) != _of(new):
        return (
            f"metadata.labels: {QUEUE_LABEL} follows from the namespace's team. Leave it as it is."
        )
    return ""
