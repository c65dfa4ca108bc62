"""Places in line. Only those ahead that want the same GPUs on the same nodes count."""

from collections import Counter

from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.allocations import Allocations

_Wants = tuple[frozenset[str], frozenset[str]]  # GPU resources, and nodes


class Positions:
    def __init__(self, allocations: Allocations, held_up: list[Workload]) -> None:
        self._allocations = allocations
        self._ahead: Counter[_Wants] = Counter()
        self.by_key: dict[str, int] = {}
        self._latest: dict[int, float] = {}  # arrival, by priority
        for workload in allocations.snapshot.workloads:
            self._latest[workload.priority] = max(
                workload.created, self._latest.get(workload.priority, 0)
            )
        for workload in held_up:
            self.by_key[workload.key] = self.at_the_end(workload)
            if not workload.absent:
                self._ahead[self._wants(workload)] += 1

    def at_the_end(self, workload: Workload) -> int:
        """The place, from 1, that a newcomer would have."""
        gpus, nodes = self._wants(workload)
        return 1 + sum(
            count
            for (other_gpus, other_nodes), count in self._ahead.items()
            if (gpus & other_gpus or gpus == other_gpus)
            and (not nodes or not other_nodes or not nodes.isdisjoint(other_nodes))
        )

    def overtaken(self, workload: Workload) -> bool:
        latest = self._latest.items()
        return any(
            priority > workload.priority and at >= workload.created for priority, at in latest
        )

    def _wants(self, workload: Workload) -> _Wants:
        snapshot = self._allocations.snapshot
        pod_sets = snapshot.resolve(workload.namespace, workload.pod_sets)
        gpus = frozenset(snapshot.settings.gpus(workload.demand))
        return gpus, self._allocations.able_nodes(pod_sets)
