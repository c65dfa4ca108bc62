"""A dispatcher's ConfigMaps: the line, fair share's sums, node templates and deleted users."""

import base64
import gzip
import io
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Annotated, TypeVar

import msgspec

from gpu_spawner.core.messages.places import Place
from gpu_spawner.core.model.cluster import Learned
from gpu_spawner.core.model.constraints import Taint
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.quota.deleted_users import DeletedUsers, Deletion
from gpu_spawner.core.quota.owner import OwnerKey, RecentUse, Use
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, ConfigMap
from gpu_spawner.formats.kind import FormatError, Json, Kind, decode_json

T = TypeVar("T")

LINE_NAME = "gpu-spawner-line"
_HOLDER, _PLACES = "holder", "places.json.gz"
RECENT_USE_NAME, _USE = "gpu-spawner-use", "use.json"
LEARNED_NAME, _LEARNED = "gpu-spawner-pools", "learned.json"
_DELETED = "users.json"
_MAX_BYTES = 900_000  # a ConfigMap holds 1 MiB
_MAX_UNPACKED = 32_000_000


@dataclass(frozen=True)
class PublishedLine:
    namespace: str
    holder: str  # of the Lease, when this was written
    encoded: str = field(repr=False)

    @cached_property
    def places(self) -> dict[str, Place] | None:
        """Each place, or None if unreadable. Only a trusted dispatcher's line is ever unpacked."""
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
    return _manifest(namespace, LINE_NAME)


def line_manifest(namespace: str, holder: str, places: Mapping[str, Place]) -> Json:
    """Return the line's ConfigMap. A line too long for that, or for readers, loses its far end."""
    while True:
        plain = msgspec.json.encode(places)
        packed = gzip.compress(plain, 3, mtime=0)
        if len(packed) <= _MAX_BYTES and len(plain) <= _MAX_UNPACKED:
            break
        places = dict(islice(places.items(), len(places) * 3 // 4))
    encoded = base64.b64encode(packed).decode()
    return _manifest(namespace, LINE_NAME, data={_HOLDER: holder}, binaryData={_PLACES: encoded})


LINES = Kind(CONFIG_MAPS, _Line, _read_line, name=LINE_NAME, narrows=True, optional=True)


_Amount = Annotated[float, msgspec.Meta(ge=0)]


class _Sum(msgspec.Struct, rename="camel", omit_defaults=True):
    team: str = ""
    namespace: str = ""
    user: str = ""
    gpu_seconds: _Amount = 0
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    overdue_gpus: int = 0
    relieved_at: _Amount = 0


class _StoredUse(msgspec.Struct, rename="camel"):
    at: _Amount = 0
    half_life: Annotated[float, msgspec.Meta(gt=0)] = 1
    sums: list[_Sum] = []


def _read_recent_use(config_map: ConfigMap) -> RecentUse:
    stored = _decode(config_map, _USE, _StoredUse, "Delete it to count afresh.")
    by_owner = {
        OwnerKey(one.team, one.namespace, one.user): Use(
            one.gpu_seconds, one.gpus, one.overdue_gpus, one.relieved_at
        )
        for one in stored.sums
    }
    return RecentUse(stored.at, stored.half_life, by_owner)


def recent_use_manifest(namespace: str, record: RecentUse) -> Json:
    """Return fair share's ConfigMap. If too large, it loses the least sums of idle owners."""
    sums = [_Sum(**who._asdict(), **use._asdict()) for who, use in record.by_owner.items()]
    sums.sort(key=lambda one: (bool(one.gpus), one.gpu_seconds), reverse=True)
    stored = _StoredUse(record.at, record.half_life, sums)
    while len(text := msgspec.json.encode(stored)) > _MAX_BYTES:
        del sums[len(sums) * 3 // 4 :]
    return _manifest(namespace, RECENT_USE_NAME, data={_USE: text.decode()})


RECENT_USE = Kind(CONFIG_MAPS, ConfigMap, _read_recent_use, name=RECENT_USE_NAME, optional=True)


@dataclass(frozen=True, slots=True)
class _StoredLearned:
    """What the nodes of one pool were like."""

    shape: dict[str, int]
    room: dict[str, int]
    labels: dict[str, str]
    taints: tuple[Taint, ...]


def _read_learned(config_map: ConfigMap) -> dict[str, Learned]:
    fix = "Delete it, and it is learned again."
    stored = _decode(config_map, _LEARNED, dict[str, _StoredLearned], fix)
    return {
        key: Learned(Resources(one.shape), Resources(one.room), one.labels, one.taints)
        for key, one in stored.items()
    }


def learned_manifest(namespace: str, learned: Mapping[str, Learned]) -> Json:
    text = msgspec.json.encode(learned, order="sorted").decode()
    return _manifest(namespace, LEARNED_NAME, data={_LEARNED: text})


LEARNED = Kind(CONFIG_MAPS, ConfigMap, _read_learned, name=LEARNED_NAME)


def read_deletions(data: Mapping[str, object]) -> dict[str, Deletion]:
    """Return the users whom hubs have deleted. What cannot be read ends nobody's work."""
    try:
        return decode_json(str(data.get(_DELETED, "{}")), dict[str, Deletion])
    except msgspec.DecodeError:
        return {}


def write_deletions(deletions: Mapping[str, Deletion]) -> Json:
    return {_DELETED: msgspec.json.encode(deletions, order="sorted").decode()}


DELETED_USERS = Kind(
    CONFIG_MAPS,
    ConfigMap,
    lambda config_map: DeletedUsers(read_deletions(config_map.data)),
    name="gpu-spawner-deleted-users",
    optional=True,
)


def _decode(config_map: ConfigMap, key: str, into: type[T], fix: str) -> T:
    try:
        return decode_json(str(config_map.data.get(key, "{}")), into)
    except msgspec.DecodeError as error:
        raise FormatError(f"data.{key}: {error}. {fix}") from None


def _manifest(namespace: str, name: str, **contents: Json) -> Json:
    return {"metadata": {"name": name, "namespace": namespace}, **contents}
