"""Who holds which room and quota: what the cluster shows, plus what one pass has given out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import filterfalse
from operator import attrgetter

from gpu_spawner.core.fit.room import Spot, copies
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.constraints import Access
from gpu_spawner.core.model.resources import NOTHING, Resources, model_of, total
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import (
    NamespaceShortfall,
    QuotaShortfall,
    Verdict,
    VolumePromised,
)
from gpu_spawner.core.model.workload import Phase, PodSet, Workload
from gpu_spawner.core.quota.ledger import ByNode, Ledger, NamespaceLedger
from gpu_spawner.core.scaling.growth import Growth, Plan
from gpu_spawner.core.scheduling.admission.budgets import Budgets
from gpu_spawner.core.scheduling.admission.unscheduled import MaxSizes
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape, Waiter
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.state.volumes import Claim
from gpu_spawner.core.scheduling.timeline.capacity import Capacity
from gpu_spawner.core.scheduling.timeline.timeline import Timeline


class Allocations:
    """A scratch copy of a state's room and ledger. Nothing that is done to it changes the state."""

    def __init__(self, state: ClusterState, now: float = 0) -> None:
        self.state, self.snapshot, self.vacant, self.now = state, state.snapshot, state.vacant, now
        self.room, self.ledger = state.room.copy(), state.ledger.copy()
        self.by_key = dict(state.allocations)
        self.offered = Ledger(self.ledger.forest)  # what the ledger has for work that stays in line
        self.namespaces = NamespaceLedger(self.snapshot.namespace_quotas)
        for namespace, amounts in state.spare_by_namespace.items():
            self.namespaces.charge(namespace, amounts * -1)
        self.timeline = Timeline(Capacity(state, now, self.room, self.ledger, self.namespaces))
        self.growth = Growth.at(now, self.snapshot.growable, self.snapshot.settings, self.vacant)
        self.max_sizes, self.budgets = MaxSizes(state), Budgets(state, now)
        self.new_nodes: dict[str, Counter[str]] = {}  # what each workload adds to each pool
        # Why each shape of pods does not fit, so that this is worked out once in a pass.
        self.misfits: dict[tuple[PodSet, ...], Verdict] = {}
        self.kept_nodes: set[str] = set()  # those that are left to drain for waiting work
        self._nearest: dict[PodSet, Iterator[str]] = {}  # the nodes that each would keep next
        self._kept_in_full: set[Shape] = set()  # for which nothing more can be kept
        self._awaited: set[str] = set()  # present nodes whose work waits for other nodes to arrive
        self._promised: dict[Claim, Workload] = {}  # to work that has room, but no node yet
        # For work that has waited long, by claim and by whether it is kept from spare work.
        self._kept_volumes: dict[tuple[Claim, bool], Workload] = {}
        # Evicting spare work frees nothing once its pods have outstayed their grace period.
        self.stuck = {key: one for key, one in state.spare.items() if one.is_stuck(now)}
        self.volumes = state.volumes.with_stuck(p for a in self.stuck.values() for p in a.pods)
        for one in self.stuck.values():
            self.restore(replace(one, workload=one.workload.with_request(spare=False)))
            self.namespaces.charge(one.workload.namespace, state.namespace_charge(one))
        unplaced = (state.allocations[key] for key in state.unplaced)
        for one in sorted(
            unplaced, key=attrgetter("workload.admission.admitted_at", "workload.key")
        ):
            self.free(one)
            self._expect_pods(one)
        for key in sorted(key for key, one in state.spare.items() if one.unplaced):
            self.promise_volumes(state.spare[key].workload)
        if self.snapshot.reserving_teams:
            self.timeline.windows.let_lapse()

    def admit(self, workload: Workload, shape: Shape, spots: Sequence[Spot], end: float) -> None:
        """Take room and quota for a workload. With no spots, it waits at kube-scheduler."""
        admitted = replace(shape.applied_to(workload, self.snapshot), phase=Phase.STARTING)
        owner = self.state.owner_of(workload)
        unplaced = () if spots else shape.pod_sets
        self._expect_pods(Allocation(admitted, owner, shape.demand, spots, end, (), unplaced))
        if workload.submitter.needs_confirmation and not workload.admission.admitted_at:
            self.offered.charge(owner.leaves, shape.demand)

    def free(self, allocation: Allocation) -> None:
        """Give back an allocation's room and quota, to see what would follow from its leaving."""
        self.ledger.refund(allocation.owner.leaves, allocation.charge)
        self.room.give_back(allocation.spots)
        self.timeline.hold(allocation, -1)
        self.misfits = {}

    def restore(self, allocation: Allocation) -> None:
        """Undo `free`."""
        self.ledger.charge(allocation.owner.leaves, allocation.charge)
        self.room.take(allocation.spots)
        self.timeline.hold(allocation)

    @contextmanager
    def without(self, gone: Sequence[Allocation]) -> Iterator[None]:
        """Free these allocations for the length of the block."""
        for one in gone:
            self.free(one)
        yield
        for one in gone:
            self.restore(one)

    def _expect_pods(self, allocation: Allocation) -> None:
        """Take an allocation, with room for its unbound pods where they are likely to land."""
        workload = allocation.workload
        self.promise_volumes(workload)
        if unplaced := allocation.unplaced:
            self.room.take(allocation.spots)
            spots, left_over = self._likely_spots(unplaced, workload.admission.nodes)
            roomless = [replace(pod_set, count=count) for pod_set, count in left_over]
            self.room.give_back(allocation.spots)
            allocation = replace(allocation, spots=[*allocation.spots, *spots], roomless=roomless)
        self.restore(allocation)
        self.by_key[workload.key] = allocation
        # An autoscaler is adding nodes for these, which leaves its pools less to give to others.
        plan = self.growth.plan(self.room, allocation.roomless) if allocation.roomless else None
        if plan and plan.autoscaled:
            self._grow(allocation, plan)
        # A ResourceQuota counts only the pods that exist.
        limited = workload.namespace in self.snapshot.limited_namespaces
        if limited and not self.state.pods_of(workload):
            shape = self.state.shape_of(workload)
            self.namespaces.charge(shape.namespace, shape.namespace_demand)

    def _likely_spots(
        self, pod_sets: tuple[PodSet, ...], steered_to: Sequence[str]
    ) -> tuple[list[Spot], list[tuple[PodSet, int]]]:
        spots, left_over = self.room.fill(pod_sets, first=steered_to)
        if left_over and (elsewhere := self.room.place(pod_sets)) is not None:
            return elsewhere, []
        return spots, left_over

    def await_nodes(self, workload: Workload, shape: Shape, plan: Plan, end: float) -> None:
        """Take a workload's quota and its part of the new nodes, so that none is added in vain."""
        owner = self.state.owner_of(workload)
        allocation = Allocation(workload, owner, shape.demand, plan.spots, end)
        self.promise_volumes(workload)
        self.restore(allocation)
        self.offered.charge(owner.leaves, shape.demand)
        self._grow(allocation, plan)
        self._awaited.update(spot.node for spot in plan.spots)
        self.namespaces.charge(shape.namespace, shape.namespace_demand)

    def _grow(self, allocation: Allocation, plan: Plan) -> None:
        self.growth.commit(plan)
        self.timeline.await_nodes(allocation, plan.boarded)
        if purchases := plan.purchases:
            self.new_nodes[allocation.workload.key] = purchases

    def promise_volumes(self, workload: Workload) -> None:
        """Note that the workload has been given room, and will attach its volumes there."""
        for pods in workload.request.pod_sets:
            for name in pods.claims:
                self._promised.setdefault((workload.namespace, name), workload)

    def keep_volumes(self, waiter: Waiter) -> None:
        """Keep a waiter's volumes from later work, which could otherwise pass them on for ever.

        That gains nothing while a server has one, since only its user can end that.
        """
        if waiter.shape.unattached and not waiter.shape.waits_for_volume:
            return  # it needs only room beside their holder
        workload, claims = waiter.workload, self.volumes.limited(waiter.workload)
        if all(self._ends_by_itself(pod) for one in claims for pod in self.volumes.pods_with(one)):
            for claim in claims:
                self._kept_volumes.setdefault((claim, False), workload)
                if not self.volumes.evicts_holders(workload):
                    self._kept_volumes.setdefault((claim, True), workload)

    def _ends_by_itself(self, pod: Pod) -> bool:
        held = self.state.allocations.get(pod.owner) or self.state.spare.get(pod.owner)
        if not held or held.is_stuck(self.now):
            return False
        return not held.workload.submitter.needs_confirmation

    def volume_promised(self, workload: Workload) -> VolumePromised | None:
        """Return the work that must get its node before anybody knows where this one can run."""
        volumes, is_any = self.volumes, self._promised or self._kept_volumes
        for claim, access in volumes.limited(workload).items() if is_any else ():
            other = self._promised.get(claim, workload)
            # Both can join a holder, unless it is to be evicted for one of them.
            if other.key != workload.key and (
                access is Access.ONE_POD
                or not all(volumes.stays_attached(claim, one) for one in (workload, other))
            ):
                return VolumePromised(claim[1], other.title)
            other = self._kept_volumes.get((claim, workload.request.spare), workload)
            if other.key != workload.key:
                return VolumePromised(claim[1], other.title)
        return None

    def in_turn(self, waiter: Waiter) -> Waiter:
        """Return the waiter as it is now that those ahead of it have been given their volumes."""
        if self.stuck and self.volumes.holders(waiter.workload):
            waiter = waiter._replace(shape=self.state.shape_given(waiter.workload, self.volumes))
        if waiter.shape.waits_for_volume or not self.volume_promised(waiter.workload):
            return waiter
        return waiter._replace(shape=waiter.shape.without_volume())

    def nodes_in_use(self) -> set[str]:
        """Return the nodes that run work, or that work is about to be put on."""
        running = {pod.node for pod in self.snapshot.pods if not (pod.resident or pod.finished)}
        expected = {spot.node for one in self.by_key.values() for spot in one.spots}
        return running | expected | self._awaited | self.kept_nodes

    def keep_for(self, shape: Shape) -> bool:
        """Set room and quota aside for work that has no slot, and return whether any was.

        Otherwise smaller work could pass it for ever.
        """
        if self.can_keep_no_more(shape):
            return False
        flavors, trees = self.state.feasible.flavors(shape), self.snapshot.forest.trees
        usable = [one for one in flavors if self.state.feasible.could_start(one)]
        found = [(list(self.ledger.shortfalls(one.leaves, one.demand)), one) for one in usable]
        short, flavor = min(found, key=lambda pair: bool(pair[0]))
        has_nodes = not self.state.feasible.nodes(flavor) <= self.kept_nodes
        if not (has_nodes or short or shape.namespace) or self._cannot_use(flavor):
            self._kept_in_full.add(shape)
            return False
        capped = any(self.namespace_shortfalls(shape))
        self.namespaces.charge(shape.namespace, shape.namespace_demand)
        # Work that waits for a limit of its own must not idle what others share.
        if capped:
            return True
        if any(one.node != trees[one.tree].root for one in short) or self.has_room(flavor):
            self.ledger.keep(flavor.leaves, flavor.demand if short else NOTHING)
        elif (kept := self.keep_room(flavor)) and flavor.leaves:
            self.ledger.keep(flavor.leaves, flavor.demand, self._coming_back(flavor, kept))
        self.timeline.capacity.note((), flavor.demand)
        return True

    def _cannot_use(self, shape: Shape) -> bool:
        """Return whether the shape would wait for a repair or a window, whatever were kept."""
        needs_repair = self.vacant.needs_repair(shape.pod_sets)
        return needs_repair or bool(self.timeline.always_in_the_way(shape))

    def has_room(self, shape: Shape) -> bool:
        """Return whether the shape's pods fit in what is free now."""
        if not (pods := shape.one_pod):
            return self.room.place(shape.pod_sets) is not None
        able, free = self.state.feasible.nodes(shape), self.room.free(pods)
        stocked = filter(able.__contains__, self.room.stocked(pods, pods.scarcest))
        return any(copies(pods.requests, free[name]) for name in stocked)

    def shortfalls(self, shape: Shape) -> list[QuotaShortfall | NamespaceShortfall]:
        """Return each team quota and ResourceQuota that has too little left for the shape."""
        if not (shape.leaves or shape.namespace):
            return []
        return [
            *self.ledger.shortfalls(shape.leaves, shape.demand),
            *self.namespace_shortfalls(shape),
        ]

    def namespace_shortfalls(self, shape: Shape) -> Iterable[NamespaceShortfall]:
        namespace = shape.namespace
        return self.namespaces.shortfalls(namespace, shape.namespace_demand) if namespace else ()

    def quota_allows(self, shape: Shape) -> bool:
        unseen = self.snapshot.outage or self.snapshot.quota_unseen
        return not (unseen or shape.fault or self.shortfalls(shape))

    def may_wait_at_scheduler(self, shape: Shape) -> bool:
        """Return whether the shape could be admitted with no room, to take whichever comes free."""
        return self.quota_allows(shape) and self.timeline.is_clear(shape)

    def can_keep_no_more(self, shape: Shape) -> bool:
        """Return whether `keep_for` would set nothing more aside for the shape."""
        has_quota = shape.leaves or shape.namespace
        all_kept = not has_quota and self.state.feasible.nodes(shape) <= self.kept_nodes
        return all_kept or shape in self._kept_in_full

    def keep_room(self, shape: Shape) -> list[Spot]:
        """Set room aside on the nodes that are nearest to holding the shape, so they drain."""
        spots = []
        for pods in shape.pod_sets:
            if pods not in self._nearest:
                able = self.state.feasible.nodes(shape)
                able = able if len(shape.pod_sets) == 1 else self.vacant.able_nodes((pods,))
                self._nearest[pods] = self._nearest_nodes(pods, able - self.kept_nodes)
            remaining = pods.count
            for name in filterfalse(self.kept_nodes.__contains__, self._nearest[pods]):
                count = min(remaining, copies(pods.requests, self.vacant.room.free(pods)[name]))
                spots.append(Spot(name, pods.requests * count))
                self.kept_nodes.add(name)
                if not (remaining := remaining - count):
                    break
        self.room.take(spots)
        self.timeline.capacity.keep(spots)
        return spots

    def _nearest_nodes(self, pods: PodSet, able: frozenset[str]) -> Iterator[str]:
        free, resources = self.room.free(pods), pods.requests.scarcest_first()

        def lack(name: str) -> tuple[list[int], str]:
            return [max(0, pods.requests[r] - free[name].get(r, 0)) for r in resources], name

        # Nodes with any of the scarcest resource free are nearest, and on a full cluster are few.
        stocked = able.intersection(self.room.stocked(pods, resources[0]))
        yield from sorted(stocked, key=lack)
        yield from sorted(able - stocked, key=lack)

    def _coming_back(self, shape: Shape, kept: Sequence[Spot]) -> ByNode:
        """Return the quota that the shape gets anyway, when the work in its kept room ends."""
        free = self.room.free(shape.pod_sets[0])
        lacks = total(
            Resources({r: -free[n].get(r, 0) for r in asked}).positive() for n, asked in kept
        )
        gpus = self.snapshot.settings.gpu_count(lacks)
        lacks += Resources(dict.fromkeys(filter(model_of, shape.demand), gpus))
        occupants = {a.workload.key: a for n, _ in kept for a, _ in self.state.on_node.get(n, ())}
        leaving = [(one.owner.leaves, one.charge) for one in occupants.values()]
        return self.ledger.overlap(shape.leaves, lacks, leaving)


def is_mixed(workload: Workload, settings: Settings) -> bool:
    """Return whether the workload has pods both with and without GPUs."""
    return len({bool(settings.gpus(pods.requests)) for pods in workload.request.pod_sets}) == 2


def expected_gpu_nodes(snapshot: Snapshot, workload: Workload) -> list[str]:
    """Return the nodes where an admitted workload's GPU pods are expected.

    kube-scheduler places one pod at a time, and could fill them with the workload's other pods.
    """
    allocation = Allocations(ClusterState(snapshot)).by_key.get(workload.key)
    # Older releases of Karpenter add no node for a pod with a preference that names one.
    spots = allocation.spots if allocation and workload.phase is not Phase.UNSCHEDULED else ()
    return sorted({spot.node for spot in spots if snapshot.settings.gpus(spot.requests)})
