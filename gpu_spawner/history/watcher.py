"""Following the cluster's caches, and turning their changes into observations."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.settings import covers
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS, GatedPod
from gpu_spawner.formats.appwrapper.wrapper import Wrapper
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.kueue.workload import KUEUE_PODS, WORKLOADS, Submitted
from gpu_spawner.history.observations import Backlog, Observation, Stop, plus
from gpu_spawner.history.schema import RunKind, unchecked
from gpu_spawner.history.stops import making_way
from gpu_spawner.history.work import LONE_PODS, LonePod, View, Work
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Submission
from gpu_spawner.threads import in_thread

# How often work that has not changed is written again. This bounds the error of an estimated end.
_ADMITTED_EVERY = 10
_IN_LINE_EVERY = 60
# How long a dispatcher that was down too may take to notice what ended meanwhile.
_CATCHING_UP = 60

# The share of a pod's GPUs that have been at work lately, but not before this time.
AtWork = Callable[[Pod, float], float | None]


@dataclass(slots=True)
class _Followed:
    seen: Observation  # the last that was passed on
    pods: Sequence[Pod] = ()
    version: object = None  # of its object
    busy: float | None = None  # seconds, since then
    doubted: bool = False  # it may be over already, so `seen` has not been passed on


class Watcher:
    """Observes all GPU work. `notebooks_in` is the pattern of this hub's namespaces."""

    def __init__(self, queue: Queue, notebooks_in: str, at_work: AtWork) -> None:
        self._queue, self._cluster = queue, queue.cluster
        self._notebooks_in, self._at_work = notebooks_in, at_work
        self._followed: dict[str, _Followed] = {}
        self._stops: dict[str, Stop] = {}  # that the hub is making, by uid
        # A wrapper can come, run and go between two looks, so each change is kept until the next.
        self._changes: list[tuple[float, Work]] = []
        self._deleted: dict[str, float] = {}
        self._since = self._looked_at = 0.0  # no change has been missed since the first of these
        self._version = -1
        self._capacity: dict[str, int] | None = None
        self._starts_over = False
        for kind in LONE_PODS:
            self._cluster.watch(kind)
        self._cluster.subscribe(self._note)

    def expect(
        self,
        work: Submission | Pod,
        ending: str,
        *,
        warned: float | None = None,
        waiter: Workload | None = None,
        stopped_by: str = "",
    ) -> None:
        """Say why work is about to be deleted, which the cluster will not."""
        stop = Stop(ending, warned=warned, stopped_by=stopped_by)
        if waiter:
            stop = making_way(stop, waiter, self._cluster.snapshot())
        self._stops[work.uid if isinstance(work, Pod) else work.meta.uid] = stop
        if isinstance(work, Submission):
            # A short job's pod can come and go before its wrapper has said that it ran.
            self._changes.append((time.time(), work))

    def start_over(self) -> None:
        """Have the next look pass on all that is in the cluster, and not only what has changed."""
        self._starts_over = True

    async def look(self) -> Backlog:
        """Return what is new since the last look."""
        found, cluster, now = Backlog(), self._cluster, time.time()
        kinds: tuple[Kind[Any], ...] = (PODS, GATED_PODS, *LONE_PODS)
        if self._queue.trouble or any(map(cluster.stale, kinds)):
            self._since, self._version = 0, -1
            return found
        if self._starts_over:
            self._starts_over, self._since, self._version, self._capacity = False, 0, -1, None
        if resumes := not self._since:
            self._since = self._looked_at = now
            self._followed = {}
        self._count_busy(now - self._looked_at)
        self._looked_at = now
        has_doubts = any(followed.doubted for followed in self._followed.values())
        if self._version != cluster.version or has_doubts:
            self._version = cluster.version
            present = list(self._present())
            uids = {work.meta.uid for work in present}
            changes, self._changes = [*self._changes, *((now, work) for work in present)], []
            deleted, self._deleted = self._deleted, {}
            lists = list(cluster.records(WORKLOADS)), list(cluster.records(KUEUE_PODS))
            view = await in_thread(View, cluster.snapshot(), *lists, present)
            await in_thread(self._take_in, view, changes, found)
            for uid in self._followed.keys() - uids:
                self._close(uid, deleted.get(uid, now), found)
            self._stops = {uid: stop for uid, stop in self._stops.items() if uid in uids}
            if not cluster.trouble(NODES) and (gpus := view.capacity()) != self._capacity:
                self._capacity = gpus
                found.capacity.append((now, gpus))
            found.census = (self._since, uids) if resumes else None
        self._repeat(now, found)
        return found

    def _note(self, _: Kind[Any], old: object, new: object) -> None:
        now = time.time()
        if isinstance(new, GatedPod | LonePod):
            self._changes.append((now, new))
        elif isinstance(new, Wrapper | Submitted):
            if submission := self._queue.find(new.workload.name, new.workload.namespace):
                self._changes.append((now, submission))
        elif isinstance(old, Wrapper | Submitted | LonePod):
            self._deleted[old.meta.uid] = now

    def _present(self) -> Iterator[Work]:
        yield from self._queue.submissions()
        yield from self._cluster.records(GATED_PODS)
        yield from {p.meta.uid: p for k in LONE_PODS for p in self._cluster.records(k)}.values()

    def _take_in(self, view: View, changes: list[tuple[float, Work]], found: Backlog) -> None:
        for at, work in changes:
            if self._waits_as_before(work) or self._is_another_hubs(work):
                continue
            if not (seen := view.observe(work, at)):
                continue
            uid, pods = seen.run.id, view.pods_of(work)
            seen = replace(seen, watched_since=self._since)
            if seen.run.user and not self._believes(view, seen, work.meta.namespace):
                seen = seen.with_run(user=unchecked(seen.run.user, work.meta.namespace))
            if seen.run.ending and uid in self._stops:
                seen = seen.ended_by(self._stops[uid])
            followed = self._followed.get(uid)
            if followed is None or followed.doubted:
                if self._may_have_ended(seen, pods):
                    self._followed[uid] = _Followed(seen, doubted=True)
                    continue
                followed = None
            # A change noted before the first look does not show that the run was still there at it.
            if not followed or followed.seen.at < self._since or not seen.is_like(followed.seen):
                found.add(seen.with_busy(followed.busy if followed else None))
                followed = self._followed[uid] = _Followed(seen)
            followed.pods, followed.version = pods, work.meta.resource_version

    def _believes(self, view: View, seen: Observation, namespace: str) -> bool:
        """Return whether the user that this work names can be trusted.

        Whoever can run a pod among all of a hub's servers can act as any of its users anyway.
        """
        if namespace == self._notebooks_in or view.settings.trusts_users_in(namespace):
            return True
        is_a_hubs = seen.run.kind in (RunKind.NOTEBOOK, RunKind.JOB)
        return is_a_hubs and covers(self._notebooks_in, namespace)

    def _waits_as_before(self, work: Work) -> bool:
        """Return whether a waiting wrapper is unchanged. Under Kueue, another object would say."""
        followed = self._followed.get(work.meta.uid)
        if not (followed and followed.seen.in_line and isinstance(work, Submission)):
            return False
        return work.wrapper is not None and followed.version == work.meta.resource_version

    def _is_another_hubs(self, work: Work) -> bool:
        is_notebook = isinstance(work, LonePod) and work.kind is RunKind.NOTEBOOK
        return is_notebook and not covers(self._notebooks_in, work.meta.namespace)

    def _may_have_ended(self, seen: Observation, pods: Sequence[Pod]) -> bool:
        """Return whether work may seem to run only because its controller has been away too."""
        from_before = 0 < (seen.run.started or 0) < self._since
        if not from_before or seen.run.ending or self._cluster.trouble(PODS):
            return False
        return seen.at < self._since + _CATCHING_UP and all(pod.terminating for pod in pods)

    def _close(self, uid: str, at: float, found: Backlog) -> None:
        followed, stop = self._followed.pop(uid), self._stops.get(uid)
        if not followed.seen.run.ending:
            # An observation counts only if it is later than the last.
            gone = followed.seen.gone(max(at, followed.seen.at + 1e-3), stop)
            found.add(gone.with_busy(followed.busy))

    def _count_busy(self, seconds: float) -> None:
        for followed in self._followed.values():
            if started := followed.seen.run.started:
                shares = (self._at_work(pod, started) for pod in followed.pods)
                if known := [share for share in shares if share is not None]:
                    followed.busy = plus(followed.busy, seconds * fmean(known))

    def _repeat(self, now: float, found: Backlog) -> None:
        """Observe again the work that has not changed, to show that it goes on."""
        for followed in self._followed.values():
            seen = followed.seen
            every = _IN_LINE_EVERY if seen.in_line else _ADMITTED_EVERY
            # By the clock, so that all of them go into one write.
            if not (seen.run.ending or followed.doubted) and now // every > seen.at // every:
                followed.seen = seen.with_run(last_seen=now)
                found.add(followed.seen.with_busy(followed.busy))
                followed.busy = None
