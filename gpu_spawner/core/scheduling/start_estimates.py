"""Start times that hold: the latest that work can start, given the time limits of the work ahead.

The scheduler picks nodes, so we cannot know where work ahead will land. Instead we count the slots
that a pod has across the nodes it may use, and take off the most that each pod ahead could spoil,
wherever it went. Work from behind may pass only if that leaves every promise standing.
"""

import math
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property

from gpu_spawner.core.fit.room import Room, copies
from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.quota.tree import QuotaNode
from gpu_spawner.core.scheduling.allocations import Allocations, Holding

# From the end of a time limit until the next admission: twice a pod's usual grace period.
HANDOVER = 60
# Further back than this, an estimate costs more to keep up than it is worth.
MOST_PROMISES = 100


@dataclass(frozen=True, slots=True)
class _Claim:
    """Work that may be running until `end`, on nodes that are not known yet."""

    pod_sets: tuple[PodSet, ...]
    teams: Teams
    charge: Resources
    end: float


@dataclass(eq=False, slots=True)
class _Supply:
    """Slots for one shape of pod, or one quota ceiling: what is sure now, and what returns when."""

    cost: Callable[[_Claim], int]
    now: int
    returns: list[tuple[float, int]] = field(default_factory=list)
    counted: int = 0  # how many of the claims have been taken off

    def take_off(self, claims: list[_Claim]) -> None:
        for claim in claims[self.counted :]:
            if cost := self.cost(claim):
                self.now -= cost
                if claim.end < math.inf:
                    insort(self.returns, (claim.end, cost))
        self.counted = len(claims)

    def reaches(self, need: int) -> float:
        have, at = self.now, 0.0
        for end, amount in self.returns:
            if have >= need:
                break
            have, at = have + amount, end
        return at if have >= need else math.inf

    def at(self, moment: float) -> int:
        have = self.now
        for end, amount in self.returns:
            if end > moment:
                break
            have += amount
        return have


@dataclass(slots=True)
class _Promise:
    at: float
    spare: dict[_Supply, int]  # what is left of each at that time


class StartEstimates:
    """Tell it of each workload in line order: `admit` if it starts, else `wait`."""

    def __init__(self, allocations: Allocations, now: float) -> None:
        self.starts_by: dict[str, float] = {}
        self._allocations, self._now = allocations, now
        self._holdings = list(allocations.holdings.values())
        self._ahead: list[Workload] = []
        self._made: list[_Promise] = []
        self._breakers: set[_Claim] = set()  # what is spare only shrinks, so these stay so
        self._supplies: dict[object, _Supply] = {}
        snapshot = allocations.snapshot
        # A reclaim lets a newcomer go first whatever its priority, so no order is sure.
        reclaims = snapshot.reclaim and snapshot.forest.trees
        limits = snapshot.settings.time_limit or any(one.time_limit for one in snapshot.workloads)
        self._possible = bool(limits and not reclaims)

    def would_break(self, workload: Workload) -> bool:
        """Whether starting it now could make work ahead later than was promised."""
        if not self._made:
            return False
        claim = self._claim(workload, self._now)
        if claim not in self._breakers and any(
            supply.cost(claim) > spare
            for promise in self._outlasted(claim)
            for supply, spare in promise.spare.items()
        ):
            self._breakers.add(claim)
        return claim in self._breakers

    def admit(self, workload: Workload) -> None:
        if self._made:
            claim = self._claim(workload, self._now)
            for promise in self._outlasted(claim):
                promise.spare = {s: spare - s.cost(claim) for s, spare in promise.spare.items()}
        self._note(workload, self._now)

    def wait(self, workload: Workload, promisable: bool) -> None:
        promise = self._promise(workload) if promisable else None
        if promise:
            self._made.append(promise)
            self.starts_by[workload.key] = promise.at
        self._note(workload, promise.at if promise else math.inf)

    def at_the_end(self, workload: Workload) -> float | None:
        """What a newcomer would be promised."""
        promise = self._promise(workload)
        return promise.at if promise else None

    @property
    def _open(self) -> bool:
        return self._possible and len(self._ahead) < MOST_PROMISES

    def _note(self, workload: Workload, latest_start: float) -> None:
        if self._open:
            self._ahead.append(workload)
            self._claims.append(self._claim(workload, latest_start))

    def _outlasted(self, claim: _Claim) -> list[_Promise]:
        return [promise for promise in self._made if claim.end > promise.at]

    def _promise(self, workload: Workload) -> _Promise | None:
        if not self._open:
            return None
        claim = self._claim(workload, math.inf)
        if len(claim.pod_sets) != 1 or self._may_hit_resource_quota(workload):
            return None
        needs = {self._slots(claim.pod_sets[0]): claim.pod_sets[0].count}
        for tree, node in self._allocations.ledger.nodes(claim.teams):
            for resource in claim.charge.positive().keys() & tree.resources:
                if tree.limits(node):
                    needs[self._ceiling(node, resource)] = claim.charge[resource]
        for supply in needs:
            supply.take_off(self._claims)
        # It may not pass work whose promise it could break.
        ahead = (made.at for made in self._made if any(one.cost(claim) for one in made.spare))
        at = max(*(supply.reaches(need) for supply, need in needs.items()), *ahead, 0)
        if not self._now < at < math.inf:
            return None
        return _Promise(at, {supply: supply.at(at) - need for supply, need in needs.items()})

    def _may_hit_resource_quota(self, workload: Workload) -> bool:
        allocations = self._allocations
        if not allocations.namespaces.limits(workload.namespace):
            return False
        alike = (other for other in self._ahead if other.namespace == workload.namespace)
        demand = sum(
            map(allocations.namespace_demand, alike), allocations.namespace_demand(workload)
        )
        return any(allocations.namespaces.shortfalls(workload.namespace, demand))

    def _slots(self, pods: PodSet) -> _Supply:
        if pods in self._supplies:
            return self._supplies[pods]
        able, ours = self._allocations.able_nodes, pods.requests
        nodes = able((pods,))

        @cache
        def spoiled_by(other: PodSet) -> int:
            if nodes.isdisjoint(able((other,))):
                return 0
            return other.count * max(math.ceil(other.requests[r] / ours[r]) for r in ours)

        room = self._bound.free(pods)
        free = {name: dict(room[name]) for name in nodes}
        slots = {name: copies(ours, free[name]) for name in nodes}
        supply = _Supply(lambda claim: sum(map(spoiled_by, claim.pod_sets)), sum(slots.values()))
        for end, holding in self._ends:
            for pod in holding.pods if end < math.inf else ():
                if pod.node in free:
                    for resource, amount in pod.requests.items():
                        free[pod.node][resource] += amount
                    before, slots[pod.node] = slots[pod.node], copies(ours, free[pod.node])
                    if slots[pod.node] > before:
                        supply.returns.append((end, slots[pod.node] - before))
        return self._supplies.setdefault(pods, supply)

    def _ceiling(self, node: QuotaNode, resource: str) -> _Supply:
        key = node.tree, node.name, resource
        if key not in self._supplies:

            @cache
            def charged(teams: Teams) -> bool:
                path = self._allocations.ledger.nodes(teams)
                return any((other.tree, other.name) == key[:2] for _, other in path)

            def cost(claim: _Claim) -> int:
                return claim.charge[resource] if charged(claim.teams) else 0

            self._supplies[key] = _Supply(cost, node.amounts[resource])
        return self._supplies[key]

    def _claim(self, workload: Workload, start: float) -> _Claim:
        pod_sets = self._allocations.snapshot.resolve(workload.namespace, workload.pod_sets)
        end = start + (workload.time_limit or math.inf) + HANDOVER
        return _Claim(pod_sets, self._allocations.teams(workload), workload.demand, end)

    @cached_property
    def _claims(self) -> list[_Claim]:
        """Those that hold something, and then those that are ahead in line."""
        return [_Claim(held.unplaced, held.teams, held.charge, end) for end, held in self._ends]

    @cached_property
    def _bound(self) -> Room:
        """The room with only the pods that have nodes."""
        return Room(self._allocations.snapshot.nodes, self._allocations.snapshot.pods)

    @cached_property
    def _ends(self) -> list[tuple[float, Holding]]:
        return sorted(((self._end_of(h), h) for h in self._holdings), key=lambda pair: pair[0])

    def _end_of(self, holding: Holding) -> float:
        workload = holding.workload
        if holding.leaving:
            # A pod that has outstayed its grace period may stay for any length of time.
            gone_by = max(pod.gone_by or self._now + HANDOVER / 2 for pod in holding.pods)
            return gone_by + HANDOVER / 4 if gone_by + HANDOVER / 4 > self._now else math.inf
        limit = workload.time_limit if workload.admitted_at else None
        return workload.admitted_at + (limit or math.inf) + HANDOVER
