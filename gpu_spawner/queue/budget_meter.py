"""Keeping what has been spent in each Budget's status."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass, replace

from gpu_spawner.core.model.budget import Budget, Spending
from gpu_spawner.core.scheduling.admission.budgets import metered
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.budget import BUDGETS
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster, next_change
from gpu_spawner.queue.backends.base import Capability
from gpu_spawner.queue.client import Queue

log = logging.getLogger(__name__)

_RETRY = 2
_REST = 10  # between a hub's looks, as a multiple of the time that the last one took


@dataclass(slots=True)
class _Sums:
    stored: Spending
    latest: Spending
    watched: bool = False  # whether every change since `latest` has been seen
    refusal: str = ""  # why they cannot be saved


def _key(budget: Budget) -> object:
    return budget.name, budget.created, budget.scope


def _is_same(one: Spending, other: Spending) -> bool:
    return one is other or one == other


class BudgetMeter:
    """Each budget's sums: kept in memory at each change, and saved when there is time."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._sums: dict[object, _Sums] = {}

    def stamp(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with the latest sums, whether or not they have been saved."""
        self._sums = {_key(one): self._sums_of(one) for one in snapshot.budgets}
        if not snapshot.budgets:
            return snapshot
        # Hours that a restart would forget must not be given out.
        budgets = [
            replace(one, spending=sums.latest, fault=one.fault or sums.refusal)
            for one, sums in zip(snapshot.budgets, self._sums.values(), strict=True)
        ]
        return replace(snapshot, budgets=budgets)

    def _sums_of(self, budget: Budget) -> _Sums:
        sums = self._sums.get(_key(budget)) or _Sums(budget.spending, budget.spending)
        # Sums that we did not write are another process's, or an admin's correction.
        if sums.latest is sums.stored or not _is_same(sums.stored, budget.spending):
            sums.latest = budget.spending
        sums.stored = budget.spending
        return sums

    def note(self, state: ClusterState, now: float) -> None:
        """Meter a state whose snapshot came from `stamp`."""
        snapshot = state.snapshot
        # Without its quota trees, work could seem to be another team's.
        is_seen = snapshot.keeps_budgets and not (snapshot.outage or snapshot.quota_unseen)
        for budget in snapshot.budgets:
            sums = self._sums[_key(budget)]
            if is_seen:
                sums.latest = metered(state, budget, now, sums.watched).spending
            sums.watched = is_seen

    async def save(self) -> float:
        """Write the sums that have changed, and return when to try again."""
        due, cache = math.inf, self._cluster.watch(BUDGETS)
        for one in list(cache.records.values()):
            if not (one.readable and _key(one.budget) in self._sums):
                continue
            if (sums := self._sums_of(one.budget)).latest is sums.stored:
                continue
            try:
                manifest = one.with_spending(sums.latest)
                written = await self._cluster.client.replace_status(BUDGETS.resource, manifest)
            except ApiError as error:
                due = time.time() + _RETRY
                if not (error.transient or error.status in (404, 409) or sums.refusal):
                    sums.refusal = f"What has been spent cannot be saved: {error.advice}"
                    log.warning("Budget %s: %s", one.meta.name, sums.refusal)
                continue
            cache.assume(written)
            self._sums[_key(one.budget)] = replace(sums, latest=sums.stored, refusal="")
        return due


async def stand_in(queue: Queue, namespace: str) -> None:
    """Meter in a hub too, and save whenever no dispatcher is there to.

    A server that is stopped leaves nothing behind, so a dispatcher that comes back could not tell
    when that was.
    """
    cluster, meter = queue.cluster, BudgetMeter(queue.cluster)

    def note(state: ClusterState) -> None:
        meter.note(state.after(meter.stamp(state.snapshot), Changes()), time.time())

    with cluster.changes() as changed:
        while True:
            began, has_budgets = time.monotonic(), bool(cluster.records(BUDGETS))
            for backend, _ in queue.selection.candidates(namespace)[:1] if has_budgets else ():
                try:
                    if backend.can(Capability.BUDGETS):
                        await queue.worker.run(note, await backend.state(namespace))
                        if backend.stalled(namespace):
                            await meter.save()
                except Exception:
                    log.exception("Budgets cannot be metered for now")
            await asyncio.sleep(min(_RETRY, _REST * (time.monotonic() - began)))
            # A Lease runs out with no change to anything.
            await next_change(changed, _RETRY if has_budgets else None)
