"""The loop that keeps the hub's servers and their wrappers in step.

It stops servers whose workload has ended, and idle ones whose GPUs somebody waits for. It also
deletes forgotten wrappers: those of a server that is neither starting nor running, as after a
restart. A wrapper of the hub's that is no server's is left alone. Each round sends the
notifications that are due.
"""

import asyncio
import time
from contextlib import suppress

from gpu_spawner.core.messages import running
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.history.schema import End
from gpu_spawner.hub.base import SpawnerBase, server_of
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.pod import secret
from gpu_spawner.hub.server import notifications, running_in_line
from gpu_spawner.hub.server.idle import Holder, IdleServers
from gpu_spawner.hub.server.stop import revoke_token, why_evicted
from gpu_spawner.hub.server_record import ServerPhase, ServerRecord
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue.backends.base import Submission

_INTERVAL_SECONDS = 2
_RESTARTS_WITHIN = 30


class Reconciler:
    """It reads only the cache and the hub's own database, so a quiet hub makes no request."""

    def __init__(self, context: HubContext) -> None:
        self._context, self._hub, self._queue = context, context.hub, context.queue
        self._idle = IdleServers(context.queue)
        self._forgotten_since: dict[str, float] = {}  # by the wrapper's uid
        self._kept: set[str] = set()  # the uids of the forgotten wrappers whose place was kept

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
        active, forgotten = [], []
        for submission in filter(self._context.owns, self._queue.submissions()):
            if not (names := server_of(submission)):
                continue
            if names not in spawners:
                forgotten.append((submission, names))
            elif spawners[names].user_pod.is_wrapped_by(submission):
                active.append((submission, spawners[names]))
        uids, since = [submission.meta.uid for submission, _ in forgotten], self._forgotten_since
        self._forgotten_since = {uid: since.get(uid, now) for uid in uids}
        self._kept &= self._forgotten_since.keys()
        for spawner in spawners.values():
            if spawner.ready and why_evicted(spawner):
                self._stop(spawner)
            elif spawner.ready and spawner.record.phase is ServerPhase.INTERRUPTED:
                # It was admitted while the hub was down, and came up by itself.
                spawner.advance(spawner.record.finish_start())
        await self._stop_ended_and_idle(active)
        await notifications.send(spawner for _, spawner in active)
        for submission, names in forgotten:
            if not submission.meta.deletion_timestamp:
                # One that we may not touch, such as another author's, must not hold up the rest.
                with suppress(ApiError):
                    await self._reconcile_forgotten(submission, names, now)

    async def _stop_ended_and_idle(self, servers: list[Holder]) -> None:
        for submission, spawner in servers:
            if spawner.record.kept_place:
                await running_in_line.enforce_limits(spawner)
            elif spawner.ready and submission.workload.phase is Phase.ENDED:
                self._stop(spawner)
        holders = [pair for pair in servers if pair[0].workload.phase.admitted]
        for spawner in await self._idle.to_stop(holders):
            warned, waiter = spawner.record.idle_watch.warned_at, self._idle.waiter_for(spawner)
            self._context.history.expect(spawner.user_pod, End.IDLE, warned=warned, waiter=waiter)
            self._stop(spawner)

    def _stop(self, spawner: SpawnerBase) -> None:
        self._hub.log.info("Stopping %s. %s", spawner.pod_name, spawner.record.last_ending)
        self._hub.run_in_background(self._hub.stop_server(spawner))

    async def _reconcile_forgotten(
        self, submission: Submission, names: tuple[str, str], now: float
    ) -> None:
        """Keep a waiting wrapper's place for `place_timeout`, and delete any other at once."""
        client, meta, database = self._queue.cluster.client, submission.meta, self._hub.database

        def still_forgotten() -> bool:
            """The user may start again during any API request, so ask this before each one."""
            return not database.is_active(*names)

        async def tell(ending: str = "") -> None:
            spawner = self._hub.spawner(*names)
            if spawner and spawner.user_pod.is_wrapped_by(submission) and still_forgotten():
                if ending:
                    spawner.advance(spawner.record.with_wait_lapsed(ending))
                await notifications.send([spawner])

        since = self._forgotten_since[meta.uid]
        if since == now and still_forgotten():
            await revoke_token(database, self._queue, submission)
        record = ServerRecord.from_state(database.state(*names), active=False)
        has_a_user = bool(self._hub.users_created(names[:1]))
        waits = submission.workload.phase.in_line and has_a_user and not record.left_line
        keeps_place = waits and now < since + self._context.configured("place_timeout")
        if keeps_place:
            self._kept.add(meta.uid)
        # A server that switches to its GPUs stops for a moment, and its offer must outlast that.
        switches = submission.workload.has_held_offer and now < since + _RESTARTS_WITHIN
        if not still_forgotten():
            return
        if keeps_place or switches:
            if not switches:
                await submission.backend.set_away(submission)
            if keeps_place and since < now:
                await tell()
            return
        self._hub.log.info("Deleting %s: no server of this hub wants it", meta.key)
        await client.delete(submission.resource, meta.namespace, meta.name, meta.uid)
        had_a_place = not record.left_line and (meta.uid in self._kept or record.options_in_line)
        if had_a_place and not submission.progress.state.final:
            await tell(running.PLACE_EXPIRED if waits else running.OFFER_MISSED)
        if still_forgotten():
            await secret.delete(client, meta.namespace, submission.workload.name)
