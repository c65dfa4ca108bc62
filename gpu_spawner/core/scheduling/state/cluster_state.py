"""Room, the ledger and the waiting work, counted once and then kept up to date from events."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Self, TypeVar

from gpu_spawner.core.fit.room import Room, Spot, Vacant
from gpu_spawner.core.model.budget import SHARED, Budget, Charge
from gpu_spawner.core.model.cluster import Membership, Pod
from gpu_spawner.core.model.resources import BY_MODEL, NOTHING, Resources, total
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import VolumeInUse
from gpu_spawner.core.model.workload import Admission, Phase, PodSet, Request, Submitter, Workload
from gpu_spawner.core.quota.ledger import Ledger
from gpu_spawner.core.quota.owner import HUB_LABEL, Owner, OwnerKey, owner_of
from gpu_spawner.core.scheduling.flavors.quota_by_model import charged_by_node
from gpu_spawner.core.scheduling.flavors.sources import claim_rules
from gpu_spawner.core.scheduling.flavors.whole_cards import WholeCards
from gpu_spawner.core.scheduling.order.fair_share import Running, metered
from gpu_spawner.core.scheduling.reservations.calendar import Calendar
from gpu_spawner.core.scheduling.reservations.limits import Reservable
from gpu_spawner.core.scheduling.state.feasibility import Feasibility, RoomFilter
from gpu_spawner.core.scheduling.state.shape import Shape, Shapes, Waiter, by_rank, namespace_demand
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.state.volumes import VolumeUse
from gpu_spawner.core.scheduling.time_limits import HANDOVER, end_of, with_default_limit

T = TypeVar("T")
_ORPHAN = "pod/"  # and then the name of a pod that has outlived its workload
# A change to any of these can alter every workload's team or shape.
_rules = attrgetter(
    "forest",
    "settings",
    "volumes",
    "attachless_drivers",
    "priority_classes",
    "limited_namespaces",
    "namespaces",
    "own_namespace",
    "sets_model_affinity",
    "default_batch_limit",
    "reserving_teams",
    "budget_scopes",
    "claims.inventory.resources",
)
_supply = attrgetter("pools", "scale_up", "reservations")

# With the nodes and the rules, these decide where a shape could ever run.
_reach = attrgetter("growable", "may_grow_unseen", "capacity_unseen", "dra_resources")


@dataclass(frozen=True, slots=True)
class Allocation:
    """The room and quota that one workload holds, and when it is sure to have given them back."""

    workload: Workload
    owner: Owner
    charge: Resources
    spots: Sequence[Spot]
    end: float = math.inf  # read it through `end_as_of`
    pods: Sequence[Pod] = ()  # that have not finished
    unplaced: tuple[PodSet, ...] = ()  # admitted pods that have no node yet
    roomless: Sequence[PodSet] = ()  # those of them for which no node has room

    @property
    def leaving(self) -> bool:
        """Whether only pods on their way out are left."""
        return not self.workload.phase.admitted

    def end_as_of(self, now: float) -> float:
        """Return when its room comes back, allowing for an end that is overdue."""
        if self.end > now:
            return self.end
        # A pod that has outstayed its grace period may stay for any length of time.
        return math.inf if self.leaving and self.end else now + 3 * HANDOVER / 4

    def is_stuck(self, now: float) -> bool:
        """Return whether its pods have outstayed their grace period."""
        return self.end <= now and self.end_as_of(now) == math.inf


@dataclass(frozen=True, slots=True)
class Changes:
    """The pods and workloads that differ between two snapshots, by key. None means deleted."""

    pods: Mapping[str, Pod | None] = field(default_factory=dict)
    workloads: Mapping[str, Workload | None] = field(default_factory=dict)


class ClusterState:
    """A snapshot with its sums. `after` gives the next one, and leaves this one as it is.

    That lets one thread go on reading a state while another works out its successor.

    Spare work is in `spare` and `spare_waiting` alone. All the sums count what it holds as free.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._pods = {pod.key: pod for pod in snapshot.pods}
        self._workloads = {workload.key: workload for workload in snapshot.workloads}
        self._members: dict[str, list[Pod]] = {}  # by the workload that they name
        for pod in sorted((pod for pod in snapshot.pods if pod.member), key=attrgetter("name")):
            self._members.setdefault(pod.owner, []).append(pod)
        self.unmanaged_pending = {k: pod for k, pod in self._pods.items() if _competes(pod)}
        self.volumes = VolumeUse(snapshot)
        self._count_room()
        self._count_workloads()
        self._free_spare_room({})
        self.calendar = Calendar(snapshot.reservations)
        self.feasible = Feasibility(snapshot, self.room.nodes, self.vacant)
        self.room_filter = RoomFilter(self.feasible)

    def after(self, snapshot: Snapshot, changes: Changes) -> Self:
        """Return a state equal to `ClusterState(snapshot)`, at the cost of what changed.

        A change to a node or a setting counts room again, and one to the rules counts workloads.
        """
        new = copy(self)
        for cached in ("borrowed_gpus", "at_scheduler", "spare_pods", "spare_by_namespace"):
            vars(new).pop(cached, None)
        new.snapshot = snapshot
        was, now = self.snapshot.resolved_claims, snapshot.resolved_claims
        changes = Changes(
            _with_resolved_claims(changes.pods, was.pods, now.pods),
            _with_resolved_claims(changes.workloads, was.workloads, now.workloads),
        )
        gone = [self._pods[key] for key in changes.pods if key in self._pods]
        come = [pod for pod in changes.pods.values() if pod]
        new._index(changes, gone, come)
        new_nodes = snapshot.nodes != self.snapshot.nodes
        if new_room := new_nodes or snapshot.settings != self.snapshot.settings:
            new._count_room()
        elif changes.pods:
            new.room = self.room.with_pods(gone, come)
            if any(pod.resident for pod in (*gone, *come)):
                new.vacant = Vacant(snapshot.nodes, snapshot.pods)
        # A pod is charged for the model that its node's labels show, and kept from shares by them.
        new_models = (new_nodes or _supply(snapshot) != _supply(self.snapshot)) and (
            snapshot.limited_models or self._shapes.whole_cards.mixed or WholeCards(snapshot).mixed
        )
        new.volumes, moved = self.volumes.after(snapshot, gone, come, changes.workloads)
        if (
            new.vacant is not self.vacant
            or snapshot.capacity_unseen != self.snapshot.capacity_unseen
        ):
            moved |= new.volumes.held_back()
        new_sources = claim_rules(snapshot) != claim_rules(self.snapshot)
        if new_rules := _rules(snapshot) != _rules(self.snapshot) or new_models or new_sources:
            new._count_workloads()
        elif keys := {
            *moved,
            *changes.workloads,
            *(pod.owner for pod in (*gone, *come) if pod.member),
        }:
            new._recount(keys, self)
        new._free_spare_room({} if new_room else self.spare)
        if snapshot.reservations != self.snapshot.reservations:
            new.calendar = Calendar(snapshot.reservations)
        same = new.vacant is self.vacant and new.calendar is self.calendar
        if new_rules or not same or _reach(snapshot) != _reach(self.snapshot):
            new.feasible = Feasibility(snapshot, new.room.nodes, new.vacant)
        if new.feasible is not self.feasible or self.room_filter.is_full:
            new.room_filter = RoomFilter(new.feasible)
        return new

    def supposing(self, changes: Changes) -> Self:
        """Return the state that would follow from changes that the cluster has not seen."""
        snapshot, known = self.snapshot, self.snapshot.resolved_claims
        pods = _updated(self._pods, changes.pods)
        workloads = _updated(self._workloads, changes.workloads)
        kept = replace(
            known,
            pods={key: pods[key] for key in known.pods if key in pods},
            workloads={key: workloads[key] for key in known.workloads if key in workloads},
        )
        supposed = replace(
            snapshot, pods=[*pods.values()], workloads=[*workloads.values()], resolved_claims=kept
        )
        return self.after(supposed, changes)

    @property
    def served(self) -> Sequence[Waiter]:
        """Those of `waiting` that are in the namespaces of the snapshot's dispatcher."""
        if "*" in self.snapshot.namespaces:
            return self.waiting
        serves = cache(self.snapshot.serves)
        return [waiter for waiter in self.waiting if serves(waiter.workload.namespace)]

    @property
    def reservable(self) -> Reservable:
        return self.feasible.reservable

    @cached_property
    def borrowed_gpus(self) -> set[str]:
        return set(filter(self.snapshot.settings.is_gpu, self.ledger.borrowed()))

    @cached_property
    def at_scheduler(self) -> list[Workload]:
        """Work that was admitted with no room in sight and has found none yet, front first."""
        unplaced = (self.allocations[key].workload for key in self.unplaced)
        return sorted((one for one in unplaced if one.phase is Phase.UNSCHEDULED), key=by_rank)

    @cached_property
    def spare_pods(self) -> set[str]:
        return {pod.key for one in self.spare.values() for pod in one.pods}

    @cached_property
    def spare_by_namespace(self) -> dict[str, Resources]:
        """How much of the use that each namespace's ResourceQuotas report is spare work's."""
        found: dict[str, Resources] = {}
        for one in self.spare.values() if self.snapshot.namespace_quotas else ():
            namespace, amounts = one.workload.namespace, self.namespace_charge(one)
            if one.pods and amounts:
                found[namespace] = found.get(namespace, NOTHING) + amounts
        return found

    def namespace_charge(self, allocation: Allocation) -> Resources:
        """Return what a ResourceQuota counts of an allocation, if its namespace has one."""
        workload = allocation.workload
        limited = workload.namespace in self.snapshot.limited_namespaces
        return namespace_demand(workload).at_least(allocation.charge) if limited else NOTHING

    def waiter(self, workload: Workload) -> Waiter:
        """Return the workload as it is in line, or as it would be if it joined."""
        known = self._waiters.get(workload.key)
        if known and known.workload is workload:
            return known
        snapshot, rank = self.snapshot, (not workload.phase.holds_room, *workload.rank)
        owner = owner_of(workload, snapshot.forest, snapshot.settings)
        return Waiter(workload, self.shape_given(workload, self.volumes), owner, rank)

    def shape_given(self, workload: Workload, volumes: VolumeUse) -> Shape:
        judged = _preempting_nothing(workload) if workload.request.spare else workload
        return volumes.shape_of(judged, self._shapes, self.vacant)

    def shape_of(self, workload: Workload) -> Shape:
        return self.waiter(workload).shape

    def narrowed(self, shape: Shape, flavors: Sequence[Shape]) -> Shape:
        return self._shapes.narrowed(shape, tuple(flavors))

    def volume_in_use(
        self, workload: Workload, volumes: VolumeUse | None = None
    ) -> VolumeInUse | None:
        return (volumes or self.volumes).in_use(workload, self._shapes, self.vacant)

    def owner_of(self, workload: Workload) -> Owner:
        return owner_of(workload, self.snapshot.forest, self.snapshot.settings)

    def pods_of(self, workload: Workload) -> Sequence[Pod]:
        """Return the workload's pods, without any left by an earlier workload of the same name."""
        return [pod for pod in self._members.get(workload.key, ()) if _belongs(pod, workload)]

    def _index(self, changes: Changes, gone: list[Pod], come: list[Pod]) -> None:
        if changes.workloads:
            self._workloads = _updated(self._workloads, changes.workloads)
        if not changes.pods:
            return
        self._pods = _updated(self._pods, changes.pods)
        competing = {k: pod if pod and _competes(pod) else None for k, pod in changes.pods.items()}
        self.unmanaged_pending = _updated(self.unmanaged_pending, competing)
        members = {
            owner: [pod for pod in self._members.get(owner, ()) if pod.key not in changes.pods]
            for owner in {pod.owner for pod in (*gone, *come) if pod.member}
        }
        for pod in come:
            if pod.member:
                insort(members[pod.owner], pod, key=attrgetter("name"))
        self._members = _updated(self._members, members)

    def _count_room(self) -> None:
        self.room = Room(self.snapshot.nodes, self.snapshot.pods, self.snapshot.settings)
        self.vacant = Vacant(self.snapshot.nodes, self.snapshot.pods)

    def _free_spare_room(self, freed: Mapping[str, Allocation]) -> None:
        """Give back the room of spare work's pods, where that of `freed` has been given already."""
        if freed is self.spare or not (freed or self.spare):
            return
        self.room, now = self.room.copy(), self.spare
        self.room.take(s for k, one in freed.items() if now.get(k) is not one for s in one.spots)
        self.room.give_back(s for k, a in now.items() if freed.get(k) is not a for s in a.spots)

    def _count_workloads(self) -> None:
        self._shapes = Shapes(self.snapshot)
        self.ledger = Ledger(self.snapshot.forest)
        self.allocations: dict[str, Allocation] = {}
        self.unplaced: set[str] = set()  # the allocations that have pods with no node yet
        self.on_node: dict[str, tuple[tuple[Allocation, Resources], ...]] = {}
        self.ends: list[tuple[float, str]] = []  # when room on each node comes back, in order
        self.running: dict[OwnerKey, Running] = {}  # under fair share
        self.charges: dict[str, dict[str, frozenset[Charge]]] = {}  # by budget, and then account
        self.shapes: dict[Shape, int] = {}  # how many wait with each
        self._waiters: dict[str, Waiter] = {}
        self.spare: dict[str, Allocation] = {}
        self.spare_waiting: dict[str, Waiter] = {}
        for key in self._workloads.keys() | self._members.keys():
            self._enter(key)
        self.waiting = sorted(self._waiters.values(), key=by_rank)

    def _recount(self, keys: set[str], before: Self) -> None:
        self.ledger, self.allocations = self.ledger.copy(), self.allocations.copy()
        self.unplaced, self._waiters = self.unplaced.copy(), self._waiters.copy()
        self.on_node, self.ends = self.on_node.copy(), self.ends.copy()
        self.running, self.shapes = self.running.copy(), self.shapes.copy()
        self.waiting = self.waiting.copy()
        self.charges = {name: by_account.copy() for name, by_account in self.charges.items()}
        self.spare, self.spare_waiting = self.spare.copy(), self.spare_waiting.copy()
        for key in keys:
            self.spare_waiting.pop(key, None)
            for name in (key, *map(_orphan_key, before._members.get(key, ()))):
                self.spare.pop(name, None)
                if name in self.allocations:
                    self._remove(self.allocations.pop(name))
            if waiter := self._waiters.pop(key, None):
                del self.waiting[bisect_left(self.waiting, waiter.rank, key=by_rank)]
                if left := self.shapes.pop(waiter.shape) - 1:
                    self.shapes[waiter.shape] = left
        for key in keys:
            if waiter := self._enter(key):
                insort(self.waiting, waiter, key=by_rank)

    def _enter(self, key: str) -> Waiter | None:
        for allocation in self._allocations_under(key):
            self._add(allocation)
        workload = self._workloads.get(key)
        if not (workload and workload.phase.in_line):
            return None
        waiter = self.waiter(with_default_limit(workload, self.snapshot))
        if self._is_spare(workload):
            self.spare_waiting[key] = waiter
            return None
        self._waiters[key] = waiter
        if waiter.shape not in self.shapes:
            # Have the shared room make its indexes, or each pass would make them anew.
            for pod_set in waiter.shape.pod_sets:
                self.room.index_for(pod_set)
        self.shapes[waiter.shape] = self.shapes.get(waiter.shape, 0) + 1
        return waiter

    def _is_spare(self, workload: Workload) -> bool:
        # Where we admit nothing we evict nothing, so room that is held there is not free.
        return workload.request.spare and self.snapshot.serves(workload.namespace)

    def _add(self, allocation: Allocation) -> None:
        key = allocation.workload.key
        if self._is_spare(allocation.workload):
            self.spare[key] = allocation
            return
        self.allocations[key] = allocation
        self.ledger.charge(allocation.owner.leaves, allocation.charge)
        if allocation.unplaced:
            self.unplaced.add(key)
        for node, requests in allocation.spots:
            self.on_node[node] = *self.on_node.get(node, ()), (allocation, requests)
            if allocation.end < math.inf:
                insort(self.ends, (allocation.end, node))
        self._meter(allocation, +1)

    def _remove(self, allocation: Allocation) -> None:
        self.ledger.refund(allocation.owner.leaves, allocation.charge)
        self.unplaced.discard(allocation.workload.key)
        for node, _ in allocation.spots:
            self.on_node[node] = tuple(a for a in self.on_node[node] if a[0] is not allocation)
            if allocation.end < math.inf:
                del self.ends[bisect_left(self.ends, (allocation.end, node))]
        self._meter(allocation, -1)

    def _meter(self, allocation: Allocation, sign: int) -> None:
        settings, workload, key = self.snapshot.settings, allocation.workload, allocation.owner.key
        if not (settings.fair_share_half_life or self.snapshot.budgets_by_team):
            return
        # A pod that outlives its wrapper still counts, unless it is shutting down.
        ending = allocation.leaving and all(pod.terminating for pod in allocation.pods)
        if not (gpus := 0 if ending else settings.gpu_count(allocation.charge)):
            return
        self._charge_budgets(allocation, sign)
        counts = settings.fair_share_half_life and workload.phase is not Phase.UNSCHEDULED
        if counts and (
            after := metered(self.running.pop(key, None), workload, gpus, sign, settings)
        ):
            self.running[key] = after

    def _charge_budgets(self, allocation: Allocation, sign: int) -> None:
        workload, owner, snapshot = allocation.workload, allocation.owner, self.snapshot
        # As in the history, a run is over once its wrapper says so.
        if allocation.leaving and not workload.is_self_reported:
            return
        is_bound = workload.phase is not Phase.UNSCHEDULED and not allocation.unplaced
        placed = workload.phase is Phase.RUNNING or is_bound
        run = workload.admission.admitted_at, workload.request.time_limit or 0, placed
        for budget in (one for t in owner.teams for one in snapshot.budgets_by_team.get(t, ())):
            if gpus := gpus_under(budget, allocation.charge, snapshot.settings):
                by_account = self.charges.setdefault(budget.name, {})
                user = budget.account_of(payer_of(workload, owner))
                was = by_account.pop(user, frozenset())
                charge = {Charge(workload.uid or workload.key, gpus, *run)}
                if after := was | charge if sign > 0 else was - charge:
                    by_account[user] = after

    def _allocations_under(self, key: str) -> Iterator[Allocation]:
        """Yield the allocation of this workload, and one for each pod that outlived its own."""
        workload, snapshot = self._workloads.get(key), self.snapshot
        if workload and workload.phase in (Phase.STARTING, Phase.UNSCHEDULED):
            workload = self.volumes.with_nodes(workload)
        if workload and (found := _allocation_of(workload, self.pods_of(workload), snapshot)):
            yield found
        for pod in self._members.get(key, ()):
            if pod.member and not (workload and _belongs(pod, workload)):
                deleted = _deleted(pod, pod.member)
                if found := _allocation_of(deleted, [pod], snapshot):
                    yield found


def gpus_under(budget: Budget, demand: Mapping[str, int], settings: Settings) -> int:
    """Return how many of the GPUs in this demand the budget pays for."""
    return demand.get(BY_MODEL + budget.model, 0) if budget.model else settings.gpu_count(demand)


def payer_of(workload: Workload, owner: Owner) -> str:
    """Return the user whose hours a workload spends. A new name must not bring new hours."""
    return owner.key.user if owner.key.is_vouched_for and not workload.exists else SHARED


def _allocation_of(
    workload: Workload, pods: Sequence[Pod], snapshot: Snapshot
) -> Allocation | None:
    """Return what a workload holds: room from its admission, and quota until its last pod goes."""
    # Anybody can put our labels on a pod. Where we admit nothing, only its node is any proof.
    unproven = workload.is_self_reported and not snapshot.serves(workload.namespace)
    live = [pod for pod in pods if not pod.finished and (pod.node or not unproven)]
    if unproven and not live:
        return None
    charge = total(pod.requests for pod in live) + charged_by_node(live, snapshot)
    unplaced: tuple[PodSet, ...] = ()
    if workload.phase.admitted:
        charge = charge if unproven else charge.at_least(workload.request.demand)
        unplaced = snapshot.resolve(workload.namespace, workload.unplaced(pods))
        began = workload.admission.admitted_at if workload.ends_at else math.inf
        end = end_of(began, workload.request.time_limit)
    elif live:
        deleted = all(pod.gone_by for pod in live)
        end = max(pod.gone_by for pod in live) + HANDOVER / 4 if deleted else 0
        if all(_stays_spare(pod, workload) for pod in live):
            workload = workload.with_request(spare=True)
    else:
        return None
    owner = owner_of(workload, snapshot.forest, snapshot.settings)
    spots = [Spot(pod.node, pod.room) for pod in live if pod.node]
    return Allocation(workload, owner, charge, spots, end, live, unplaced)


def _deleted(pod: Pod, member: Membership) -> Workload:
    """Return what is known of the workload that a pod has outlived.

    Where a hub's servers run, the policy gpu-spawner-teams sees to it that only the dispatcher
    writes the teams of a wrapper's bare Pod, so those are believed as a hub's are.
    """
    submitter = Submitter(labels={HUB_LABEL: ""} if member.item.startswith("Pod/") else {})
    name, admission = _ORPHAN + pod.name, Admission(member.teams)
    return Workload(pod.namespace, name, Request(), submitter, Phase.ENDED, admission=admission)


def _stays_spare(pod: Pod, workload: Workload) -> bool:
    """Return whether the pod of a run that is over is spare, whatever its wrapper now says."""
    if not (pod.member and pod.member.spare):
        return False
    # A controller that has outlived the wrapper too would replace a pod that we evicted.
    return pod.terminating or pod.member.item.startswith("Pod/") or not workload.is_self_reported


def _preempting_nothing(workload: Workload) -> Workload:
    pod_sets = tuple(replace(pods, preempts=False) for pods in workload.request.pod_sets)
    return workload.with_request(pod_sets=pod_sets)


def _orphan_key(pod: Pod) -> str:
    return f"{pod.namespace}/{_ORPHAN}{pod.name}"


def _belongs(pod: Pod, workload: Workload) -> bool:
    return pod.member is not None and pod.member.uid in ("", workload.uid)


def _competes(pod: Pod) -> bool:
    return bool(pod.placement and not pod.member and not pod.terminating)


def _with_resolved_claims(
    changes: Mapping[str, T | None], was: Mapping[str, T], now: Mapping[str, T]
) -> Mapping[str, T | None]:
    """Add the records that a ResourceClaim, template or slice changed, though their own did not."""
    if not (was or now):
        return changes
    differing = {key: one for key, one in now.items() if key in changes or was.get(key) != one}
    return {**dict.fromkeys(was.keys() - now.keys()), **changes, **differing}


def _updated(known: dict[str, T], changes: Mapping[str, T | None]) -> dict[str, T]:
    updated = dict(known)
    for key, value in changes.items():
        if value:
            updated[key] = value
        else:
            updated.pop(key, None)
    return updated
