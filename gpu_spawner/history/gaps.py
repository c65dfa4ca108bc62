"""Noticing which runs the history lacks, and saying so to anybody who reads a report.

A history that has been deleted cannot say so itself, and neither can one on a full disk. So the hub
keeps a receipt apart from it, twice: in a file, which the commands read, and in a ConfigMap, which
outlasts the hub's pod and its disk.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
from sqlalchemy import Connection, select

from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.history import store
from gpu_spawner.history.report import STILL_WATCHED, Period, iso
from gpu_spawner.history.schema import Cause, Gap, runs
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import ApiError, Client, retry_through_outage

RECEIPT_FILE = "gpu-history-receipt.json"
CONFIG_MAP = "gpu-spawner-history"
_FILE_SIZE = 4096


_MOST_NAMED = 5
_SENTENCES: dict[str, str] = {
    Cause.LOST: (
        "Runs from {since} to {until} are missing, because the history was deleted, emptied or "
        "replaced."
    ),
    Cause.DROPPED: (
        "Runs from {since} to {until} may be missing, because the hub restarted before it could "
        "save them."
    ),
    Cause.UNSAVED: "Runs since {since} are missing, because the hub has not saved them yet.",
    Cause.UNIMPORTED: "Earlier runs are missing, because their file has not been brought in yet.",
}


class Receipt(msgspec.Struct, frozen=True):
    """The hub's note of what its history should hold. A time is 0 where there is none."""

    written: float = 0
    history: str = ""  # its title
    first: float = 0  # the earliest moment that the history accounts for
    latest: float = 0  # and the latest
    unsaved_since: float = 0  # the earliest observation that the history would not take
    spooled: bool = False  # whether all such observations are in the spool
    dropped: Gap | None = None  # what an earlier process left unsaved, until the history is told
    unimported: bool = False  # whether a file is still to be brought in


def read_receipt(directory: Path) -> Receipt:
    try:
        return _decode((directory / RECEIPT_FILE).read_bytes())
    except OSError:
        return Receipt()


def write_receipt(directory: Path, receipt: Receipt) -> None:
    """Overwrite the file in place and at the same size, which a full disk still allows."""
    with suppress(OSError):
        descriptor = os.open(directory / RECEIPT_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            file.write(msgspec.json.encode(receipt).ljust(_FILE_SIZE))


@dataclass(frozen=True, slots=True)
class ReceiptInCluster:
    """One hub's key in the ConfigMap. A hub that may not use ConfigMaps has only the file."""

    client: Client
    namespace: str
    hub: str

    async def read(self) -> Receipt:
        """Return the receipt, waiting out any outage: a write before this would hide a loss."""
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


@dataclass(frozen=True, slots=True)
class Coverage:
    """How far a history reaches, and the gaps that it has on record."""

    last_seen: float
    gaps: list[Gap]

    @classmethod
    def read(cls, connection: Connection) -> Self:
        return cls(store.last_seen(connection), store.gaps_in(connection))

    @property
    def latest(self) -> float:
        """The latest moment that it accounts for. Only erasing and pruning make that fall."""
        return max([self.last_seen, *(gap.until for gap in self.gaps)])

    def first(self, connection: Connection) -> float:
        """Return the earliest moment that it accounts for. No index makes this quick."""
        times = [store.first_submitted(connection), *(gap.since for gap in self.gaps)]
        return min(filter(None, times), default=0)

    def loss(self, receipt: Receipt) -> Gap | None:
        """Return what the history held when the receipt was written, and no longer accounts for."""
        if self.latest >= receipt.latest:
            return None
        return Gap(Cause.LOST, self.last_seen or receipt.first, receipt.latest)


def caveat(connection: Connection, period: Period, receipt: Receipt) -> str:
    """Return the sentences that say what a report on this period lacks, if anything.

    `receipt` must be from before the transaction began, or it could be ahead of the history.
    """
    held = Coverage.read(connection)
    found = [*held.gaps, held.loss(receipt), receipt.dropped]
    # A hub that records notes its open runs again and again, so silence shows without a receipt.
    has_open = connection.scalar(select(runs.c.id).where(runs.c.ended.is_(None)).limit(1))
    is_silent = has_open and held.last_seen < period.now - STILL_WATCHED
    if since := receipt.unsaved_since or (held.last_seen if is_silent else 0):
        found.append(Gap(Cause.UNSAVED, since, period.now))
    if receipt.unimported:
        found.append(Gap(Cause.UNIMPORTED, 0, period.now))
    return describe(g for g in found if g and g.since < period.until and g.until >= period.since)


def describe(found: Iterable[Gap]) -> str:
    latest_first = sorted(set(found), key=lambda gap: (-gap.until, gap.since))
    sentences = [
        _SENTENCES[gap.cause].format(since=iso(gap.since), until=iso(gap.until))
        for gap in latest_first[:_MOST_NAMED]
    ]
    if len(latest_first) > _MOST_NAMED:
        sentences.append("There are earlier gaps too.")
    return " ".join(sentences)
