"""Starting a server on its user's behalf: again with other options, or after an interruption."""

import asyncio
from contextlib import suppress
from typing import Any

from tornado.web import HTTPError

from gpu_spawner.core.messages import running
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Declined
from gpu_spawner.hub.upstream.handlers import start_server, stop_server
from gpu_spawner.kube.cluster import next_change

# How long to wait for a refusal. A later one is shown on the progress page.
_REFUSED_WITHIN = 1


async def give_back_gpus(handler: Any, spawner: SpawnerBase) -> None:
    """It keeps its profile, even one that comes with GPUs, since another may have other files."""
    await restart(handler, spawner, dict(spawner.user_options or {}), gpus=False)


async def resume_wait(handler: Any, spawner: SpawnerBase) -> None:
    """Ask again for what an interrupted start asked for, which takes up its place in line."""
    if spawner.active:
        raise Declined(running.BUSY)
    if not spawner.place_in_line:
        raise Declined(running.PLACE_LOST)
    record = spawner.record
    await _start(handler, spawner, record.options_in_line or record.accepted_options, gpus=True)


async def restart(handler: Any, spawner: SpawnerBase, options: Json, gpus: bool = True) -> None:
    """Start the server with these options, once what runs now has gone.

    Without `gpus` it has none, whatever its options or profile say. The user's remembered choice
    stays as it is. Raises `Declined` if the start is refused. The new start has a new Spawner
    object.
    """
    await _stop(handler, spawner)
    await _start(handler, spawner, options, gpus)


async def _stop(handler: Any, spawner: SpawnerBase) -> None:
    """Return only once the pod has gone, so that its volumes are never wanted by two pods."""
    if not spawner.ready:
        raise Declined(running.BUSY)
    await stop_server(handler, spawner)
    pod, cluster = spawner.user_pod, spawner.context.queue.cluster
    try:
        async with asyncio.timeout(spawner.start_timeout):
            with cluster.changes(lambda record: getattr(record, "key", "") == pod.key) as changed:
                while pod.in_cluster:
                    await next_change(changed, 1)
    except TimeoutError:
        raise Declined(running.SLOW_TO_STOP) from None
    # Its user may have started it from another tab by now.
    if spawner.user.spawners[spawner.name].active:
        raise Declined(running.BUSY)


async def _start(handler: Any, spawner: SpawnerBase, options: Json, gpus: bool) -> None:
    starting = asyncio.create_task(start_server(handler, spawner, options, gpus))
    # The hub has logged a failure already, and asyncio would log one that nobody has read.
    starting.add_done_callback(lambda task: task.cancelled() or task.exception())
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(starting), _REFUSED_WITHIN)
    except HTTPError as error:
        why = (error.log_message or "") % error.args
        raise Declined(running.not_restarted(why)) from None
