"""Work that is admitted with no room in sight, and waits at kube-scheduler instead of in line.

There are two reasons to allow that. An autoscaler that we cannot see reacts only to a Pending pod
(`MaxSizes`). And pods from outside the queue would take each GPU before held work could
(`UnmanagedPods`).
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape

_PodSets = tuple[PodSet, ...]
_NO_NODE = "(none)"


class MaxSizes:
    """Notices that a pool which we cannot see has stopped growing.

    Once a pod shows that no machine is coming, only the first workload of its shape stays at kube-
    scheduler, and the others wait in line until a new node comes.

    That is recorded in their statuses, as the name of the newest node that could hold them. So the
    record lapses, with no write, once another node is the newest.
    """

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._reached: dict[_PodSets, str] = {}
        self._at_scheduler: dict[_PodSets, list[Workload]] = {}
        if not state.snapshot.may_grow_unseen:
            return
        held_up = {
            (shape, n) for one, shape, *_ in state.waiting if (n := one.queueing.max_size_node)
        }
        recorded = {(one, node) for shape, node in held_up for one in shape.flavors or (shape,)}
        for workload in state.at_scheduler:
            self.note_ungated(workload, state.shape_of(workload).pod_sets)
            recorded.add((state.shape_of(workload), workload.queueing.max_size_node))
        for shape, node in recorded:
            if node and node == self.newest_node(shape.pod_sets):
                self._reached[shape.pod_sets] = node

    def reached(self, pod_sets: _PodSets) -> str:
        """Return the node to record for such pods, or "" if their pool may still grow."""
        return self._reached.get(pod_sets, "") if self._reached else ""

    def newest_node(self, pod_sets: _PodSets) -> str:
        nodes = self._state.room.nodes
        able = self._state.vacant.able_nodes(pod_sets)
        return max(able, key=lambda name: (nodes[name].created, name), default=_NO_NODE)

    def note_ungated(self, workload: Workload, pod_sets: _PodSets) -> None:
        self._at_scheduler.setdefault(pod_sets, []).append(workload)

    def at_scheduler(self, pod_sets: _PodSets) -> list[Workload]:
        """Return the workloads with such pods that wait at kube-scheduler, front first."""
        return self._at_scheduler.get(pod_sets, [])

    def holds_back(self, pod_sets: _PodSets) -> bool:
        return bool(self.reached(pod_sets) and self.at_scheduler(pod_sets))

    def outranked_by(self, workload: Workload, shape: Shape, guaranteed: bool) -> Iterator[str]:
        """Yield the keys of work at kube-scheduler that must give its place to this workload."""
        for other in self.at_scheduler(shape.pod_sets) if self.reached(shape.pod_sets) else ():
            theirs, without = self._state.shape_of(other), self._state.ledger.copy()
            without.refund(theirs.leaves, theirs.demand)
            other_team = theirs.leaves != shape.leaves
            borrows = other_team and without.would_borrow(theirs.leaves, theirs.demand)
            ours = workload.queueing.promoted, shape.priority, guaranteed and borrows
            if ours > (other.queueing.promoted, theirs.priority, False) and not other.exists:
                yield other.key


def max_size_shown_at(
    pods: Iterable[Pod], offered: Mapping[str, bool] | None, settings: Settings, since: float = 0
) -> float | None:
    """Return when one of these pods will show that no machine is coming, unless one is offered.

    `offered` has each autoscaler's last word, by pod uid. None means that those cannot be read.
    """
    patience = settings.machine_timeout if offered is None else settings.unschedulable_timeout
    answers = ((pod, (offered or {}).get(pod.uid)) for pod in pods if pod.unschedulable)
    times = (
        0 if got is False else max(since, pod.unschedulable_since) + patience
        for pod, got in answers
        if not got
    )
    return min(times, default=None)


class UnmanagedPods:
    """Pending pods from outside the queue, which can take a GPU the moment that it frees."""

    def __init__(
        self,
        state: ClusterState,
        by_key: Mapping[str, Allocation],
        may_wait: Callable[[Shape], bool],
    ) -> None:
        self._state, self._may_wait, gpus = state, may_wait, state.snapshot.settings.gpus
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
            for name in self._nodes_contested_for(by_key[key].roomless)
        }

    def contests(self, shape: Shape) -> bool:
        """Return whether unmanaged pods are waiting for GPUs that the shape could use."""
        return bool(self._rivals and self._contested(shape))

    def may_ungate(self, shape: Shape) -> Shape | None:
        """Return the flavor that heads a contested line, and would starve if it were held back."""
        feasible = self._state.feasible
        for flavor in feasible.flavors(shape) if self._rivals else ():
            first = self.contests(flavor) and self._represented.isdisjoint(self._contested(flavor))
            if first and self._may_wait(flavor):
                return flavor if feasible.could_start(flavor) else None
        return None

    def note_ungated(self, shape: Shape) -> None:
        self._represented |= self._contested(shape)

    def _contested(self, shape: Shape) -> set[str]:
        if shape not in self._by_shape:
            self._by_shape[shape] = self._nodes_contested_for(shape.pod_sets)
        return self._by_shape[shape]

    def _nodes_contested_for(self, pod_sets: Sequence[PodSet]) -> set[str]:
        gpus, able = self._state.snapshot.settings.gpus, self._state.vacant.able_nodes
        return {
            name
            for ours in pod_sets
            for rival in self._rivals
            # A pod that ours may preempt, such as a placeholder, keeps nothing from it.
            if not (ours.preempts and (rival.priority or 0) < (ours.priority or 0))
            and gpus(ours.requests).keys() & rival.requests.keys()
            for name in able((ours,)) & able((rival,))
        }
