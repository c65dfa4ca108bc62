"""Why pods do not fit: the one reason that is most worth telling."""

from dataclasses import replace

from gpu_spawner.core.fit.room import Room, copies
from gpu_spawner.core.model.gpu_model import model_on
from gpu_spawner.core.model.resources import is_extended
from gpu_spawner.core.model.verdict import (
    Missing,
    NoSuchGpu,
    NotTogether,
    Obstacle,
    RoomShortfall,
    SharedGpu,
    TooManyPods,
    Unselected,
    Untolerated,
    VolumeElsewhere,
)
from gpu_spawner.core.model.workload import PodSet


def find_obstacle(room: Room, pod_sets: tuple[PodSet, ...]) -> Obstacle:
    """The obstacle for pods that `room.place` found no place for."""
    for pod_set in pod_sets:
        one = replace(pod_set, count=1)
        if room.place((one,)) is None:
            return _for_one_pod(room, one)
    _, left_over = room.fill(pod_sets)
    pods = sum(pod_set.count for pod_set in pod_sets)
    return TooManyPods(pods, pods - sum(count for _, count in left_over))


def _for_one_pod(room: Room, pod: PodSet) -> Obstacle:
    devices = tuple(filter(is_extended, pod.requests))
    names, free = room.nodes.suited(pod.placement, devices), room.free(pod)
    if (not names or pod.placement.volumes) and (obstacle := _keeps_it_off(room, pod, devices)):
        return obstacle
    # Each resource is judged on the nodes that have enough of the scarcer ones.
    for resource in pod.requests.scarcest_first():
        asked, amounts = pod.requests[resource], [free[name].get(resource, 0) for name in names]
        if (most := max(amounts)) < asked:
            break
        names = [name for name, amount in zip(names, amounts, strict=True) if amount >= asked]
    best = next(name for name in names if free[name].get(resource, 0) == most)
    return RoomShortfall(resource, asked, max(0, most), best)


def _keeps_it_off(room: Room, pod: PodSet, devices: tuple[str, ...]) -> Obstacle | None:
    """An obstacle other than room, which freeing room would not remove."""
    placement, free = pod.placement, room.free(pod)
    for resource in devices:
        if not any(node.allocatable[resource] for node in room.nodes.values()):
            return Missing(resource)
    nodes = [node for node in room.nodes.values() if all(node.allocatable[d] for d in devices)]
    if not nodes:
        return NotTogether(tuple(sorted(devices))) if devices else Missing("nodes")
    for resource, need in placement.needs:
        if not any(need.met_on(node.labels, resource) for node in nodes):
            models = {model_on(node.labels, resource) for node in nodes}
            return NoSuchGpu(need, tuple(sorted(models, key=lambda one: (-one.memory, one))))
    selected = [node for node in nodes if placement.selects(node.name, node.labels)]
    if not selected:
        return Unselected()
    tolerated = [node for node in selected if not placement.untolerated(node.taints)]
    shared = [placement.overshared(node.labels) for node in tolerated]
    if shared and all(shared):
        return SharedGpu(shared[0])
    tolerated = [node for node, device in zip(tolerated, shared, strict=True) if not device]
    reachable = room.nodes.suited(placement, devices)
    # A volume is the obstacle if no node can mount it, or if a node that cannot has the room.
    for node in tolerated:
        volume = placement.unreachable(node.name, node.labels)
        if volume and (not reachable or copies(pod.requests, free[node.name])):
            return VolumeElsewhere(volume.claim, volume.place)
    for node in selected:
        if not tolerated and (taint := placement.untolerated(node.taints)):
            return Untolerated(taint, node.name)
    return None
