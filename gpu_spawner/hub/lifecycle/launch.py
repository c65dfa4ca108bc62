"""One start: choose, check the final pod, then create it or queue it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import cache
from logging import Logger
from typing import TYPE_CHECKING

from jupyterhub.utils import utcnow

from gpu_spawner.core.sentences import admins, users
from gpu_spawner.core.workload import Phase, Workload
from gpu_spawner.formats.gpu_pod import settle_gpus
from gpu_spawner.formats.kind import FormatError, Json, convert
from gpu_spawner.formats.pod_spec import PodSpec
from gpu_spawner.hub import metrics
from gpu_spawner.hub import wrappers as wrapped
from gpu_spawner.hub.clock import time_of_day
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.lifecycle import admission, ending
from gpu_spawner.hub.lifecycle.wait import Wait
from gpu_spawner.hub.options import profile_list as profiles
from gpu_spawner.hub.options.choices import Menu
from gpu_spawner.hub.options.pod_preview import sketch
from gpu_spawner.hub.options.resolve import GPU, NOT_OFFERED, Choice, is_replay
from gpu_spawner.hub.upstream import hub_limits as allowances
from gpu_spawner.queue.backends.base import NO_QUEUE

if TYPE_CHECKING:
    from gpu_spawner.hub.spawner import GPUSpawner

_NEVER = 365 * 86400


class Launch:
    _menu: Menu
    _asked: Json
    _choice: Choice

    def __init__(self, spawner: "GPUSpawner") -> None:
        self.unfinished = False  # it has a wrapper, but not yet a server for the hub to poll
        self.workload: Workload | None = None  # once it has passed the check
        self.queued = False
        self._refused = False
        self._spawner = spawner
        self._story = spawner.story
        self._hub_settings: Json = spawner.handler.settings if spawner.handler else {}
        self._start_timeout = spawner.start_timeout
        self._deadline: asyncio.Timeout | None = None
        self._interruption: Refusal | None = None
        self._watching: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None

    async def choose(self) -> None:
        spawner = self._spawner
        self._menu = await Menu.open(spawner)
        given = dict(spawner.user_options or {})
        self._asked, replayed = ({}, given) if is_replay(spawner.handler) else (given, {})
        self._choice = self._menu.choose(self._asked, replayed)
        spawner.user_options = self._choice.options
        for notice in filter(None, [spawner.last_ending, *self._choice.notices]):
            spawner.log.info("Telling %s: %s", spawner.user.name, notice)
            self._story.notice(notice)

    def take_over_timeout(self) -> None:
        """The hub reads `start_timeout` once, before we know whether this server must wait."""
        self._start_timeout, self._spawner.start_timeout = self._spawner.start_timeout, _NEVER

    @asynccontextmanager
    async def timed(self) -> AsyncIterator[None]:
        self._spawner.start_timeout = self._start_timeout
        try:
            async with asyncio.timeout(self._start_timeout) as self._deadline:
                yield
            self.unfinished = False
        except TimeoutError as error:
            if self._interruption:
                raise self._interruption from None
            raise TimeoutError(str(error) or f"No server after {self._start_timeout} s.") from error
        finally:
            self._story.end()
            self._deadline = None
            if self._watching:
                self._watching.cancel()

    @asynccontextmanager
    async def refusable(self) -> AsyncIterator[None]:
        try:
            yield
        except Refusal as refusal:
            self._refused = True
            metrics.REFUSALS.labels(refusal.outcome).inc()
            # The hub saved the options before we saw them, and would replay them next time.
            self._spawner.orm_spawner.user_options = self._spawner.accepted_options
            raise

    def close(self) -> None:
        """The hub has cleared up after this start, and is about to count it if it failed."""
        if self._refused:
            allowances.forgive_failure(self._hub_settings)

    async def add_gpus(self) -> None:
        """Apply our own choice, on top of the profile's overrides."""
        spawner, menu = self._spawner, self._menu
        count, model_id = menu.gpus(spawner.user_options)
        if not count:
            return
        # Hooks and overrides have run since the options were read, and may deny the choice.
        if not profiles.user_chooses_gpus(spawner, menu.profiles, menu.queue.cluster.settings):
            if GPU in self._asked:
                raise Refusal(NOT_OFFERED)
            self._story.notice("The GPU choice is not offered to you now, so it is left out.")
            return
        team = menu.team(spawner.user_options)
        best = menu.catalogue().best(sketch(spawner), team, count, model_id)
        if best.model.shared and count > 1:
            raise Refusal(users.explain(best.verdict))
        for name in ("extra_resource_limits", "extra_resource_guarantees"):
            setattr(spawner, name, getattr(spawner, name) | {best.model.resource: str(count)})
        if best.model.name:
            spawner.node_selector = spawner.node_selector | {best.model.label: best.model.name}

    async def create(self, pod: Json, directly: Callable[[], Awaitable[bool]]) -> bool:
        spawner, menu = self._spawner, self._menu
        await self._finish(pod)
        team = menu.team(spawner.user_options)
        if menu.catalogue().is_heavy(convert(pod["spec"], PodSpec).requests("spec")):
            await self._check(pod, team)
            if menu.backend.queues:
                self._accepted()
                await self._queue(deepcopy(dict(pod)), team)
                return True
            _say_once(spawner.log, f"GPU servers start as plain pods. {NO_QUEUE}")
        # A place in line from before a restart of the hub is no longer wanted.
        await ending.remove(spawner)
        self._accepted()
        self._story.end()
        return await directly()

    async def _finish(self, pod: Json) -> None:
        spawner, menu = self._spawner, self._menu
        pod["metadata"]["namespace"] = spawner.namespace
        env = pod["spec"]["containers"][0].setdefault("env", [])
        taken = {variable["name"] for variable in env}
        allowed = list(spawner.stored_env_allowed)
        stored = await menu.store.environment(menu.stored, allowed, spawner.namespace)
        env += (variable for variable in stored if variable["name"] not in taken)
        try:
            settle_gpus(pod["spec"], menu.queue.cluster.settings)
        except FormatError as error:
            raise Refusal(f"This server is misconfigured. Tell your hub's admin: {error}") from None

    async def _check(self, pod: Json, team: str) -> None:
        spawner, queue = self._spawner, self._menu.queue
        earlier = wrapped.find(spawner, queue)
        waiting = earlier if earlier and earlier.workload.phase is Phase.WAITING else None
        if earlier and not waiting:
            await spawner.stop(now=True)
        try:
            admitted = await admission.dry_run(queue.cluster.client, pod)
        except admission.NameTaken:
            # Under Kueue alone, the pod that has the name is this user's own place in line.
            if not (waiting and waiting.resource.kind == "Pod"):
                await spawner.stop(now=True)
            admitted = await admission.dry_run(queue.cluster.client, admission.unnamed(pod))
        admission.adopt(pod, admitted)
        trial = self._menu.catalogue().judge(admitted, team)
        if trial.verdict.outcome.refused:
            why = trial.capped or admins.explain(trial.verdict)
            spawner.log.warning("Refusing %s: %s", spawner.pod_name, why)
            raise Refusal(trial.sentence, trial.verdict.outcome.value)
        self.workload = trial.workload
        if not self._menu.backend.queues and trial.verdict.obstacle:
            self._story.notice(trial.sentence)

    async def _queue(self, pod: Json, team: str) -> None:
        self.unfinished = self.queued = True
        self._set_deadline(None)
        wait = Wait(self._spawner, self._menu.queue)
        joined = time.monotonic()
        with allowances.not_counted(self._hub_settings):
            await wait.until_placed(pod, team)
        metrics.WAIT.observe(time.monotonic() - joined)
        self._set_deadline(asyncio.get_running_loop().time() + self._start_timeout)
        self._watching = asyncio.create_task(wait.watch_for_loss(self.interrupt))
        self._admitted()
        self._story.end()

    def _admitted(self) -> None:
        """A server's age starts now, or a culler would count the wait against it."""
        spawner = self._spawner
        record = spawner.orm_spawner
        record.started = record.last_activity = spawner.user.last_activity = utcnow(with_tz=False)
        ticket = wrapped.find(spawner, self._menu.queue)
        if ticket and ticket.workload.time_limit:
            spawner.ends_at = (
                ticket.workload.admitted_at or time.time()
            ) + ticket.workload.time_limit
            self._story.notice(users.ends_at(time_of_day(spawner.ends_at)))

    def interrupt(self, refusal: Refusal) -> bool:
        """End the start with this message. False if it is not under way."""
        if self._deadline is None or self._interruption:
            return False
        self._set_deadline(0)
        self._interruption = refusal
        return True

    def _set_deadline(self, when: float | None) -> None:
        if self._deadline and not (self._deadline.expired() or self._interruption):
            self._deadline.reschedule(when)

    def _accepted(self) -> None:
        """The choice was not refused, so it is worth remembering. That holds up no start."""
        self._spawner.last_ending = ""
        self._spawner.accepted_options = self._spawner.orm_spawner.user_options or {}
        self._saving = self._saving or asyncio.create_task(
            self._menu.store.save(self._choice.to_store)
        )


@cache
def _say_once(log: Logger, message: str) -> None:
    log.warning("%s", message)
