"""The labels that a pool does not state, and that its next node may turn out to have."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.constraints import NODE_NAME, Placement, Requirement, Selector
from gpu_spawner.core.model.gpu_model import MODEL_LABELS
from gpu_spawner.core.model.pool import Pool

# Each storage driver has its own key for these, such as `topology.gke.io/zone`, with the same value
# as the standard one.
_PLACES = ("zone", "region")
# An autoscaler chooses these anew for each machine.
_CHOSEN = ("zone", "zone-id", "capacity-type")
_OF_ONE_NODE = (NODE_NAME, "hostname", "node", "nodename", "nodeid", "node-id", "instance-id")
# The kubelet and the cloud set these on every node.
_OF_THE_MACHINE = ("region", "arch", "instance-type", *_CHOSEN)
_DISCOVERED = ("nvidia.com/", "amd.com/", "feature.node.kubernetes.io/")


def node_for(pool: Pool, placements: Iterable[Placement]) -> Node:
    """The pool's next node, if each label that is still open turns out as these pods need."""
    node = pool.template
    known = {_meaning(key): value for key, value in node.labels.items() if value}
    needs = [need for need in _open_needs(pool, placements) if need.key not in node.labels]
    if pool.ours and pool.learned:
        # Its nodes are all alike, so a label that they lacked is one that the next will lack.
        needs = [need for need in needs if _meaning(need.key) in known]
    votes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for need in needs:
        if need.operator == "In":
            votes[_meaning(need.key)].update(need.values)
        elif need.operator == "NotIn":
            votes[_meaning(need.key)].subtract(need.values)
    # The value that most requirements allow is one that all allow, if there is any such.
    values = {key: count.most_common(1)[0][0] for key, count in votes.items() if count} | known
    added = {
        # Azure's disks that are in no zone ask for an empty one, whatever the standard label says.
        need.key: "" if need.values == ("",) else values.get(_meaning(need.key), "")
        for need in needs
        if need.operator in ("In", "Exists")
    }
    return replace(node, labels={**node.labels, **added}) if added else node


def _open_needs(pool: Pool, placements: Iterable[Placement]) -> Iterator[Requirement]:
    for placement in placements:
        # A storage driver labels each node with its place. A new node has nobody's local disk.
        for need in _needs(volume.reach for volume in placement.volumes):
            if _last_part(need.key) not in _OF_ONE_NODE:
                yield need
        yield from (need for need in _needs(placement.selectors) if _is_open(pool, need.key))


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


def _needs(selectors: Iterable[Selector]) -> Iterator[Requirement]:
    return (need for selector in selectors for term in selector.terms for need in term)


def _last_part(key: str) -> str:
    return key.rpartition("/")[2]


def _meaning(key: str) -> str:
    return _last_part(key) if _last_part(key) in _PLACES else key
