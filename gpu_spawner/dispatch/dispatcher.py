"""The dispatcher's loop: take a snapshot, decide, write, and assume what was written."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.lifecycle import Cause, Ending
from gpu_spawner.core.scheduling.line import Line, walk
from gpu_spawner.dispatch import metrics, statuses
from gpu_spawner.dispatch.gates import Gates
from gpu_spawner.dispatch.node_templates import NodeTemplateStore
from gpu_spawner.dispatch.objects import Objects
from gpu_spawner.dispatch.problems import Problems
from gpu_spawner.dispatch.scaler import Scaler
from gpu_spawner.dispatch.steps import Steps
from gpu_spawner.dispatch.writer import StatusWriter
from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS, GatedPod
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, Wrapper
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Kind
from gpu_spawner.kube.cache import State
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster, next_change
from gpu_spawner.kube.leader import NotLeader
from gpu_spawner.queue.selection import crd_is_ours

log = logging.getLogger(__name__)

_RETRY = 2
_LEDGER: tuple[Kind[Any], ...] = (WRAPPERS, PODS, GATED_PODS)


@dataclass(frozen=True, slots=True)
class _Done:
    """The result of creating or deleting one run's objects, until the status records it."""

    run: tuple[Phase, int]
    failure: Ending | None = None


class Dispatcher:
    """One term of leadership. What it remembers only saves work: the cluster is the state."""

    def __init__(self, cluster: Cluster, scope: DispatcherScope, notice: float) -> None:
        self._cluster = cluster
        self._scope = scope
        self._notice = notice
        self._objects = Objects(cluster)
        self._writer = StatusWriter(cluster)
        self._problems = Problems(cluster)
        self._memory = NodeTemplateStore(cluster)
        self._scaler = Scaler(cluster)
        self._tasks = asyncio.TaskGroup()
        self._wake = asyncio.Event()
        self._first_seen: dict[str, float] = {}
        self._ours: bool | None = None
        self._busy: set[str] = set()
        self._done: dict[str, _Done] = {}

    async def run(self) -> None:
        await self._cluster.answered()
        with self._cluster.changes() as self._wake:
            async with self._tasks:
                while True:
                    blind = any(self._cluster.trouble(kind) for kind in _LEDGER)
                    blind = blind or not await self._owns_the_crd()
                    due = math.inf if blind else await self._pass()
                    await next_change(self._wake, due - time.time() if due < math.inf else None)

    async def _owns_the_crd(self) -> bool:
        """Where it is another controller's, that one admits these wrappers, and two never may."""
        if self._cluster.watch(WRAPPERS).state is not State.CURRENT:
            self._ours = None
            return False
        while self._ours is None:
            try:
                self._ours = await crd_is_ours(self._cluster.client)
            except ApiError:
                await asyncio.sleep(_RETRY)
            if self._ours is False:
                log.warning(
                    "The AppWrapper CRD is not ours, so admission is left to its own controller."
                )
        return self._ours

    async def _pass(self) -> float:
        """Bring every wrapper one step on. The result is when the next pass is due."""
        wrappers = self._served()
        steps = Steps(self._walk(wrappers), self._notice)
        metrics.LATEST.line = steps.line
        gates = Gates(steps)
        wanted = (
            gates.next(w, self._first_seen[w.meta.uid])
            if isinstance(w, GatedPod)
            else self._next(w, steps)
            for w in wrappers
        )
        changes = [(w, new) for w, new in zip(wrappers, wanted, strict=True) if new != w.status]
        due = await self._writer.write(changes, self._written)
        self._problems.report(self._tasks)
        await self._memory.keep(steps.line.allocations.snapshot)
        if self._scope.scale_up:
            due = min(due, await self._scaler.act(steps.line, _buyers(wrappers, steps.line)))
        return min(due, steps.due)

    def _served(self) -> list[Wrapper]:
        found = [*self._cluster.records(WRAPPERS), *self._cluster.records(GATED_PODS)]
        wrappers = [w for w in found if self._scope.serves(w.meta.namespace)]
        # After a switch to another back end, what we have admitted is still ours to see out.
        if self._cluster.settings.backend not in ("auto", "builtin"):
            wrappers = [
                w for w in wrappers if w.workload.phase is not Phase.WAITING or w.status.objects
            ]
        # creationTimestamp has whole seconds, so the order of arrival is kept to break ties.
        unseen = (w for w in wrappers if w.meta.uid not in self._first_seen)
        stamp = max(time.time(), *self._first_seen.values(), 0)
        for wrapper in sorted(unseen, key=lambda wrapper: int(wrapper.meta.resource_version)):
            stamp += 2e-6
            self._first_seen[wrapper.meta.uid] = wrapper.workload.first_seen or stamp
        self._first_seen = {w.meta.uid: self._first_seen[w.meta.uid] for w in wrappers}
        self._done = {uid: done for uid, done in self._done.items() if uid in self._first_seen}
        return wrappers

    def _walk(self, wrappers: list[Wrapper]) -> Line:
        snapshot = self._scope.over(self._cluster.snapshot())
        workloads = (
            w if w.first_seen else replace(w, first_seen=self._first_seen[w.uid])
            for w in (
                one.workload for one in wrappers if not (isinstance(one, GatedPod) and one.parent)
            )
        )
        return walk(snapshot, time.time(), workloads)

    def _next(self, wrapper: Wrapper, steps: Steps) -> Status:
        workload, status = wrapper.workload, wrapper.status
        done = self._done.get(workload.uid)
        if done and done.run != _run(wrapper):
            done = None
        if wrapper.meta.deletion_timestamp or workload.uid in self._busy:
            return status
        if workload.phase is Phase.ADMITTED:
            if done and done.failure:
                return statuses.ended(status, wrapper, done.failure, steps.line.now)
            if not (done or status.isdispatched):
                return self._start(wrapper, self._objects.create)
            if self._objects.unwatched(wrapper):
                return self._start(wrapper, self._objects.watch)
            return steps.admitted(wrapper, self._objects.states(wrapper))
        if status.objects and not done:
            return self._start(wrapper, self._objects.delete)
        if status.objects:
            return status.but(objects=(), isdispatched=False)
        if workload.phase is Phase.WAITING:
            status = steps.waiting(wrapper, self._first_seen[workload.uid])
        if status.canrun:
            return status
        return statuses.counted(status, steps.line.allocations.snapshot.pods_of(workload))

    def _written(self, old: Wrapper, new: Wrapper) -> None:
        if new.status.state != old.status.state:
            log.info("%s is %s. %s", new.workload.title, new.status.state, new.status.message)
        if new.status.canrun and not old.status.canrun:
            metrics.WAIT.observe(max(0, time.time() - new.workload.created))
            if not isinstance(new, GatedPod):
                self._start(new, self._objects.create)

    def _start(
        self, wrapper: Wrapper, work: Callable[[Wrapper], Awaitable[Ending | None]]
    ) -> Status:
        """Work on its objects apart from the loop, so that a slow webhook holds up nobody else."""

        async def run() -> None:
            try:
                self._done[wrapper.meta.uid] = _Done(_run(wrapper), await work(wrapper))
            except ApiError as error:
                log.warning("AppWrapper %s: %s", wrapper.meta.key, error.message)
                await asyncio.sleep(_RETRY)
            except NotLeader:
                raise
            except Exception as error:
                # One wrapper that trips a bug of ours must not stop the line.
                log.exception("AppWrapper %s could not be handled", wrapper.meta.key)
                failure = Ending(Cause.REJECTED, detail=f"its objects: {error!r}")
                self._done[wrapper.meta.uid] = _Done(_run(wrapper), failure)
            finally:
                self._busy.remove(wrapper.meta.uid)
                self._wake.set()

        self._busy.add(wrapper.meta.uid)
        self._tasks.create_task(run())
        return wrapper.status


def _buyers(wrappers: list[Wrapper], line: Line) -> list[str]:
    """Nodes are bought once a wrapper's status says that it needs them, and somebody wants it."""
    return [
        wrapper.workload.key
        for wrapper in wrappers
        if wrapper.workload.key in line.allocations.new_nodes
        and wrapper.status.reason == Outcome.NEEDS_SCALE_UP
        and (wrapper.answered or not wrapper.attended)
    ]


def _run(wrapper: Wrapper) -> tuple[Phase, int]:
    return wrapper.workload.phase, wrapper.status.requeues
