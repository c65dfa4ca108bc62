"""The one question: can these pods run, for this team, now?

`start_for` finds how they can, and is all that a decision needs. `judge` goes on to say why not.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gpu_spawner.core.fit.nodes import Exclusion
from gpu_spawner.core.fit.room import Room, Vacant, find_obstacle
from gpu_spawner.core.model.dra import CLASS_RESOURCE
from gpu_spawner.core.model.gpus import GpuModel, GpuNeed, model_on, names_on
from gpu_spawner.core.model.resources import BY_MODEL, Resources, is_extended, model_of
from gpu_spawner.core.model.verdict import (
    STARTS_NOW,
    AtMaxSize,
    BeyondPools,
    Blind,
    Missing,
    NamespaceShortfall,
    NeedsNodes,
    Outcome,
    OutOfService,
    PoolsSpent,
    QuotaShortfall,
    Reserved,
    RoomShortfall,
    TooManyPods,
    Unseen,
    Verdict,
    VolumeElsewhere,
)
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.scaling.growth import Growth, Plan
from gpu_spawner.core.scaling.pool_nodes import node_at_best
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.state.shape import Shape, Waiter
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.time_limits import HANDOVER, end_of, longest_round_limit
from gpu_spawner.core.scheduling.timeline.timeline import Slot
from gpu_spawner.core.scheduling.timeline.windows import Conflict, TrialRun

_Shortfall = QuotaShortfall | NamespaceShortfall


class Start(NamedTuple):
    """How a workload can be given room now, or the nodes that it lacks."""

    shape: Shape  # in one flavor, and kept off the nodes where it would be in somebody's way
    verdict: Verdict
    slot: Slot
    plan: Plan | None = None  # for the pools that are to grow


def judge(allocations: Allocations, workload: Workload) -> Verdict:
    """Return the verdict on `workload`, given who holds what. Take nothing."""
    waiter = allocations.in_turn(allocations.state.waiter(workload))
    shape, uncut, held = allocations.budgets.choice(waiter)
    if held:
        return held_back(allocations, waiter, held)
    start = (uncut and start_for(allocations, uncut)) or start_for(allocations, shape)
    if not start:
        return why_not(allocations, workload, shape)[1]
    return replace(start.verdict, cut_to_budget=allocations.budgets.shortfall(waiter, start.shape))


def judge_room(allocations: Allocations, workload: Workload) -> Verdict:
    """Return the verdict on nodes and pools alone, as if there were no quota and no line."""
    shape = allocations.state.shape_of(workload)
    verdict = _room_verdict(allocations, workload, shape.pod_sets)
    return _with_holder(allocations, workload, shape, verdict)


# How a workload can start


def start_for(
    allocations: Allocations, shape: Shape, prefer: Sequence[str] = (), after: float | None = None
) -> Start | None:
    """Return the best start of any of the shape's flavors, on the nodes `prefer` if it can.

    With `after` it preempts, and so starts that many seconds from now, whatever is promised.
    """
    flavors = allocations.state.feasible.flavors(shape)
    starts = [s for one in flavors if (s := _start_as(allocations, one, prefer, after))]

    def merit(start: Start) -> tuple[object, ...]:
        elsewhere = any(spot.node not in prefer for spot in start.slot.spots)
        cut = -start.slot.end if start.slot.cut_by else -math.inf
        rank = start.verdict.outcome.rank
        is_trial = bool(start.plan and start.plan.trials)
        return rank, is_trial, elsewhere, cut, allocations.room.preference(start.slot.spots)

    return min(starts, key=merit) if len(starts) > 1 else next(iter(starts), None)


def may_start(allocations: Allocations, shape: Shape) -> bool:
    """Return False if `start_for` would surely find no start. This is much quicker."""
    feasible, timeline = allocations.state.feasible, allocations.timeline
    if not feasible.needs_present_room(shape):
        return bool(start_for(allocations, shape))
    return any(
        (allocations.has_room(one) if timeline.is_unconstrained else timeline.slot_now(one))
        and allocations.quota_allows(one)
        for one in feasible.flavors(shape)
    )


def _start_as(
    allocations: Allocations, shape: Shape, prefer: Sequence[str], after: float | None
) -> Start | None:
    """Return the start of one flavor."""
    needs_present_room = allocations.state.feasible.needs_present_room(shape)
    if needs_present_room and not allocations.has_room(shape):
        return None
    if not allocations.quota_allows(shape):
        return None
    timeline, preempts = allocations.timeline, after is not None
    seen = _sees_room(allocations.snapshot, shape.pod_sets)
    slot = timeline.slot_now(shape, after or 0, prefer, preempts) if seen else None
    if slot and (steered := _with_exclusion(allocations, shape, slot, preempts)):
        if not slot.cut_by:
            return Start(steered, STARTS_NOW, slot)
        fits = math.floor(slot.end - HANDOVER - timeline.now)
        ends_before = replace(_reserved(slot.cut_by, shape, timeline.now), fits=fits)
        return Start(steered, replace(STARTS_NOW, ends_before=ends_before), slot)
    return None if needs_present_room else _start_without_room(allocations, shape)


def _start_without_room(allocations: Allocations, shape: Shape) -> Start | None:
    """Return a start on a node still to come, or on room that only kube-scheduler can see."""
    timeline, snapshot, now = allocations.timeline, allocations.snapshot, allocations.now
    # It is not to get a node, only to find when that comes that it can no longer end in time.
    latest = now + snapshot.settings.machine_timeout
    slot = Slot(now, end_of(latest + shape.delay, shape.time_limit), ())
    if not (steered := _with_exclusion(allocations, shape, slot)):
        return None
    verdict, plan = _verdict_on_future_room(allocations, steered.pod_sets)
    if not verdict or not timeline.keeps_promises(shape, plan.spots if plan else (), slot.end):
        return None
    if plan:
        conflict = timeline.windows.conflict(
            TrialRun(shape, now, slot.end, plan.spots + plan.boarded)
        )
        # A pod that goes to an autoscaler starts at an unknown time, so it can be given no end.
        if conflict and (
            plan.autoscaled or not timeline.is_worth_starting(shape, latest, conflict)
        ):
            return None
        return Start(steered, verdict, slot, plan)
    if steered is shape:
        return Start(shape, verdict, slot)
    # An undeclared pool may never grow, and the affinity would outlast its cause.
    is_dra = isinstance(verdict.obstacle, Unseen) and verdict.obstacle.what is Blind.DRA
    has_nodes = is_dra and allocations.room.place(steered.pod_sets) is not None
    return Start(steered, verdict, slot) if has_nodes else None


def _with_exclusion(
    allocations: Allocations, shape: Shape, slot: Slot, preempts: bool = False
) -> Shape | None:
    """Return the shape kept off unsafe nodes, or None if it must be and takes no affinity."""
    takes_affinity = all(pods.takes_affinity for pods in shape.pod_sets)
    if preempts and takes_affinity:
        return shape
    for_all, for_gpus = allocations.timeline.unsafe_nodes(shape, slot)
    if not (for_all or for_gpus):
        return shape
    all_but = allocations.room.nodes.all_but
    exclusion = Exclusion(all_but(frozenset(for_all)), all_but(frozenset(for_gpus)))
    return shape.excluded_by(exclusion, allocations.snapshot) if takes_affinity else None


def _verdict_on_future_room(
    allocations: Allocations, pod_sets: tuple[PodSet, ...]
) -> tuple[Verdict | None, Plan | None]:
    """Return the verdict and plan, if the pods could run on more than the nodes that we see."""
    snapshot = allocations.snapshot
    if unseen := snapshot.capacity_unseen:
        return Verdict(Outcome.UNKNOWN, Unseen(Blind.CAPACITY, unseen)), None
    if any(pods.room_unseen for pods in pod_sets):
        return Verdict(Outcome.UNKNOWN, Unseen(Blind.DRA, _from_dra(snapshot, pod_sets))), None
    # No new node would help pods that must go where their volume is attached.
    attached = tuple(pods for pods in pod_sets if pods.placement.attached_to)
    is_stuck = attached and allocations.room.place(attached) is None
    if snapshot.pools_outage or (is_stuck and not _from_dra(snapshot, attached)):
        return None, None
    if (plan := allocations.growth.plan(allocations.room, pod_sets)) and plan.pools:
        return Verdict(Outcome.NEEDS_SCALE_UP, NeedsNodes(plan.names, plan.autoscaled)), plan
    if device := _from_dra(snapshot, pod_sets):
        return Verdict(Outcome.UNKNOWN, Unseen(Blind.DRA, device)), None
    # An autoscaler reacts only to a pending pod, so this one must not be held back.
    if snapshot.may_grow_unseen and not allocations.max_sizes.holds_back(pod_sets):
        return Verdict(Outcome.UNKNOWN, Unseen(Blind.POOLS)), None
    return None, None


def _sees_room(snapshot: Snapshot, pod_sets: tuple[PodSet, ...]) -> bool:
    return not (snapshot.capacity_unseen or any(pods.room_unseen for pods in pod_sets))


def _from_dra(snapshot: Snapshot, pod_sets: tuple[PodSet, ...]) -> str:
    """Name the DRA device of these pods whose room we cannot see, if there is one."""
    if any(pods.room_unseen for pods in pod_sets):
        return "what it claims, and only the scheduler can tell which devices would do"
    unseen = snapshot.dra_resources
    return next((d for d in _devices(pod_sets) if d in unseen or d.startswith(CLASS_RESOURCE)), "")


def _devices(pod_sets: tuple[PodSet, ...]) -> list[str]:
    return sorted({name for pods in pod_sets for name in pods.requests if is_extended(name)})


def hopes_for_unseen_pool(snapshot: Snapshot, pod_sets: tuple[PodSet, ...]) -> bool:
    """Return whether these pods would be `unknown` because an autoscaler may add a node."""
    blind = snapshot.capacity_unseen or snapshot.outage or snapshot.pools_outage
    return snapshot.may_grow_unseen and not (blind or _from_dra(snapshot, pod_sets))


# Why a workload has no start


def why_not(allocations: Allocations, workload: Workload, shape: Shape) -> tuple[Shape, Verdict]:
    """Return the flavor that is nearest to starting, and the verdict on it."""
    judged = shape.unattached if shape.unattached and shape.waits_for_volume else shape
    flavors = allocations.state.feasible.flavors(judged)
    verdicts = ((one, _verdict_without_start(allocations, workload, one)) for one in flavors)
    flavor, verdict = min(verdicts, key=lambda pair: pair[1].outcome.rank)
    return flavor, _with_holder(allocations, workload, shape, verdict)


def held_back(allocations: Allocations, waiter: Waiter, verdict: Verdict) -> Verdict:
    """Return a budget's verdict, unless more hours would be a false hope."""
    if allocations.state.feasible.could_start(waiter.shape):
        return verdict
    _, otherwise = why_not(allocations, waiter.workload, waiter.shape)
    return otherwise if otherwise.outcome.refused else verdict


def _with_holder(
    allocations: Allocations, workload: Workload, shape: Shape, verdict: Verdict
) -> Verdict:
    """Name the other pod that has the workload's volume, where that is why it waits."""
    state, is_blind = allocations.state, verdict.outcome is Outcome.UNKNOWN and not verdict.admits
    if not shape.unattached or verdict.outcome.refused or is_blind:
        return verdict
    if shape.waits_for_volume:
        in_use = state.volume_in_use(workload, allocations.volumes)
        return Verdict(Outcome.WAITS_FOR_CAPACITY, in_use or allocations.volume_promised(workload))
    if isinstance(verdict.obstacle, RoomShortfall | TooManyPods | VolumeElsewhere):
        return replace(verdict, obstacle=state.volumes.holders(workload)[0].attached())
    return verdict


def _verdict_without_start(allocations: Allocations, workload: Workload, shape: Shape) -> Verdict:
    snapshot = allocations.snapshot
    if snapshot.outage:
        return _outage(snapshot.outage)
    if snapshot.quota_unseen:
        # A request that provably cannot run is still refused, rather than left to wait.
        room = _room_verdict(allocations, workload, shape.pod_sets)
        unseen = Verdict(Outcome.UNKNOWN, Unseen(Blind.QUOTA, snapshot.quota_unseen))
        return room if room.outcome.refused else unseen
    if shape.fault:
        will_pass = isinstance(shape.fault, Unseen)
        return Verdict(Outcome.UNKNOWN if will_pass else Outcome.INVALID, shape.fault)
    room = _room_verdict(allocations, workload, shape.pod_sets)
    if room.outcome is Outcome.NO_GPUS:
        return room
    shortfalls = allocations.shortfalls(shape)
    for shortfall in shortfalls:
        if shortfall.asked > shortfall.limit:
            return Verdict(Outcome.OVER_QUOTA, _with_other_model(allocations, shape, shortfall))
    # Waiting for quota would be a false hope for work that no node can ever hold.
    if room.outcome.refused or (room.outcome is Outcome.UNKNOWN and not room.admits):
        return room
    if shortfalls:
        room = Verdict(
            Outcome.WAITS_FOR_QUOTA, _with_other_model(allocations, shape, shortfalls[0])
        )
    elif obstacle := _set_aside(allocations, shape, has_room=not room.outcome.waits):
        room = Verdict(Outcome.WAITS_FOR_CAPACITY, obstacle)
    return replace(room, lent=True) if _is_lent(allocations, shape, room) else room


def _room_verdict(
    allocations: Allocations, workload: Workload, pod_sets: tuple[PodSet, ...]
) -> Verdict:
    snapshot = allocations.snapshot
    if snapshot.outage:
        return _outage(snapshot.outage)
    if (verdict := allocations.misfits.get(pod_sets)) is None:
        if _sees_room(snapshot, pod_sets) and allocations.room.place(pod_sets) is not None:
            return STARTS_NOW
        verdict, plan = _verdict_on_future_room(allocations, pod_sets)
        if plan and not allocations.growth.allows(plan, workload):
            return Verdict(Outcome.WAITS_FOR_CAPACITY, PoolsSpent(plan.names, unsuited=True))
        if verdict:
            return verdict
        verdict = allocations.misfits[pod_sets] = _verdict_without_room(allocations, pod_sets)
    obstacle = snapshot.with_volume_claim(verdict.obstacle, workload)
    return verdict if obstacle is verdict.obstacle else replace(verdict, obstacle=obstacle)


def _verdict_without_room(allocations: Allocations, pod_sets: tuple[PodSet, ...]) -> Verdict:
    """Return whether pods that fit nowhere now must wait or can never fit, and why."""
    snapshot, vacant = allocations.snapshot, allocations.vacant.room
    if spots := vacant.place(pod_sets):
        return _waiting_verdict(allocations, pod_sets, spots[0].node)
    if snapshot.pools_outage:
        return _outage(snapshot.pools_outage)
    if snapshot.may_grow_unseen:
        return Verdict(Outcome.WAITS_FOR_CAPACITY, AtMaxSize())
    if plan := Growth.at_best(snapshot.growable, snapshot.settings).plan(vacant, pod_sets):
        return Verdict(Outcome.WAITS_FOR_CAPACITY, PoolsSpent(plan.names))
    gpus = [device for device in _devices(pod_sets) if snapshot.settings.is_gpu(device)]
    placements = [pods.placement for pods in pod_sets]
    addable = [
        replace(node_at_best(pool, placements), name=f"a new node of pool {pool.name}")
        for pool in snapshot.growable
        # GPU machines are bought only for GPU work.
        if pool.maximum and (gpus or not snapshot.settings.gpus(pool.template.allocatable))
    ]
    nodes = [*vacant.nodes.values(), *addable]
    if gpus and not any(snapshot.settings.gpus(node.allocatable) for node in nodes):
        return Verdict(Outcome.NO_GPUS, Missing(gpus[0]))
    at_best = Room(nodes, allocations.vacant.residents) if addable else vacant
    # Each pod fits a node that could be added, yet no plan was found. So the pods name another
    # instance type, or need more nodes than the pools can have.
    if addable and all(at_best.place((replace(pods, count=1),)) for pods in pod_sets):
        return Verdict(Outcome.NEVER_FITS, BeyondPools())
    return Verdict(Outcome.NEVER_FITS, find_obstacle(at_best, pod_sets))


def _waiting_verdict(
    allocations: Allocations, pod_sets: tuple[PodSet, ...], able_node: str
) -> Verdict:
    if allocations.vacant.needs_repair(pod_sets):
        return Verdict(Outcome.WAITS_FOR_CAPACITY, OutOfService(able_node))
    obstacle, kept = find_obstacle(allocations.room, pod_sets), allocations.kept_nodes
    if isinstance(obstacle, RoomShortfall) and kept:
        nodes = allocations.room.nodes
        usable = (next(nodes.accepting(pods.placement, kept), None) for pods in pod_sets)
        obstacle = replace(obstacle, kept=any(usable))
    return Verdict(Outcome.WAITS_FOR_CAPACITY, obstacle)


def _set_aside(
    allocations: Allocations, shape: Shape, has_room: bool
) -> Reserved | RoomShortfall | None:
    """Return the window that stops the shape, or else the room that is kept for work ahead."""
    timeline, now = allocations.timeline, allocations.now
    conflict = timeline.in_the_way(shape) if has_room else None
    if found := conflict or timeline.always_in_the_way(shape):
        # With no room now, a shorter time limit would not be enough.
        fits = longest_round_limit(conflict.start - HANDOVER - now) if conflict else 0
        always = not shape.accepts_end and timeline.windows.leave_no_gap_for(shape)
        return replace(_reserved(found, shape, now), fits=fits, always=always)
    resource = next(iter(shape.demand.scarcest_first()), "")
    return RoomShortfall(resource, shape.demand[resource], 0, "", kept=True) if has_room else None


def _reserved(conflict: Conflict, shape: Shape, now: float) -> Reserved:
    one = conflict.occurrence
    start, end = one.window
    grace_ends = one.grace_ends if one.reservation.team and now < one.grace_ends < end else None
    opens = start if start > now else None
    return Reserved(one.reservation, opens, end, grace_ends, without_gpus=not shape.gpus)


def _is_lent(allocations: Allocations, shape: Shape, verdict: Verdict) -> bool:
    """Return whether the GPUs that the shape lacks are its team's, and others have them."""
    short, state = verdict.obstacle, allocations.state
    if not (verdict.outcome.waits and isinstance(short, QuotaShortfall | RoomShortfall)):
        return False
    return (
        short.resource in state.borrowed_gpus
        and state.ledger.guarantees(shape.leaves, shape.demand)
        and not (isinstance(short, QuotaShortfall) and short.own)
    )


def _outage(cause: str) -> Verdict:
    return Verdict(Outcome.UNKNOWN, Unseen(Blind.OUTAGE, cause))


def _with_other_model(allocations: Allocations, shape: Shape, short: _Shortfall) -> _Shortfall:
    """Add a model to suggest to a team whose quota on another is in the way.

    It is one that the quota allows now or, for a refusal, one that it allows at all.
    """
    if not (isinstance(short, QuotaShortfall) and model_of(short.resource)):
        return short
    later = None
    for model, charge in _other_models(allocations, shape, short):
        stops = list(allocations.ledger.shortfalls(shape.leaves, charge))
        if not stops:
            return replace(short, instead=model)
        if short.asked > short.limit and all(stop.asked <= stop.limit for stop in stops):
            later = later or model
    return replace(short, instead=later)


def _other_models(
    allocations: Allocations, shape: Shape, short: QuotaShortfall
) -> Iterator[tuple[GpuModel, Resources]]:
    """Yield each other model that would do, largest first, and what it would be charged."""
    snapshot = allocations.snapshot
    asked = (snapshot.settings.gpus(pods.requests) for pods in shape.pod_sets)
    largest = (one for gpus in asked for one in gpus.items())
    resource, each = max(largest, key=lambda one: one[1], default=("", 0))
    need = GpuNeed(memory=max(pods.need.memory for pods in shape.pod_sets))
    for model, (names, most) in _models(allocations.vacant, resource).items():
        would_do = model.name and most >= each and need.met_by(model)
        if would_do and model_of(short.resource).lower() not in names:
            limited = (name for name in snapshot.forest.models if name.lower() in names)
            yield model, Resources({BY_MODEL + name: short.asked for name in limited})


@lru_cache(maxsize=4)
def _models(vacant: Vacant, resource: str) -> dict[GpuModel, tuple[set[str], int]]:
    """Return each model's names, and the most of it that one node has."""
    found: dict[GpuModel, tuple[set[str], int]] = {}
    for node in sorted(vacant.room.nodes.values(), key=lambda node: node.allocatable[resource]):
        if count := node.allocatable[resource]:
            model = model_on(node.labels, resource)
            names = found[model][0] if model in found else names_on(node.labels, resource)
            found[model] = names, 1 if model.shared else count
    return dict(sorted(found.items(), key=lambda one: (not one[0].whole, -one[0].memory, one[0])))
