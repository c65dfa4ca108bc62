"""Stopping a server and starting it again with other options."""

import asyncio
from contextlib import suppress
from typing import Any

from tornado.web import HTTPError

from gpu_spawner.core.messages import running
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.lifecycle.account_records import Declined
from gpu_spawner.hub.templating import page_url
from gpu_spawner.hub.upstream import spawn_request
from gpu_spawner.kube.cluster import next_change

# How long to wait for a refusal. A later one is shown on the progress page.
_REFUSED_WITHIN = 1


async def restart(handler: Any, spawner: SpawnerBase, options: Json, gpus: bool = True) -> str:
    """Start the server with these options, once what runs now has gone.

    Without `gpus` it has none, whatever its options or profile say. The user's remembered choice
    stays as it is. Returns the address of the progress page, and raises `Declined` if the start
    is refused. The new start has a new Spawner object.
    """
    await _stop(handler, spawner)
    return await start(handler, spawner, options, gpus)


async def start(handler: Any, spawner: SpawnerBase, options: Json, gpus: bool = True) -> str:
    """The second half of `restart`, for a server that is not active."""
    starting = asyncio.create_task(spawn_request.start(handler, spawner, options, gpus))
    # The hub has logged a failure already, and asyncio would log one that nobody has read.
    starting.add_done_callback(lambda task: task.cancelled() or task.exception())
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(starting), _REFUSED_WITHIN)
    except HTTPError as error:
        why = (error.log_message or "") % error.args
        raise Declined(running.not_restarted(why)) from None
    return page_url(spawner, "spawn-pending")


async def _stop(handler: Any, spawner: SpawnerBase) -> None:
    """Return only once the pod has gone, so that its volumes are never wanted by two pods."""
    if not spawner.ready:
        raise Declined(running.BUSY)
    await spawn_request.stop(handler, spawner)
    cluster, key = (await shared_queue()).cluster, f"{spawner.namespace}/{spawner.pod_name}"
    pods = cluster.watch(PODS)
    try:
        async with asyncio.timeout(spawner.start_timeout):
            with cluster.changes(lambda record: getattr(record, "key", "") == key) as changed:
                while key in pods.records:
                    await next_change(changed, 1)
    except TimeoutError:
        raise Declined(running.SLOW_TO_STOP) from None
    # Its user may have started it from another tab meanwhile.
    if spawner.user.spawners[spawner.name].active:
        raise Declined(running.BUSY)
