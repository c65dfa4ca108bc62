"""The `gpu-spawner` ConfigMap: one key a setting, each value in YAML."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from gpu_spawner.core.model.cluster import Node, Pool
from gpu_spawner.core.model.resources import CPU, MEMORY, Resources
from gpu_spawner.core.model.settings import WORKLOAD_KINDS, NamespaceRule, Settings
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.scheduling.state.snapshot import MANAGED_POOL_LABELS
from gpu_spawner.formats import yaml_text
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, ConfigMap
from gpu_spawner.formats.k8s.node import Taint
from gpu_spawner.formats.k8s.pod_spec import Toleration
from gpu_spawner.formats.kind import (
    Fields,
    FormatError,
    Kind,
    Quantities,
    Scalar,
    amounts,
    convert,
    text,
    texts,
)
from gpu_spawner.formats.node_pools import UNSTATED, USUAL_LABELS
from gpu_spawner.formats.times import parse_duration

NAME = "gpu-spawner"
# The chart writes this annotation, which lists where hubs' servers run.
HUB_NAMESPACES = "gpu-spawner/hub-namespaces"
_BACKENDS = ("auto", "builtin", "mcad", "kueue")
_PLACEMENTS = ("pack", "scheduler")
_OBJECT_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")


class _Toleration(Toleration, forbid_unknown_fields=True):
    pass


class _NamespaceRule(Fields, forbid_unknown_fields=True):
    teams: list[Scalar] | str = []
    max_priority: int | None = None


class _Taint(Taint, forbid_unknown_fields=True):
    pass


class _Pool(Fields, forbid_unknown_fields=True):
    name: Scalar
    max_nodes: int
    resources: Quantities
    labels: dict[str, Scalar]
    taints: list[_Taint] = []


def _pools(value: object) -> tuple[Pool, ...]:
    pools: dict[str, Pool] = {}
    for index, found in enumerate(convert(value, list[_Pool])):
        name, labels = text(found.name), texts(found.labels)
        resources = amounts(found.resources, f"[{index}].resources")
        if not (resources[CPU] and resources[MEMORY]):
            raise FormatError(f"[{index}].resources: give the cpu and the memory of one node.")
        if not labels:
            raise FormatError(f"[{index}].labels: give at least one label that marks its nodes.")
        if found.max_nodes < 0 or name in pools:
            raise FormatError(f"[{index}]: give each pool its own name, and maxNodes of 0 or more.")
        taints = tuple(taint.read() for taint in found.taints)
        shape = Node(
            name, Resources(UNSTATED | resources).positive(), USUAL_LABELS | labels, taints
        )
        # Recognise the pool's nodes by the cloud's own pool label where there is one. A node has
        # that from the start, and gets its GPU labels only later.
        selector = {key: labels[key] for key in MANAGED_POOL_LABELS if key in labels} or labels
        pools[name] = Pool(f"declared/{name}", name, shape, found.max_nodes, selector=selector)
    return tuple(pools.values())


def _names(value: object) -> tuple[str, ...]:
    names = convert(value, list[Scalar]) if isinstance(value, list) else str(value).split(",")
    return tuple(text(name).strip() for name in names if text(name).strip())


def _one_of(choices: tuple[str, ...], noun: str, value: object) -> str:
    if (name := str(value).strip().lower()) not in choices:
        fix = suggest(name, choices) or f" Use one of: {', '.join(choices)}."
        raise FormatError(f'there is no {noun} "{value}".{fix}')
    return name


def _model_order(value: object) -> tuple[str, ...]:
    if isinstance(value, dict):
        raise FormatError(
            "write a list, the least valuable model first, such as [Tesla-T4, NVIDIA-L4]."
        )
    for index, name in enumerate(names := _names(value)):
        if name in names[:index]:
            raise FormatError(f'"{name}" is listed twice. Keep one of them.')
        if len(words := name.split()) > 1:
            raise FormatError(
                f'"{name}" has a space in it. Write a model as its nodes\' label does, '
                f"such as {'-'.join(words)}, and put commas between models."
            )
    return names


def _gpu_resources(value: object) -> tuple[str, ...]:
    for name in (names := _names(value)):
        if "/" not in name:
            raise FormatError(f'"{name}" is not a device\'s resource name. Write vendor.com/gpu.')
    return names


def _device_classes(value: object) -> object:
    resources = convert(value, dict[str, str])
    _gpu_resources(list(resources.values()))
    return tuple(resources.items())


def _allowed_kinds(value: object) -> frozenset[str]:
    for name in (names := _names(value)):
        if "/" not in name:
            raise FormatError(f'"{name}" has no API version. Write kubeflow.org/v1/PyTorchJob.')
    return WORKLOAD_KINDS.union(names)


def _tolerations(value: object) -> object:
    by_model = convert(value, dict[str, list[_Toleration]])
    return {model: tuple(one.read() for one in found) for model, found in by_model.items()}


def _runtime_class_name(value: object) -> str:
    if (name := convert(value, str)) and not _OBJECT_NAME.fullmatch(name):
        raise FormatError(f'"{name}" cannot be the name of a RuntimeClass. Write one like nvidia.')
    return name


def _length(value: object) -> float:
    """A bare 600 or 1800 here is seconds, and to refuse it would lift a limit that is in force."""
    return parse_duration(value, surely_seconds=300)


def _team_time_limits(value: object) -> object:
    return {team: _length(limit) for team, limit in convert(value, dict[str, Scalar]).items()}


def _namespaces(value: object) -> object:
    rules = convert(value, dict[str, _NamespaceRule])
    return {name: NamespaceRule(_names(r.teams), r.max_priority) for name, r in rules.items()}


# Each key's reader. Its field of `Settings` has the same name, in snake case.
KEYS: dict[str, Callable[[Any], object]] = {
    "backend": partial(_one_of, _BACKENDS, "back end"),
    "gpuResources": _gpu_resources,
    "deviceClasses": _device_classes,
    "tolerations": _tolerations,
    "runtimeClassName": _runtime_class_name,
    "placement": partial(_one_of, _PLACEMENTS, "placement"),
    "modelOrder": _model_order,
    "pools": _pools,
    "poolsComplete": lambda value: convert(value, bool),
    "allowedKinds": _allowed_kinds,
    "namespaces": _namespaces,
    "strictServing": lambda value: convert(value, bool),
    "dashboardNamespaces": _names,
    "dispatcherNamespaces": _names,
    "timeLimit": _length,
    "teamTimeLimits": _team_time_limits,
    "maxTotalTime": _length,
    "batchTimeLimit": _length,
    "maxBatchTimeLimit": _length,
    "fairShareHalfLife": _length,
    "trustedUserNamespaces": _names,
    "keepRoomAfter": _length,
    "unschedulableTimeout": _length,
    "machineTimeout": _length,
    "idleNodeTimeout": _length,
}


def _read(config_map: ConfigMap) -> Settings:
    """Return the settings. A key that cannot be read keeps its default, and is reported."""
    values: dict[str, Any] = {}
    faults = {}
    for key, written in config_map.data.items():
        try:
            if key not in KEYS:
                fix = suggest(key, KEYS) or f" The settings are {', '.join(KEYS)}."
                raise FormatError(f"there is no such setting.{fix}")
            value = yaml_text.load(written) if isinstance(written, str) else written
            if value is not None:
                values[re.sub("([A-Z])", r"_\1", key).lower()] = KEYS[key](value)
        except ValueError as error:
            faults[key] = f"ConfigMap {config_map.metadata.key}: data.{key}: {error}"
    # A mistake in either of these keys must not loosen a rule, so use the stricter value.
    if "strictServing" in faults:
        values["strict_serving"] = True
    if "pools" in faults:
        values["pools_complete"] = False
    if HUB_NAMESPACES in (meta := config_map.metadata).annotations:
        values["hub_namespaces"] = _names(meta.annotation(HUB_NAMESPACES))
        values["strict_namespaces"] = True
    return Settings(**values, faults=faults)


SETTINGS = Kind(CONFIG_MAPS, ConfigMap, _read, name=NAME)
