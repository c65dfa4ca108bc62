"""A server's AppWrapper: what it is called, what is in it, and its end."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

from jupyterhub.utils import exponential_backoff

from gpu_spawner.core.lifecycle import Cause
from gpu_spawner.core.workload import Phase
from gpu_spawner.formats.config_map import SECRETS
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.wrapper import WRAPPERS
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.secret import secret_name
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import Queue, QueueError, Request

if TYPE_CHECKING:
    from gpu_spawner.hub.spawner import GPUSpawner

# Kueue appends to the name, and the result must be a DNS label.
_MAX_NAME = 61
_COPIED = ("hub.jupyter.org/username", "hub.jupyter.org/servername")
_WORTH_TELLING = (Cause.RECLAIMED, Cause.TIME_LIMIT, Cause.ITEM_DELETED, Cause.ITEM_FAILED)


def name_for(pod_name: str) -> str:
    if len(pod_name) <= _MAX_NAME and "." not in pod_name:
        return pod_name
    readable = re.sub(r"[^a-z0-9]+", "-", pod_name)[: _MAX_NAME - 17].rstrip("-")
    return f"{readable}-{sha256(pod_name.encode()).hexdigest()[:16]}"


def request(spawner: "GPUSpawner", pod: Json, team: str) -> Request:
    meta = pod["metadata"]
    labels, annotations = (meta.get(field) or {} for field in ("labels", "annotations"))
    return Request(
        name=name_for(spawner.pod_name),
        namespace=spawner.namespace,
        objects=[pod],
        team=team,
        priority=spawner.queue_priority,
        # A new pod would have a new address, and the proxy would keep the old route.
        requeue=False,
        attended=True,
        labels={key: labels[key] for key in _COPIED if key in labels},
        annotations={key: annotations[key] for key in _COPIED if key in annotations},
    )


async def poll(spawner: "GPUSpawner", poll_pod: Callable[[], Awaitable[int | None]]) -> int | None:
    # The hub skips stop() for a server that polls as stopped, so a queued one must poll as running.
    if spawner.launch and spawner.launch.unfinished:
        return None
    status = await poll_pod()
    if status is not None:
        wrapper = (await shared_queue()).find(name_for(spawner.pod_name), spawner.namespace)
        # One that still waits is from before a restart of the hub, and keeps its user's place.
        if wrapper and wrapper.workload.phase is not Phase.WAITING:
            await remove(spawner)
    return status


async def remove(spawner: "GPUSpawner") -> None:
    queue, name = await shared_queue(), name_for(spawner.pod_name)
    wrapper = queue.find(name, spawner.namespace)
    unsure = queue.forecast.has_queue and queue.cluster.trouble(WRAPPERS)
    if wrapper and wrapper.status.reason in _WORTH_TELLING:
        spawner.last_ending = f"Your last server was stopped. {wrapper.status.notice}"
    if wrapper or unsure or (spawner.launch and spawner.launch.unfinished):
        # The hub forgets the server whether or not this succeeds, so it outlasts a short outage.
        await exponential_backoff(
            partial(_delete, queue, name, spawner.namespace),
            f"Could not delete AppWrapper {spawner.namespace}/{name}",
            timeout=spawner.k8s_api_request_retry_timeout,
        )


async def _delete(queue: Queue, name: str, namespace: str) -> bool:
    try:
        await queue.cancel(name, namespace)
        await queue.cluster.client.delete(SECRETS, namespace, secret_name(name))
    except (ApiError, QueueError):
        return False
    return True
