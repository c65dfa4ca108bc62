"""The ConfigMap in which the dispatcher remembers what each pool's nodes were like."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from gpu_spawner.core.model.constraints import Taint
from gpu_spawner.core.model.pool import Learned
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.formats import json_text
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, ConfigMap
from gpu_spawner.formats.kind import FormatError, Json, Kind

NAME = "gpu-spawner-pools"
_KEY = "learned.json"


@dataclass(frozen=True, slots=True)
class _Stored:
    shape: dict[str, int]
    room: dict[str, int]
    labels: dict[str, str]
    taints: tuple[Taint, ...]


def _read(config_map: ConfigMap) -> dict[str, Learned]:
    try:
        stored = json_text.decode(str(config_map.data.get(_KEY, "{}")), dict[str, _Stored])
    except msgspec.DecodeError as error:
        raise FormatError(f"data.{_KEY}: {error}. Delete it, and it is learned again.") from None
    return {
        key: Learned(Resources(one.shape), Resources(one.room), one.labels, one.taints)
        for key, one in stored.items()
    }


def manifest(namespace: str, learned: Mapping[str, Learned]) -> Json:
    data = {_KEY: msgspec.json.encode(learned, order="sorted").decode()}
    return {"metadata": {"name": NAME, "namespace": namespace}, "data": data}


LEARNED = Kind(CONFIG_MAPS, ConfigMap, _read, name=NAME)
