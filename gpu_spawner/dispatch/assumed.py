"""What the dispatcher knows that the cluster does not say, or does not say yet.

Each class corrects an update before a pass reads it: for the order of arrival, for what gated pods
were granted, and for fair share's sums.
"""

import logging
import math
import time
from collections.abc import Callable, Container, Iterable
from dataclasses import replace

from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.deleted_users import DeletedUsers
from gpu_spawner.core.quota.owner import RecentUse
from gpu_spawner.core.scheduling.order.fair_share import rates_differ
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.formats import dispatcher_state
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster, Update

log = logging.getLogger(__name__)

_GRANTED = (Phase.PREEMPTING, Phase.PROVISIONING)

# Sums change with time alone, and the order with them, so the line is looked at this often.
_REORDER_EVERY = 60
_RETRY_WRITE = 2


def _corrected(update: Update, correct: Callable[[Workload], Workload]) -> Update:
    """Return the update with `correct` applied to every copy that it holds of each workload."""
    snapshot, changes = update.snapshot, update.changes
    if changes:
        changed = {key: one and correct(one) for key, one in changes.workloads.items()}
        changes = replace(changes, workloads=changed)
    # A state that is kept up to date takes a workload with ResourceClaims from here.
    counted = {key: correct(one) for key, one in snapshot.resolved_claims.workloads.items()}
    snapshot = replace(
        snapshot,
        workloads=list(map(correct, snapshot.workloads)),
        resolved_claims=replace(snapshot.resolved_claims, workloads=counted),
    )
    return replace(update, snapshot=snapshot, changes=changes)


class Arrivals:
    """When each wrapper was first seen, until its status has recorded that.

    creationTimestamp has whole seconds, which is too coarse to keep the order.
    """

    def __init__(self) -> None:
        self._stamps: dict[str, float] = {}
        self._last = 0.0

    def stamp(self, update: Update) -> Update:
        """Return the update with those times filled in, so that no edit can change the order."""
        self.note(update.snapshot.workloads)
        return _corrected(update, self._stamped)

    def note(self, workloads: Iterable[Workload]) -> None:
        new = (one for one in workloads if not (one.queueing.first_seen or one.uid in self._stamps))
        for workload in sorted(new, key=lambda workload: workload.queueing.arrival):
            # The status keeps microseconds, and no two may be equal.
            self._last = self._stamps[workload.uid] = max(time.time(), self._last + 2e-6)

    def keep_only(self, uids: Container[str]) -> None:
        self._stamps = {uid: at for uid, at in self._stamps.items() if uid in uids}

    def of(self, workload: Workload) -> float:
        return workload.queueing.first_seen or self._stamps[workload.uid]

    def _stamped(self, workload: Workload) -> Workload:
        at = 0 if workload.queueing.first_seen else self._stamps.get(workload.uid)
        return workload.with_queueing(first_seen=at, arrival=0) if at else workload


class Grants:
    """Which gated pods the line is clearing room or adding nodes for, and so puts first.

    A pod's annotation says the same, but its tenant can write that. So it is believed only where
    a pass has agreed, or at the start of a term, when there is nothing else to go by.
    """

    def __init__(self) -> None:
        self._phases: dict[str, Phase] | None = None

    def checked(self, update: Update) -> Update:
        """Return the update with each pod in WAITING whose phase no pass has granted."""
        snapshot, changes = update.snapshot, update.changes
        gated = [one for one in snapshot.workloads if one.exists and one.phase.in_line]
        if self._phases is None:
            possible = _GRANTED if snapshot.reclaim else (Phase.PROVISIONING,)
            self._phases = {one.key: one.phase for one in gated if one.phase in possible}
        phases = self._phases = {one.key: self._phases.get(one.key, Phase.WAITING) for one in gated}
        corrected = {
            one.key: one if phases[one.key] is one.phase else replace(one, phase=Phase.WAITING)
            for one in gated
            if one.phase in _GRANTED
        }
        if not corrected:
            return update
        changes = changes and replace(changes, workloads={**changes.workloads, **corrected})
        return _corrected(replace(update, changes=changes), lambda one: corrected.get(one.key, one))

    def note(self, line: Line) -> None:
        phases = self._phases or {}
        for key in phases.keys() & line.verdicts.keys():
            adds_nodes = line.verdicts[key].outcome is Outcome.NEEDS_SCALE_UP
            otherwise = Phase.PROVISIONING if adds_nodes else Phase.WAITING
            phases[key] = Phase.PREEMPTING if key in line.preempting else otherwise


class Meter:
    """Fair share's sums: kept in memory at each pass, and saved in a ConfigMap at the next lull."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._deleted = cluster.watch(dispatcher_state.DELETED_USERS, cluster.client.namespace)
        self._stored = self._latest = RecentUse()
        self._complaint = ""

    @property
    def deleted_users(self) -> DeletedUsers:
        return next(iter(self._deleted.records.values()), DeletedUsers())

    def stamp(self, update: Update) -> Update:
        """Return the update with the latest sums, whether or not they have been saved."""
        # A record that we did not write is the last leader's, or an admin's reset.
        if (stored := update.snapshot.recent_use) != self._stored:
            self._stored = self._latest = stored
        if self._latest is self._stored:
            return update
        return replace(update, snapshot=replace(update.snapshot, recent_use=self._latest))

    def note(self, line: Line) -> None:
        if line.state.snapshot.half_life or self._latest.by_owner:
            current = line.recent_use
            if rates_differ(current, self._latest):
                self._latest = current

    async def save(self, line: Line) -> float:
        """Write the sums if they have changed, and return when the next full pass is due."""
        self._latest = self.deleted_users.taken_out_of(self._latest, line.state.snapshot.settings)
        if self._latest is not self._stored and not await self._write():
            return time.time() + (_REORDER_EVERY if self._complaint else _RETRY_WRITE)
        reorders = line.state.snapshot.half_life and line.held_up
        return line.now + _REORDER_EVERY if reorders else math.inf

    async def _write(self) -> bool:
        client, cache = self._cluster.client, self._cluster.watch(dispatcher_state.RECENT_USE)
        # To write what we cannot read would wipe out the last leader's sums.
        if cache.trouble:
            self._complain(cache.trouble)
            return False
        manifest = dispatcher_state.recent_use_manifest(client.namespace, self._latest)
        try:
            written = await config_map.write(client, manifest)
        except ApiError as error:
            if not error.transient:
                self._complain(error.advice)
            return False
        cache.assume(written)
        self._stored = self._latest = dispatcher_state.RECENT_USE.from_json(written)
        self._complaint = ""
        return True

    def _complain(self, why: str) -> None:
        if why != self._complaint:
            log.warning("Fair share's sums will not outlast this dispatcher: %s", why)
        self._complaint = why
