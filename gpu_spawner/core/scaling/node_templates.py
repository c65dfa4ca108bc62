"""What a new node will be like, learned from the nodes that its pool already has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.pool import Learned, Pool
from gpu_spawner.core.model.resources import Resources

# Labels that differ among one pool's nodes, even where the present ones happen to agree.
_PER_NODE = ("hostname", "timestamp", "instance-id", "node-id")
_PER_ZONE = ("zone", "zone-id", "capacity-type")


def with_learning(
    pools: Sequence[Pool], pods: Sequence[Pod], remembered: Mapping[str, Learned]
) -> list[Pool]:
    residents: dict[str, Resources] = {}
    for pod in pods if pools else ():
        if pod.resident and not pod.finished:
            residents[pod.node] = residents.get(pod.node, Resources()) + pod.requests
    found = []
    for pool in pools:
        learned = _learn(pool, residents) or remembered.get(pool.key)
        valid = learned and learned.shape == pool.shape.allocatable
        found.append(replace(pool, learned=learned if valid else None))
    return found


def _learn(pool: Pool, residents: Mapping[str, Resources]) -> Learned | None:
    # A node that is starting or being drained lacks its DaemonSets, and would seem roomier.
    nodes = [node for node in pool.nodes if pool.is_up(node) and node.in_service() is node]
    if not nodes:
        return None
    rooms = [node.allocatable - residents.get(node.name, Resources()) for node in nodes]
    # A MachineSet lives in one zone. An autoscaler's pool may span several.
    varying = _PER_NODE if pool.ours else _PER_NODE + _PER_ZONE
    first, *others = nodes
    # What the pool's definition states is not kept, so that editing the definition takes effect.
    labels = {k: v for k, v in first.labels.items() if k not in pool.shape.labels}
    taints = [taint for taint in first.taints if taint not in pool.shape.taints]
    return Learned(
        shape=pool.shape.allocatable,
        room=Resources({name: min(room[name] for room in rooms) for name in rooms[0]}).positive(),
        labels={
            key: value
            for key, value in labels.items()
            if not key.endswith(varying) and all(node.labels.get(key) == value for node in others)
        },
        taints=tuple(taint for taint in taints if all(taint in node.taints for node in others)),
    )
