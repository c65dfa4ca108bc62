"""Why one workload waits, node by node, and whose leaving would let it start."""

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


# WAS Why one workload waits, node by node, and whose leaving would let it start.
def node_by_node(snapshot: Snapshot, workload: Workload) -> dict[str, Obstacle | None]:
    """What keeps its largest pod off each node. None where there is room."""
    pod_sets = snapshot.resolve(workload.namespace, workload.request.pod_sets)
    if not pod_sets:
        return {}
    pod = (replace(max(pod_sets, key=lambda pods: pods.requests.size()), count=1),)
    on_node: dict[str, list[Pod]] = {}
    for other in snapshot.pods:
        on_node.setdefault(other.node, []).append(other)
    rooms = {node.name: Room([node], on_node.get(node.name, ())) for node in snapshot.nodes}
    return {
        name: None
        if rooms[name].place(pod)
        else snapshot.with_claim(find_obstacle(rooms[name], pod), workload)
        for name in sorted(rooms)
    }


def who_must_leave(state: ClusterState, workload: Workload, now: float) -> list[Workload] | None:
    """The fewest holders whose leaving lets it start, soonest first. None if none would do."""
    allocations = Allocations(state, now)

    def end(other: Allocation) -> tuple[float, float, str]:
        return other.end, other.workload.admission.admitted_at, other.workload.key

    candidates, shape = sorted(allocations.by_key.values(), key=end), state.shape_of(workload)
    needed = fewest(allocations, candidates, lambda: bool(admits(allocations, shape)))
    return None if needed is None else [one.workload for one in needed]


def waits_for_window(state: ClusterState, workload: Workload, now: float) -> bool:
    """Whether a reservation would keep it waiting even if all other work ended."""
    flavors = state.prospects.flavors(state.shape_of(workload))
    return all(map(Allocations(state, now).timeline.always_in_the_way, flavors))


# WAS All that an admin should be told about the quota trees of one cluster.
def quota_problems(snapshot: Snapshot) -> list[Problem]:
    problems, supplied = list(snapshot.forest.problems), _supplied(snapshot)
    for tree in snapshot.forest.trees.values():
        problems += overcommitted(tree)
        if supplied:
            problems += unsupplied(tree, supplied)
    return problems


def _supplied(snapshot: Snapshot) -> set[str] | None:
    """Every resource that a node has or may come to have, if that can be known."""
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
