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
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.dispatch import metrics, statuses, transitions
from gpu_spawner.dispatch.assumed import Arrivals, Grants, Meter
from gpu_spawner.dispatch.objects import Objects, ObjectTasks
from gpu_spawner.dispatch.pools import Scaler
from gpu_spawner.dispatch.problems import BudgetWarnings, Problems
from gpu_spawner.dispatch.publisher import Publisher
from gpu_spawner.dispatch.reservations import NO_STOPS, Reservations, stops
from gpu_spawner.dispatch.transitions import Transitions
from gpu_spawner.dispatch.watchdog import Watchdog
from gpu_spawner.dispatch.writer import StatusWriter
from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS, GatedPod
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, Wrapper
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.node_pools import SCALE_UP_EVENTS, latest_by_pod
from gpu_spawner.formats.reservation import RESERVATIONS
from gpu_spawner.formats.snapshot import KINDS
from gpu_spawner.kube.cache import State
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import ChangeTracker, Cluster, Update, next_change
from gpu_spawner.queue.backends.selection import crd_is_ours
from gpu_spawner.queue.budget_meter import BudgetMeter
from gpu_spawner.queue.metrics import samples
from gpu_spawner.threads import in_thread

log = logging.getLogger(__name__)

# The pace of full passes, in seconds.
_LONGEST_LULL = 0.2
_OVERDUE = 1
_REST = 4  # as a multiple of the time that the last one took
_LONGEST_REST = 5

_RETRY_BLIND = 2
_NEEDED_TO_ADMIT: tuple[Kind[Any], ...] = (WRAPPERS, PODS, GATED_PODS)

# The event loop, and so the Lease's renewal, gets to run after this many statuses.
_STATUSES_AT_A_TIME = 100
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
        self._changes, self._pace = ChangeTracker(cluster), Pace()
        self._arrivals, self._grants, self._meter = Arrivals(), Grants(), Meter(cluster)
        self._budgets = BudgetMeter(cluster)
        self._visibility = Visibility(cluster)
        self._objects = Objects(cluster)
        self._object_tasks = ObjectTasks(self._tasks, self._touch)
        self._writer = StatusWriter(cluster, self._written)
        self._publisher = Publisher(cluster.client, holder)
        self._problems, self._warnings = Problems(cluster), BudgetWarnings(cluster.client)
        self._reservations = Reservations(cluster, scope)
        self._scaler = Scaler(cluster)
        self._state: ClusterState | None = None
        self._seen = -1  # the cluster's version at the last pass
        self._touched: set[str] = set()  # the keys whose objects have been worked on since
        self._failed: set[str] = set()  # the uids whose exception has been logged

    async def run(self, watchdog: Watchdog) -> None:
        await self._cluster.answered()
        with self._cluster.changes() as self._wake:
            async with self._tasks:
                self._tasks.create_task(self._publisher.run())
                while True:
                    if await self._visibility.is_blind():
                        self._publisher.withdraw()
                        due = time.time() + _RETRY_BLIND
                    else:
                        with watchdog.passing():
                            due = await self._tick()
                    await next_change(self._wake, due - time.time() if due < math.inf else None)

    async def _tick(self) -> float:
        """Do whatever is due, and return when to come back if nothing changes."""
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
        reservations = self._cluster.watch(RESERVATIONS)
        checked, retry_at = reservations.changes, await self._reservations.check(again=full)
        await self._object_tasks.outlast_deleted(self._cluster.watch(WRAPPERS))
        await self._scaler.label_nodes()
        # An edit that came meanwhile is about to count as seen, and has not been judged.
        retry_at = retry_at if reservations.changes == checked else time.time()
        # All of this is read at one moment, so that each write names the version that was judged.
        began, self._seen = time.time(), self._cluster.version
        update, wrappers = self._changes.take(), self._wrappers()
        busy = set(self._object_tasks.busy)
        touched, self._touched = update.touched | self._touched, set()

        line = await in_thread(self._decide, update, wrappers, full)
        if full:
            await self._publish(line, wrappers)
            self._forget_all_but({wrapper.meta.uid for wrapper in wrappers.values()})
            self._writer.retry_refused()
            due = min(await self._advance(line, wrappers.values(), busy, full), line.due)
            self._pace.passed(began, time.time())
        else:
            evicted = *line.victims, *line.spare.endings
            keys = (*(one.key for one in line.admitted), *evicted, *line.preempting, *touched)
            moving = (wrappers[key] for key in dict.fromkeys(keys) if key in wrappers)
            due = await self._advance(line, moving, busy, full)
        self._pace.wake_at(min(due, retry_at))
        await self._writer.flush()
        if line.state.snapshot.budgets:
            await in_thread(self._budgets.note, line.state, line.now)
        if full:
            await self._look_after_the_rest(line, wrappers)

    def _wrappers(self) -> dict[str, Wrapper]:
        """Return the AppWrappers and gated pods of all namespaces, by workload key."""
        gated = {pod.workload.key: pod for pod in self._cluster.records(GATED_PODS)}
        found = {**self._cluster.watch(WRAPPERS).records, **gated}
        snapshot = self._cluster.snapshot()
        for key, wrapper in found.items():
            if wrapper.workload.has_claims_to_count:
                resolved, claims = snapshot.resolved_claims, snapshot.claims
                counted = resolved.workloads.get(key)
                counted = counted or claims.counted(wrapper.workload, resolved.payers)
                found[key] = replace(wrapper, workload=counted)
        return found

    def _decide(self, update: Update, wrappers: Mapping[str, Wrapper], full: bool) -> Line:
        """Run the pass. It is called in a thread, so that no size of cluster costs the Lease."""
        update = replace(update, snapshot=self._budgets.stamp(self._as_served(update.snapshot)))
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
        """Add our flags. They say where hubs' servers run, unless the chart does."""
        if not snapshot.settings.strict_namespaces:
            settings = replace(snapshot.settings, hub_namespaces=self._hub_namespaces)
            snapshot = replace(snapshot, settings=settings)
        return self._scope.over(snapshot)

    async def _publish(self, line: Line, wrappers: Mapping[str, Wrapper]) -> None:
        places = await in_thread(places_in, line)
        self._publisher.submit(places, wrappers.values())
        metrics.LATEST[:] = await in_thread(samples, line.state, places)
        await in_thread(metrics.BY_TEAM.note, line.state, line.state.snapshot.workloads)

    def _forget_all_but(self, uids: set[str]) -> None:
        self._failed &= uids
        self._object_tasks.keep_only(uids)
        self._arrivals.keep_only(uids)

    async def _advance(
        self, line: Line, wrappers: Iterable[Wrapper], busy: Collection[str], full: bool
    ) -> float:
        """Hand each wrapper's next status to the writer, and return when one is next due."""
        served = [wrapper for wrapper in wrappers if self._scope.serves(wrapper.meta.namespace)]
        self._arrivals.note(wrapper.workload for wrapper in served)
        answered = await transitions.answer_extensions(line, served) if full else {}
        scale_ups = self._scale_ups() if line.state.snapshot.may_grow_unseen else None
        any_runs = any(wrapper.workload.phase.admitted for wrapper in served)
        to_stop = NO_STOPS
        if any_runs and any(one.stops for one in line.state.snapshot.reservations):
            to_stop = await in_thread(stops, line.state, line.now, self._notice)
        moves = Transitions(line, self._notice, self._arrivals, scale_ups, to_stop)
        retry_at = math.inf
        for count, wrapper in enumerate(served, 1):
            try:
                if isinstance(wrapper, GatedPod):
                    self._writer.want(wrapper, moves.gated(wrapper))
                elif wrapper.meta.deletion_timestamp or wrapper.meta.uid in busy:
                    self._writer.want(wrapper, wrapper.status)
                else:
                    current = answered.get(wrapper.workload.key, wrapper)
                    self._writer.want(wrapper, self._next(current, moves))
            except Exception as error:
                retry_at = self._report_bug(wrapper, error)
            if error_in_pass := line.errors.get(wrapper.workload.key):
                retry_at = self._report_bug(wrapper, error_in_pass)
            if not count % _STATUSES_AT_A_TIME:
                await asyncio.sleep(0)
        return min(moves.due, retry_at)

    def _report_bug(self, wrapper: Wrapper, error: Exception) -> float:
        """Log an exception once for each wrapper, and return when to try that wrapper again."""
        metrics.WORKLOAD_ERRORS.inc()
        if wrapper.meta.uid not in self._failed:
            self._failed.add(wrapper.meta.uid)
            log.error("%s could not be judged", wrapper.workload.title, exc_info=error)
        return time.time() + _RETRY_BUG

    def _next(self, wrapper: Wrapper, moves: Transitions) -> Status:
        """Return a wrapper's next status. It does not move while its objects are worked on."""
        workload, status, now = wrapper.workload, wrapper.status, moves.line.now
        objects, tasks = self._objects, self._object_tasks
        done = tasks.done(wrapper)
        if workload.phase.admitted:
            if done and done.failure:
                return statuses.ended(status, wrapper, done.failure, now)
            if not (done or status.isdispatched):
                tasks.start(wrapper, objects.create)
            elif objects.unwatched(wrapper):
                tasks.start(wrapper, objects.watch)
            elif objects.outgrown(wrapper):
                tasks.start(wrapper, objects.scale_back)
            else:
                items = objects.states(wrapper)
                return moves.admitted(wrapper, items, objects.rejected(wrapper, items))
            return status
        if status.objects and not done:
            tasks.start(wrapper, objects.delete)
            return status
        if status.objects:
            return status.but(objects=(), isdispatched=False)
        if workload.phase.in_line:
            if self._meter.deleted_users.submitted(workload, self._cluster.settings):
                return statuses.ended(status, wrapper, Ending(Cause.USER_DELETED), now)
            status = moves.waiting(wrapper)
        pods = moves.line.state.pods_of(workload)
        return status if status.canrun else statuses.counted(status, pods)

    def _scale_ups(self) -> dict[str, bool] | None:
        """Return, by pod uid, whether an autoscaler is adding a node for it, or None if Events
        cannot be read. The first call starts watching them."""
        caches = [self._cluster.watch(kind) for kind in SCALE_UP_EVENTS]
        if any(cache.trouble for cache in caches):
            return None
        return latest_by_pod(answer for cache in caches for answer in cache.records.values())

    async def _look_after_the_rest(self, line: Line, wrappers: Mapping[str, Wrapper]) -> None:
        self._problems.report(self._tasks)
        await self._objects.delete_strays(line.spare.strays)
        self._pace.wake_at(await self._meter.save(line))
        self._pace.wake_at(await self._budgets.save())
        self._pace.wake_at(await self._warnings.report(line.state, line.now))
        self._pace.wake_at(await self._reservations.report(line))
        await self._scaler.save_node_templates(line.state.snapshot)
        if self._scope.scale_up:
            # Nodes are added once a status says that they are needed, and somebody wants them.
            asking = (key for key in line.allocations.new_nodes if key in wrappers)
            keys = [key for key in asking if wrappers[key].workload.phase is Phase.PROVISIONING]
            self._pace.wake_at(await self._scaler.resize(line, keys))

    def _touch(self, key: str) -> None:
        self._touched.add(key)
        self._wake.set()

    def _written(self, old: Wrapper, new: Wrapper) -> None:
        if new.status.state != old.status.state:
            log.info("%s is %s. %s", new.workload.title, new.status.state, new.status.message)
        if new.status.canrun and not old.status.canrun:
            if not new.workload.request.spare:
                metrics.WAIT.observe(max(0, time.time() - new.workload.queueing.created))
            if not isinstance(new, GatedPod):
                self._object_tasks.start(new, self._objects.create)


class Pace:
    """When the next full pass is due.

    A full pass holds up the next decision, so it waits for a lull, and takes a small share of the
    time. On a small cluster that is a matter of milliseconds.
    """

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
        """Have a full pass at that moment, even if the cluster does not change."""
        self._timer = min(self._timer, moment)

    def passed(self, began: float, ended: float) -> None:
        self._first_change = self._last_change = self._timer = math.inf
        self._ended, self._cost = ended, ended - began


class Visibility:
    """Whether the dispatcher sees enough of the cluster to admit anything."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._denied: set[Kind[Any]] = set()
        self._ours: bool | None = None

    async def is_blind(self) -> bool:
        if any(self._cluster.trouble(kind) for kind in _NEEDED_TO_ADMIT):
            return True
        return not await self._owns_the_crd() or await self._refused_in_passing()

    async def _owns_the_crd(self) -> bool:
        """Return whether the AppWrapper CRD is ours. Two controllers must never both admit."""
        if self._cluster.watch(WRAPPERS).state is not State.CURRENT:
            self._ours = None
            return False
        while self._ours is None:
            try:
                self._ours = await crd_is_ours(self._cluster.client)
            except ApiError:
                await asyncio.sleep(_RETRY_BLIND)
            if self._ours is False:
                log.warning(
                    "The AppWrapper CRD is not ours, so admission is left to its own controller."
                )
        return self._ours

    async def _refused_in_passing(self) -> bool:
        """Return whether a kind was refused that we may in fact read.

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
