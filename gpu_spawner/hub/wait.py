"""A server's time in the queue: from submitting its pod until that pod has a node."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING

from gpu_spawner.core.sentences import users
from gpu_spawner.core.verdict import Outcome
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub import secret, wrapped
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import Progress, Queue, QueueError, State

if TYPE_CHECKING:
    from gpu_spawner.hub.spawner import GPUSpawner

_REFUSALS = {outcome.value for outcome in Outcome if outcome.refused}
_MACHINE_MAY_START = (Outcome.NEEDS_SCALE_UP, Outcome.UNKNOWN)
_RETRY = 1


class Wait:
    def __init__(self, spawner: "GPUSpawner", queue: Queue, on_loss: Callable[[], None]) -> None:
        self.lost: Refusal | None = None  # set if the pod goes after it had a node
        self._spawner = spawner
        self._queue = queue
        self._on_loss = on_loss
        self._extended = False
        self._watching: asyncio.Task[None] | None = None

    async def until_placed(self, pod: Json, team: str) -> None:
        spawner = self._spawner
        name = wrapped.name_for(spawner.pod_name)
        try:
            async with asyncio.timeout(spawner.queue_timeout) as limit:
                await self._submit(name, pod, team)
                updates = self._queue.follow(name, spawner.namespace)
                async for progress in updates:
                    if progress.state is State.RUNNING:
                        break
                    if progress.state.final or progress.reason in _REFUSALS:
                        await updates.aclose()
                        raise self._refusal(progress)
                    if progress.reason in _MACHINE_MAY_START:
                        self._allow_for_a_machine(limit)
                    spawner.story.now(_event(progress))
        except TimeoutError:
            raise Refusal(users.waited_too_long(spawner.queue_timeout)) from None
        self._watching = asyncio.create_task(self._watch(updates))

    def _allow_for_a_machine(self, limit: asyncio.Timeout) -> None:
        """Once only: a pool that keeps failing must not keep a user waiting for ever."""
        if not self._extended:
            self._extended = True
            enough = (
                asyncio.get_running_loop().time() + self._queue.cluster.settings.machine_timeout
            )
            limit.reschedule(max(limit.when() or 0, enough))

    def close(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _submit(self, name: str, pod: Json, team: str) -> None:
        """The wrapper is attended, so it cannot start before its Secret is there."""
        spawner, queue = self._spawner, self._queue
        data = secret.extract(pod, secret.secret_name(name), spawner.api_token)
        while True:
            try:
                await queue.submit(wrapped.request(spawner, pod, team))
                if wrapper := queue.find(name, spawner.namespace):
                    await secret.write(queue.cluster.client, wrapper, data)
                return
            except (ApiError, QueueError) as error:
                cause = error.__cause__ if isinstance(error, QueueError) else error
                if not (isinstance(cause, ApiError) and cause.transient):
                    spawner.log.error("Cannot queue %s: %s", name, error)
                    raise Refusal(users.CANNOT_QUEUE) from None
                spawner.story.now({"message": users.NO_ANSWER})
                await asyncio.sleep(_RETRY)

    async def _watch(self, updates: AsyncGenerator[Progress, None]) -> None:
        """KubeSpawner would wait out `start_timeout` for a pod that has been deleted."""
        async for progress in updates:
            if progress.state.final:
                self.lost = self._refusal(progress)
                self._on_loss()

    def _refusal(self, progress: Progress) -> Refusal:
        self._spawner.log.warning("Not starting %s: %s", self._spawner.pod_name, progress.message)
        return Refusal(
            users.cut_short(progress.notice) if progress.state.final else progress.notice
        )


def _event(progress: Progress) -> Json:
    if progress.reason == Outcome.NEEDS_SCALE_UP:
        return {"progress": 20, "message": users.MACHINE_STARTING}
    if progress.state is State.ADMITTED:
        return {"progress": 30, "message": progress.notice or "It is your turn. Starting."}
    place = users.in_line(progress.position) if progress.position else ""
    message = f"{progress.notice} {place}".strip() or "Joining the queue."
    return {"progress": 10, "message": message}
