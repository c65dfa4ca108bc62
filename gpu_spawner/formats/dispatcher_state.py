"""The ConfigMaps that a dispatcher writes: the line, fair share's sums and node templates."""

import base64
import gzip
import io
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Annotated

import msgspec

from gpu_spawner.core.messages.places import Place
from gpu_spawner.core.model.cluster import Learned
from gpu_spawner.core.model.constraints import Taint
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.quota.owner import OwnerKey, RecentUse, Use
from gpu_spawner.formats import kind
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, ConfigMap
from gpu_spawner.formats.kind import FormatError, Json, Kind

# WAS The ConfigMap in which a dispatcher publishes its line.
LINE_NAME = "gpu-spawner-line"
_HOLDER = "holder"
_PLACES = "places.json.gz"
_MAX_LINE_BYTES = 900_000  # a ConfigMap holds 1 MiB
_MAX_UNPACKED = 32_000_000


@dataclass(frozen=True)
class PublishedLine:
    namespace: str
    holder: str  # of the Lease, when this was written
    encoded: str = field(repr=False)

    @cached_property
    def places(self) -> dict[str, Place] | None:
        """None if it cannot be read. Only the line of a trusted dispatcher is ever unpacked."""
        try:
            with gzip.open(io.BytesIO(base64.b64decode(self.encoded))) as packed:
                # A longer one is cut short, and so fails to decode.
                return msgspec.json.decode(packed.read(_MAX_UNPACKED), type=dict[str, Place])
        except (ValueError, OSError, EOFError, zlib.error, msgspec.DecodeError):
            return None


class _Line(ConfigMap):
    binary_data: dict[str, str] = {}


def _read_line(found: _Line) -> PublishedLine:
    holder, encoded = str(found.data.get(_HOLDER, "")), found.binary_data.get(_PLACES, "")
    return PublishedLine(found.metadata.namespace, holder, encoded)


def empty_line_manifest(namespace: str) -> Json:
    return {"metadata": {"name": LINE_NAME, "namespace": namespace}}


def line_manifest(namespace: str, holder: str, places: Mapping[str, Place]) -> Json:
    """A line that is too long for a ConfigMap, or for its readers, loses its far end."""
    while True:
        plain = msgspec.json.encode(places)
        packed = gzip.compress(plain, 3, mtime=0)
        if len(packed) <= _MAX_LINE_BYTES and len(plain) <= _MAX_UNPACKED:
            break
        places = dict(islice(places.items(), len(places) * 3 // 4))
    return empty_line_manifest(namespace) | {
        "data": {_HOLDER: holder},
        "binaryData": {_PLACES: base64.b64encode(packed).decode()},
    }


LINES = Kind(CONFIG_MAPS, _Line, _read_line, name=LINE_NAME, narrows=True, optional=True)


# WAS The ConfigMap in which the dispatcher keeps fair share's sums.
RECENT_USE_NAME = "gpu-spawner-use"
_RECENT_USE_KEY = "use.json"
_MAX_RECENT_USE_BYTES = 900_000  # a ConfigMap holds 1 MiB

_Amount = Annotated[float, msgspec.Meta(ge=0)]


class _Sum(msgspec.Struct, rename="camel", omit_defaults=True):
    team: str = ""
    namespace: str = ""
    user: str = ""
    gpu_seconds: _Amount = 0
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    overdue_gpus: int = 0
    relieved_at: _Amount = 0


class _StoredRecentUse(msgspec.Struct, rename="camel"):
    at: _Amount = 0
    half_life: Annotated[float, msgspec.Meta(gt=0)] = 1
    sums: list[_Sum] = []


def _read_recent_use(config_map: ConfigMap) -> RecentUse:
    try:
        stored = kind.decode_json(str(config_map.data.get(_RECENT_USE_KEY, "{}")), _StoredRecentUse)
    except msgspec.DecodeError as error:
        raise FormatError(f"data.{_RECENT_USE_KEY}: {error}. Delete it to count afresh.") from None
    by_owner = {
        OwnerKey(one.team, one.namespace, one.user): Use(
            one.gpu_seconds, one.gpus, one.overdue_gpus, one.relieved_at
        )
        for one in stored.sums
    }
    return RecentUse(stored.at, stored.half_life, by_owner)


def recent_use_manifest(namespace: str, record: RecentUse) -> Json:
    """A record that is too large for a ConfigMap loses its smallest sums of those who hold none."""
    sums = [_Sum(**who._asdict(), **use._asdict()) for who, use in record.by_owner.items()]
    sums.sort(key=lambda one: (bool(one.gpus), one.gpu_seconds), reverse=True)
    while (
        len(text := msgspec.json.encode(_StoredRecentUse(record.at, record.half_life, sums)))
        > _MAX_RECENT_USE_BYTES
    ):
        del sums[len(sums) * 3 // 4 :]
    return {
        "metadata": {"name": RECENT_USE_NAME, "namespace": namespace},
        "data": {_RECENT_USE_KEY: text.decode()},
    }


RECENT_USE = Kind(CONFIG_MAPS, ConfigMap, _read_recent_use, name=RECENT_USE_NAME, optional=True)


# WAS The ConfigMap in which the dispatcher remembers what each pool's nodes were like.
LEARNED_NAME = "gpu-spawner-pools"
_LEARNED_KEY = "learned.json"


@dataclass(frozen=True, slots=True)
class _StoredLearned:
    shape: dict[str, int]
    room: dict[str, int]
    labels: dict[str, str]
    taints: tuple[Taint, ...]


def _read_learned(config_map: ConfigMap) -> dict[str, Learned]:
    try:
        stored = kind.decode_json(
            str(config_map.data.get(_LEARNED_KEY, "{}")), dict[str, _StoredLearned]
        )
    except msgspec.DecodeError as error:
        raise FormatError(
            f"data.{_LEARNED_KEY}: {error}. Delete it, and it is learned again."
        ) from None
    return {
        key: Learned(Resources(one.shape), Resources(one.room), one.labels, one.taints)
        for key, one in stored.items()
    }


def learned_manifest(namespace: str, learned: Mapping[str, Learned]) -> Json:
    data = {_LEARNED_KEY: msgspec.json.encode(learned, order="sorted").decode()}
    return {"metadata": {"name": LEARNED_NAME, "namespace": namespace}, "data": data}


LEARNED = Kind(CONFIG_MAPS, ConfigMap, _read_learned, name=LEARNED_NAME)
