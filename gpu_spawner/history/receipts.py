"""The hub's own note of what its history should hold, by which a loss is noticed.

A history that has been deleted cannot say so itself, and neither can one on a full disk. So the
receipt is kept apart from it, twice: in a file, which the commands read, and in a ConfigMap, which
outlasts the hub's pod and its disk.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.history.schema import Gap
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import ApiError, Client, retry_through_outage

FILE_NAME = "gpu-history-receipt.json"
CONFIG_MAP = "gpu-spawner-history"
_FILE_SIZE = 4096


class Receipt(msgspec.Struct, frozen=True):
    """A time is 0 where there is nothing of its kind."""

    written: float = 0
    history: str = ""  # its title
    first: float = 0  # the earliest moment that the history accounts for
    latest: float = 0  # and the latest
    erased: float = 0  # when a user was last erased
    unsaved_since: float = 0  # the earliest sighting that the history would not take
    spooled: bool = False  # whether all such sightings are in the spool
    dropped: Gap | None = None  # what an earlier process left unsaved, until the history is told
    unimported: bool = False  # whether a file is still to be brought in


def read(directory: Path) -> Receipt:
    try:
        return _decode((directory / FILE_NAME).read_bytes())
    except OSError:
        return Receipt()


def write(directory: Path, receipt: Receipt) -> None:
    """The file keeps its size and is overwritten in place, which a full disk still allows."""
    with suppress(OSError):
        descriptor = os.open(directory / FILE_NAME, os.O_WRONLY | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.write(msgspec.json.encode(receipt).ljust(_FILE_SIZE))


@dataclass(frozen=True, slots=True)
class InCluster:
    """One hub's key in the ConfigMap. A hub that may not use ConfigMaps has only the file."""

    client: Client
    namespace: str
    hub: str

    async def read(self) -> Receipt:
        """This waits out an outage, since a write to the history first would hide a loss."""
        try:
            get = retry_through_outage(self.client.get)
            found = await get(CONFIG_MAPS, self.namespace, CONFIG_MAP) or {}
        except ApiError:
            return Receipt()
        return _decode(found.get("data", {}).get(self.hub, ""))

    async def write(self, receipt: Receipt) -> None:
        text = msgspec.json.encode(receipt).decode()
        await config_map.write_key(self.client, self.namespace, CONFIG_MAP, self.hub, text)


def _decode(text: bytes | str) -> Receipt:
    try:
        return msgspec.json.decode(text, type=Receipt)
    except ValueError:
        return Receipt()
