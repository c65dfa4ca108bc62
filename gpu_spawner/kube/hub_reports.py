"""What each hub tells `gpu-spawner doctor`, kept in a ConfigMap.

Only the hub knows its own settings, and only it can tell whether it reaches its Prometheus.
"""

import time

import msgspec

from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.kind import Json
from gpu_spawner.kube.client import Client

NAME = "gpu-spawner-hub-reports"
RENEWED_EVERY = 300
_LASTS = 3 * RENEWED_EVERY


class UseReport(msgspec.Struct, frozen=True):
    source: str  # which Prometheus
    problem: str  # why it cannot be read
    unknown: int  # how many running GPU pods have no current samples
    examples: tuple[str, ...]  # the first few of those


class HubReport(msgspec.Struct, frozen=True):
    use: UseReport | None = None
    ignored: tuple[str, ...] = ()  # the traits that are set, and do nothing under its back end
    history: str = ""  # why it cannot save its runs
    lacks: tuple[str, ...] = ()  # the rights that its admins' controls and reservations need


class _Entry(msgspec.Struct):
    at: float
    report: HubReport


async def publish(client: Client, namespace: str, hub: str, report: HubReport) -> None:
    """Hubs that share a namespace each have their own key. One with nothing to tell has none."""
    found = await client.get(CONFIG_MAPS, namespace, NAME)
    before = (found or {}).get("data", {})
    data = {key: text for key, text in before.items() if key != hub}
    if report != HubReport():
        data[hub] = msgspec.json.encode(_Entry(time.time(), report)).decode()
    if data == before:
        return
    if found:
        await client.replace(CONFIG_MAPS, found | {"data": data})
    else:
        meta = {"name": NAME, "namespace": namespace}
        await client.create(CONFIG_MAPS, {"metadata": meta, "data": data})


async def published(client: Client, namespace: str) -> list[HubReport]:
    """The reports of the hubs that still renew theirs."""
    found: Json = await client.get(CONFIG_MAPS, namespace, NAME) or {}
    entries = filter(None, map(_entry, found.get("data", {}).values()))
    return [entry.report for entry in entries if time.time() - entry.at < _LASTS]


def _entry(text: str) -> _Entry | None:
    try:
        return msgspec.json.decode(text, type=_Entry)
    except msgspec.DecodeError:
        return None
