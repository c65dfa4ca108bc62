"""The nodes at their best: what could ever run on them, once other work has left."""

from collections.abc import Sequence
from functools import cached_property, lru_cache, reduce

from gpu_spawner.core.fit.nodes import SHAPES_REMEMBERED
from gpu_spawner.core.fit.room import Room, copies
from gpu_spawner.core.model.cluster import Node, Pod
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.workload import PodSet


class Vacant:
    """It holds until a node, or a pod that stays as long as its node does, changes."""

    def __init__(self, nodes: Sequence[Node], pods: Sequence[Pod]) -> None:
        self._nodes, self._pods = nodes, pods
        self.able_nodes = lru_cache(SHAPES_REMEMBERED)(self._able_nodes)

    @cached_property
    def residents(self) -> list[Pod]:
        return [pod for pod in self._pods if pod.resident]

    @cached_property
    def room(self) -> Room:
        """With every node back in service, and nothing on it but DaemonSets."""
        counted = (node.in_service().allocatable for node in self._nodes if not node.uncounted)
        any_uncounted = any(node.uncounted for node in self._nodes)
        largest = reduce(Resources.at_least, counted, NOTHING) if any_uncounted else NOTHING
        return Room((node.at_best(largest) for node in self._nodes), self.residents)

    def needs_repair(self, pod_sets: tuple[PodSet, ...]) -> bool:
        """Whether these pods fit only once a node that is out of service has come back."""
        return self._impaired and self._as_they_are.place(pod_sets) is None

    @cached_property
    def _impaired(self) -> bool:
        return any(self.room.nodes[node.name] is not node for node in self._nodes)

    @cached_property
    def _as_they_are(self) -> Room:
        return Room(self._nodes) if self._impaired else self.room

    def _able_nodes(self, pod_sets: tuple[PodSet, ...]) -> frozenset[str]:
        """The nodes in service that could hold one of these pods."""
        able = set()
        for pods in pod_sets:
            free, candidates = self.room.free(pods), self.room.candidates(pods)
            usable = self._as_they_are.nodes.accepting(pods.placement, candidates)
            able |= {name for name in usable if copies(pods.requests, free[name])}
        return frozenset(able)
