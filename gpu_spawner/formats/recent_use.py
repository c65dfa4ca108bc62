"""The ConfigMap in which the dispatcher keeps fair share's sums."""

from typing import Annotated

import msgspec

from gpu_spawner.core.model.recent_use import Consumer, RecentUse, Use
from gpu_spawner.formats import json_text
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, ConfigMap
from gpu_spawner.formats.kind import FormatError, Json, Kind

NAME = "gpu-spawner-use"
_KEY = "use.json"
_MAX_BYTES = 900_000  # a ConfigMap holds 1 MiB

_Amount = Annotated[float, msgspec.Meta(ge=0)]


class _Sum(msgspec.Struct, rename="camel", omit_defaults=True):
    team: str = ""
    namespace: str = ""
    user: str = ""
    gpu_seconds: _Amount = 0
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    overdue_gpus: int = 0
    relieved_at: _Amount = 0


class _Stored(msgspec.Struct, rename="camel"):
    at: _Amount = 0
    half_life: Annotated[float, msgspec.Meta(gt=0)] = 1
    sums: list[_Sum] = []


def _read(config_map: ConfigMap) -> RecentUse:
    try:
        stored = json_text.decode(str(config_map.data.get(_KEY, "{}")), _Stored)
    except msgspec.DecodeError as error:
        raise FormatError(f"data.{_KEY}: {error}. Delete it to count afresh.") from None
    by_consumer = {
        Consumer(one.team, one.namespace, one.user): Use(
            one.gpu_seconds, one.gpus, one.overdue_gpus, one.relieved_at
        )
        for one in stored.sums
    }
    return RecentUse(stored.at, stored.half_life, by_consumer)


def manifest(namespace: str, record: RecentUse) -> Json:
    """A record that is too large for a ConfigMap loses its smallest sums of those who hold none."""
    sums = [_Sum(**who._asdict(), **use._asdict()) for who, use in record.by_consumer.items()]
    sums.sort(key=lambda one: (bool(one.gpus), one.gpu_seconds), reverse=True)
    while len(text := msgspec.json.encode(_Stored(record.at, record.half_life, sums))) > _MAX_BYTES:
        del sums[len(sums) * 3 // 4 :]
    return {"metadata": {"name": NAME, "namespace": namespace}, "data": {_KEY: text.decode()}}


RECENT_USE = Kind(CONFIG_MAPS, ConfigMap, _read, name=NAME, optional=True)
