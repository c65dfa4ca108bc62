"""One start of a server: resolve its options, check its pod, then create that pod or queue it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import cache
from logging import Logger
from uuid import uuid4

from markupsafe import Markup
from tornado.web import HTTPError

from gpu_spawner.core.messages import budgets, gpu_choice, running, users
from gpu_spawner.core.model.resources import CPU, MEMORY, NOTHING
from gpu_spawner.core.model.settings import parse_count
from gpu_spawner.core.model.verdict import Fault, Outcome, Verdict
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import Json, convert
from gpu_spawner.history.schema import End, Run, RunKind
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.clock import time_tag
from gpu_spawner.hub.errors import OTHER, Declined, Refusal
from gpu_spawner.hub.monitoring import metrics
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.options.budgets import budget_that_ends
from gpu_spawner.hub.options.build import PodBuilder
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.names import FORM_SHOWN, GPU, GPU_MODEL, names_in
from gpu_spawner.hub.options.resolve import (
    NO_LONGER_OFFERED,
    ResolvedOptions,
    hold_to_profiles,
)
from gpu_spawner.hub.pod import admission
from gpu_spawner.hub.pod.user_pod import Terms
from gpu_spawner.hub.server import stop
from gpu_spawner.hub.server.wait import Wait
from gpu_spawner.hub.server_record import ServerPhase, ServerRecord
from gpu_spawner.hub.spawn_page import form
from gpu_spawner.hub.upstream.handlers import (
    HubLimits,
    gives_up_gpus,
    is_ours,
    is_replay,
    posted_form,
)
from gpu_spawner.queue.backends.base import NO_QUEUE

_NEVER = 365 * 86400


class Launch:
    """`GPUSpawner` calls these methods as the hub and KubeSpawner reach each step of a spawn."""

    # `resolve_options` sets these.
    _choices: Choices
    _builder: PodBuilder
    _asked: Json
    _resolved: ResolvedOptions
    _works_in_line: bool  # whether its options ask to start without GPUs, should it have to wait

    def __init__(self, spawner: SpawnerBase) -> None:
        self.failures = Failures(spawner)
        self.deadline = StartDeadline(spawner)
        self._spawner = spawner
        self._spawn = spawner.spawn_task
        self._events = spawner.progress_events
        self._hub_limits = HubLimits(spawner.handler)
        self._gives_up_gpus = gives_up_gpus(spawner.handler)
        self._wait: Wait | None = None
        self._watching: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None

    @property
    def cancelled(self) -> bool:
        return bool(self._spawn and self._spawn.cancelled())

    @property
    def may_start_without_gpus(self) -> bool:
        return bool(self._wait and self._wait.may_step_aside)

    async def start_without_gpus(self) -> None:
        if not self._wait:
            raise Declined(running.NOT_WAITING)
        if not self._wait.may_step_aside:
            raise Declined(running.CANNOT_START_WITHOUT_GPUS)
        await self._wait.step_aside()

    def interrupt(self, refusal: Refusal) -> bool:
        return self.deadline.interrupt(refusal)

    async def resolve_options(self) -> None:
        spawner = self._spawner
        if not isinstance(spawner.user_options or {}, dict):
            raise Refusal('The options must be a JSON object, such as {"gpu": 1}.')
        self._choices = choices = await Choices.load(spawner, patient=True)
        self._builder = PodBuilder(choices)
        given = dict(spawner.user_options or {})
        self._asked, replayed = ({}, given) if is_replay(spawner.handler) else (given, {})
        self.failures.team = choices.team(given)
        self._resolved = resolved = await choices.resolve(self._asked, replayed)
        spawner.user_options = options = resolved.options
        self._works_in_line = choices.pop_gpu_meanwhile(self._asked, options)
        if is_ours(spawner.handler):
            # These options are for this start alone, and the user's own choice is remembered.
            spawner.saved_options, resolved.to_store = spawner.record.accepted_options, {}
        elif FORM_SHOWN in (posted := posted_form(spawner.handler)):
            own = await form.own_choice(choices, posted, resolved)
            spawner.saved_options, resolved.to_store = own
        if self._gives_up_gpus and choices.chosen_gpus(options)[0]:
            options[GPU], resolved.scale_up = 0, None
        for notice in filter(None, [spawner.record.last_ending, *resolved.notices]):
            spawner.log.info("Telling %s: %s", spawner.user.name, notice)
            self._events.notice(notice)
        for notice in resolved.notices:
            self._events.lasting_notice(notice)

    @asynccontextmanager
    async def under_way(self) -> AsyncIterator[None]:
        """KubeSpawner's own start runs inside this."""
        try:
            async with self.failures.recorded(), self.deadline.enforced():
                yield
            self._spawner.advance(self._spawner.record.finish_start())
            self._tell_gpus()
        finally:
            self._events.end()
            if self._watching:
                self._watching.cancel()

    def check_options(self, profiles: list[Json]) -> None:
        """Check the options against `profile_list` as it is now that the site's hooks have run."""
        options = self._spawner.user_options
        for notice in hold_to_profiles(profiles, options, self._asked):
            self._events.lasting_notice(notice)
        self.failures.typed = profile_list.typed(profiles, options)

    async def add_gpus(self) -> None:
        if not await self._builder.add_gpus(self._asked):
            self._resolved.scale_up = None
            self._events.lasting_notice(NO_LONGER_OFFERED)

    async def create(self, pod: Json, directly: Callable[[], Awaitable[bool]]) -> bool:
        """Send the pod that KubeSpawner has built to the queue, or else create it `directly`."""
        spawner, choices, builder = self._spawner, self._choices, self._builder
        if spawner.record.kept_place or self._gives_up_gpus:
            pod.update(builder.without_gpus(pod))
        if self._gives_up_gpus and spawner.user_pod.claims_gpus(pod):
            raise Refusal(running.ONLY_WITH_GPUS)
        as_built = deepcopy(dict(pod))
        terms = await builder.finish(pod, spawner.user_options)
        requests = convert(pod["spec"], PodSpec).requests("spec")
        self.failures.team, self.failures.requests = terms.team, requests
        if choices.gpus.is_heavy(requests) or spawner.user_pod.claims_gpus(pod):
            await self._check(pod, terms)
            if choices.backend.queues:
                await builder.hold_to_volumes(pod, terms, is_queued=True)
                if await self._queue(deepcopy(dict(pod)), terms, builder.without_gpus(as_built)):
                    await spawner.until_running()
                    return True
                pod.update(as_built)
                return await self.create(pod, directly)
            _say_once(spawner.log, f"GPU servers start as plain pods. {NO_QUEUE}")
        await builder.hold_to_volumes(pod, terms, is_queued=False)
        await builder.avoid_maintenance(pod, terms)
        # This start needs no queue, so give up any place that was kept across a hub restart.
        await stop.remove_wrapper(spawner)
        self._accept(spawner.record)
        self._events.end()
        return await directly()

    async def _check(self, pod: Json, terms: Terms) -> None:
        spawner, backend = self._spawner, self._choices.backend
        # This comes before the dry run, which the chart's policy would refuse with less to say.
        if backend.refusal:
            verdict = Verdict(Outcome.INVALID, Fault(backend.refusal))
            raise Refusal(users.explain(verdict), verdict.outcome.value)
        trial = await self._builder.check(pod, await self._dry_run(pod), terms)
        spawner.advance(spawner.record.with_workload(trial.workload))
        await admission.give_gpus(self._choices.queue.cluster, pod, trial.source)
        if not backend.queues and trial.verdict.obstacle:
            self.failures.may_find_no_room = True
            self._events.notice(trial.sentence)

    async def _dry_run(self, pod: Json) -> Json:
        """Dry-run the pod, and remove whatever an earlier start has left under its name."""
        spawner, client = self._spawner, self._choices.queue.cluster.client
        earlier = spawner.user_pod.find()
        waiting = earlier if earlier and earlier.workload.phase.in_line else None
        if earlier and not waiting:
            await spawner.stop(now=True)
        try:
            return await admission.dry_run(client, pod)
        except admission.NameTaken:
            # Under Kueue with no AppWrapper, the old pod is itself this user's place in line.
            if not (waiting and waiting.resource.kind == "Pod"):
                await spawner.stop(now=True)
            return await admission.dry_run(client, admission.unnamed(pod))

    async def _queue(self, pod: Json, terms: Terms, without_gpus: Json) -> bool:
        """Wait in line. Returns False if the server is to start without its GPUs instead."""
        spawner = self._spawner
        if spawner.record.phase is ServerPhase.STOPPED:
            raise Refusal(users.LEFT)  # it was cancelled while its pod was being checked
        self._accept(spawner.record.join_line(spawner.user_options))
        joined = time.monotonic()
        self.deadline.suspend()
        self._wait = wait = Wait(self._choices, without_gpus, self._works_in_line)
        with self._hub_limits.not_counted():
            placed = await wait.in_line(pod, terms, self._resolved.scale_up)
        self.deadline.begin_again()
        # The server's age begins now, so that a culler ignores the wait.
        spawner.mark_started_now()
        if not placed:
            spawner.advance(spawner.record.keep_place(wait.began))
            if self._choices.chosen_gpus(spawner.user_options)[0]:
                spawner.user_options = spawner.user_options | {GPU: 0}
            self._builder.forget_gpus()
            self._events.notice(running.STARTING_WITHOUT_GPUS)
            return False
        metrics.WAIT.observe(time.monotonic() - joined)
        self._watching = asyncio.create_task(wait.watch_for_loss(self.interrupt))
        ends_at = self._ends_at()
        spawner.advance(spawner.record.admit(time.time() if wait.was_long else 0, ends_at))
        self._tell_gpus()
        if ends_at:
            self._events.notice(Markup(users.ends_at(time_tag(ends_at))))
        if name := budget_that_ends(spawner.user_pod.find()):
            self._events.notice(budgets.sets_the_limit(name))
        self._events.end()
        return True

    async def give_up_gpus(self) -> None:
        """Leave the line because no machine came, so that the start can begin again."""
        spawner = self._spawner
        self._events.lasting_notice(users.no_machine_came(spawner.user_options[GPU]))
        spawner.log.warning("No machine came for %s, so it starts without GPUs", spawner.pod_name)
        self.deadline.begin_again()
        await spawner.stop(now=True)
        self._builder.forget_gpus()
        spawner.user_options, self._resolved.scale_up = spawner.user_options | {GPU: 0}, None
        spawner.mark_started_now()
        spawner.advance(spawner.record.give_up_gpus())

    def _accept(self, record: ServerRecord) -> None:
        """Remember options that were not refused. The stored profile is saved in the background."""
        configured = self._spawner.context.configured("max_jobs_per_user")
        if self._spawner.max_jobs_per_user and not configured:
            record = record.with_jobs_by_hook()
        self._spawner.advance(record.with_start_accepted(self._spawner.saved_options or {}))
        # The hub finds a server's pod by KubeSpawner's own state, which may have changed too.
        self._spawner.save_state()
        self._saving = self._saving or asyncio.create_task(
            self._choices.store.save(self._resolved.to_store)
        )

    def _ends_at(self) -> float:
        submission = self._spawner.user_pod.find()
        if not (submission and (limit := submission.workload.request.time_limit)):
            return 0
        # We may see that its wait at the scheduler is over before the dispatcher records that.
        workload = submission.workload
        began = workload.phase is not Phase.UNSCHEDULED and workload.admission.admitted_at
        return (began or time.time()) + limit

    def _tell_gpus(self) -> None:
        """Called again once the server runs, as we may not have seen its pod's node before."""
        spawner, record = self._spawner, self._spawner.record
        if record.workload and not record.gpus_given:
            gpus = spawner.user_pod.gpus(record.workload).items()
            if given := " ".join(gpu_choice.given(n, model) for model, n in gpus if model.name):
                spawner.advance(record.with_gpus_given(given))
                self._events.notice(given)


class StartDeadline:
    """A start's `start_timeout`, in which time in line does not count."""

    def __init__(self, spawner: SpawnerBase) -> None:
        self._spawner = spawner
        self._seconds = spawner.start_timeout
        self._timeout: asyncio.Timeout | None = None
        self._interruption: Refusal | None = None

    def take_over(self) -> None:
        """Hide `start_timeout` from the hub, so that `enforced` can enforce it instead.

        The hub reads it once, before we know whether this server must wait in line.
        """
        self._seconds, self._spawner.start_timeout = self._spawner.start_timeout, _NEVER

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        self._spawner.start_timeout = self._seconds
        try:
            async with asyncio.timeout(self._seconds) as self._timeout:
                yield
        except TimeoutError as error:
            if self._interruption:
                raise self._interruption from None
            raise TimeoutError(str(error) or f"No server after {self._seconds} s.") from error
        finally:
            self._timeout = None

    def suspend(self) -> None:
        self._set(None)

    def begin_again(self) -> None:
        self._set(asyncio.get_running_loop().time() + self._seconds)

    def interrupt(self, refusal: Refusal) -> bool:
        """Expire now, with this refusal. Returns False if the start is not under way."""
        if self._timeout is None or self._interruption:
            return False
        self._set(0)
        self._interruption = refusal
        return True

    def _set(self, when: float | None) -> None:
        if self._timeout and not (self._timeout.expired() or self._interruption):
            self._timeout.reschedule(when)


class Failures:
    """A start that is refused, or that fails for what its user chose, is not the hub's failure.

    This keeps the hub from counting such a start, and from replaying its options.
    """

    def __init__(self, spawner: SpawnerBase) -> None:
        self.typed: Json = {}  # unlisted choices, which only starting the server can prove good
        self.may_find_no_room = False  # its pod goes to a full cluster that has no queue
        # What it asked for, as far as that is known, for the history.
        self.team, self.requests = "", NOTHING
        self._spawner = spawner
        self._hub_limits = HubLimits(spawner.handler)
        self._refused = False

    @asynccontextmanager
    async def recorded(self) -> AsyncIterator[None]:
        """Record any refusal that is raised inside, by us or by a site's hook."""
        spawner = self._spawner
        await spawner.context.connect()
        try:
            yield
        except HTTPError as error:
            if error.status_code < 500:
                self.refuse(error.outcome if isinstance(error, Refusal) else OTHER)
            raise
        except Exception:
            spawner.context.history.expect(spawner.user_pod, End.FAILED)
            if not self.typed:
                raise
            spawner.log.exception("%s failed with an unlisted choice", spawner.pod_name)
            self._forget_typed()
            self.refuse(OTHER)
            names = (name.removesuffix(profile_list.UNLISTED) for name in self.typed)
            raise Refusal(users.did_not_start_with(names)) from None

    def refuse(self, outcome: str) -> None:
        spawner, self._refused = self._spawner, True
        metrics.REFUSALS.labels(outcome).inc()
        # A start that has a wrapper is recorded by that.
        recorder = None if spawner.record.queued else spawner.context.history.recorder
        if recorder and (run := self._as_run()).gpus:
            recorder.add(run)
        # The hub has already saved the refused options, and would replay them next time.
        spawner.saved_options = spawner.record.accepted_options

    def close(self) -> None:
        """Called when the hub has cleared up after this start, just before it counts a failure."""
        if self._refused:
            self._hub_limits.forgive_refusal()
        elif self._spawner.spawn_is_under_way and (self.typed or self.may_find_no_room):
            # It failed for what its user chose, such as an image in which no server ever answers.
            self._forget_typed()
            self._hub_limits.forgive_failure()

    def _forget_typed(self) -> None:
        spawner, accepted = self._spawner, self._spawner.record.accepted_options
        options = {k: v for k, v in accepted.items() if (k, v) not in self.typed.items()}
        spawner.advance(spawner.record.with_accepted_options(options))
        spawner.saved_options = options

    def _as_run(self) -> Run:
        spawner, now = self._spawner, time.time()
        options = spawner.user_options if isinstance(spawner.user_options, dict) else {}
        in_pod = spawner.context.queue.cluster.settings.gpu_count(self.requests)
        return Run(
            id=uuid4().hex,
            kind=RunKind.NOTEBOOK,
            name=spawner.user_pod.key,
            user=spawner.user.name,
            team=self.team or DEFAULT_TEAM,
            gpus=in_pod or parse_count(options.get(GPU) or 0) or 0,
            submitted=now,
            last_seen=now,
            ending=End.REFUSED,
            models="|".join(names_in(options.get(GPU_MODEL))),
            cpu=self.requests[CPU],
            memory=self.requests[MEMORY],
        )


@cache
def _say_once(log: Logger, message: str) -> None:
    log.warning("%s", message)
