"""Which GPU nodes to use first: those whose loss hurts the next requests least.

Think of one request for a single GPU of each model, and one for the whole of the largest node. If
`n` of such a request would fit now, it adds 1 / (n + 1) to a sum, and a placement costs the rise in
that sum. So the last cards of a model and the last whole node are taken last. The idea is that of
Weng et al.'s fragmentation gradient descent (USENIX ATC 2023), with a fixed mix of requests.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import copy
from typing import NamedTuple, Self

from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpus import model_on
from gpu_spawner.core.model.settings import Settings

Cost = tuple[int, bool, float, int, int, int]  # the least is taken first


class NodeType(NamedTuple):
    """All that the rule reads of a node, apart from how many of its GPUs are free."""

    position: int  # of its model in `modelOrder`. Those that are not listed come last
    memory: int  # MiB. Nobody can ask for a GPU by a memory that is not known, so that counts as 0
    gpus: int
    model: str
    in_service: bool  # no request would fit the others now
    time_sliced: bool


def type_of(node: Node, resource: str, settings: Settings) -> NodeType:
    model = model_on(node.labels, resource)
    order = [name.lower() for name in settings.model_order]
    listed = (order.index(name) for name in (model.id.lower(), model.name.lower()) if name in order)
    in_service = not any(taint.passes for taint in node.taints)
    gpus = node.allocatable[resource]
    position = next(listed, len(order))
    return NodeType(position, model.memory, gpus, model.id, in_service, not model.own_memory)


class Ranking:
    """The nodes that have GPUs of one resource free. Call `move` whenever such a count changes."""

    def __init__(self, types: Mapping[str, NodeType], free: Mapping[str, int]) -> None:
        self._types = types
        self._largest = max((one.gpus for one in types.values() if one.in_service), default=0)
        self._nodes: dict[NodeType, list[tuple[int, str]]] = {}  # fullest first
        self._free_cards: Counter[str] = Counter()  # by model
        self._whole_nodes = 0  # of the largest size
        for name in types:
            self.move(name, 0, free[name])

    def copy(self) -> Self:
        other = copy(self)
        other._nodes = {kind: nodes.copy() for kind, nodes in self._nodes.items()}
        other._free_cards = self._free_cards.copy()
        return other

    def move(self, name: str, before: int, after: int) -> None:
        if (kind := self._types.get(name)) is None:
            return
        nodes = self._nodes.setdefault(kind, [])
        if before > 0:
            del nodes[bisect_left(nodes, (before, name))]
        if after > 0:
            insort(nodes, (after, name))
        if kind.in_service:
            self._free_cards[kind.model] += max(0, after) - max(0, before)
            self._whole_nodes += (after >= self._largest) - (before >= self._largest)

    def cheapest_first(self, gpus: int) -> Iterator[str]:
        """Yield the nodes that have at least this many GPUs free, in the order to use them."""
        groups = []
        for kind, nodes in self._nodes.items():
            if nodes and nodes[-1][0] >= gpus:
                first = bisect_left(nodes, (gpus, ""))
                whole = max(first, bisect_left(nodes, (self._largest, "")))
                groups += [
                    (self._cost(kind, nodes[start][0], gpus), nodes[start:stop])
                    for start, stop in ((first, whole), (whole, len(nodes)))
                    if start < stop
                ]
        return (name for _, nodes in sorted(groups) for _, name in nodes)

    def cost(self, name: str, free: int, gpus: int) -> Cost:
        """Return the cost of taking `gpus` from this node, which has `free`."""
        return self._cost(self._types[name], free, gpus)

    def _cost(self, kind: NodeType, free: int, gpus: int) -> Cost:
        rise = _rise(self._free_cards[kind.model], gpus)
        if free >= self._largest:
            rise += _rise(self._whole_nodes, 1)
        return kind.position, kind.time_sliced, rise, kind.memory, kind.gpus, free


def _rise(fitting: int, lost: int) -> float:
    return 1 / (max(0, fitting - lost) + 1) - 1 / (fitting + 1)
