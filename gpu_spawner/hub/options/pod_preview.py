"""The pod that a choice would lead to, as far as the page can tell without running any hook."""

from collections.abc import Iterable
from copy import deepcopy
from typing import TYPE_CHECKING

from jupyterhub.traitlets import ByteSpecification
from kubespawner.objects import make_pod
from kubespawner.utils import recursive_update

from gpu_spawner.formats.kind import Json

if TYPE_CHECKING:
    from gpu_spawner.hub.spawner import GPUSpawner

_PLAIN = (
    "cpu_guarantee",
    "cpu_limit",
    "mem_guarantee",
    "mem_limit",
    "extra_resource_guarantees",
    "extra_resource_limits",
    "extra_container_config",
    "extra_pod_config",
    "node_selector",
    "priority_class_name",
)
_LISTS = ("tolerations", "node_affinity_required", "init_containers", "extra_containers", "volumes")
# The traits that decide what a pod requests and where it may go.
SHAPING_TRAITS = (*_PLAIN, *_LISTS)


def sketch(spawner: "GPUSpawner", overrides: Iterable[Json] = ()) -> Json:
    values = {name: deepcopy(getattr(spawner, name)) for name in SHAPING_TRAITS}
    for override in overrides:
        for name, value in override.items():
            if isinstance(value, dict) and isinstance(values.get(name), dict):
                recursive_update(values[name], deepcopy(value))
            elif name in values and not callable(value):
                values[name] = deepcopy(value)
    for name in ("mem_guarantee", "mem_limit"):
        values[name] = values[name] and ByteSpecification().validate(None, values[name])
    values |= {name: spawner.expanded(values[name]) for name in _LISTS}
    pod = make_pod(spawner.pod_name, None, spawner.port, spawner.image, None, **values)
    return spawner.to_json(pod)


def group_overrides(spawner: "GPUSpawner") -> list[Json]:
    """Those that the hub will apply when this user's server starts."""
    if callable(spawner.group_overrides):
        return []
    groups = {group.name for group in spawner.user.groups}
    entries = (spawner.group_overrides[key] for key in sorted(spawner.group_overrides))
    return [entry["spawner_override"] for entry in entries if groups & set(entry["groups"])]
