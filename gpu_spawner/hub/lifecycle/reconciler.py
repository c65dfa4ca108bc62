"""The loop that keeps the hub's wrappers and its servers in step.

It stops servers whose workload has ended, and idle ones whose GPUs somebody waits for. It also
deletes forgotten wrappers: those for which the hub has no starting or running server, as after
a restart. Each round sends the news that is due.
"""

import asyncio
import time
from contextlib import suppress

from gpu_spawner.core.messages import running
from gpu_spawner.core.model.phase import Phase
from gpu_spawner.history.schema import End
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.lifecycle import history, kept_turns, notify, secret
from gpu_spawner.hub.lifecycle.ending import revoke_token, why_evicted
from gpu_spawner.hub.lifecycle.idle import Held, IdleServers
from gpu_spawner.hub.upstream.app import HubApp
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Ticket

_INTERVAL_SECONDS = 2
_RESTARTS_WITHIN = 30


class Reconciler:
    """It reads only the cache and the hub's own database, so a quiet hub makes no request."""

    def __init__(self, hub: HubApp, queue: Queue, place_timeout: float) -> None:
        self._hub = hub
        self._queue = queue
        self._place_timeout = place_timeout
        self._idle = IdleServers(queue)
        self._forgotten_since: dict[str, float] = {}
        self._kept: set[str] = set()  # the uids of the forgotten wrappers whose place was kept
        self._stopping: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        while True:
            # While the cache is stale, it could make us stop or delete something that is in use.
            if not self._queue.trouble:
                try:
                    await self._reconcile()
                except ApiError as error:
                    self._hub.log.debug("Will try again: %s", error)
                except Exception:
                    self._hub.log.exception("gpu-spawner could not look after the queue this time")
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def _reconcile(self) -> None:
        now, spawners = time.time(), self._hub.active_spawners()
        tickets = wrappers.of_this_hub(self._queue)
        found = [(ticket, spawners.get(wrappers.owner_of(ticket))) for ticket in tickets]
        found = [(one, owner) for one, owner in found if not owner or wrappers.is_for(one, owner)]
        forgotten = [ticket for ticket, spawner in found if spawner is None]
        since = self._forgotten_since
        self._forgotten_since = {one.meta.uid: since.get(one.meta.uid, now) for one in forgotten}
        self._kept &= self._forgotten_since.keys()
        for server in spawners.values():
            if server.ready:
                self._look_after(server)
        await self._stop_ended_and_idle([(ticket, spawner) for ticket, spawner in found if spawner])
        await notify.send_news(spawner for _, spawner in found if spawner)
        for ticket in forgotten:
            if not ticket.meta.deletion_timestamp:
                # One that we may not touch, such as another author's, must not hold up the rest.
                with suppress(ApiError):
                    await self._reconcile_forgotten(ticket, now)

    def _look_after(self, spawner: SpawnerBase) -> None:
        if why_evicted(spawner, self._queue):
            self._stop(spawner)
        elif spawner.options_in_line:
            # It was admitted while the hub was down, so no start has noted that its wait is over.
            spawner.options_in_line = {}
            spawner.save_state()

    def _still_forgotten(self, ticket: Ticket) -> bool:
        """The user may start again during any API request, so ask this before each one."""
        return not self._hub.database.is_active(*wrappers.owner_of(ticket))

    async def _reconcile_forgotten(self, ticket: Ticket, now: float) -> None:
        """Keep a waiting wrapper's place for `place_timeout`, and delete any other at once."""
        client, meta = self._queue.cluster.client, ticket.meta
        since = self._forgotten_since[meta.uid]
        if since == now and self._still_forgotten(ticket):
            await revoke_token(self._hub.database, self._queue, ticket)

        state = self._hub.database.state(*wrappers.owner_of(ticket))
        left = state.get("left_line")
        waits = ticket.workload.phase.in_line and not left
        keeps_place = waits and now < since + self._place_timeout
        if keeps_place:
            self._kept.add(meta.uid)
        # A server that switches to its GPUs stops for a moment, and its turn must outlast that.
        switches = ticket.workload.has_turn and now < since + _RESTARTS_WITHIN
        if not (keeps_place or switches) and self._still_forgotten(ticket):
            self._hub.log.info("Deleting %s: no server of this hub wants it", meta.key)
            await client.delete(ticket.resource, meta.namespace, meta.name, meta.uid)
            had_a_place = not left and (meta.uid in self._kept or state.get("options_in_line"))
            if had_a_place and not ticket.progress.state.final:
                await self._tell(ticket, running.PLACE_EXPIRED if waits else running.TURN_MISSED)
            if self._still_forgotten(ticket):
                await secret.delete(client, meta.namespace, ticket.workload.name)
        elif self._still_forgotten(ticket):
            if not switches:
                await ticket.backend.set_away(ticket)
            if keeps_place and since < now:
                await self._tell(ticket)

    async def _tell(self, ticket: Ticket, ending: str = "") -> None:
        """Send a forgotten wrapper's user their news, which may be that its place has gone."""
        spawner = self._hub.spawner(*wrappers.owner_of(ticket))
        if spawner and wrappers.is_for(ticket, spawner) and self._still_forgotten(ticket):
            if ending:
                spawner.last_ending, spawner.options_in_line = ending, {}
                spawner.save_state()
            await notify.send_news([spawner])

    async def _stop_ended_and_idle(self, servers: list[Held]) -> None:
        for ticket, spawner in servers:
            if spawner.meanwhile:
                await kept_turns.look_after(spawner, self._queue)
            elif spawner.ready and ticket.workload.phase is Phase.ENDED:
                self._stop(spawner)
        holders = [pair for pair in servers if pair[0].workload.phase.admitted]
        for spawner in await self._idle.to_stop(holders):
            history.expect(spawner, End.IDLE)
            self._stop(spawner)

    def _stop(self, spawner: SpawnerBase) -> None:
        self._hub.log.info("Stopping %s. %s", spawner.pod_name, spawner.last_ending)
        task = asyncio.create_task(self._hub.stop_server(spawner))
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)
