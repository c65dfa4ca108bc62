"""The `gpu-spawner` ConfigMap: one key a setting, each value in YAML."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core.quota import suggest
from gpu_spawner.core.settings import WORKLOAD_KINDS, NamespaceRule, Settings
from gpu_spawner.formats import yaml_text
from gpu_spawner.formats.config_map import CONFIG_MAPS, ConfigMap
from gpu_spawner.formats.duration import parse_duration
from gpu_spawner.formats.kind import Fields, FormatError, Kind, Scalar, convert, text
from gpu_spawner.formats.pod_spec import Toleration

NAME = "gpu-spawner"


class _Toleration(Toleration, forbid_unknown_fields=True):
    pass


class _NamespaceRule(Fields, forbid_unknown_fields=True):
    teams: list[Scalar] | str = []
    max_priority: int | None = None


def _names(value: object) -> tuple[str, ...]:
    names = convert(value, list[Scalar]) if isinstance(value, list) else str(value).split(",")
    return tuple(text(name).strip() for name in names if text(name).strip())


def _gpu_resources(value: object) -> tuple[str, ...]:
    for name in (names := _names(value)):
        if "/" not in name:
            raise FormatError(f'"{name}" is not a device\'s resource name. Write vendor.com/gpu.')
    return names


def _allowed_kinds(value: object) -> frozenset[str]:
    for name in (names := _names(value)):
        if "/" not in name:
            raise FormatError(f'"{name}" has no API version. Write kubeflow.org/v1/PyTorchJob.')
    return WORKLOAD_KINDS.union(names)


def _tolerations(value: object) -> object:
    by_model = convert(value, dict[str, list[_Toleration]])
    return {model: tuple(one.read() for one in found) for model, found in by_model.items()}


def _namespaces(value: object) -> object:
    rules = convert(value, dict[str, _NamespaceRule])
    return {name: NamespaceRule(_names(r.teams), r.max_priority) for name, r in rules.items()}


@dataclass(frozen=True, slots=True)
class _Key:
    field: str
    read: Callable[[Any], object]


KEYS = {
    "gpuResources": _Key("gpu_resources", _gpu_resources),
    "tolerations": _Key("tolerations", _tolerations),
    "poolsComplete": _Key("pools_complete", lambda value: convert(value, bool)),
    "allowedKinds": _Key("allowed_kinds", _allowed_kinds),
    "namespaces": _Key("namespaces", _namespaces),
    "keepRoomAfter": _Key("keep_room_after", parse_duration),
    "unschedulableTimeout": _Key("unschedulable_timeout", parse_duration),
    "machineTimeout": _Key("machine_timeout", parse_duration),
}


def _read(config_map: ConfigMap) -> Settings:
    """A key that cannot be read keeps its default and is reported. The others still apply."""
    values: dict[str, Any] = {}
    faults = {}
    for key, written in config_map.data.items():
        try:
            if key not in KEYS:
                fix = suggest(key, KEYS) or f" The settings are {', '.join(KEYS)}."
                raise FormatError(f"there is no such setting.{fix}")
            value = yaml_text.load(written) if isinstance(written, str) else written
            if value is not None:
                values[KEYS[key].field] = KEYS[key].read(value)
        except ValueError as error:
            faults[key] = f"ConfigMap {config_map.metadata.key}: data.{key}: {error}"
    return Settings(**values, faults=faults)


SETTINGS = Kind(CONFIG_MAPS, ConfigMap, _read)
