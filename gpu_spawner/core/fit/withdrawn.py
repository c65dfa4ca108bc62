"""The devices that a node has stopped reporting, and is expected to report again.

While a kubelet registers again, or a device plugin is away for a driver upgrade, the node keeps
the resource's name with a capacity of 0. It also keeps the name for good after its GPUs are
partitioned or renamed, so a 0 alone does not mean that they will be back.
"""

from collections.abc import Mapping

from gpu_spawner.core.model.resources import Resources, is_extended
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.sharing import feature

_is_gpu = Settings().is_gpu


def withdrawn(capacity: Resources, labels: Mapping[str, str]) -> dict[str, int | None]:
    """How many of each are expected back. None where the labels do not say."""
    zeroed = [name for name, amount in capacity.items() if not amount and is_extended(name)]
    if not zeroed:
        return {}
    counts = {name: _labelled_count(labels, name) for name in zeroed}
    serving = {_vendor(name) for name in capacity.positive() if _is_gpu(name)}
    labelled = {_vendor(name) for name, count in counts.items() if count is not None}
    return {
        name: count
        for name, count in counts.items()
        if _vendor(name) not in serving
        and feature(labels, name, "present") != "false"
        and (count or _vendor(name) not in labelled)
    }


def _labelled_count(labels: Mapping[str, str], resource: str) -> int | None:
    """A card that is cut into MIG slices is labelled with 0 replicas."""
    count = feature(labels, resource, "count")
    replicas = feature(labels, resource, "replicas") or "1"
    return int(count) * int(replicas) if count.isdecimal() and replicas.isdecimal() else None


def _vendor(resource: str) -> str:
    return resource.partition("/")[0]
