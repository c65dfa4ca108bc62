"""A server's time in the queue: from submitting its pod until that pod has a node."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from markupsafe import Markup
from tenacity import AsyncRetrying, retry_if_exception, retry_if_not_result, wait_fixed

from gpu_spawner.core.messages import budgets, running, users
from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.core.model.verdict import OVER_BUDGET, Outcome
from gpu_spawner.formats.appwrapper.status import HELD
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.clock import estimate
from gpu_spawner.hub.errors import TIMED_OUT, Declined, Refusal
from gpu_spawner.hub.options.choices import LONG_WAITS, Choices
from gpu_spawner.hub.options.gpus import Trial
from gpu_spawner.hub.options.scale_up import NoMachine, ScaleUpAttempt
from gpu_spawner.hub.pod import secret
from gpu_spawner.hub.pod.user_pod import Terms
from gpu_spawner.hub.progress_events import as_event
from gpu_spawner.kube.client import ApiError, is_transient
from gpu_spawner.queue import Progress, QueueError, State
from gpu_spawner.queue.backends.base import Capability

_REFUSALS = {outcome.value for outcome in Outcome if outcome.refused} | {OVER_BUDGET}
_WAITS = {outcome.value for outcome in Outcome if outcome.waits} | {Outcome.NEEDS_SCALE_UP, HELD}
_MACHINE_MAY_START = (Outcome.NEEDS_SCALE_UP, Outcome.UNKNOWN)
# After this many seconds, a wait is one that the user may have left, whatever its reason.
_LONG_WAIT = 30
# A request is new until the queue has given a reason for it to wait, or for this many seconds.
_NEW_FOR = 10


class Wait:
    """`without_gpus` is the pod in which its user could work while they wait."""

    def __init__(self, choices: Choices, without_gpus: Json, steps_aside: bool) -> None:
        self.began = time.time()
        self.was_long = False  # whether its user may have turned to something else
        self._choices, self._spawner, self._queue = choices, choices.spawner, choices.queue
        self._pod = choices.spawner.user_pod
        self._secret: dict[str, str] = {}
        self._extended = False
        self._earliest_estimate = math.inf  # of those that the user has been told
        # One that has a wrapper already has come back to a place that was kept for it.
        self._new_until = 0 if self._spawner.place_in_line else time.monotonic() + _NEW_FOR
        self._refused: Progress | None = None  # a refusal that may yet pass
        self._time_left: float | None = None  # of `queue_timeout`, while it is on hold
        self._without_gpus = without_gpus
        self._steps_aside_at_once = steps_aside
        self._runs_without_gpus: bool | None = None  # whether that pod could, once it is judged
        self._waits_for_others = False
        self._stepping_aside = asyncio.Event()

    async def in_line(self, pod: Json, terms: Terms, scale_up: ScaleUpAttempt | None) -> bool:
        """Wait until the pod has a node. Returns False if it steps aside and keeps its place.

        With a `scale_up`, this raises `NoMachine` once it is clear that no machine comes.
        """
        count, need = self._choices.chosen_gpus(self._spawner.user_options)
        needs_a_machine = count and self._choices.gpus.needs_a_machine(need)
        placing = asyncio.create_task(self._until_placed(pod, terms))
        tasks = [placing, asyncio.create_task(self._until_place_is_held())]
        attempt = scale_up if needs_a_machine else None
        try:
            done: set[asyncio.Task[None]] = set()
            while not done:
                done, _ = await asyncio.wait(
                    tasks, timeout=1 if attempt else None, return_when=asyncio.FIRST_COMPLETED
                )
                if attempt and done <= {placing} and await self._has_failed(attempt, need, placing):
                    attempt.give_up()
                    raise NoMachine
            for task in done:
                task.result()
        finally:
            self._runs_without_gpus = False
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if needs_a_machine and placing in done:
            self._spawner.context.failed_scale_ups.clear()
        return placing in done

    async def _until_placed(self, pod: Json, terms: Terms) -> None:
        spawner, name = self._spawner, secret.secret_name(self._pod.wrapper_name)
        self._secret = secret.extract(pod, name, spawner.api_token)
        try:
            async with asyncio.timeout(spawner.queue_timeout) as limit:
                await self._persist(partial(self._pod.submit, pod, terms, self._secret))
                await self._wait_in_line(limit)
        except TimeoutError:
            raise Refusal(users.waited_too_long(spawner.queue_timeout), TIMED_OUT) from None

    async def _wait_in_line(self, limit: asyncio.Timeout) -> None:
        async with self._until_a_refusal_lasts() as grace, aclosing(self._follow()) as updates:
            async for progress in updates:
                self._stop_the_clock(limit, held=progress.reason == HELD)
                await self._consider_stepping_aside(progress)
                refused = progress.reason in _REFUSALS
                if progress.state.final or (refused and self._is_new):
                    raise self._refusal(progress)
                # Only our own dispatcher asks before it admits. Under another back end, or while
                # a machine starts, this is the moment that we hear of.
                if progress.state is not State.WAITING:
                    await self._restore_secret()
                if progress.state is State.RUNNING:
                    self.was_long |= time.time() > self.began + _LONG_WAIT
                    return
                if refused:
                    self._bear_with(progress, grace)
                    continue
                self._refused = None
                grace.reschedule(None)
                if progress.reason:
                    self._new_until = 0
                self.was_long |= progress.reason in _WAITS
                if progress.reason in _MACHINE_MAY_START:
                    self._allow_for_a_machine(limit)
                self._tell(self._words(progress, limit), progress)

    def _stop_the_clock(self, limit: asyncio.Timeout, held: bool) -> None:
        """Time on hold does not count towards `queue_timeout`."""
        now = asyncio.get_running_loop().time()
        if held and (deadline := limit.when()) is not None:
            self._time_left, self._earliest_estimate = deadline - now, math.inf
            limit.reschedule(None)
        elif not held and self._time_left is not None:
            limit.reschedule(now + self._time_left)
            self._time_left = None

    @property
    def _is_new(self) -> bool:
        return time.monotonic() < self._new_until

    @asynccontextmanager
    async def _until_a_refusal_lasts(self) -> AsyncIterator[asyncio.Timeout]:
        try:
            async with asyncio.timeout(None) as grace:
                yield grace
        except TimeoutError:
            if self._refused is None:
                raise
            raise self._refusal(self._refused) from None

    def _bear_with(self, refusal: Progress, grace: asyncio.Timeout) -> None:
        """Keep the place for a while. A tree may be half applied, or a node registering again."""
        seconds = self._queue.cluster.settings.machine_timeout
        if self._refused is None:
            self._spawner.log.warning(
                "%s keeps its place for %g s, in case this passes: %s",
                *(self._spawner.pod_name, seconds, refusal.message),
            )
            grace.reschedule(asyncio.get_running_loop().time() + seconds)
        self._refused = refusal
        if refusal.reason == OVER_BUDGET:
            self._tell(budgets.place_kept(refusal.notice, seconds), refusal)
        else:
            self._tell(users.may_pass(seconds), refusal)

    async def watch_for_loss(self, interrupt: Callable[[Refusal], object]) -> None:
        """Interrupt the start if the workload ends, or KubeSpawner would wait out its timeout."""
        async with aclosing(self._follow()) as updates:
            async for progress in updates:
                if progress.state.final:
                    interrupt(self._refusal(progress))

    def _follow(self) -> AsyncGenerator[Progress, None]:
        return self._queue.follow(self._pod.wrapper_name, self._pod.namespace, self._restore_secret)

    async def _restore_secret(self) -> None:
        """The hub may not watch Secrets, so it looks for a lost one only when the turn comes."""
        if not self._is_new and (submission := self._pod.find()):
            client = self._queue.cluster.client
            await self._persist(partial(secret.restore, client, submission, self._secret))

    async def _persist(self, write: Callable[[], Awaitable[None]]) -> None:
        """Retry through an API outage."""
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda e: is_transient(e) or is_transient(e.__cause__ or e)),
            wait=wait_fixed(1),
            before_sleep=lambda _: self._tell(users.NO_ANSWER, Progress(State.WAITING)),
        )
        try:
            await retrying(write)
        except (ApiError, QueueError) as error:
            self._spawner.log.error("Cannot queue %s: %s", self._pod.wrapper_name, error)
            raise Refusal(users.CANNOT_QUEUE) from None

    def _allow_for_a_machine(self, limit: asyncio.Timeout) -> None:
        """Extend the wait so that a new machine has time to start.

        It is extended only once, or a pool that keeps failing would keep the user waiting for ever.
        """
        if not self._extended:
            self._extended = True
            enough = (
                asyncio.get_running_loop().time() + self._queue.cluster.settings.machine_timeout
            )
            limit.reschedule(max(limit.when() or 0, enough))

    def _words(self, progress: Progress, limit: asyncio.Timeout) -> str:
        if progress.reason == Outcome.NEEDS_SCALE_UP:
            return users.MACHINE_STARTING
        if progress.state is State.ADMITTED:
            return progress.notice or users.YOUR_TURN
        words = [progress.notice, users.in_line(progress.position) if progress.position else ""]
        if progress.starts_by:
            left = (limit.when() or math.inf) - asyncio.get_running_loop().time()
            words.append(estimate(progress.starts_by, time.time() + left, progress.expected))
        elif submission := self._pod.find():
            words.append(self._spawner.context.history.past_waits(submission, progress))
        # Explain an estimate that has slipped. With no position, as when the dispatcher is down,
        # a missing estimate does not mean that the line has changed.
        if progress.moved:
            words.append(progress.moved)
            self._earliest_estimate = math.inf
        elif progress.position and (progress.starts_by or math.inf) > self._earliest_estimate + 60:
            words.append(users.OVERTAKEN if progress.overtaken else users.MOVED)
        self._earliest_estimate = min(self._earliest_estimate, progress.starts_by or math.inf)
        return Markup(" ").join(filter(None, words)) or users.JOINING

    def _tell(self, message: str, progress: Progress) -> None:
        self._spawner.progress_events.set_status(
            {
                "progress": 10 if progress.state is State.WAITING else 30,
                **as_event(message),
                "queue": {
                    "reason": progress.reason,
                    "position": progress.position,
                    "starts_by": progress.starts_by and 60 * math.ceil(progress.starts_by / 60),
                    "expected": progress.expected,
                },
            }
        )

    def _refusal(self, progress: Progress) -> Refusal:
        self._spawner.log.warning("Not starting %s: %s", self._spawner.pod_name, progress.message)
        return Refusal(
            users.cut_short(progress.notice) if progress.state.final else progress.notice
        )

    # Waiting for a machine

    async def _has_failed(
        self, attempt: ScaleUpAttempt, need: GpuNeed, placing: asyncio.Task[None]
    ) -> bool:
        await self._choices.look_again()
        # Once there is a node, what it waits for is its turn.
        if not self._choices.gpus.needs_a_machine(need):
            return False
        if placing.done():
            error = placing.exception()
            return isinstance(error, Refusal) and error.outcome == TIMED_OUT and attempt.has_begun
        submission = self._pod.find()
        return bool(submission and attempt.has_failed(self._queue, submission))

    # Stepping aside, to work without GPUs. `server.running_in_line` takes over from there.

    @property
    def may_step_aside(self) -> bool:
        possible = self._runs_without_gpus and self._waits_for_others
        return bool(possible and not self._stepping_aside.is_set())

    async def step_aside(self) -> None:
        """Raises `Declined` if the server could not start without GPUs either."""
        trial = await self._trial_without_gpus()
        if not trial or trial.verdict.outcome.waits:
            raise Declined(
                running.NO_ROOM_WITHOUT_GPUS if trial else running.CANNOT_START_WITHOUT_GPUS
            )
        self._stepping_aside.set()

    async def _consider_stepping_aside(self, progress: Progress) -> None:
        """Nothing is judged until there is a wait, so that a prompt start is not slowed."""
        self._waits_for_others = progress.state is State.WAITING and progress.reason in LONG_WAITS
        if self._waits_for_others and self._runs_without_gpus is None:
            self._runs_without_gpus = bool(await self._trial_without_gpus())
            try:
                if self._steps_aside_at_once:
                    await self.step_aside()
            except Declined as declined:
                self._spawner.progress_events.notice(str(declined))

    async def _trial_without_gpus(self) -> Trial | None:
        return await self._choices.trial_without_gpus(
            self._without_gpus, self._spawner.user_options
        )

    async def _until_place_is_held(self) -> None:
        await self._stepping_aside.wait()
        # If its turn comes first, the start goes on with its GPUs, and this task is cancelled.
        await AsyncRetrying(retry=retry_if_not_result(bool), wait=wait_fixed(1))(self._ask_to_hold)

    async def _ask_to_hold(self) -> bool:
        submission = self._spawner.place_in_line
        with suppress(ApiError):
            if submission and submission.backend.can(Capability.HELD_OFFERS):
                return await submission.backend.ask_to_hold(submission, self._spawner.turn_timeout)
        return False
