"""The ConfigMap in which a dispatcher publishes its line."""

import base64
import gzip
import io
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import msgspec

from gpu_spawner.core.messages.places import Place
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, ConfigMap
from gpu_spawner.formats.kind import Json, Kind

NAME = "gpu-spawner-line"
_HOLDER = "holder"
_PLACES = "places.json.gz"
_MAX_BYTES = 900_000  # a ConfigMap holds 1 MiB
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


def _read(found: _Line) -> PublishedLine:
    holder, encoded = str(found.data.get(_HOLDER, "")), found.binary_data.get(_PLACES, "")
    return PublishedLine(found.metadata.namespace, holder, encoded)


def empty_manifest(namespace: str) -> Json:
    return {"metadata": {"name": NAME, "namespace": namespace}}


def manifest(namespace: str, holder: str, places: Mapping[str, Place]) -> Json:
    """A line that is too long for a ConfigMap, or for its readers, loses its far end."""
    while True:
        plain = msgspec.json.encode(places)
        packed = gzip.compress(plain, 3, mtime=0)
        if len(packed) <= _MAX_BYTES and len(plain) <= _MAX_UNPACKED:
            break
        places = dict(islice(places.items(), len(places) * 3 // 4))
    return empty_manifest(namespace) | {
        "data": {_HOLDER: holder},
        "binaryData": {_PLACES: base64.b64encode(packed).decode()},
    }


LINES = Kind(CONFIG_MAPS, _Line, _read, name=NAME, narrows=True, optional=True)
