"""Which nodes each pool has, and what its next node will be like.

That is learned from the nodes that it has had. A label that neither they nor its definition state
is *open*: the next node may turn out to have it. What was learned may have been true of one node
only, so it guides which pool grows, and proves nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpu_spawner.core.model.cluster import Learned, Machine, Node, Pod, Pool
from gpu_spawner.core.model.constraints import NODE_NAME, Placement, Requirement, Selector
from gpu_spawner.core.model.gpus import MODEL_LABELS
from gpu_spawner.core.model.resources import Resources

# Labels that differ among one pool's nodes, even where the present ones happen to agree.
_PER_NODE = ("hostname", "timestamp", "instance-id", "node-id")

# Each storage driver has its own key for these, such as `topology.gke.io/zone`, with the same value
# as the standard one.
_PLACES = ("zone", "region")
# An autoscaler chooses these anew for each machine.
_CHOSEN = ("zone", "zone-id", "capacity-type")
_OF_ONE_NODE = (NODE_NAME, "hostname", "node", "nodename", "nodeid", "node-id", "instance-id")
# The kubelet and the cloud set these on every node.
_OF_THE_MACHINE = ("region", "arch", "instance-type", *_CHOSEN)
_DISCOVERED = ("nvidia.com/", "amd.com/", "feature.node.kubernetes.io/")


def populate(
    pools: Sequence[Pool], nodes: Sequence[Node], machines: Sequence[Machine]
) -> list[Pool]:
    """Return each pool with its nodes and machines, without those that it has already given up."""
    by_node = {machine.node: machine for machine in machines}
    by_name = {f"{machine.namespace}/{machine.name}": machine for machine in machines}
    members: dict[str, list[Node]] = {pool.key: [] for pool in pools}
    for node in nodes if pools else ():
        machine = by_node.get(node.name) or by_name.get(node.machine)
        for pool in pools:
            if _belongs(node, machine, pool):
                members[pool.key].append(node)
                break
    return [
        _with_members(pool, members[pool.key], [m for m in machines if m.pool == pool.key])
        for pool in pools
    ]


def _with_members(pool: Pool, nodes: list[Node], machines: list[Machine]) -> Pool:
    names = {node.name: node.name for node in nodes}
    names |= {name: m.known_as for m in machines for name in (m.name, m.known_as)}
    # Clouds name a node after its address, so a name that has gone may come back as a new node.
    uncounted = tuple(names[name] for name in pool.additions.uncounted if name in names)
    return replace(
        pool,
        nodes=[node for node in nodes if node.name not in uncounted],
        machines=[m for m in machines if not m.leaving and m.known_as not in uncounted],
        uncounted=uncounted,
        shrinking=any(m.marked and not m.leaving and m.known_as in uncounted for m in machines),
    )


def _belongs(node: Node, machine: Machine | None, pool: Pool) -> bool:
    if pool.ours and machine:
        return machine.pool == pool.key and not machine.leaving
    # Where the Machine cannot be seen, go by its name, which is its MachineSet's plus a suffix.
    if pool.ours and node.machine:
        return node.machine.rpartition("-")[0] == pool.key.partition("/")[2]
    return bool(pool.selector) and pool.selector.items() <= node.labels.items()


def with_learning(
    pools: Sequence[Pool], pods: Sequence[Pod], remembered: Mapping[str, Learned]
) -> list[Pool]:
    """Return each pool with what its present nodes show, or else with what is remembered."""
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
    varying = _PER_NODE if pool.ours else _PER_NODE + _CHOSEN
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


def node_for(pool: Pool, placements: Iterable[Placement]) -> Node:
    """Return the pool's next node, if each open label turns out as these pods need."""
    node = pool.template
    known = {_meaning(key): value for key, value in node.labels.items() if value}
    requirements = [
        one for one in _open_requirements(pool, placements) if one.key not in node.labels
    ]
    if pool.ours and pool.learned:
        # Its nodes are all alike, so a label that they lacked is one that the next will lack.
        requirements = [one for one in requirements if _meaning(one.key) in known]
    votes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for one in requirements:
        if one.operator == "In":
            votes[_meaning(one.key)].update(one.values)
        elif one.operator == "NotIn":
            votes[_meaning(one.key)].subtract(one.values)
    # The value that most requirements allow is one that all allow, if there is any such.
    values = {key: count.most_common(1)[0][0] for key, count in votes.items() if count} | known
    added = {
        # Azure's disks that are in no zone ask for an empty one, whatever the standard label says.
        one.key: "" if one.values == ("",) else values.get(_meaning(one.key), "")
        for one in requirements
        if one.operator in ("In", "Exists")
    }
    return replace(node, labels={**node.labels, **added}) if added else node


def node_as_learned(pool: Pool, tainted: bool = True) -> Node:
    """Return the pool's next node, if it turns out like its last ones."""
    if not pool.learned:
        return pool.shape
    taints = (*pool.shape.taints, *(pool.learned.taints if tainted else ()))
    return replace(pool.template, allocatable=pool.learned.room, taints=taints)


def node_at_best(pool: Pool, placements: Sequence[Placement]) -> Node:
    """Return the pool's next node, if only as much of what was learned holds as suits the pods."""
    if not (learned := pool.learned):
        return node_for(pool, placements)
    selectors = (s for one in placements for s in (*one.selectors, *(v.reach for v in one.volumes)))
    unmet = {_meaning(r.key) for r in _requirements(selectors) if not r.holds("", learned.labels)}
    harmless = {key: value for key, value in learned.labels.items() if _meaning(key) not in unmet}
    roomy = replace(pool.shape, allocatable=pool.shape.allocatable.at_least(learned.room))
    shapes = (replace(roomy, labels={**kept, **roomy.labels}) for kept in (harmless, {}))
    nodes = (node_for(replace(pool, shape=shape, learned=None), placements) for shape in shapes)
    choices = (node_for(pool, placements), *nodes)
    best = max(choices, key=lambda node: sum(map(node.accepts, placements)))
    return replace(best, allocatable=roomy.allocatable)


def _open_requirements(pool: Pool, placements: Iterable[Placement]) -> Iterator[Requirement]:
    for placement in placements:
        # A storage driver labels each node with its place. A new node has nobody's local disk.
        for one in _requirements(volume.reach for volume in placement.volumes):
            if _last_part(one.key) not in _OF_ONE_NODE:
                yield one
        yield from (one for one in _requirements(placement.selectors) if _is_open(pool, one.key))


def _is_open(pool: Pool, key: str) -> bool:
    if _last_part(key) in _PLACES or (not pool.ours and _last_part(key) in _CHOSEN):
        return True
    if pool.learned:
        return False
    if _last_part(key) in _OF_THE_MACHINE:
        return True
    # An autoscaler adds no machine for a label that comes only after the boot.
    states_a_model = not pool.shape.labels.keys().isdisjoint(MODEL_LABELS)
    discovered = pool.ours and key.startswith(_DISCOVERED)
    return discovered and not (key in MODEL_LABELS and states_a_model)


def _requirements(selectors: Iterable[Selector]) -> Iterator[Requirement]:
    return (one for selector in selectors for term in selector.terms for one in term)


def _last_part(key: str) -> str:
    return key.rpartition("/")[2]


def _meaning(key: str) -> str:
    """Return one key for all the labels that name a zone, and likewise a region."""
    return _last_part(key) if _last_part(key) in _PLACES else key
