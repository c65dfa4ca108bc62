"""PriorityClasses."""

from gpu_spawner.core.model.cluster import PriorityClass
from gpu_spawner.formats.kind import Kind, Object, Resource


class _PriorityClass(Object):
    value: int = 0
    preemption_policy: str = ""
    global_default: bool = False


def _read(found: _PriorityClass) -> PriorityClass:
    preempts = found.preemption_policy != "Never"
    return PriorityClass(found.metadata.name, found.value, preempts, found.global_default)


PRIORITY_CLASSES = Kind(
    Resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", namespaced=False),
    _PriorityClass,
    _read,
)
