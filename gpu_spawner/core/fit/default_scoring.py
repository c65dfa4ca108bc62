"""The node that kube-scheduler would choose by itself, with its default profile in Kubernetes 1.34.

Only a replay uses this, to bind pods under `placement: scheduler`. Of the scheduler's scores it has
the two that tell nodes apart for a plain pod. Both read CPU and memory, and neither reads GPUs.
"""

from collections.abc import Mapping
from random import Random

from gpu_spawner.core.fit.room import Room, copies
from gpu_spawner.core.model.resources import CPU, MEMORY, Resources
from gpu_spawner.core.model.workload import PodSet

_TOP = 100
# What the least-allocated score charges a pod that requests none.
_NOMINAL = {CPU: 100, MEMORY: 200 * 2**20}
_ALWAYS_SCORED = 100


def choose_node(room: Room, pod: PodSet, chance: Random) -> str | None:
    """Return the node for one such pod, or None if none fits. `room` has only bound pods."""
    fitting = fitting_nodes(room, pod)
    # On a large cluster the scheduler stops looking once it has enough nodes, and next time it
    # goes on from there. Over many pods that comes to a sample.
    if len(fitting) > (enough := _nodes_scored(len(room.nodes))):
        fitting = chance.sample(fitting, enough)
    return chance.choice(best_nodes(room, pod, fitting)) if fitting else None


def fitting_nodes(room: Room, pod: PodSet) -> list[str]:
    free = room.free(pod)
    return sorted(name for name in room.candidates(pod) if copies(pod.requests, free[name]))


def best_nodes(room: Room, pod: PodSet, names: list[str]) -> list[str]:
    """Return those of `names` that share the highest score. The scheduler draws lots among them."""
    free = room.free(pod)
    scores = [_score(pod.requests, room.nodes[name].allocatable, free[name]) for name in names]
    top = max(scores, default=0)
    return [name for name, score in zip(names, scores, strict=True) if score == top]


def _score(requests: Resources, allocatable: Resources, free: Mapping[str, int]) -> int:
    """NodeResourcesFit's LeastAllocated plus NodeResourcesBalancedAllocation, rounded as there."""
    spare, used = [], []
    for resource, nominal in _NOMINAL.items():
        if whole := allocatable[resource]:
            left = max(0, free[resource] - (requests[resource] or nominal))
            spare.append(left * _TOP // whole)
            used.append(min(1, (whole - free[resource] + requests[resource]) / whole))
    if not spare:
        return 0
    least_allocated = sum(spare) // len(spare)
    if not (requests[CPU] or requests[MEMORY]):
        return least_allocated
    return least_allocated + int((1 - (max(used) - min(used)) / 2) * _TOP)


def _nodes_scored(nodes: int) -> int:
    """The default of percentageOfNodesToScore falls from 50 by one every 125 nodes, down to 5."""
    return max(_ALWAYS_SCORED, nodes * max(5, 50 - nodes // 125) // 100)
