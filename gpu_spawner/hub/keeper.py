"""Looking after the hub's wrappers between starts and stops: forgotten, ended and idle ones."""

import asyncio
import time
from typing import Any

from jupyterhub import orm

from gpu_spawner.core.idle import in_the_way
from gpu_spawner.core.sentences import users
from gpu_spawner.core.workload import Phase
from gpu_spawner.formats.kind import seconds
from gpu_spawner.formats.secret import SECRETS
from gpu_spawner.formats.wrapper import ATTENDED, AWAY
from gpu_spawner.hub import wrapped
from gpu_spawner.hub.ending import revoke_token
from gpu_spawner.hub.secret import secret_name
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Ticket

_EVERY = 2


class Keeper:
    """It reads only the cache and the hub's own memory, so a quiet hub makes no request."""

    def __init__(self, app: Any, queue: Queue, place_timeout: float) -> None:
        self._app = app
        self._queue = queue
        self._place_timeout = place_timeout
        self._forgotten_since: dict[str, float] = {}
        self._stopping: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        while True:
            # Nothing is given up on the word of a stale cache.
            if not self._queue.trouble:
                try:
                    await self._round()
                except ApiError as error:
                    self._app.log.debug("Will try again: %s", error)
                except Exception:
                    self._app.log.exception("gpu-spawner could not look after the queue this time")
            await asyncio.sleep(_EVERY)

    async def _round(self) -> None:
        now = time.time()
        found = [(ticket, self._spawner_of(ticket)) for ticket in wrapped.of_this_hub(self._queue)]
        forgotten = [ticket for ticket, spawner in found if spawner is None]
        since = self._forgotten_since
        self._forgotten_since = {w.meta.uid: since.get(w.meta.uid, now) for w in forgotten}
        self._stop_ended_and_idle(
            [(w, spawner) for w, spawner in found if spawner and spawner.ready], now
        )
        for ticket in forgotten:
            # Its user may have come back while the one before was being dealt with.
            if self._spawner_of(ticket) is None:
                await self._look_after_forgotten(ticket, now)

    def _spawner_of(self, ticket: Ticket) -> GPUSpawner | None:
        """The spawner, if the hub knows that its server is starting or running."""
        name, server = wrapped.owner_of(ticket)
        record = orm.User.find(self._app.db, name)
        if not (record and server in record.orm_spawners and record.orm_spawners[server].server):
            return None
        spawner: GPUSpawner = self._app.users[record].spawners[server]
        return spawner

    async def _look_after_forgotten(self, ticket: Ticket, now: float) -> None:
        client, meta = self._queue.cluster.client, ticket.meta
        if meta.deletion_timestamp:
            return
        if self._forgotten_since[meta.uid] == now:
            await revoke_token(self._app.db, self._queue, ticket)
        waiting = ticket.workload.phase is Phase.WAITING
        if not waiting or now >= self._forgotten_since[meta.uid] + self._place_timeout:
            self._app.log.info("Deleting %s: no server of this hub wants it", meta.key)
            await client.delete(ticket.resource, meta.namespace, meta.name, meta.uid)
            if self._spawner_of(ticket) is None:
                await client.delete(SECRETS, meta.namespace, secret_name(ticket.workload.name))
        elif ATTENDED in meta.annotations and meta.annotation(ATTENDED) != AWAY:
            # Otherwise the dispatcher would hold a GPU for each in turn, waiting for an answer.
            away = {"resourceVersion": meta.resource_version, "annotations": {ATTENDED: AWAY}}
            await client.patch(ticket.resource, meta.namespace, meta.name, {"metadata": away})

    def _stop_ended_and_idle(self, running: list[tuple[Ticket, GPUSpawner]], now: float) -> None:
        idle = {}
        for ticket, spawner in running:
            last_active = seconds(spawner.last_activity) or now
            if ticket.workload.phase is Phase.ENDED:
                self._stop(spawner)
            elif spawner.gpu_idle_timeout and last_active + spawner.gpu_idle_timeout <= now:
                backend, namespace = ticket.backend, ticket.meta.namespace
                if backend.shows_line and not backend.stalled(namespace):
                    idle[ticket.workload.key] = last_active, spawner
        if idle:
            longest_first = sorted(idle, key=lambda key: idle[key][0])
            line = self._queue.forecast.line(longest_first[0].partition("/")[0])
            for key in in_the_way(line, longest_first):
                spawner = idle[key][1]
                spawner.last_ending = users.stopped(users.idle_too_long(spawner.gpu_idle_timeout))
                self._stop(spawner)

    def _stop(self, spawner: GPUSpawner) -> None:
        self._app.log.info("Stopping %s. %s", spawner.pod_name, spawner.last_ending)
        task = asyncio.create_task(spawner.stop_as_the_hub_would(self._app.proxy))
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)
