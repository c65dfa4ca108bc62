"""What a hub finds when it reads Prometheus, kept in a ConfigMap for `gpu-spawner doctor`.

Only the hub knows its own settings, and only it can tell whether it reaches that address.
"""

import time
from collections.abc import Iterable

import msgspec

from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.kind import Json
from gpu_spawner.kube.client import Client
from gpu_spawner.telemetry.reader import Reader

NAME = "gpu-spawner-use"
RENEWED_EVERY = 300
_LASTS = 3 * RENEWED_EVERY
_MOST_NAMES = 5


class Report(msgspec.Struct, frozen=True):
    source: str  # which Prometheus
    problem: str  # why it cannot be read
    unknown: int  # how many running GPU pods have no current samples
    examples: tuple[str, ...]  # the first few of those

    @classmethod
    def of(cls, reader: Reader, unknown: Iterable[str]) -> "Report":
        pods = [] if reader.problem else sorted(unknown)
        return cls(reader.prometheus.title, reader.problem, len(pods), tuple(pods[:_MOST_NAMES]))


class _Entry(msgspec.Struct):
    at: float
    report: Report


async def publish(client: Client, namespace: str, hub: str, report: Report) -> None:
    """Hubs that share a namespace each have their own key."""
    data = {hub: msgspec.json.encode(_Entry(time.time(), report)).decode()}
    if found := await client.get(CONFIG_MAPS, namespace, NAME):
        await client.replace(CONFIG_MAPS, found | {"data": found.get("data", {}) | data})
    else:
        meta = {"name": NAME, "namespace": namespace}
        await client.create(CONFIG_MAPS, {"metadata": meta, "data": data})


async def published(client: Client, namespace: str) -> list[Report]:
    """The reports of the hubs that still renew theirs."""
    found: Json = await client.get(CONFIG_MAPS, namespace, NAME) or {}
    entries = filter(None, map(_entry, found.get("data", {}).values()))
    return [entry.report for entry in entries if time.time() - entry.at < _LASTS]


def _entry(text: str) -> _Entry | None:
    try:
        return msgspec.json.decode(text, type=_Entry)
    except msgspec.DecodeError:
        return None
