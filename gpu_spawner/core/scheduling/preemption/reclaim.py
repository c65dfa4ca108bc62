"""Reclaim: evicting work so that a team can have its guarantee.

The victims are other teams' work that borrows what the preemptor lacks, and its own team's work of
a lower priority.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from heapq import merge
from typing import NamedTuple

from gpu_spawner.core.fit.room import copies
from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.resources import NOTHING
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.ledger import ByNode
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.judge import Start
from gpu_spawner.core.scheduling.preemption.search import admits, eviction_order, fewest
from gpu_spawner.core.scheduling.state.cluster_state import Allocation
from gpu_spawner.core.scheduling.state.shape import Shape
from gpu_spawner.core.scheduling.time_limits import HANDOVER


class Preemption(NamedTuple):
    start: Start
    victims: Sequence[Allocation]


class Reclaim:
    """The evictions of one pass for work that is within its team's guarantee."""

    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        self._leaving: list[Allocation] = []  # for the preemptors so far
        self._counted_once: list[ByNode] = []  # quota that passes from them to a preemptor
        self.start_again()

    def start_again(self) -> None:
        """Call this once other work has started, which `simulate` makes happen in one pass."""
        self._candidates = _Candidates(self._allocations)
        # A search that fails is not repeated for the next workload of that shape. Whatever could
        # change its result changes the cluster too, and so brings another pass.
        self._failed: set[Shape] = set()

    def could_help(self, shape: Shape) -> bool:
        """Return False if `search` would surely find nothing. This spares most work the search."""
        if not self._allocations.snapshot.reclaim:
            return False
        return any(map(self._could_help, self._allocations.state.feasible.flavors(shape)))

    def search(self, shape: Shape) -> Preemption | None:
        """Return whose leaving would let the shape start, and how it then would. Take nothing."""
        for flavor in filter(self._could_help, self._allocations.state.feasible.flavors(shape)):
            with self._once_they_have_left():
                found = self._search(flavor)
            if found and (found.victims or self._leaving):
                return found
            self._failed.add(flavor)
        return None

    def grant(self, workload: Workload, preemption: Preemption) -> None:
        """Give a preemptor its room. Its victims hold it too until they go, so nobody slips in."""
        allocations, (shape, _, slot, _) = self._allocations, preemption.start
        for victim in preemption.victims:
            allocations.free(victim)
            del allocations.by_key[victim.workload.key]
            self._leaving.append(replace(victim, end=allocations.now + 2 * HANDOVER))
            allocations.restore(self._leaving[-1])
        allocations.admit(workload, shape, slot.spots, slot.end)
        del allocations.by_key[workload.key]
        allocations.timeline.capacity.keep(slot.spots)
        leaving = [(victim.owner.leaves, victim.charge) for victim in preemption.victims]
        self._counted_once.append(allocations.ledger.overlap(shape.leaves, shape.demand, leaving))
        allocations.ledger.adjust(self._counted_once[-1], -1)

    @contextmanager
    def _once_they_have_left(self) -> Iterator[None]:
        """Count the victims of earlier preemptors as gone, or too many would be evicted."""
        allocations, misfits = self._allocations, self._allocations.misfits
        for amounts in self._counted_once:
            allocations.ledger.adjust(amounts, +1)
        with allocations.without(self._leaving):
            yield
        for amounts in self._counted_once:
            allocations.ledger.adjust(amounts, -1)
        # There is no more room than before, so what did not fit then does not now.
        allocations.misfits = misfits

    def _could_help(self, shape: Shape) -> bool:
        ledger, known = self._allocations.ledger, self._candidates
        if not (self._allocations.snapshot.reclaim and shape.may_preempt) or shape in self._failed:
            return False
        if shape.fault or not ledger.guarantees(shape.leaves, shape.demand, alone=True):
            return False
        # Where there are several trees, another team in one may be its own team in another.
        frees_own_quota = len(shape.leaves) > 1 or (
            known.lowest_priority.get(shape.leaves, shape.priority) < shape.priority
            or any(one.owner.leaves == shape.leaves for one in (*known.leaving, *self._leaving))
        )
        return frees_own_quota or (
            ledger.guarantees(shape.leaves, shape.demand)
            and bool(known.leaving or self._leaving or any(known.borrowing_teams()))
        )

    def _search(self, shape: Shape) -> Preemption | None:
        allocations, preemptor = self._allocations, _Preemptor(self._allocations, shape)
        known = self._candidates
        teams = {shape.leaves, *known.borrowing_teams()}

        def candidates() -> Iterator[Allocation]:
            for found in merge(known.leaving, *map(known.running, teams), key=eviction_order):
                # One that leaves for an earlier preemptor is no longer among the allocations.
                if found.workload.key in allocations.by_key and preemptor.may_take(found):
                    yield found

        # This filter is lazy, so a team is spared as soon as it is back within its guarantee.
        victims = fewest(allocations, candidates(), preemptor.starts)
        if victims is None:
            # Freeing work that did not help may have ended its team's borrowing, and so spared the
            # work that would have. Try again with every candidate, and check the result afterwards.
            victims = fewest(allocations, list(candidates()), preemptor.starts)
            if not (victims and preemptor.may_take_all(victims)):
                return None
        with allocations.without(victims):
            start = admits(allocations, shape)
        return Preemption(start, victims) if start else None


class _Candidates:
    """The work that could be evicted, indexed at the first time of asking."""

    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        self._sorted: dict[Teams, list[Allocation]] = {}

    def borrowing_teams(self) -> Iterator[Teams]:
        return filter(self._allocations.ledger.borrows, self._by_team)

    def running(self, teams: Teams) -> list[Allocation]:
        """Return a team's running work, in the order of eviction."""
        if teams not in self._sorted:
            self._sorted[teams] = sorted(self._by_team.get(teams, ()), key=eviction_order)
        return self._sorted[teams]

    @cached_property
    def lowest_priority(self) -> dict[Teams, int]:
        teams = self._by_team.items()
        return {team: min(one.workload.request.priority for one in held) for team, held in teams}

    @cached_property
    def leaving(self) -> list[Allocation]:
        held = self._allocations.by_key.values()
        return sorted((one for one in held if one.leaving), key=eviction_order)

    @cached_property
    def _by_team(self) -> dict[Teams, list[Allocation]]:
        found: dict[Teams, list[Allocation]] = {}
        for one in self._allocations.by_key.values():
            # Work admitted in this same pass has not started, so there is nobody to give notice to.
            if one.workload.admission.admitted_at and not one.leaving:
                found.setdefault(one.owner.leaves, []).append(one)
        return found


class _Preemptor:
    """Which work one shape may evict, judged against the allocations as they change."""

    def __init__(self, allocations: Allocations, shape: Shape) -> None:
        self._allocations, self._shape = allocations, shape
        ledger, room = allocations.ledger, allocations.room
        self._ours = {(node.tree, node.name) for _, node in ledger.nodes(shape.leaves)}
        self._quota_short = {one.resource for one in ledger.shortfalls(shape.leaves, shape.demand)}
        unfit = shape.pod_sets if room.place(shape.pod_sets) is None else ()
        self._free_at_first = [(pods, dict(room.free(pods))) for pods in unfit]

    def starts(self) -> bool:
        allocations, shape = self._allocations, self._shape
        within = allocations.ledger.guarantees(shape.leaves, shape.demand)
        return within and bool(admits(allocations, shape))

    def may_take(self, one: Allocation) -> bool:
        if one.leaving:
            return True
        workload = one.workload
        if not self._allocations.snapshot.serves(workload.namespace):
            return False
        if one.owner.leaves == self._shape.leaves:
            return workload.request.priority < self._shape.priority
        return self._borrows(one)

    def may_take_all(self, held: list[Allocation]) -> bool:
        """Return whether each of these may still be evicted once those before it have gone."""
        allowed = True
        for one in sorted(held, key=eviction_order):
            allowed = allowed and self.may_take(one)
            self._allocations.free(one)
        for one in held:
            self._allocations.restore(one)
        return allowed

    def _borrows(self, one: Allocation) -> bool:
        """Return whether this work's team borrows something that the preemptor is short of.

        A teammate's offer does not count. It may be declined, and whether it has been made yet
        depends on the order of the line, which the preemptor's own offer would change.
        """
        ledger, offered = self._allocations.ledger, self._allocations.offered
        for name, leaf in one.owner.leaves:
            tree = ledger.forest.trees[name]
            below_shared = [node for node in tree.path(leaf) if (name, node.name) not in self._ours]
            for resource in tree.counted_at(below_shared[0]) if below_shared else ():
                borrows = one.charge[resource] > 0 and all(
                    ledger.used(n)[resource] - offered.used(n)[resource] > n.amounts[resource]
                    for n in below_shared
                )
                lacking = (self._lacks(spot.node, resource) for spot in one.spots)
                if borrows and (resource in self._quota_short or any(lacking)):
                    return True
        return False

    def _lacks(self, node: str, resource: str) -> bool:
        """Return whether the node is short of it, for as many of the preemptor's pods as fit."""
        vacant, wanted, lacks = self._allocations.vacant, NOTHING, False
        for pods, free in self._free_at_first:
            if node in vacant.able_nodes((pods,)):
                count = min(pods.count, copies(pods.requests, vacant.room.free(pods)[node]))
                wanted += pods.requests * count
                lacks = resource in wanted and free[node].get(resource, 0) < wanted[resource]
        return lacks
