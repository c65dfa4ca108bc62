"""The hub's one view of the cluster, shared by all its spawners."""

import asyncio
import logging
from contextlib import suppress
from functools import cache

from kubernetes_asyncio.client import Configuration

from gpu_spawner.kube import credentials
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue import Queue

# Seconds to wait for the first read of the cluster. After that, spawns go on with capacity unknown.
_FIRST_READ = 5


async def shared_queue() -> Queue:
    return await asyncio.shield(_connection(asyncio.get_running_loop()))


@cache
def _connection(loop: asyncio.AbstractEventLoop) -> asyncio.Future[Queue]:
    ready: asyncio.Future[Queue] = loop.create_future()
    _held.add(loop.create_task(_hold(ready)))
    return ready


# asyncio keeps only a weak reference to a task.
_held: set[asyncio.Task[None]] = set()


async def _hold(ready: asyncio.Future[Queue]) -> None:
    """Keep the caches running until the hub cancels its tasks."""
    logging.getLogger("gpu_spawner").parent = logging.getLogger("JupyterHub")
    # KubeSpawner has loaded the credentials and applied its k8s_api_* settings to them.
    client = Client(Configuration.get_default_copy(), credentials.own_namespace())
    # Somebody is looking at a page, so a hung API server must not hold a request up for long.
    client = client.with_patience(False)
    async with client, Cluster(client) as cluster:
        queue = Queue(cluster)
        await cluster.answered(_FIRST_READ)
        with suppress(ApiError, TimeoutError):
            await asyncio.wait_for(queue.selection.refresh(), _FIRST_READ)
        ready.set_result(queue)
        await asyncio.Event().wait()
