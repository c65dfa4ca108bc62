"""The dispatcher's loop: take what has changed, decide, write, and assume what was written."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.dispatch import metrics, statuses, transitions
from gpu_spawner.dispatch.assumed import Arrivals, Grants, Meter
from gpu_spawner.dispatch.objects import Objects, Runs
from gpu_spawner.dispatch.pools import NodeTemplateStore, Scaler
from gpu_spawner.dispatch.problems import Problems
from gpu_spawner.dispatch.publisher import Moves, Publisher
from gpu_spawner.dispatch.reservations import NO_STOPS, Reservations, stops
from gpu_spawner.dispatch.transitions import Gates, Transitions
from gpu_spawner.dispatch.watchdog import Watchdog
from gpu_spawner.dispatch.writer import StatusWriter
from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS, GatedPod
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, Wrapper
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.node_pools import SCALE_UP_EVENTS, latest_by_pod
from gpu_spawner.formats.snapshot import KINDS
from gpu_spawner.kube.cache import State
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import ChangeTracker, Cluster, Update, next_change
from gpu_spawner.queue.backends.selection import crd_is_ours
from gpu_spawner.queue.metrics import samples
from gpu_spawner.threads import in_thread

# WAS When the dispatcher next goes through everything, as opposed to what has just changed.
_LONGEST_LULL = 0.2
_OVERDUE = 1
_REST = 4  # as a multiple of the time that the last one took
_LONGEST_REST = 5


class Pace:
    """A full pass holds up the next decision, so it waits for a lull, and takes a small share of
    the time. On a small cluster that is a matter of milliseconds."""

    def __init__(self) -> None:
        self._first_change = self._last_change = 0.0
        self._timer = math.inf
        self._ended = self._cost = 0.0

    @property
    def due(self) -> float:
        lull = self._last_change + min(_LONGEST_LULL, 2 * self._cost)
        wanted = min(lull, self._first_change + _OVERDUE, self._timer)
        return max(wanted, self._ended + min(_LONGEST_REST, _REST * self._cost))

    def changed(self, now: float) -> None:
        self._first_change, self._last_change = min(self._first_change, now), now

    def wake_at(self, moment: float) -> None:
        """Something falls due then, even if the cluster does not change."""
        self._timer = min(self._timer, moment)

    def passed(self, began: float, ended: float) -> None:
        self._first_change = self._last_change = self._timer = math.inf
        self._ended, self._cost = ended, ended - began


# WAS Whether the dispatcher sees enough of the cluster to admit anything.
log = logging.getLogger(__name__)

RETRY = 2
_LEDGER: tuple[Kind[Any], ...] = (WRAPPERS, PODS, GATED_PODS)


class Visibility:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._denied: set[Kind[Any]] = set()
        self._ours: bool | None = None

    async def is_blind(self) -> bool:
        if any(self._cluster.trouble(kind) for kind in _LEDGER):
            return True
        return not await self._owns_the_crd() or await self._refused_in_passing()

    async def _owns_the_crd(self) -> bool:
        """Where it is another controller's, that one admits these wrappers, and two never may."""
        if self._cluster.watch(WRAPPERS).state is not State.CURRENT:
            self._ours = None
            return False
        while self._ours is None:
            try:
                self._ours = await crd_is_ours(self._cluster.client)
            except ApiError:
                await asyncio.sleep(RETRY)
            if self._ours is False:
                log.warning(
                    "The AppWrapper CRD is not ours, so admission is left to its own controller."
                )
        return self._ours

    async def _refused_in_passing(self) -> bool:
        """Whether a kind was refused that we may in fact read.

        An API server that is starting refuses everyone for a moment. Taking that for a lack of
        permission would admit the whole line unchecked, until the cache tried again.
        """
        refused = {kind for kind in KINDS if self._cluster.watch(kind).state is State.FORBIDDEN}
        self._denied &= refused
        may = self._cluster.client.may
        for kind in refused - self._denied:
            with suppress(ApiError):
                if not (await may("list", kind.resource) and await may("watch", kind.resource)):
                    self._denied.add(kind)
        return refused != self._denied


# The event loop, and so the Lease's renewal, gets a turn after this many statuses.
_STEPS_AT_A_TIME = 100
_RETRY_BUG = 60


class Dispatcher:
    """One term of leadership. What it remembers only saves work: the cluster is the state.

    Each change gets a quick pass, which moves whatever can move. A full pass follows once there
    is a lull. It says why the rest wait, publishes the line, and looks after timers and pools.
    """

    def __init__(
        self,
        cluster: Cluster,
        scope: DispatcherScope,
        hub_namespaces: tuple[str, ...],
        notice: float,
        holder: str,
    ) -> None:
        self._cluster, self._scope, self._notice = cluster, scope, notice
        self._hub_namespaces = hub_namespaces
        self._tasks = asyncio.TaskGroup()
        self._wake = asyncio.Event()
        self._feed, self._pace, self._arrivals = ChangeTracker(cluster), Pace(), Arrivals()
        self._grants = Grants()
        self._visibility = Visibility(cluster)
        self._objects = Objects(cluster)
        self._runs = Runs(self._tasks, self._touch)
        self._writer = StatusWriter(cluster, self._written)
        self._publisher = Publisher(cluster.client, holder)
        self._moves = Moves()
        self._problems = Problems(cluster)
        self._templates = NodeTemplateStore(cluster)
        self._meter = Meter(cluster)
        self._reservations = Reservations(cluster, scope)
        self._scaler = Scaler(cluster)
        self._state: ClusterState | None = None
        self._seen = -1  # the cluster's version at the last pass
        self._touched: set[str] = set()
        self._tripped: set[str] = set()  # uids

    async def run(self, watchdog: Watchdog) -> None:
        await self._cluster.answered()
        with self._cluster.changes() as self._wake:
            async with self._tasks:
                self._tasks.create_task(self._publisher.run())
                while True:
                    if await self._visibility.is_blind():
                        self._publisher.withdraw()
                        due = time.time() + RETRY
                    else:
                        with watchdog.passing():
                            due = await self._turn()
                    await next_change(self._wake, due - time.time() if due < math.inf else None)

    async def _turn(self) -> float:
        """Do whatever is due. The result is when to come back if nothing changes."""
        now = time.time()
        if changed := self._seen != self._cluster.version or bool(self._touched):
            self._pace.changed(now)
        full = self._pace.due <= now
        if changed or full:
            await self._pass(full)
        else:
            await self._writer.flush()
        self._pace.wake_at(self._writer.retry_at)
        return min(self._writer.due, self._pace.due)

    async def _pass(self, full: bool) -> None:
        # First, so that no work gets in ahead of a reservation that was there before it.
        retry_at = await self._reservations.check(again=full)
        await self._runs.outlast_deleted(lambda key: self._cluster.watch(WRAPPERS).records.get(key))
        # All of this is read at one moment, so that each write names the version that was judged.
        began, self._seen = time.time(), self._cluster.version
        update, wrappers, busy = self._feed.take(), self._wrappers(), set(self._runs.busy)
        touched, self._touched = update.touched | self._touched, set()

        if full:
            self._writer.forgive()
        line = await in_thread(self._decide, update, wrappers, full)
        if full:
            places = await in_thread(places_in, line)
            self._publisher.offer(self._moves.noted_in(places, wrappers.values()))
            metrics.LATEST[:] = await in_thread(samples, line.state, places)
            await in_thread(metrics.BY_TEAM.note, line.state, line.state.snapshot.workloads)
            uids = {wrapper.meta.uid for wrapper in wrappers.values()}
            self._tripped &= uids
            self._runs.keep_only(uids)
            self._arrivals.keep_only(uids)
        moving = (*(one.key for one in line.admitted), *line.victims, *line.preempting, *touched)
        keys = wrappers if full else dict.fromkeys(moving)
        due = await self._step(line, wrappers, keys, busy, full)
        if full:
            self._pace.passed(began, time.time())
            self._pace.wake_at(line.due)
        self._pace.wake_at(min(due, retry_at))
        await self._writer.flush()
        if full:
            await self._look_after_the_rest(line, wrappers)

    def _wrappers(self) -> dict[str, Wrapper]:
        """The AppWrappers and gated pods of all namespaces, by workload key."""
        gated = {pod.workload.key: pod for pod in self._cluster.records(GATED_PODS)}
        found = {**self._cluster.watch(WRAPPERS).records, **gated}
        snapshot = self._cluster.snapshot()
        for key, wrapper in found.items():
            if wrapper.workload.has_claims_to_count:
                resolved_claims, claims = snapshot.resolved_claims, snapshot.claims
                counted = resolved_claims.workloads.get(key) or claims.counted(
                    wrapper.workload, resolved_claims.payers
                )
                found[key] = replace(wrapper, workload=counted)
        return found

    def _decide(self, update: Update, wrappers: Mapping[str, Wrapper], full: bool) -> Line:
        """This runs in a thread, so that no size of cluster can make the leader lose its Lease."""
        update = replace(update, snapshot=self._as_served(update.snapshot))
        update = self._arrivals.stamp(self._grants.checked(update))
        state = self._state = self._meter.stamp(update).applied_to(self._state)
        # After a switch to another back end, we admit no more, but see out what we have admitted.
        admitting = state.snapshot.settings.backend in ("auto", "builtin")
        waiters = [one for one in state.served if admitting and one.workload.key in wrappers]
        line = Line(state, time.time(), waiters)
        self._meter.note(line)
        line = line.finish() if full else line.decide()
        self._grants.note(line)
        return line

    def _as_served(self, snapshot: Snapshot) -> Snapshot:
        """The chart says where hubs' servers run. Without it, only our own flags do."""
        if not snapshot.settings.strict_namespaces:
            settings = replace(snapshot.settings, hub_namespaces=self._hub_namespaces)
            snapshot = replace(snapshot, settings=settings)
        return self._scope.over(snapshot)

    async def _step(
        self,
        line: Line,
        wrappers: Mapping[str, Wrapper],
        keys: Iterable[str],
        busy: Collection[str],
        full: bool,
    ) -> float:
        """Hand the next status of each of these to the writer. The result is their next timer."""
        found = (wrappers[key] for key in keys if key in wrappers)
        served = [wrapper for wrapper in found if self._scope.serves(wrapper.meta.namespace)]
        self._arrivals.note(wrapper.workload for wrapper in served)
        answered = await transitions.answer_extensions(line, served) if full else {}
        offered = offered_machines(self._cluster) if line.state.snapshot.may_grow_unseen else None
        any_runs = any(wrapper.workload.phase.admitted for wrapper in served)
        to_stop = NO_STOPS
        if any_runs and any(one.stops for one in line.state.snapshot.reservations):
            to_stop = await in_thread(stops, line.state, line.now, self._notice)
        steps = Transitions(line, self._notice, self._arrivals, offered, to_stop)
        gates, retry_at = Gates(steps), math.inf
        for count, wrapper in enumerate(served, 1):
            try:
                if isinstance(wrapper, GatedPod):
                    self._writer.want(wrapper, gates.next(wrapper))
                elif wrapper.meta.deletion_timestamp or wrapper.meta.uid in busy:
                    self._writer.want(wrapper, wrapper.status)
                else:
                    current = answered.get(wrapper.workload.key, wrapper)
                    self._writer.want(wrapper, self._next(current, steps))
            except Exception as error:
                retry_at = self._report_bug(wrapper, error)
            if error_in_pass := line.errors.get(wrapper.workload.key):
                retry_at = self._report_bug(wrapper, error_in_pass)
            if not count % _STEPS_AT_A_TIME:
                await asyncio.sleep(0)
        return min(steps.due, retry_at)

    def _report_bug(self, wrapper: Wrapper, error: Exception) -> float:
        """Log it once for each wrapper. It holds up nobody else. The result is when to retry."""
        metrics.WORKLOAD_ERRORS.inc()
        if wrapper.meta.uid not in self._tripped:
            self._tripped.add(wrapper.meta.uid)
            log.error("%s could not be judged", wrapper.workload.title, exc_info=error)
        return time.time() + _RETRY_BUG

    def _next(self, wrapper: Wrapper, steps: Transitions) -> Status:
        workload, status, done = wrapper.workload, wrapper.status, self._runs.done(wrapper)
        if workload.phase.admitted:
            if done and done.failure:
                return statuses.ended(status, wrapper, done.failure, steps.line.now)
            if not (done or status.isdispatched):
                self._runs.start(wrapper, self._objects.create)
            elif self._objects.unwatched(wrapper):
                self._runs.start(wrapper, self._objects.watch)
            elif self._objects.outgrown(wrapper):
                self._runs.start(wrapper, self._objects.scale_back)
            else:
                items = self._objects.states(wrapper)
                return steps.admitted(wrapper, items, self._objects.rejected(wrapper, items))
            return status
        if status.objects and not done:
            self._runs.start(wrapper, self._objects.delete)
            return status
        if status.objects:
            return status.but(objects=(), isdispatched=False)
        if workload.phase.in_line:
            status = steps.waiting(wrapper)
        return status if status.canrun else statuses.counted(status, steps.pods_of(workload))

    async def _look_after_the_rest(self, line: Line, wrappers: Mapping[str, Wrapper]) -> None:
        self._problems.report(self._tasks)
        self._pace.wake_at(await self._meter.keep(line))
        self._pace.wake_at(await self._reservations.report(line))
        await self._templates.keep(line.state.snapshot)
        if self._scope.scale_up:
            buyers = (wrappers[key] for key in line.allocations.new_nodes if key in wrappers)
            keys = [wrapper.workload.key for wrapper in buyers if _buys(wrapper)]
            self._pace.wake_at(await self._scaler.act(line, keys))

    def _touch(self, key: str) -> None:
        self._touched.add(key)
        self._wake.set()

    def _written(self, old: Wrapper, new: Wrapper) -> None:
        if new.status.state != old.status.state:
            log.info("%s is %s. %s", new.workload.title, new.status.state, new.status.message)
        if new.status.canrun and not old.status.canrun:
            metrics.WAIT.observe(max(0, time.time() - new.workload.queueing.created))
            if not isinstance(new, GatedPod):
                self._runs.start(new, self._objects.create)


def _buys(wrapper: Wrapper) -> bool:
    """Nodes are bought once a wrapper's status says that it needs them, and somebody wants it."""
    return wrapper.workload.phase is Phase.PROVISIONING


def offered_machines(cluster: Cluster) -> dict[str, bool] | None:
    """By pod uid, or None if Events cannot be read. The first call starts watching them."""
    caches = [cluster.watch(kind) for kind in SCALE_UP_EVENTS]
    if any(cache.trouble for cache in caches):
        return None
    return latest_by_pod(answer for cache in caches for answer in cache.records.values())
