"""What each hub tells `gpu-spawner doctor`, kept in a ConfigMap.

Only the hub knows its own settings, and only it can tell whether it reaches its Prometheus.
A report that is still being renewed also shows that the hub runs our spawner.
"""

import time
from contextlib import suppress

import msgspec

from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import Client

NAME = "gpu-spawner-hub-reports"
RENEWED_EVERY = 25
_LASTS = 120


class UseReport(msgspec.Struct, frozen=True):
    source: str  # which Prometheus, if any
    problem: str  # why it cannot be read
    unknown: int  # how many running GPU pods are not measured
    examples: tuple[str, ...]  # the first few of those
    measured: int = 0  # how many are
    reasons: tuple[str, ...] = ()  # why the servers' own reports are no measure of the others
    queries: dict[str, str] = {}  # its `prometheus_queries`


class HubReport(msgspec.Struct, frozen=True):
    use: UseReport | None = None
    ignored: tuple[str, ...] = ()  # the traits that are set, and do nothing under its back end
    history: str = ""  # why it cannot save its runs
    lacks: tuple[str, ...] = ()  # the rights that its admins' controls and reservations need
    serves: str = ""  # the namespace of its servers, or their pattern
    pod: str = ""  # the key of the pod that it runs in, if any
    gaps: str = ""  # which runs its history has lost lately
    requests: tuple[str, ...] = ()  # the resources that its config has servers request


class Entry(msgspec.Struct):
    at: float
    report: HubReport

    @property
    def is_recent(self) -> bool:
        return time.time() - self.at < _LASTS


async def publish(client: Client, namespace: str, hub: str, report: HubReport) -> None:
    """Write a hub's report. Hubs that share a namespace each have a key in the ConfigMap."""
    entry = msgspec.json.encode(Entry(time.time(), report)).decode()
    await config_map.write_key(client, namespace, NAME, hub, entry)


async def published(client: Client, namespace: str) -> list[Entry]:
    """Return each hub's entry, leaving out any that cannot be read."""
    found, entries = await client.get(CONFIG_MAPS, namespace, NAME) or {}, []
    for text in found.get("data", {}).values():
        with suppress(msgspec.DecodeError):
            entries.append(msgspec.json.decode(text, type=Entry))
    return entries
