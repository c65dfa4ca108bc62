"""Start times that hold: the latest that work can start, given the time limits of the work ahead.

The scheduler picks nodes, so we cannot know where work ahead will land. Instead we count the slots
that a pod has across the nodes it may use, and take off the most that each pod ahead could spoil,
wherever it went. Work from behind may pass only if that leaves every promise standing.
"""

import math
from bisect import insort
from dataclasses import dataclass
from functools import cached_property

from gpu_spawner.core.resources import Resources
from gpu_spawner.core.room import Room, copies
from gpu_spawner.core.standing import Holding, Standing
from gpu_spawner.core.teams import Teams
from gpu_spawner.core.workload import PodSet, Workload

# From the end of a time limit until the next admission: twice a pod's usual grace period.
HANDOVER = 60
# Further back than this, an estimate costs more to keep up than it is worth.
MOST_PROMISES = 100

_Amounts = tuple[int, ...]  # slots, then each quota ceiling that applies


@dataclass(frozen=True, slots=True)
class _Claim:
    """Work that may be running until `end`, on nodes that are not known yet."""

    pod_sets: tuple[PodSet, ...]
    teams: Teams
    charge: Resources
    end: float


class _Timeline:
    """For one shape of work: what it can count on now, and what comes back when."""

    def __init__(self, standing: Standing, pods: PodSet, teams: Teams, demand: Resources) -> None:
        self._standing, self._pods = standing, pods
        self.nodes = standing.able_nodes((pods,))
        ceilings = [
            (node, resource)
            for tree, node in standing.ledger.nodes(teams)
            if tree.limits(node)
            for resource in sorted(demand.positive().keys() & tree.resources)
        ]
        self._ceilings = [(node.tree, node.name, resource) for node, resource in ceilings]
        self.need = (pods.count, *(demand[resource] for _, resource in ceilings))
        self._now = (0, *(node.amounts[resource] for node, resource in ceilings))
        self._returns: list[tuple[float, _Amounts]] = []

    def count_room(self, room: Room, ends: list[tuple[float, Holding]]) -> None:
        free = {name: Resources(room.free(self._pods)[name]) for name in self.nodes}
        slots = {name: copies(self._pods.requests, free[name]) for name in free}
        self._now = (sum(slots.values()), *self._now[1:])
        for end, holding in ends:
            gained = 0
            for pod in holding.pods:
                if pod.node in free:
                    free[pod.node] += pod.requests
                    gained -= slots[pod.node]
                    slots[pod.node] = copies(self._pods.requests, free[pod.node])
                    gained += slots[pod.node]
            if gained:
                self._returns.append((end, (gained, *[0] * len(self._ceilings))))

    def cost(self, claim: _Claim) -> _Amounts:
        charged = {(node.tree, node.name) for _, node in self._standing.ledger.nodes(claim.teams)}
        quota = (
            claim.charge[r] if (tree, node) in charged else 0 for tree, node, r in self._ceilings
        )
        return (sum(map(self._spoils, claim.pod_sets)), *quota)

    def _spoils(self, other: PodSet) -> int:
        ours = self._pods.requests
        if self.nodes.isdisjoint(self._standing.able_nodes((other,))):
            return 0
        return other.count * max(math.ceil(other.requests[r] / ours[r]) for r in ours)

    def subtract(self, claim: _Claim) -> None:
        if any(cost := self.cost(claim)):
            self._now = _minus(self._now, cost)
            if claim.end < math.inf:
                insort(self._returns, (claim.end, cost))

    def first_fit(self, not_before: float) -> tuple[float, _Amounts] | None:
        """When it is sure to fit, and what is then left over."""
        spare, at = _minus(self._now, self.need), not_before
        for end, amounts in self._returns:
            if end > at:
                if min(spare) >= 0:
                    break
                at = end
            spare = tuple(have + back for have, back in zip(spare, amounts, strict=True))
        return (at, spare) if min(spare) >= 0 else None


@dataclass(slots=True)
class _Promise:
    timeline: _Timeline
    at: float
    spare: _Amounts


class Promises:
    """Tell it of each workload in line order: `admit` if it starts, else `wait`."""

    def __init__(self, standing: Standing, now: float) -> None:
        self.starts_by: dict[str, float] = {}
        self._standing, self._now = standing, now
        self._holdings = list(standing.holdings.values())
        self._ahead: list[tuple[Workload, float]] = []  # each with the latest that it can start
        self._made: list[_Promise] = []
        self._timelines: dict[object, tuple[_Timeline, int]] = {}
        snapshot = standing.snapshot
        # A reclaim lets a newcomer go first whatever its priority, so no order is sure.
        reclaims = snapshot.reclaim and snapshot.forest.trees
        limits = snapshot.settings.time_limit or any(one.time_limit for one in snapshot.workloads)
        self._possible = bool(limits and not reclaims)

    def would_break(self, workload: Workload) -> bool:
        """Whether starting it now could make work ahead later than was promised."""
        return any(min(spare) < 0 for _, spare in self._spare_with(workload))

    def admit(self, workload: Workload) -> None:
        for promise, spare in self._spare_with(workload):
            promise.spare = spare
        self._ahead.append((workload, self._now))

    def wait(self, workload: Workload, promisable: bool) -> None:
        promise = self._promise(workload) if promisable else None
        if promise:
            self._made.append(promise)
            self.starts_by[workload.key] = promise.at
        self._ahead.append((workload, promise.at if promise else math.inf))

    def at_the_end(self, workload: Workload) -> float | None:
        """What a newcomer would be promised."""
        promise = self._promise(workload)
        return promise.at if promise else None

    def _promise(self, workload: Workload) -> _Promise | None:
        standing = self._standing
        if not self._possible or len(self._ahead) >= MOST_PROMISES:
            return None
        pod_sets = standing.snapshot.resolve(workload.namespace, workload.pod_sets)
        if len(pod_sets) != 1 or self._may_hit_resource_quota(workload):
            return None
        timeline, claim = self._timeline(pod_sets[0], workload), self._claim(workload, math.inf)
        # It may not pass work whose promise it could break.
        ahead = (made.at for made in self._made if any(made.timeline.cost(claim)))
        found = timeline.first_fit(max(ahead, default=self._now))
        return _Promise(timeline, *found) if found and found[0] > self._now else None

    def _may_hit_resource_quota(self, workload: Workload) -> bool:
        standing = self._standing
        if not standing.namespaces.limits(workload.namespace):
            return False
        alike = (other for other, _ in self._ahead if other.namespace == workload.namespace)
        demand = sum(map(standing.namespace_demand, alike), standing.namespace_demand(workload))
        return any(standing.namespaces.shortfalls(workload.namespace, demand))

    def _timeline(self, pods: PodSet, workload: Workload) -> _Timeline:
        key = pods, self._standing.teams(workload), workload.demand
        if key not in self._timelines:
            timeline = _Timeline(self._standing, *key)
            timeline.count_room(self._bound, [found for found in self._ends if found[0] < math.inf])
            for end, holding in self._ends:
                timeline.subtract(_Claim(holding.unplaced, holding.teams, holding.charge, end))
            self._timelines[key] = timeline, 0
        timeline, counted = self._timelines[key]
        for other, start in self._ahead[counted:]:
            timeline.subtract(self._claim(other, start))
        self._timelines[key] = timeline, len(self._ahead)
        return timeline

    def _spare_with(self, workload: Workload) -> list[tuple[_Promise, _Amounts]]:
        if not self._made:
            return []
        claim = self._claim(workload, self._now)
        outlasted = (promise for promise in self._made if claim.end > promise.at)
        return [(one, _minus(one.spare, one.timeline.cost(claim))) for one in outlasted]

    def _claim(self, workload: Workload, start: float) -> _Claim:
        pod_sets = self._standing.snapshot.resolve(workload.namespace, workload.pod_sets)
        end = start + (workload.time_limit or math.inf) + HANDOVER
        return _Claim(pod_sets, self._standing.teams(workload), workload.demand, end)

    @cached_property
    def _bound(self) -> Room:
        """The room with only the pods that have nodes."""
        return Room(self._standing.snapshot.nodes, self._standing.snapshot.pods)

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


def _minus(have: _Amounts, taken: _Amounts) -> _Amounts:
    return tuple(a - b for a, b in zip(have, taken, strict=True))
