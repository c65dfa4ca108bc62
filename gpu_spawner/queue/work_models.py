"""Which GPU models each piece of work has, or could have."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.gpu_model import model_on
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.shape import Shape
from gpu_spawner.core.scheduling.state import ClusterState


class WorkModels:
    """Models are given by id."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._gpus = state.snapshot.settings.gpus
        self._labels = {node.name: node.labels for node in state.snapshot.nodes}
        self._suited_to = cache(self._suiting)

    def held_by(self, pods: Iterable[Pod]) -> dict[str, int]:
        held: Counter[str] = Counter()
        for pod in pods:
            for resource, count in self._gpus(pod.requests).items():
                held[model_on(self._labels.get(pod.node, {}), resource).id] += count
        return dict(held)

    def suited_to(self, workload: Workload) -> list[str]:
        """Those of the nodes in service that could hold it."""
        return self._suited_to(self._state.shape_of(workload))

    def _suiting(self, shape: Shape) -> list[str]:
        found = {
            model_on(self._labels[node], resource).id
            for pods in shape.pod_sets
            for resource in self._gpus(pods.requests)
            for node in self._state.vacant.able_nodes((pods,))
        }
        return sorted(found)
