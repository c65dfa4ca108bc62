"""Spare work: where it may run, and which of it must leave.

A state leaves spare work out of its room and its ledger, so every verdict, estimate and reservation
treats that room as free. Only here is it counted, unless its pods are stuck. A pass brings each
start that it has found, to learn which spare work is in the way. What is left after the whole line
goes to spare work.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

from gpu_spawner.core.fit.nodes import Exclusion
from gpu_spawner.core.fit.room import Spot, copies
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.constraints import Access, Placement
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.verdict import STARTS_NOW, NoSpareRoom, Outcome, Verdict
from gpu_spawner.core.model.workload import Phase, PodSet, Workload
from gpu_spawner.core.scaling.resizing import added_nodes
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.judge import Start, start_for, why_not
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.core.scheduling.preemption.reclaim import Preemption
from gpu_spawner.core.scheduling.preemption.search import eviction_order, fewest
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape
from gpu_spawner.core.scheduling.state.snapshot import MANAGED_POOL_LABELS, Snapshot
from gpu_spawner.core.scheduling.time_limits import SHUTDOWN
from gpu_spawner.core.scheduling.timeline.timeline import Slot

# How many equally good nodes are compared, for the one where the least work is lost.
_NODES_COMPARED = 16
# No spare work starts on a node so shortly before its maintenance.
_WORTH_STARTING = 10 * 60
_NO_ROOM = Verdict(Outcome.WAITS_FOR_CAPACITY, NoSpareRoom())


class _Occupied(Allocations):
    """Room and quota as they are now: with spare work, and with nothing set aside for later."""

    def __init__(self, state: ClusterState, now: float) -> None:
        super().__init__(state, now)
        self.spare: dict[str, Allocation] = {}
        self.spare_on: dict[str, dict[str, Allocation]] = {}  # by node
        evictable = (one for key, one in state.spare.items() if key not in self.stuck)
        for one in sorted(evictable, key=lambda a: (bool(a.unplaced), a.workload.key)):
            if one.unplaced:
                spots, left_over = self._likely_spots(one.unplaced, one.workload.admission.nodes)
                self.add(replace(one, spots=[*one.spots, *spots], roomless=[*dict(left_over)]))
            else:
                self.add(one)

    def add(self, spare: Allocation) -> None:
        self.restore(spare)
        self.spare[key := spare.workload.key] = spare
        for node, _ in spare.spots:
            self.spare_on.setdefault(node, {})[key] = spare

    def free(self, allocation: Allocation) -> None:
        self.room.give_back(allocation.spots)
        self._charge(allocation, -1)

    def restore(self, allocation: Allocation) -> None:
        self.room.take(allocation.spots)
        self._charge(allocation, +1)

    def _charge(self, one: Allocation, sign: int) -> None:
        self.ledger.charge(one.owner.leaves, one.charge * sign)
        if one.workload.request.spare:
            self.namespaces.charge(one.workload.namespace, self.state.namespace_charge(one) * sign)

    def has_free(self, spots: Iterable[Spot], pod_sets: Sequence[PodSet]) -> bool:
        free = self.room.free(min(pod_sets, key=_priority, default=PodSet(NOTHING)))
        by_node: dict[str, Resources] = {}
        for node, requests in spots:
            by_node[node] = by_node.get(node, NOTHING) + requests
        return all(copies(requests, free[node]) for node, requests in by_node.items())


class SpareWork:
    """The spare work of one pass. Tell it of every start that the pass gives to other work."""

    def __init__(self, allocations: Allocations) -> None:
        self._others, self._state, self._now = allocations, allocations.state, allocations.now
        self.exists = bool(self._state.spare or self._state.spare_waiting)
        self.endings: dict[str, Ending] = {}  # of the work that must leave, for nobody in line
        self.strays: list[Pod] = []  # in somebody's way, and left running by work that has ended
        self._leaving: set[str] = set()  # all that has been picked to go in this pass
        self._contested: set[str] = set()  # the nodes on which room is held for other work
        self.blocked: set[Shape] = set()  # the shapes of spare work that have no start
        self._uncounted: list[tuple[Workload, Start]] = []  # given while there was no spare work
        self._verdicts: dict[Shape, tuple[Shape, Verdict]] = {}

    @cached_property
    def _occupied(self) -> _Occupied:
        """A preview or `simulate` may bring the first spare work in the middle of a pass."""
        occupied, self.exists = _Occupied(self._state, self._now), True
        for workload, (shape, _, slot, _) in self._uncounted:
            occupied.admit(workload, shape, slot.spots, math.inf)
        return occupied

    def allocation_of(self, key: str) -> Allocation | None:
        return self._occupied.spare.get(key) if self.exists else None

    # Making way for other work

    def make_way(self, workload: Workload, shape: Shape, start: Start) -> Preemption:
        """Return where the workload is to start, and the spare work that must first have gone."""
        if not self.exists:
            self._uncounted.append((workload, start))
            return Preemption(start, ())
        best = self._to_clear(workload, start)
        # Work may have been evicted already for the nodes that are held for it.
        held = workload.admission.nodes if workload.phase.holds_room else ()
        if best.victims and any(spot.node not in held for spot in start.slot.spots):
            attached = list(self._state.volumes.nodes_of(workload).values())
            starts = self._other_starts(shape, start, attached)
            others = (self._to_clear(workload, one) for one in starts)
            best = min([best, *others], key=self._loss)
        self._give(workload, best)
        return best

    def make_way_after(self, workload: Workload, reclaim: Preemption) -> Sequence[Allocation]:
        """Return the spare work that a preemptor needs gone, as well as its own victims."""
        if not self.exists:
            self._uncounted.append((workload, reclaim.start))
            return ()
        shape, ledger = reclaim.start.shape, self._occupied.ledger
        with self._occupied.without(reclaim.victims):
            found = self._to_clear(workload, reclaim.start)
        self._give(workload, found)
        leaving = [(victim.owner.leaves, victim.charge) for victim in reclaim.victims]
        ledger.adjust(ledger.overlap(shape.leaves, shape.demand, leaving), -1)
        return found.victims

    def _give(self, workload: Workload, way: Preemption) -> None:
        shape, _, slot, _ = way.start
        self._occupied.admit(workload, shape, slot.spots, math.inf)
        self._contested.update(spot.node for spot in slot.spots)
        self._pick(way.victims)

    def _pick(self, victims: Iterable[Allocation]) -> None:
        for one in victims:
            if one.leaving and one.workload.key not in self._leaving:
                self.strays += (pod for pod in one.pods if not pod.terminating)
            self._leaving.add(one.workload.key)

    def _to_clear(self, workload: Workload, start: Start) -> Preemption:
        """Return the spare work that keeps a volume from the start, and then that in its way."""
        volumes, nodes = self._state.volumes, {spot.node for spot in start.slot.spots}
        holders = volumes.holders(workload)
        apart = {h.pod.key for h in holders if h.access is Access.ONE_POD or nodes != {h.pod.node}}
        spare = self._occupied.spare.values() if apart else ()
        keepers = [one for one in spare if any(pod.key in apart for pod in one.pods)]
        with self._occupied.without(keepers):
            rest = self._in_the_way(start, {one.workload.key for one in keepers}).victims
        return Preemption(start, [*keepers, *rest])

    def _in_the_way(self, start: Start, gone: set[str]) -> Preemption:
        """Return the fewest that must leave the start's spots and its hard quota."""
        occupied, shape, spots = self._occupied, start.shape, start.slot.spots

        def is_clear() -> bool:
            return occupied.has_free(spots, shape.pod_sets) and not occupied.shortfalls(shape)

        if is_clear():
            return Preemption(start, ())
        there = [one for one in self._on(s.node for s in spots) if one.workload.key not in gone]
        with occupied.without(there):
            needs_more = bool(occupied.shortfalls(shape))
        keys = gone.union(one.workload.key for one in there)
        others = (one for key, one in occupied.spare.items() if key not in keys)
        rest = sorted(others, key=self._order) if needs_more else []
        largest_first = sorted(there, key=lambda one: (self._order(one)[0], -self._gpus(one)))
        # Where even all of it would not be enough, spare work is not what is in the way.
        found = (fewest(occupied, [*one, *rest], is_clear) or () for one in (there, largest_first))
        return min((Preemption(start, victims) for victims in found), key=self._loss)

    def _other_starts(self, shape: Shape, start: Start, attached: list[str]) -> Iterator[Start]:
        """Yield starts in free room, by its volumes, and on nodes that placement rates as highly.

        To evict wherever that loses least would scatter other work, and leave no whole node.
        """
        others, room = self._others, self._others.room
        cost = room.preference(start.slot.spots)
        for flavor in self._state.feasible.flavors(shape):
            found = start_for(others, flavor)
            if not (found and found.slot.spots and found.slot.end >= start.slot.end):
                continue
            # Its exclusion has ruled out the nodes where it would be in anybody's way.
            pod_sets = found.shape.pod_sets
            largest = max(pod_sets, key=lambda pods: pods.requests.size())
            nodes = islice(room.candidates(largest), _NODES_COMPARED)
            filled = (room.fill(pod_sets, first=[node]) for node in nodes)
            alike = (s for s, left in filled if not left and room.preference(s) <= cost)
            near, left_over = room.fill(pod_sets, first=attached)
            beside = near if attached and not left_over else None
            free = self._occupied.room.place(pod_sets)
            for spots in filter(None, (free, beside, *alike)):
                if others.timeline.keeps_promises(found.shape, spots, found.slot.end):
                    yield found._replace(slot=found.slot._replace(spots=spots))

    def _on(self, nodes: Iterable[str]) -> list[Allocation]:
        on = self._occupied.spare_on
        found = {key: one for node in nodes for key, one in on.get(node, {}).items()}
        return sorted(found.values(), key=self._order)

    def _order(self, one: Allocation) -> tuple[bool, tuple[object, ...]]:
        return not self._goes_anyway(one), eviction_order(one)

    def _loss(self, way: Preemption) -> tuple[int, float, bool]:
        """Sort key: the fewest evictions, then the least GPU time lost, then no wait at all."""
        evicted = [one for one in way.victims if not self._goes_anyway(one)]
        ran = ((one, self._now - one.workload.admission.admitted_at) for one in evicted)
        lost = sum(self._gpus(one) * seconds for one, seconds in ran)
        return len(evicted), lost, bool(way.victims)

    def _gpus(self, one: Allocation) -> int:
        return self._state.snapshot.settings.gpu_count(one.charge)

    def _goes_anyway(self, one: Allocation) -> bool:
        return one.leaving or one.workload.key in self._leaving

    # Making way for what is not in line

    def make_way_for_the_rest(self) -> None:
        """Find the spare work that keeps a pod Pending, or is on a node that it must leave."""
        state, now = self._state, self._now
        for one in self._occupied.spare.values():
            # An autoscaler would add a node for it.
            if one.roomless and any(pod.unschedulable for pod in one.pods):
                self._end([one], Cause.PREEMPTED, "other work has taken its room")
        for node in sorted(state.calendar.by_node):
            due = state.calendar.maintenance(node, now, math.inf)
            if due and due.window.start - SHUTDOWN <= now:
                self._end(self._on([node]), Cause.MAINTENANCE, due.reservation.name)
        for key in sorted(state.unplaced):
            self._make_way_for_admitted(key)
        self._make_way_for_unmanaged()
        for node in sorted(self._unused):
            self._end(self._on([node]), Cause.PREEMPTED, f"nothing else needs node {node}")

    @property
    def due(self) -> float:
        """When spare work must next leave a node for its maintenance, or would be stuck."""
        calendar = self._state.calendar
        nodes = calendar.by_node if self.exists else ()
        windows = filter(None, (calendar.maintenance(one, self._now, math.inf) for one in nodes))
        moments = [one.window.start - SHUTDOWN for one in windows]
        moments += (one.end for one in self._state.spare.values() if one.leaving)
        return min((at for at in moments if at > self._now), default=math.inf)

    def _make_way_for_admitted(self, key: str) -> None:
        """Clear its room again, if kube-scheduler has given that to spare work."""
        occupied, one = self._occupied, self._occupied.by_key[key]
        expected = one.spots[len(self._state.allocations[key].spots) :]
        nodes = [spot.node for spot in expected]
        self._contested.update(nodes)
        if any(pod.unschedulable for pod in one.pods):
            occupied.room.give_back(expected)
            victims = fewest(
                occupied, self._on(nodes), lambda: occupied.has_free(expected, one.unplaced)
            )
            occupied.room.take(expected)
            self._end(victims or (), Cause.PREEMPTED, f"{one.workload.title} needs its room")

    def _make_way_for_unmanaged(self) -> None:
        """Clear room for pods that do not queue. It stays theirs for as long as they wait."""
        state, occupied = self._state, self._occupied
        pending = [pod for _, pod in sorted(state.unmanaged_pending.items()) if pod.unschedulable]
        unhindered, hopeless = state.room.copy() if pending else state.room, set[PodSet]()
        for pod in pending:
            pods = _as_pod_set(pod, state.snapshot)
            if pods in hopeless or unhindered.place((pods,)) is None:
                continue
            candidates = self._on(state.vacant.able_nodes((pods,)))
            victims = fewest(occupied, candidates, partial(self._fits, pods))
            if victims is None:
                hopeless.add(pods)
                continue
            with occupied.without(victims):
                spots = occupied.room.place((pods,)) or ()
            occupied.room.take(spots)
            self._contested.update(spot.node for spot in spots)
            self._end(victims, Cause.PREEMPTED, f"Pod {pod.key} needs its room")

    def _fits(self, pods: PodSet) -> bool:
        return self._occupied.room.place((pods,)) is not None

    def _end(self, victims: Sequence[Allocation], cause: Cause, detail: str) -> None:
        self._pick(victims)
        for one in victims:
            if not one.leaving:
                self.endings.setdefault(one.workload.key, Ending(cause, self._now, detail))

    @cached_property
    def _unused(self) -> frozenset[str]:
        """The nodes that would be given back, but for spare work."""
        if not (paid := _paid_nodes(self._state.snapshot)):
            return paid
        spare = self._state.spare_pods
        pods = (pod for pod in self._state.snapshot.pods if not (pod.resident or pod.finished))
        expected = (spot.node for one in self._occupied.by_key.values() for spot in one.spots)
        return paid.difference((pod.node for pod in pods if pod.key not in spare), expected)

    # Starting spare work

    def judge(self, workload: Workload, shape: Shape) -> tuple[Shape, Verdict, Start | None]:
        """Return the flavor that spare work is judged in, the verdict, and any start."""
        if start := self._start_for(shape, workload.admission.nodes):
            return start.shape, start.verdict, start
        return *self._why_not(workload, shape), None

    def _start_for(self, shape: Shape, prefer: Sequence[str]) -> Start | None:
        """Return a start in room that is free now, whatever is promised or reserved for later."""
        occupied, snapshot = self._occupied, self._state.snapshot
        # After a switch to another back end, we only see out what we have admitted.
        is_ours = snapshot.settings.backend in ("auto", "builtin")
        if shape in self.blocked or snapshot.capacity_unseen or not is_ours:
            return None
        starts = []
        for flavor in filter(occupied.quota_allows, self._state.feasible.flavors(shape)):
            open_to = None if flavor.is_unsure else self._kept_off(flavor, self._closed)
            if not open_to or (spots := occupied.room.place(open_to.pod_sets)) is None:
                continue
            offered, left_over = occupied.room.fill(open_to.pod_sets, first=prefer)
            spots = spots if left_over else offered
            # kube-scheduler cannot see room that is held for work whose pods are still to come.
            avoided = self._closed | self._contested.difference(spot.node for spot in spots)
            steered = self._kept_off(flavor, avoided) or open_to
            starts.append(Start(steered, STARTS_NOW, Slot(self._now, math.inf, spots)))
        if not starts:
            self.blocked.add(shape)
        return min(starts, key=lambda one: occupied.room.preference(one.slot.spots), default=None)

    def admit(self, workload: Workload, start: Start) -> None:
        shape, state = start.shape, self._state
        admitted = replace(shape.applied_to(workload, state.snapshot), phase=Phase.STARTING)
        owner = state.owner_of(workload)
        self._others.promise_volumes(workload)
        self._occupied.add(Allocation(admitted, owner, shape.demand, start.slot.spots))

    def _why_not(self, workload: Workload, shape: Shape) -> tuple[Shape, Verdict]:
        """Return the nearest flavor and the verdict. No node will be added or drained for it."""
        if shape.waits_for_volume:
            return why_not(self._others, workload, shape)
        if shape not in self._verdicts:
            flavor, verdict = why_not(self._occupied, workload, shape)
            stands = verdict.outcome.refused or verdict.outcome is Outcome.WAITS_FOR_QUOTA
            stands = stands or (verdict.outcome is Outcome.UNKNOWN and not verdict.admits)
            self._verdicts[shape] = flavor, replace(verdict, lent=False) if stands else _NO_ROOM
        return self._verdicts[shape]

    @cached_property
    def _closed(self) -> frozenset[str]:
        calendar, now = self._state.calendar, self._now
        due = (n for n in calendar.by_node if calendar.maintenance(n, now, now + _WORTH_STARTING))
        return self._unused.union(due)

    def _kept_off(self, shape: Shape, nodes: frozenset[str]) -> Shape | None:
        """Return the shape with an affinity against these nodes, or None if it can take none."""
        if not (nodes := nodes & self._state.feasible.nodes(shape)):
            return shape
        if not all(pods.takes_affinity for pods in shape.pod_sets):
            return None
        exclusion = Exclusion(self._state.room.nodes.all_but(nodes))
        return shape.excluded_by(exclusion, self._state.snapshot)


def _as_pod_set(pod: Pod, snapshot: Snapshot) -> PodSet:
    """Return a Pending pod, held to the nodes that its volumes reach."""
    claims = pod.mounts.claims if pod.mounts else ()
    (resolved,) = snapshot.resolve(pod.namespace, [PodSet(NOTHING, claims=claims)])
    # The pod exists, so it gets none of the defaults that `resolve` gives to one that we create.
    placement = replace(pod.placement or Placement(), volumes=resolved.placement.volumes)
    return PodSet(pod.requests, placement=placement, preempts=False)


def _paid_nodes(snapshot: Snapshot) -> frozenset[str]:
    """Return the nodes that we or an autoscaler may give back once they are idle."""
    pools = snapshot.growable
    nodes = [node for pool in pools for node in (added_nodes(pool) if pool.ours else pool.nodes)]
    if snapshot.may_grow_unseen:
        nodes += (n for n in snapshot.nodes if not n.labels.keys().isdisjoint(MANAGED_POOL_LABELS))
    return frozenset(node.name for node in nodes)


def _priority(pods: PodSet) -> int:
    return pods.priority or 0
