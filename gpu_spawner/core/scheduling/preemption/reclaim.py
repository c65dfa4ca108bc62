"""Who must leave so that something else can have its room.

There is one search, `fewest`. Each cause gives it the candidates in the order in which they are to
go, and a test of whether enough have: reclaim and reservations here, and idle servers in `idle`.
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
from gpu_spawner.core.scheduling.preemption.search import _first_to_go, _without, admits, fewest
from gpu_spawner.core.scheduling.state.cluster_state import Allocation
from gpu_spawner.core.scheduling.state.shape import Shape
from gpu_spawner.core.scheduling.time_limits import HANDOVER


class Cleared(NamedTuple):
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
        self._holders = _Holders(self._allocations)
        # A search that fails is not repeated for the next workload of that shape. Whatever could
        # change its result changes the cluster too, and so brings another pass.
        self._failed: set[Shape] = set()

    def could_help(self, shape: Shape) -> bool:
        """A quick test that spares most workloads the search. False is certain; True is not."""
        reclaims = self._allocations.snapshot.reclaim
        return reclaims and any(
            map(self._could_help, self._allocations.state.prospects.flavors(shape))
        )

    def search(self, shape: Shape) -> Cleared | None:
        """Whose leaving would let it start, and how it then would. It takes nothing."""
        for flavor in filter(self._could_help, self._allocations.state.prospects.flavors(shape)):
            with self._once_they_have_left():
                found = self._search(flavor)
            if found and (found.victims or self._leaving):
                return found
            self._failed.add(flavor)
        return None

    def grant(self, workload: Workload, cleared: Cleared) -> None:
        """Until the victims have gone, both they and it hold the room, so that nobody slips in."""
        allocations, (shape, _, slot, _), now = self._allocations, cleared.start, self._now
        for victim in cleared.victims:
            allocations.free(victim)
            del allocations.by_key[victim.workload.key]
            self._leaving.append(replace(victim, end=now + 2 * HANDOVER))
            allocations.restore(self._leaving[-1])
        allocations.admit(workload, shape, slot.spots, slot.end)
        del allocations.by_key[workload.key]
        allocations.timeline.supply.keep(slot.spots)
        leaving = [(victim.owner.leaves, victim.charge) for victim in cleared.victims]
        self._counted_once.append(allocations.ledger.overlap(shape.leaves, shape.demand, leaving))
        allocations.ledger.adjust(self._counted_once[-1], -1)

    @property
    def _now(self) -> float:
        return self._allocations.timeline.now

    @contextmanager
    def _once_they_have_left(self) -> Iterator[None]:
        """Those that leave for an earlier preemptor are as good as gone, or too many would."""
        allocations, misfits = self._allocations, self._allocations.misfits
        for amounts in self._counted_once:
            allocations.ledger.adjust(amounts, +1)
        with _without(allocations, self._leaving):
            yield
        for amounts in self._counted_once:
            allocations.ledger.adjust(amounts, -1)
        # There is no more room than before, so what did not fit then does not now.
        allocations.misfits = misfits

    def _could_help(self, shape: Shape) -> bool:
        ledger, holders = self._allocations.ledger, self._holders
        if not (self._allocations.snapshot.reclaim and shape.may_preempt) or shape in self._failed:
            return False
        if shape.fault or not ledger.guarantees(shape.leaves, shape.demand, alone=True):
            return False
        # Where there are several trees, another team in one may be its own team in another.
        frees_own_quota = len(shape.leaves) > 1 or (
            holders.lowest_priority.get(shape.leaves, shape.priority) < shape.priority
            or any(one.owner.leaves == shape.leaves for one in (*holders.leaving, *self._leaving))
        )
        return frees_own_quota or (
            ledger.guarantees(shape.leaves, shape.demand)
            and bool(holders.leaving or self._leaving or any(holders.borrowing_teams()))
        )

    def _search(self, shape: Shape) -> Cleared | None:
        allocations, preemptor = self._allocations, _Preemptor(self._allocations, shape)
        holders = self._holders
        teams = {shape.leaves, *holders.borrowing_teams()}

        def candidates() -> Iterator[Allocation]:
            for found in merge(holders.leaving, *map(holders.running, teams), key=_first_to_go):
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
        with _without(allocations, victims):
            start = admits(allocations, shape)
        return Cleared(start, victims) if start else None


class _Holders:
    """Those that could be made to leave, indexed at the first time of asking."""

    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        self._sorted: dict[Teams, list[Allocation]] = {}

    def borrowing_teams(self) -> Iterator[Teams]:
        return filter(self._allocations.ledger.borrows, self._by_team)

    def running(self, teams: Teams) -> list[Allocation]:
        """First to go first."""
        if teams not in self._sorted:
            self._sorted[teams] = sorted(self._by_team.get(teams, ()), key=_first_to_go)
        return self._sorted[teams]

    @cached_property
    def lowest_priority(self) -> dict[Teams, int]:
        return {
            t: min(h.workload.request.priority for h in held) for t, held in self._by_team.items()
        }

    @cached_property
    def leaving(self) -> list[Allocation]:
        held = self._allocations.by_key.values()
        return sorted((one for one in held if one.leaving), key=_first_to_go)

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
        """Whether each may still be taken once those before it have gone."""
        allowed = True
        for one in sorted(held, key=_first_to_go):
            allowed = allowed and self.may_take(one)
            self._allocations.free(one)
        for one in held:
            self._allocations.restore(one)
        return allowed

    def _borrows(self, one: Allocation) -> bool:
        """Whether its team borrows something that the preemptor is short of.

        A teammate's offer does not count. It may be declined, and whether it has been made yet
        depends on the order of the line, which the preemptor's own offer would change.
        """
        ledger, offered = self._allocations.ledger, self._allocations.offered
        for name, leaf in one.owner.leaves:
            tree = ledger.forest.trees[name]
            below_shared = [node for node in tree.path(leaf) if (name, node.name) not in self._ours]
            for resource in tree.counted_at(below_shared[0]) if below_shared else ():
                if (
                    one.charge[resource] > 0
                    and all(
                        ledger.used(n)[resource] - offered.used(n)[resource] > n.amounts[resource]
                        for n in below_shared
                    )
                    and (
                        resource in self._quota_short
                        or any(self._lacks(spot.node, resource) for spot in one.spots)
                    )
                ):
                    return True
        return False

    def _lacks(self, node: str, resource: str) -> bool:
        """Whether the node is short of it, for as many of the preemptor's pods as it could hold."""
        vacant, wanted, lacks = self._allocations.vacant, NOTHING, False
        for pods, free in self._free_at_first:
            if node in vacant.able_nodes((pods,)):
                count = min(pods.count, copies(pods.requests, vacant.room.free(pods)[node]))
                wanted += pods.requests * count
                lacks = resource in wanted and free[node].get(resource, 0) < wanted[resource]
        return lacks
