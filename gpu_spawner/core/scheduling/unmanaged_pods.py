"""Pending pods from outside the queue, which can take a GPU the moment it frees."""

from collections.abc import Sequence

from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.judge import quota_allows
from gpu_spawner.core.scheduling.state.shape import Shape


class UnmanagedPods:
    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        state, gpus = allocations.state, allocations.snapshot.settings.gpus
        self._rivals = {
            PodSet(pod.requests, 1, pod.placement, pod.priority)
            for pod in state.unmanaged_pending.values()
            if pod.placement and gpus(pod.requests)
        }
        self._by_shape: dict[Shape, set[str]] = {}
        # Ungate one pod for each set of contested nodes. The scheduler would pick among several
        # in its own order, which is not the line's. These are the nodes that have one already.
        self._represented = {
            name
            for key in (state.unplaced if self._rivals else ())
            for name in self._nodes_contested_for(allocations.by_key[key].roomless)
        }

    def contests(self, shape: Shape) -> bool:
        """Whether unmanaged pods are waiting for GPUs that such work could use."""
        return bool(self._rivals and self._contested(shape))

    def may_ungate(self, shape: Shape) -> Shape | None:
        """Its flavor that heads a contested line, and would starve if it were held back."""
        allocations = self._allocations
        for flavor in allocations.state.prospects.flavors(shape) if self._rivals else ():
            first = self.contests(flavor) and self._represented.isdisjoint(self._contested(flavor))
            if (
                first
                and quota_allows(allocations, flavor)
                and allocations.timeline.is_clear(flavor)
            ):
                return flavor if allocations.state.prospects.could_start(flavor) else None
        return None

    def note_ungated(self, shape: Shape) -> None:
        self._represented |= self._contested(shape)

    def _contested(self, shape: Shape) -> set[str]:
        if shape not in self._by_shape:
            self._by_shape[shape] = self._nodes_contested_for(shape.pod_sets)
        return self._by_shape[shape]

    def _nodes_contested_for(self, pod_sets: Sequence[PodSet]) -> set[str]:
        gpus, able = self._allocations.snapshot.settings.gpus, self._allocations.vacant.able_nodes
        return {
            name
            for ours in pod_sets
            for rival in self._rivals
            # A pod that ours may preempt, such as a placeholder, keeps nothing from it.
            if not (ours.preempts and (rival.priority or 0) < (ours.priority or 0))
            and gpus(ours.requests).keys() & rival.requests.keys()
            for name in able((ours,)) & able((rival,))
        }
