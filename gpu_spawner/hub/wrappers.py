"""A server's AppWrapper: what it is called, what is in it, and whose it is."""

import re
from hashlib import sha256
from typing import TYPE_CHECKING

from gpu_spawner.core.settings import Settings
from gpu_spawner.formats.gpu_pod import containers, gpus_of
from gpu_spawner.formats.kind import Json
from gpu_spawner.queue import Queue, Request
from gpu_spawner.queue.backends.base import Ticket
from gpu_spawner.queue.overview import SERVER, USER

if TYPE_CHECKING:
    from gpu_spawner.hub.spawner import GPUSpawner

HUB_LABEL = "gpu-spawner/hub"
# Tells this hub's wrappers from another's. It is filled in once, when the hub starts.
HUB_LABELS: dict[str, str] = {}

# Kueue appends to the name, and the result must be a DNS label.
_MAX_NAME = 61


def name_for(pod_name: str) -> str:
    if len(pod_name) <= _MAX_NAME and "." not in pod_name:
        return pod_name
    readable = re.sub(r"[^a-z0-9]+", "-", pod_name)[: _MAX_NAME - 17].rstrip("-")
    return f"{readable}-{sha256(pod_name.encode()).hexdigest()[:16]}"


def request(spawner: "GPUSpawner", pod: Json, team: str, settings: Settings) -> Request:
    labels = pod["metadata"].get("labels") or {}
    has_gpus = any(gpus_of(container, settings) for container in containers(pod["spec"]))
    return Request(
        name=name_for(spawner.pod_name),
        namespace=spawner.namespace,
        objects=[pod],
        team=team,
        priority=spawner.queue_priority,
        time_limit=settings.time_limit_for(team) if has_gpus else None,
        # A new pod would have a new address, and the proxy would keep the old route.
        requeue=False,
        attended=True,
        labels=HUB_LABELS | {key: labels[key] for key in (USER, SERVER) if key in labels},
        annotations={USER: spawner.user.name, SERVER: spawner.name},
    )


def find(spawner: "GPUSpawner", queue: Queue) -> Ticket | None:
    return queue.find(name_for(spawner.pod_name), spawner.namespace)


def of_this_hub(queue: Queue) -> list[Ticket]:
    ours = HUB_LABELS.get(HUB_LABEL)
    return [one for one in queue.tickets() if one.meta.label(HUB_LABEL) == ours]


def owner_of(ticket: Ticket) -> tuple[str, str]:
    """The user's name and the server's."""
    return ticket.meta.annotation(USER), ticket.meta.annotation(SERVER)
