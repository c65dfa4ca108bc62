"""Turning a start that waits for GPUs into one without them, which keeps its place in line.

Its wrapper stays, and asks the dispatcher to hold each turn. `kept_turns` takes over from there.
"""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress

from gpu_spawner.core.messages import meanwhile
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import Meanwhile
from gpu_spawner.hub.lifecycle.account_records import Declined
from gpu_spawner.hub.options import without_gpus
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.gpu_choices import Trial
from gpu_spawner.hub.options.names import GPU
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import Progress, State
from gpu_spawner.queue.backends.base import Capability

_RETRY = 1


class Offer:
    """The offer to work without GPUs, for as long as one start waits. `light` is that pod."""

    def __init__(self, choices: Choices, light: Json, at_once: bool) -> None:
        self._choices, self._spawner, self._light = choices, choices.spawner, light
        self._at_once = at_once  # whether the start's own options have accepted it
        self._since = time.time()
        self._waits = False
        self._possible: bool | None = None
        self._accepted = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return bool(self._possible and self._waits and not self._accepted.is_set())

    async def note(self, progress: Progress) -> None:
        """Nothing is judged until there is a wait, so that a prompt start is not slowed."""
        self._waits = progress.state is State.WAITING and progress.reason in without_gpus.LONG_WAITS
        if self._waits and self._possible is None:
            self._possible = bool(await self._trial())
            try:
                if self._at_once:
                    await self.accept()
            except Declined as declined:
                self._spawner.progress_events.notice(str(declined))

    async def accept(self) -> None:
        """Raises `Declined` if the server could not start without GPUs either."""
        trial = await self._trial()
        if not trial or trial.verdict.outcome.waits:
            raise Declined(meanwhile.NO_ROOM if trial else meanwhile.NOT_OFFERED)
        self._accepted.set()

    async def _trial(self) -> Trial | None:
        return await without_gpus.trial(self._choices, self._light, self._spawner.user_options)

    async def stands_during(self, placing: Coroutine[None, None, None]) -> None:
        """Wait until the pod has a node, or else until `spawner.meanwhile` has been set."""
        tasks = [asyncio.create_task(placing), asyncio.create_task(self._step_aside())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._possible = False
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _step_aside(self) -> None:
        spawner, choices = self._spawner, self._choices
        await self._accepted.wait()
        # If its turn comes first, the start goes on with its GPUs, and this task is cancelled.
        while not await self._ask_to_hold():  # noqa: ASYNC110
            await asyncio.sleep(_RETRY)
        spawner.meanwhile = Meanwhile(spawner.user_options, self._since)
        if choices.chosen_gpus(spawner.user_options)[0]:
            spawner.user_options = spawner.user_options | {GPU: 0}
        spawner.progress_events.notice(meanwhile.STARTING)

    async def _ask_to_hold(self) -> bool:
        ticket = wrappers.waiting(self._spawner, self._choices.queue)
        with suppress(ApiError):
            if ticket and ticket.backend.can(Capability.HELD_OFFERS):
                return await ticket.backend.ask_to_hold(ticket, self._spawner.turn_timeout)
        return False
