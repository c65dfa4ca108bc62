"""Looking after the hub's wrappers between starts and stops: forgotten, ended and idle ones."""

import asyncio
import time
from typing import Any

from jupyterhub import orm

from gpu_spawner.core.idle import in_the_way
from gpu_spawner.core.sentences import users
from gpu_spawner.core.workload import Phase
from gpu_spawner.formats.kind import seconds
from gpu_spawner.formats.wrapper import ATTENDED, AWAY
from gpu_spawner.hub import wrappers as wrapped
from gpu_spawner.hub.lifecycle import secret
from gpu_spawner.hub.lifecycle.ending import revoke_token
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Ticket

_EVERY = 2


class Keeper:
    """It reads only the cache and the hub's own database, so a quiet hub makes no request."""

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
        now, spawners = time.time(), self._spawners()
        tickets = wrapped.of_this_hub(self._queue)
        found = [(ticket, spawners.get(wrapped.owner_of(ticket))) for ticket in tickets]
        forgotten = [ticket for ticket, spawner in found if spawner is None]
        since = self._forgotten_since
        self._forgotten_since = {one.meta.uid: since.get(one.meta.uid, now) for one in forgotten}
        running = [(ticket, spawner) for ticket, spawner in found if spawner and spawner.ready]
        self._stop_ended_and_idle(running, now)
        for ticket in forgotten:
            if not ticket.meta.deletion_timestamp:
                await self._look_after_forgotten(ticket, now)

    def _spawners(self, *conditions: Any) -> dict[tuple[str, str], GPUSpawner]:
        """Those whose servers the hub knows to be starting or running, by user and server."""
        query = self._app.db.query(orm.User.id, orm.User.name, orm.Spawner.name)
        query = query.join(orm.Spawner, orm.Spawner.user_id == orm.User.id)
        rows = query.filter(orm.Spawner.server_id.is_not(None), *conditions).all()
        return {(user, server): self._app.users[id_].spawners[server] for id_, user, server in rows}

    def _still_forgotten(self, ticket: Ticket) -> bool:
        """Its user may come back during any request, so this is asked again before each."""
        user, server = wrapped.owner_of(ticket)
        return not self._spawners(orm.User.name == user, orm.Spawner.name == server)

    async def _look_after_forgotten(self, ticket: Ticket, now: float) -> None:
        client, meta = self._queue.cluster.client, ticket.meta
        since = self._forgotten_since[meta.uid]
        if since == now and self._still_forgotten(ticket):
            await revoke_token(self._app.db, self._queue, ticket)

        keeps_place = ticket.workload.phase is Phase.WAITING and now < since + self._place_timeout
        expected = ATTENDED in meta.annotations and meta.annotation(ATTENDED) != AWAY
        if not keeps_place and self._still_forgotten(ticket):
            self._app.log.info("Deleting %s: no server of this hub wants it", meta.key)
            await client.delete(ticket.resource, meta.namespace, meta.name, meta.uid)
            if self._still_forgotten(ticket):
                await secret.delete(client, meta.namespace, ticket.workload.name)
        elif expected and self._still_forgotten(ticket):
            # Otherwise the dispatcher would hold a GPU for each in turn, waiting for an answer.
            away = {"resourceVersion": meta.resource_version, "annotations": {ATTENDED: AWAY}}
            await client.patch(ticket.resource, meta.namespace, meta.name, {"metadata": away})

    def _stop_ended_and_idle(self, running: list[tuple[Ticket, GPUSpawner]], now: float) -> None:
        idle = []
        for ticket, spawner in sorted(running, key=lambda pair: seconds(pair[1].last_activity)):
            last_active = seconds(spawner.last_activity) or now
            if ticket.workload.phase is Phase.ENDED:
                self._stop(spawner)
            elif spawner.gpu_idle_timeout and last_active + spawner.gpu_idle_timeout <= now:
                backend = ticket.backend
                if backend.shows_line and not backend.stalled(ticket.meta.namespace):
                    idle.append((ticket, spawner))
        if idle:
            self._stop_those_in_the_way(idle)

    def _stop_those_in_the_way(self, longest_idle_first: list[tuple[Ticket, GPUSpawner]]) -> None:
        spawners = {ticket.workload.key: spawner for ticket, spawner in longest_idle_first}
        last, _ = longest_idle_first[-1]
        for key in in_the_way(last.backend.line(last.meta.namespace), list(spawners)):
            spawner = spawners[key]
            spawner.last_ending = users.stopped(users.idle_too_long(spawner.gpu_idle_timeout))
            self._stop(spawner)

    def _stop(self, spawner: GPUSpawner) -> None:
        self._app.log.info("Stopping %s. %s", spawner.pod_name, spawner.last_ending)
        task = asyncio.create_task(spawner.stop_as_the_hub_would(self._app.proxy))
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)
