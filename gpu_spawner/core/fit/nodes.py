"""The nodes, whatever runs on them: their order, their kinds of GPU, and which pods each lets
in."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from gpu_spawner.core.fit.placement import NodeType, type_of
from gpu_spawner.core.fit.pod_defaults import tolerations_for
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.constraints import NODE_NAME, Placement, Requirement, Selector, Taint
from gpu_spawner.core.model.dra import cards_on
from gpu_spawner.core.model.gpus import model_on, names_on
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet

HOSTNAME = "kubernetes.io/hostname"
# Karpenter adds no node for a pod whose affinity has the label above, or a node's name. So where it
# runs, the dispatcher gives each node a copy of that label.
OUR_HOSTNAME = "gpu-spawner/hostname"

# Waiting work comes in few shapes, but anybody who submits work can make up more.
SHAPES_REMEMBERED = 512


class Card(NamedTuple):
    """A kind of GPU that a reservation can tell from the others."""

    resource: str
    model: str  # its id
    names: frozenset[str]  # all that the model goes by, in lower case
    sliced: bool  # it is a MIG slice
    tainted: bool  # its node has a taint that GPU pods are not given a toleration for

    def suits(self, model: str) -> bool:
        return not model or model.lower() in self.names


class Cards:
    """How many of each `Card` each node has, as it would be in service."""

    def __init__(self, nodes: Collection[Node], settings: Settings) -> None:
        self._settings = settings
        with_gpus = [one for one in map(Node.in_service, nodes) if settings.gpus(one.allocatable)]
        # If every GPU node has a taint, the site's own config must tolerate it.
        taints = [set(node.taints) for node in with_gpus]
        self._tolerated: set[Taint] = set.intersection(*taints) if taints else set()
        self.by_node = {node.name: self.on(node) for node in with_gpus}

    def on(self, node: Node) -> Mapping[Card, int]:
        gpus = self._settings.gpus(node.allocatable)
        return {self._card(node, resource): count for resource, count in gpus.items()}

    def _card(self, node: Node, resource: str) -> Card:
        # Reservations count a node's free GPUs together, so several models go by no name.
        first, *others = cards_on(node.labels, resource).values()
        labels = {} if others else first
        model = model_on(labels, resource)
        usual = Placement(tuple(tolerations_for(self._settings, resource, model.name)))
        taints = tuple(taint for taint in node.taints if taint not in self._tolerated)
        names = frozenset(names_on(labels, resource))
        return Card(resource, model.id, names, bool(model.slice), bool(usual.untolerated(taints)))


class Nodes(dict[str, Node]):
    """The nodes by name, smallest first, so that a prediction leaves the large ones for large work.

    It is never changed, so its answers hold from one pass to the next.
    """

    def __init__(self, nodes: Iterable[Node], settings: Settings) -> None:
        super().__init__((n.name, n) for n in sorted(nodes, key=lambda n: (n.size, n.name)))
        self.order = {name: index for index, name in enumerate(self)}
        self.settings = settings
        self.types = lru_cache(SHAPES_REMEMBERED)(self._types)
        self._answers = lru_cache(SHAPES_REMEMBERED)(_no_answers)
        self.suited = lru_cache(SHAPES_REMEMBERED)(self._suited)
        self.all_but = lru_cache(SHAPES_REMEMBERED)(self._all_but)

    @cached_property
    def cards(self) -> Cards:
        return Cards(self.values(), self.settings)

    def accepting(self, placement: Placement, names: Iterable[str]) -> Iterator[str]:
        """Yield those of `names` whose taints, labels and zone let such a pod in."""
        answers = self._answers(placement)
        for name in names:
            if name not in answers:
                answers[name] = self[name].accepts(placement)
            if answers[name]:
                yield name

    def packs(self, resource: str) -> bool:
        """Return whether we choose the node for pods that ask for this resource."""
        return self.settings.steers and self.settings.is_gpu(resource)

    def _all_but(self, names: frozenset[str]) -> Selector | None:
        """Return affinity for all other nodes. One label can rule out many, a name only one."""
        values: dict[str, list[str]] = {OUR_HOSTNAME: [], HOSTNAME: []}
        term = []
        for node in map(self.__getitem__, sorted(names)):
            if key := next(filter(node.labels.get, values), None):
                values[key].append(node.labels[key])
            else:
                term.append(Requirement(NODE_NAME, "NotIn", (node.name,)))
        term += (Requirement(key, "NotIn", tuple(found)) for key, found in values.items() if found)
        return Selector((tuple(term),)) if term else None

    def _types(self, resource: str) -> dict[str, NodeType]:
        having = (node for node in self.values() if node.allocatable[resource])
        return {node.name: type_of(node, resource, self.settings) for node in having}

    def _suited(self, placement: Placement, devices: tuple[str, ...]) -> list[str]:
        """Return the nodes that let such a pod in, and have each of these devices."""
        equipped = (n.name for n in self.values() if all(n.allocatable[d] for d in devices))
        return list(self.accepting(placement, equipped))


class Exclusion(NamedTuple):
    """Node affinity that keeps a workload off some nodes: all its pods, and those with GPUs."""

    all_pods: Selector | None = None
    gpu_pods: Selector | None = None

    def applied_to(self, pod_sets: Iterable[PodSet], settings: Settings) -> tuple[PodSet, ...]:
        def excluded(pods: PodSet) -> PodSet:
            added = self.all_pods, self.gpu_pods if settings.gpus(pods.requests) else None
            selectors = (*pods.placement.selectors, *filter(None, added))
            return replace(pods, placement=replace(pods.placement, selectors=selectors))

        return tuple(map(excluded, pod_sets))


def _no_answers(_: Placement) -> dict[str, bool]:
    return {}
