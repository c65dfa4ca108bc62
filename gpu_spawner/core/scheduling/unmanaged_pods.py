"""Pods from outside the queue, which can take a GPU the moment it frees."""

from collections.abc import Sequence

from gpu_spawner.core.model.verdict import Outcome, Verdict
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.scheduling.allocations import Allocations


class UnmanagedPods:
    def __init__(self, allocations: Allocations) -> None:
        self._allocations = allocations
        gpus = allocations.snapshot.settings.gpus
        self._rivals = {
            PodSet(pod.requests, 1, pod.placement, pod.priority)
            for pod in allocations.snapshot.pods
            if pod.placement and not pod.member and not pod.terminating and gpus(pod.requests)
        }
        # One of ours at the scheduler is enough. More would let it reorder the line.
        self._represented = {
            name
            for holding in (allocations.holdings.values() if self._rivals else ())
            for name in self._contested(holding.homeless)
        }

    def contests(self, workload: Workload) -> bool:
        """Whether outside pods are waiting for GPUs that this workload could use."""
        return bool(self._rivals and self._contested(self._pod_sets(workload)))

    def must_ungate(self, workload: Workload, verdict: Verdict) -> bool:
        """Whether it is the head of a contested line, which would starve if it were held back."""
        if not self._rivals or verdict.outcome is not Outcome.WAITS_FOR_CAPACITY:
            return False
        contested = self._contested(self._pod_sets(workload))
        if not contested or contested & self._represented:
            return False
        self._represented |= contested
        return True

    def _pod_sets(self, workload: Workload) -> tuple[PodSet, ...]:
        return self._allocations.snapshot.resolve(workload.namespace, workload.pod_sets)

    def _contested(self, pod_sets: Sequence[PodSet]) -> set[str]:
        gpus, able = self._allocations.snapshot.settings.gpus, self._allocations.able_nodes
        return {
            name
            for ours in pod_sets
            for rival in self._rivals
            # A pod that ours may preempt, such as a placeholder, keeps nothing from it.
            if not (ours.preempts and (rival.priority or 0) < (ours.priority or 0))
            and gpus(ours.requests).keys() & rival.requests.keys()
            for name in able((ours,)) & able((rival,))
        }
