"""The pod that a choice would lead to, as far as the page can tell without running any hook."""

from collections.abc import Iterable
from copy import deepcopy
from functools import partial

from jupyterhub.traitlets import ByteSpecification
from kubespawner.objects import make_pod
from kubespawner.utils import recursive_update

from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.base import SpawnerBase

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


def preview_pod(spawner: SpawnerBase, overrides: Iterable[Json] = (), afresh: bool = False) -> Json:
    """Build a pod from the spawner's traits with these overrides, leaving the spawner as it is.

    `afresh` leaves out what a start that is under way has put in those traits.
    """
    read = spawner.overrides.original if afresh else partial(getattr, spawner)
    values = {name: deepcopy(read(name)) for name in SHAPING_TRAITS}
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


def group_overrides(spawner: SpawnerBase) -> list[Json]:
    """The group overrides that the hub will apply to this user, unless a callable gives them."""
    if callable(spawner.group_overrides):
        return []
    groups = spawner.user_group_names()
    entries = (spawner.group_overrides[key] for key in sorted(spawner.group_overrides))
    return [entry["spawner_override"] for entry in entries if groups & set(entry["groups"])]
