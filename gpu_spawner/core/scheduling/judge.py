"""The one question: can these pods run, for this team, now?"""

from collections.abc import Mapping
from dataclasses import replace

from gpu_spawner.core.fit.obstacle import find_obstacle
from gpu_spawner.core.fit.room import Room
from gpu_spawner.core.model.device import CLASS_RESOURCE
from gpu_spawner.core.model.resources import is_extended
from gpu_spawner.core.model.verdict import (
    STARTS_NOW,
    AtCeiling,
    BeyondPools,
    Blind,
    Missing,
    NamespaceShortfall,
    NeedsNodes,
    Outcome,
    OutOfService,
    PoolsSpent,
    QuotaShortfall,
    RoomShortfall,
    Unseen,
    Verdict,
)
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.scaling.growth import Growth
from gpu_spawner.core.scaling.open_labels import node_for
from gpu_spawner.core.scheduling.allocations import Allocations
from gpu_spawner.core.scheduling.other_model import with_other_model
from gpu_spawner.core.scheduling.shape import Shape
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.core.scheduling.windows import around_windows


def judge(allocations: Allocations, workload: Workload) -> Verdict:
    """The verdict on `workload`, given who holds what. It takes nothing."""
    return best_way(allocations, verdicts_by_way(allocations, workload))[1]


def verdicts_by_way(allocations: Allocations, workload: Workload) -> dict[Shape, Verdict]:
    ways = allocations.ways(allocations.state.shape_of(workload))
    return dict(
        around_windows(allocations, way, _judge(allocations, workload, way)) for way in ways
    )


def best_way(allocations: Allocations, verdicts: Mapping[Shape, Verdict]) -> tuple[Shape, Verdict]:
    """The way that starts soonest. Of those that start now, the one on the preferred nodes."""
    best = min(verdict.outcome.rank for verdict in verdicts.values())
    ways = [way for way, verdict in verdicts.items() if verdict.outcome.rank == best]
    if len(ways) > 1 and verdicts[ways[0]].outcome is Outcome.STARTS_NOW:
        room = allocations.room
        ways.sort(key=lambda way: room.preference(room.place(way.pod_sets) or ()))
    return ways[0], verdicts[ways[0]]


def _judge(allocations: Allocations, workload: Workload, shape: Shape) -> Verdict:
    snapshot = allocations.snapshot
    if snapshot.outage:
        return _outage(snapshot.outage)
    if snapshot.quota_unseen:
        # A request that provably cannot run is still refused, rather than left to wait.
        room = judge_room(allocations, workload, shape)
        unseen = Verdict(Outcome.UNKNOWN, Unseen(Blind.QUOTA, snapshot.quota_unseen))
        return room if room.outcome.refused else unseen
    if shape.fault:
        passing = isinstance(shape.fault, Unseen)
        return Verdict(Outcome.UNKNOWN if passing else Outcome.INVALID, shape.fault)
    room = judge_room(allocations, workload, shape)
    if room.outcome is Outcome.NO_GPUS:
        return room
    shortfalls = _shortfalls(allocations, shape)
    for shortfall in shortfalls:
        if shortfall.asked > shortfall.limit:
            return Verdict(Outcome.OVER_QUOTA, with_other_model(allocations, shape, shortfall))
    # Waiting for quota would be a false hope for work that no node can ever hold.
    if shortfalls and not room.outcome.refused:
        room = Verdict(Outcome.WAITS_FOR_QUOTA, with_other_model(allocations, shape, shortfalls[0]))
    return replace(room, lent=True) if _is_lent(allocations, shape, room) else room


def _is_lent(allocations: Allocations, shape: Shape, verdict: Verdict) -> bool:
    """Whether the GPUs that it lacks are its team's, and are in other teams' hands."""
    short, state = verdict.obstacle, allocations.state
    if not (verdict.outcome.waits and isinstance(short, QuotaShortfall | RoomShortfall)):
        return False
    return (
        short.resource in state.borrowed_gpus
        and state.ledger.guarantees(shape.teams, shape.demand)
        and not (isinstance(short, QuotaShortfall) and short.own)
    )


def _outage(cause: str) -> Verdict:
    return Verdict(Outcome.UNKNOWN, Unseen(Blind.OUTAGE, cause))


def judge_room(allocations: Allocations, workload: Workload, way: Shape | None = None) -> Verdict:
    """The verdict if there were no quota."""
    pod_sets = (way or allocations.state.shape_of(workload)).pod_sets
    if (verdict := allocations.misfits.get(pod_sets)) is None:
        if verdict := way_to_run(allocations, pod_sets):
            return verdict
        verdict = allocations.misfits[pod_sets] = _without_room(allocations, pod_sets)
    obstacle = allocations.snapshot.with_claim(verdict.obstacle, workload)
    return verdict if obstacle is verdict.obstacle else replace(verdict, obstacle=obstacle)


def admits(allocations: Allocations, shape: Shape) -> bool:
    """Whether `judge` would admit it. This is far quicker, because it looks for no obstacle."""
    return way_in(allocations, shape) is not None


def way_in(allocations: Allocations, shape: Shape) -> Shape | None:
    """The first of its ways in which it would be admitted."""
    for way in allocations.ways(shape):
        verdict = quota_allows(allocations, way) and way_to_run(allocations, way.pod_sets)
        if verdict and verdict.admits:
            fenced, verdict = around_windows(allocations, way, verdict)
            if verdict.admits:
                return fenced
    return None


def quota_allows(allocations: Allocations, shape: Shape) -> bool:
    return not (allocations.snapshot.quota_unseen or shape.fault or _shortfalls(allocations, shape))


def _shortfalls(
    allocations: Allocations, shape: Shape
) -> list[QuotaShortfall | NamespaceShortfall]:
    return [
        *allocations.ledger.shortfalls(shape.teams, shape.demand),
        *allocations.namespaces.shortfalls(shape.namespace, shape.namespace_demand),
    ]


def way_to_run(allocations: Allocations, pod_sets: tuple[PodSet, ...]) -> Verdict | None:
    """The verdict on pods that need nobody to leave first. None for all others."""
    if outage := allocations.snapshot.outage:
        return _outage(outage)
    if unseen := allocations.snapshot.capacity_unseen:
        return Verdict(Outcome.UNKNOWN, Unseen(Blind.CAPACITY, unseen))
    seen = not any(pods.room_unseen for pods in pod_sets)
    if seen and allocations.room.place(pod_sets) is not None:
        return STARTS_NOW
    return way_without_room(allocations, pod_sets)


def way_without_room(allocations: Allocations, pod_sets: tuple[PodSet, ...]) -> Verdict | None:
    """The verdict on pods that could run on something other than the nodes that we see."""
    snapshot = allocations.snapshot
    if any(pods.room_unseen for pods in pod_sets):
        return Verdict(Outcome.UNKNOWN, Unseen(Blind.DRA, _from_dra(snapshot, pod_sets)))
    if snapshot.pools_outage:
        return None
    if plan := allocations.growth.plan(allocations.room, pod_sets):
        return Verdict(Outcome.NEEDS_SCALE_UP, NeedsNodes(plan.names, plan.autoscaled))
    if device := _from_dra(snapshot, pod_sets):
        return Verdict(Outcome.UNKNOWN, Unseen(Blind.DRA, device))
    # An autoscaler reacts only to a pending pod, so this one must not be held back.
    if snapshot.may_grow_unseen and not allocations.ceilings.holds_back(pod_sets):
        takes_kept_room = allocations.would_take_kept_room(pod_sets)
        return None if takes_kept_room else Verdict(Outcome.UNKNOWN, Unseen(Blind.POOLS))
    return None


def hopes_for_unseen_pool(snapshot: Snapshot, pod_sets: tuple[PodSet, ...]) -> bool:
    """Whether such pods, when they are `unknown`, are so because an autoscaler may add a node."""
    blind = snapshot.capacity_unseen or snapshot.outage or snapshot.pools_outage
    return snapshot.may_grow_unseen and not (blind or _from_dra(snapshot, pod_sets))


def _from_dra(snapshot: Snapshot, pod_sets: tuple[PodSet, ...]) -> str:
    if any(pods.room_unseen for pods in pod_sets):
        return "what it claims, and only the scheduler can tell which devices would do"
    unseen = snapshot.dra_resources
    return next((d for d in _devices(pod_sets) if d in unseen or d.startswith(CLASS_RESOURCE)), "")


def _devices(pod_sets: tuple[PodSet, ...]) -> list[str]:
    return sorted({name for pods in pod_sets for name in pods.requests if is_extended(name)})


def _without_room(allocations: Allocations, pod_sets: tuple[PodSet, ...]) -> Verdict:
    snapshot, vacant = allocations.snapshot, allocations.vacant.room
    if spots := vacant.place(pod_sets):
        return _waiting(allocations, pod_sets, spots[0].node)
    if snapshot.pools_outage:
        return _outage(snapshot.pools_outage)
    if snapshot.may_grow_unseen:
        return Verdict(Outcome.WAITS_FOR_CAPACITY, AtCeiling())
    if plan := Growth.at_best(snapshot.growable, snapshot.settings).plan(vacant, pod_sets):
        return Verdict(Outcome.WAITS_FOR_CAPACITY, PoolsSpent(plan.names))
    gpus = [device for device in _devices(pod_sets) if snapshot.settings.is_gpu(device)]
    placements = [pods.placement for pods in pod_sets]
    addable = [
        replace(node_for(pool, placements), name=f"a new node of pool {pool.name}")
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


def _waiting(allocations: Allocations, pod_sets: tuple[PodSet, ...], able_node: str) -> Verdict:
    if allocations.vacant.needs_repair(pod_sets):
        return Verdict(Outcome.WAITS_FOR_CAPACITY, OutOfService(able_node))
    obstacle, kept = find_obstacle(allocations.room, pod_sets), allocations.kept_nodes
    if isinstance(obstacle, RoomShortfall) and kept:
        nodes = allocations.room.nodes
        usable = (next(nodes.accepting(pods.placement, kept), None) for pods in pod_sets)
        obstacle = replace(obstacle, kept=any(usable))
    return Verdict(Outcome.WAITS_FOR_CAPACITY, obstacle)
