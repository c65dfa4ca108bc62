"""Idle, then warned, then stopped: the steps by which an idle server's GPUs go to a waiter,
or its machine back to the cloud."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_spawner.core.messages import running, users
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.preemption.idle import idle_in_the_way
from gpu_spawner.core.scheduling.state.snapshot import MANAGED_POOL_LABELS
from gpu_spawner.formats.kind import seconds
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Declined
from gpu_spawner.hub.server_record import IdleWatch
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Capability, Submission

_USUAL_WARNING = 5 * 60
# Nobody can press "Keep it" while the hub is down. A warning that ran out then gets this long more.
_AFTER_AN_OUTAGE = 60

Holder = tuple[Submission, SpawnerBase]


def timeout(spawner: SpawnerBase) -> int:
    """The idle timeout that its warning is about."""
    for_cost = spawner.record.idle_watch.for_cost
    return int(spawner.gpu_pool_idle_timeout if for_cost else spawner.gpu_idle_timeout)


def may_keep(spawner: SpawnerBase) -> bool:
    watch = spawner.record.idle_watch
    return bool(watch.warned_at) and watch.keeps < spawner.gpu_idle_keeps


def must_work(spawner: SpawnerBase) -> bool:
    """Whether it has a warning that no button can end."""
    return bool(spawner.record.idle_watch.warned_at) and not may_keep(spawner)


def keep(spawner: SpawnerBase) -> str:
    """End the warning, count the idle time from now, and return what to tell the user."""
    watch = spawner.record.idle_watch
    if not may_keep(spawner):
        raise Declined(running.kept_enough(watch.keeps) if watch.warned_at else running.NOT_WARNED)
    spawner.advance(spawner.record.with_idle_spell_ended())
    kept = running.kept(timeout(spawner), spawner.gpu_idle_keeps - watch.keeps - 1)
    _save(spawner, IdleWatch(kept_at=time.time(), keeps=watch.keeps + 1))
    return kept


class IdleServers:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._began = time.time()
        self._waiters: dict[str, Workload] = {}  # by the key of the idle work in their way

    def waiter_for(self, spawner: SpawnerBase) -> Workload | None:
        """Return the work for which a server that `to_stop` has just returned makes way."""
        submission = spawner.user_pod.find()
        return self._waiters.get(submission.workload.key) if submission else None

    async def to_stop(self, held: Sequence[Holder]) -> list[SpawnerBase]:
        """Give and withdraw warnings, and return the servers whose warning has run out."""
        now = time.time()
        # Those that are stopping already go first, or others would be warned for the same waiter.
        leaving = [pair for pair in held if pair[1].pending == "stop"]
        watched = (pair for pair in held if _is_watched(pair[1]))
        idle = [pair for pair in watched if pair[1].ready and self._review(*pair, now)]
        if not idle:
            return []
        # A warning stays with the server that has it. After those, the longest idle go first.
        idle.sort(
            key=lambda pair: (pair[1].record.idle_watch.warned_at or now, -_idle_for(pair[1]))
        )
        # Those that are to stop whoever waits come next, so that no other stops needlessly.
        costly = [pair for pair in idle if _is_costly(pair[1])]
        others = [pair for pair in idle if not _is_costly(pair[1])]
        self._waiters = await self._in_the_way([*leaving, *costly, *others]) if others else {}
        for _, spawner in costly:
            _warn(spawner, for_cost=True)
        for submission, spawner in others:
            if submission.workload.key in self._waiters:
                _warn(spawner, for_cost=False)
            else:
                _withdraw(spawner)
        warned = [pair for pair in (*costly, *others) if pair[1].record.idle_watch.warned_at]
        return await self._run_out(warned, leaving)

    def _review(self, submission: Submission, spawner: SpawnerBase, now: float) -> bool:
        """Whether the server is idle, and we can tell if that matters. Work ends a warning here."""
        watch, backend = spawner.record.idle_watch, submission.backend
        quiet = _quiet(spawner)
        if watch.keeps and quiet and quiet.since > watch.kept_at:
            _save(spawner, watch := replace(watch, kept_at=0, keeps=0))
        # Its user is told that they have more time, so the warning must not run out.
        if 0 < watch.warned_at < _extended_by_an_admin_at(submission):
            spawner.advance(spawner.record.with_idle_spell_ended())
            _save(spawner, watch := IdleWatch(kept_at=now, keeps=watch.keeps))
        if 0 < watch.stops_at < self._began:
            grace = min(_AFTER_AN_OUTAGE, _warning_lasts(spawner))
            _save(spawner, watch := replace(watch, stops_at=now + grace))
        sees_line = backend.can(Capability.LINE) and not backend.stalled(submission.meta.namespace)
        if quiet is None or (_is_idle(spawner) and not (sees_line or _is_costly(spawner))):
            # A brief gap in what we know, as after a restart, neither ends a warning nor stops
            # a server. If the gap lasts, the warning lapses.
            if watch.stops_at <= now:
                _withdraw(spawner)
            return False
        if not (is_idle := _is_idle(spawner)):
            spawner.advance(spawner.record.with_idle_spell_ended())
            _withdraw(spawner)
        return is_idle

    async def _run_out(self, warned: list[Holder], leaving: list[Holder]) -> list[SpawnerBase]:
        due = [pair for pair in warned if _has_run_out(pair[1])]
        later = [
            spawner.record.idle_watch.stops_at for _, spawner in warned if not _has_run_out(spawner)
        ]
        # A waiter may need several servers' GPUs. None of those is stopped while another could
        # still be kept, because it would have been stopped for nothing.
        for_waiters = {one.workload.key for one, by in due if not by.record.idle_watch.for_cost}
        needed = await self._in_the_way([*leaving, *due]) if for_waiters and later else for_waiters
        stops = []
        for submission, spawner in due:
            if submission.workload.key in for_waiters.difference(needed):
                if spawner.record.idle_watch.warned_at:
                    _save(spawner, replace(spawner.record.idle_watch, stops_at=min(later)))
            # Its user may have come back, or stopped it, while that was being worked out.
            elif spawner.ready and _has_run_out(spawner):
                why = running.idle_ending(timeout(spawner), spawner.record.idle_watch.for_cost)
                spawner.advance(spawner.record.with_ending(users.stopped(why)))
                stops.append(spawner)
        return stops

    async def _in_the_way(self, candidates: Sequence[Holder]) -> dict[str, Workload]:
        last, _ = candidates[-1]
        self._queue.worker.drop_stale_results()
        line = await last.backend.line(last.meta.namespace)
        keys = [submission.workload.key for submission, _ in candidates]
        return await self._queue.worker.run(idle_in_the_way, line, keys)


def _extended_by_an_admin_at(submission: Submission) -> float:
    """An admin's only controls on running work are to extend and to shorten it."""
    controls = submission.wrapper.status.controls if submission.wrapper else None
    return seconds(controls.last_at) if controls and not controls.shortened else 0


class _Quiet(NamedTuple):
    """The time in which a server is known to have done no work."""

    since: float
    until: float


def _quiet(spawner: SpawnerBase) -> _Quiet | None:
    """None if that is unknown, which never means idle."""
    use = spawner.context.use.of(spawner.user_pod.key)
    return _Quiet(use.idle_since or use.as_of, use.as_of) if use else None


def _idle_for(spawner: SpawnerBase) -> float:
    quiet = _quiet(spawner)
    return quiet.until - max(quiet.since, spawner.record.idle_watch.kept_at) if quiet else 0


def _is_watched(spawner: SpawnerBase) -> bool:
    warned = spawner.record.idle_watch.warned_at
    return bool(spawner.gpu_idle_timeout or spawner.gpu_pool_idle_timeout or warned)


def _is_idle(spawner: SpawnerBase) -> bool:
    return 0 < spawner.gpu_idle_timeout <= _idle_for(spawner) or _is_costly(spawner)


def _is_costly(spawner: SpawnerBase) -> bool:
    """Whether it has been idle for too long on a node that a pool could give back."""
    if not 0 < spawner.gpu_pool_idle_timeout <= _idle_for(spawner):
        return False
    snapshot, pod = spawner.context.queue.cluster.snapshot(), spawner.user_pod.in_cluster
    if not (node := snapshot.nodes_by_name.get(pod.node) if pod else None):
        return False
    # EKS gives this label to a site's own machines too.
    if node.labels.get("eks.amazonaws.com/compute-type") == "hybrid":
        return False
    is_managed = not node.labels.keys().isdisjoint(MANAGED_POOL_LABELS)
    return is_managed or any(node in pool.nodes for pool in snapshot.pools)


def _has_run_out(spawner: SpawnerBase) -> bool:
    """Samples come late, so this waits for those that could show work in the last moment."""
    quiet = _quiet(spawner)
    return bool(
        quiet and _is_idle(spawner) and 0 < spawner.record.idle_watch.stops_at <= quiet.until
    )


def _warning_lasts(spawner: SpawnerBase) -> int:
    chosen: int | None = spawner.gpu_idle_warning
    return min(_USUAL_WARNING, timeout(spawner)) if chosen is None else chosen


def _warn(spawner: SpawnerBase, for_cost: bool) -> None:
    """Give a warning, or bring the reason for the present one up to date."""
    # Its user may have come back while the line was being worked out.
    if not _is_idle(spawner):
        return
    if spawner.record.idle_watch.for_cost != for_cost:
        _save(spawner, replace(spawner.record.idle_watch, for_cost=for_cost))
    if not spawner.record.idle_watch.warned_at:
        now, lasts = time.time(), _warning_lasts(spawner)
        spawner.log.info("Warning %s: it is idle, and stops in %d s", spawner.pod_name, lasts)
        _save(spawner, replace(spawner.record.idle_watch, warned_at=now, stops_at=now + lasts))


def _withdraw(spawner: SpawnerBase) -> None:
    if spawner.record.idle_watch.warned_at:
        spawner.log.info("The idle warning of %s has ended", spawner.pod_name)
        _save(spawner, replace(spawner.record.idle_watch, warned_at=0, stops_at=0, for_cost=False))


def _save(spawner: SpawnerBase, watch: IdleWatch) -> None:
    # The server may have stopped while it was being judged.
    if spawner.ready:
        spawner.advance(spawner.record.with_idle_watch(watch))
