"""What `explain` and `doctor` tell an admin: why a workload waits, and what is wrong with quota."""

from dataclasses import replace

from gpu_spawner.core.fit.room import Room, find_obstacle
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.gpus import model_on, names_on
from gpu_spawner.core.model.resources import BY_MODEL
from gpu_spawner.core.model.verdict import Obstacle
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.tree import Problem, overcommitted, unsupplied
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.preemption.search import admits, fewest
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot


def node_by_node(state: ClusterState, workload: Workload) -> dict[str, Obstacle | None]:
    """Return what keeps the workload's largest pod off each node, or None where it has room."""
    snapshot, pod_sets = state.snapshot, state.shape_of(workload).pod_sets
    if not pod_sets:
        return {}
    pod = (replace(max(pod_sets, key=lambda pods: pods.requests.size()), count=1),)
    on_node: dict[str, list[Pod]] = {}
    for other in snapshot.pods:
        if workload.request.spare or other.key not in state.spare_pods:
            on_node.setdefault(other.node, []).append(other)
    rooms = {node.name: Room([node], on_node.get(node.name, ())) for node in snapshot.nodes}
    found = {
        name: None if room.place(pod) else find_obstacle(room, pod) for name, room in rooms.items()
    }
    return {name: snapshot.with_volume_claim(found[name], workload) for name in sorted(found)}


def who_must_leave(state: ClusterState, workload: Workload, now: float) -> list[Workload] | None:
    """Return the fewest workloads whose end lets this one start, soonest first, if any would."""
    allocations = Allocations(state, now)

    def end(other: Allocation) -> tuple[float, float, str]:
        return other.end, other.workload.admission.admitted_at, other.workload.key

    candidates, shape = sorted(allocations.by_key.values(), key=end), state.shape_of(workload)
    needed = fewest(allocations, candidates, lambda: bool(admits(allocations, shape)))
    return None if needed is None else [one.workload for one in needed]


def waits_for_window(state: ClusterState, workload: Workload, now: float) -> bool:
    """Return whether a reservation would keep the workload waiting even if all other work ended."""
    flavors = state.feasible.flavors(state.shape_of(workload))
    return all(map(Allocations(state, now).timeline.always_in_the_way, flavors))


def quota_problems(snapshot: Snapshot) -> list[Problem]:
    """Return all that an admin should be told about the cluster's quota trees."""
    problems, supplied = list(snapshot.forest.problems), _supplied(snapshot)
    for tree in snapshot.forest.trees.values():
        problems += overcommitted(tree)
        if supplied:
            problems += unsupplied(tree, supplied)
    return problems


def _supplied(snapshot: Snapshot) -> set[str] | None:
    """Return every resource that a node has or may come to have, if that can be known."""
    nodes = [*snapshot.nodes, *(pool.template for pool in snapshot.pools)]
    unread_pools = "pools" in snapshot.settings.faults or any(pool.fault for pool in snapshot.pools)
    if not nodes or unread_pools or snapshot.capacity_unseen or snapshot.may_grow_unseen:
        return None
    advertised = {resource for node in nodes for resource in (*node.allocatable, *node.unhealthy)}
    models: dict[str, str] = {}  # by its name in lower case
    for node in nodes if snapshot.forest.models else ():
        for resource in snapshot.settings.gpus(node.in_service().allocatable):
            model = model_on(node.labels, resource)
            models = {name: name for name in names_on(node.labels, resource)} | models
            models[model.id.lower()] = model.id
    return advertised | snapshot.dra_resources | {BY_MODEL + name for name in models.values()}
