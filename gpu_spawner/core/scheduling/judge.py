"""The one question: can these pods run, for this team, now?"""

from dataclasses import replace

from gpu_spawner.core.fit.obstacle import find_obstacle
from gpu_spawner.core.fit.room import Room
from gpu_spawner.core.model.resources import is_extended
from gpu_spawner.core.model.verdict import (
    STARTS_NOW,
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
from gpu_spawner.core.quota.teams import find_fault
from gpu_spawner.core.scaling.growth import Growth, Plan
from gpu_spawner.core.scheduling.allocations import Allocations

_DRA_CLASS = "deviceclass.resource.kubernetes.io/"


def judge(allocations: Allocations, workload: Workload) -> Verdict:
    """The verdict on `workload`, given who holds what. It takes nothing."""
    snapshot = allocations.snapshot
    if snapshot.quota_unseen:
        # A request that provably cannot run is still refused, rather than left to wait.
        room = judge_room(allocations, workload)
        unseen = Verdict(Outcome.UNKNOWN, Unseen(Blind.QUOTA, snapshot.quota_unseen))
        return room if room.outcome.refused else unseen
    if fault := find_fault(workload, snapshot.forest, snapshot.settings):
        return Verdict(Outcome.INVALID, fault)
    room = judge_room(allocations, workload)
    if room.outcome is Outcome.NO_GPUS:
        return room
    shortfalls: list[QuotaShortfall | NamespaceShortfall] = [
        *allocations.ledger.shortfalls(allocations.teams(workload), workload.demand),
        *allocations.namespaces.shortfalls(
            workload.namespace, allocations.namespace_demand(workload)
        ),
    ]
    for shortfall in shortfalls:
        if shortfall.asked > shortfall.limit:
            return Verdict(Outcome.OVER_QUOTA, shortfall)
    # Waiting for quota would be a false hope for work that no node can ever hold.
    if shortfalls and not room.outcome.refused:
        return Verdict(Outcome.WAITS_FOR_QUOTA, shortfalls[0])
    return room


def judge_room(allocations: Allocations, workload: Workload) -> Verdict:
    """The verdict if there were no quota."""
    snapshot = allocations.snapshot
    if snapshot.capacity_unseen:
        return Verdict(Outcome.UNKNOWN, Unseen(Blind.CAPACITY, snapshot.capacity_unseen))
    pod_sets = snapshot.resolve(workload.namespace, workload.pod_sets)
    if pod_sets not in allocations.misfits:
        if allocations.room.place(pod_sets) is not None:
            return STARTS_NOW
        if plan := allocations.growth.plan(allocations.room, pod_sets):
            return Verdict(Outcome.NEEDS_SCALE_UP, NeedsNodes(_names(plan), plan.autoscaled))
        allocations.misfits[pod_sets] = _without_room(allocations, pod_sets)
    return allocations.misfits[pod_sets]


def _without_room(allocations: Allocations, pod_sets: tuple[PodSet, ...]) -> Verdict:
    snapshot = allocations.snapshot
    devices = sorted({name for pods in pod_sets for name in pods.requests if is_extended(name)})
    for device in devices:
        if device in snapshot.dra_resources or device.startswith(_DRA_CLASS):
            return Verdict(Outcome.UNKNOWN, Unseen(Blind.DRA, device))
    # An autoscaler reacts only to a pending pod, so this one must not be held back.
    if snapshot.may_grow_unseen:
        return Verdict(Outcome.UNKNOWN, Unseen(Blind.POOLS))
    if spots := allocations.vacant.place(pod_sets):
        return _waiting(allocations, pod_sets, spots[0].node)
    if plan := Growth.at_best(snapshot.growable, snapshot.settings).plan(
        allocations.vacant, pod_sets
    ):
        return Verdict(Outcome.WAITS_FOR_CAPACITY, PoolsSpent(_names(plan)))
    gpus = [device for device in devices if snapshot.settings.is_gpu(device)]
    addable = [
        replace(pool.template, name=f"a new node of pool {pool.name}")
        for pool in snapshot.growable
        # GPU machines are bought only for GPU work.
        if pool.maximum and (gpus or not snapshot.settings.gpus(pool.template.allocatable))
    ]
    nodes = [*allocations.vacant.nodes.values(), *addable]
    if gpus and not any(snapshot.settings.gpus(node.allocatable) for node in nodes):
        return Verdict(Outcome.NO_GPUS, Missing(gpus[0]))
    at_best = (
        Room(nodes, (pod for pod in snapshot.pods if pod.resident))
        if addable
        else allocations.vacant
    )
    # Such a node would do, but the pods ask for another instance type or for too many of them.
    if addable and all(at_best.place((replace(pods, count=1),)) for pods in pod_sets):
        return Verdict(Outcome.NEVER_FITS, BeyondPools())
    return Verdict(Outcome.NEVER_FITS, find_obstacle(at_best, pod_sets))


def _names(plan: Plan) -> tuple[str, ...]:
    return tuple(sorted(pool.name for pool in plan.pools.values()))


def _waiting(allocations: Allocations, pod_sets: tuple[PodSet, ...], able_node: str) -> Verdict:
    nodes = allocations.snapshot.nodes
    impaired = any(allocations.vacant.nodes[node.name] is not node for node in nodes)
    if impaired and Room(nodes).place(pod_sets) is None:
        return Verdict(Outcome.WAITS_FOR_CAPACITY, OutOfService(able_node))
    obstacle = find_obstacle(allocations.room, pod_sets)
    if isinstance(obstacle, RoomShortfall) and allocations.kept_nodes:
        usable = (
            next(allocations.room.usable(pods, allocations.kept_nodes), None) for pods in pod_sets
        )
        obstacle = replace(obstacle, kept=any(usable))
    return Verdict(Outcome.WAITS_FOR_CAPACITY, obstacle)
