"""What to ask Prometheus, and what each series in its answer stands for."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple


class Reading(StrEnum):
    BUSY = "busy"  # from 0 to 1
    MEMORY_USED = "memory_used"  # in bytes, like the rest
    MEMORY_FREE = "memory_free"


class Source(NamedTuple):
    """One reading of one of a pod's GPUs."""

    pod: str  # namespace/name
    device: tuple[str, ...]
    reading: Reading
    scale: float


_MIB = 2**20
_DCGM = {
    "DCGM_FI_DEV_GPU_UTIL": (Reading.BUSY, 0.01),
    # A MIG instance has no GPU_UTIL, and an older or a GeForce card has nothing else.
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": (Reading.BUSY, 1),
    "DCGM_FI_DEV_FB_USED": (Reading.MEMORY_USED, _MIB),
    "DCGM_FI_DEV_FB_FREE": (Reading.MEMORY_FREE, _MIB),
}
# Where a series has several of these, the later ones name the exporter's own pod. Prometheus adds
# "exported_" to a label that clashes with one of its own, and it may rename only one of a pair.
_POD_LABELS = ("exported_pod", "pod_name", "pod")
_NAMESPACE_LABELS = ("exported_namespace", "pod_namespace", "namespace")
_DCGM_DEVICE_LABELS = ("UUID", "gpu", "GPU_I_ID")
_READING_LABEL = "gpu_spawner_reading"
_STEP_SECONDS = 5


def check(queries: Mapping[str, str]) -> None:
    """Raises ValueError unless these could replace the default."""
    if unknown := sorted(set(queries) - set(Reading)):
        raise ValueError(f'"{unknown[0]}" is not one of its keys, which are {", ".join(Reading)}')
    if queries and not queries.get(Reading.BUSY, "").strip():
        raise ValueError(f'it needs a query under the key "{Reading.BUSY}"')


def query(replacements: Mapping[str, str], seconds: float) -> str:
    """One query for all pods' samples of the last `seconds`.

    It asks for every sample, since the latest value would miss a burst of work between two polls.
    """
    window = f"{math.ceil(seconds)}s"
    if not replacements:
        return f'{{__name__=~"{"|".join(_DCGM)}"}}[{window}]'
    # The line break ends any comment in the site's query.
    labelled = (
        f'label_replace({expression}\n, "{_READING_LABEL}", "{reading}", "", "")'
        for reading, expression in replacements.items()
        if expression.strip()
    )
    return f"({' or '.join(labelled)})[{window}:{_STEP_SECONDS}s]"


def source_of(labels: Mapping[str, str]) -> Source | None:
    """None for a series that names no pod, such as that of a free GPU."""
    namespace, pod = _first(labels, _NAMESPACE_LABELS), _first(labels, _POD_LABELS)
    if not (namespace and pod):
        return None
    if reading := labels.get(_READING_LABEL):
        rest = (value for name, value in labels.items() if name not in ("__name__", _READING_LABEL))
        return Source(f"{namespace}/{pod}", tuple(rest), Reading(reading), 1)
    known = _DCGM.get(labels.get("__name__", ""))
    device = tuple(labels.get(name, "") for name in _DCGM_DEVICE_LABELS)
    return Source(f"{namespace}/{pod}", device, *known) if known else None


def _first(labels: Mapping[str, str], names: tuple[str, ...]) -> str:
    return next(filter(None, map(labels.get, names)), "")
