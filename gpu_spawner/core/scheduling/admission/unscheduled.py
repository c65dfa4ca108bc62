"""Pools that we cannot see: noticing that one has stopped growing, and queueing for it then.

Work that fits no node goes to the scheduler, so that an autoscaler can act on it. Once a pod shows
that no machine is coming, its shape has reached a ceiling. Only the first workload of that shape
then stays at the scheduler, and the others wait in line until a new node comes.
"""

from collections.abc import Iterable, Iterator, Mapping

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape

_PodSets = tuple[PodSet, ...]
_NO_NODE = "(none)"


class MaxSizes:
    """A ceiling is on record in the statuses of those that it holds up, as the name of the newest
    node that could hold them. So it lifts, with no write, once another node is the newest."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._reached: dict[_PodSets, str] = {}
        self._at_scheduler: dict[_PodSets, list[Workload]] = {}
        if not state.snapshot.may_grow_unseen:
            return
        held_up = {
            (shape, one.queueing.max_size_node)
            for one, shape, *_ in state.waiting
            if one.queueing.max_size_node
        }
        recorded = {(one, node) for shape, node in held_up for one in shape.flavors or (shape,)}
        for workload in state.at_scheduler:
            self.note_ungated(workload, state.shape_of(workload).pod_sets)
            recorded.add((state.shape_of(workload), workload.queueing.max_size_node))
        for shape, node in recorded:
            if node and node == self.newest_node(shape.pod_sets):
                self._reached[shape.pod_sets] = node

    def reached(self, pod_sets: _PodSets) -> str:
        """What to record for such work, or nothing if its pool may still grow."""
        return self._reached.get(pod_sets, "") if self._reached else ""

    def newest_node(self, pod_sets: _PodSets) -> str:
        nodes = self._state.room.nodes
        able = self._state.vacant.able_nodes(pod_sets)
        return max(able, key=lambda name: (nodes[name].created, name), default=_NO_NODE)

    def note_ungated(self, workload: Workload, pod_sets: _PodSets) -> None:
        self._at_scheduler.setdefault(pod_sets, []).append(workload)

    def at_scheduler(self, pod_sets: _PodSets) -> list[Workload]:
        """Those of this shape, in the order of the line."""
        return self._at_scheduler.get(pod_sets, [])

    def holds_back(self, pod_sets: _PodSets) -> bool:
        return bool(self.reached(pod_sets) and self.at_scheduler(pod_sets))

    def outranked_by(self, workload: Workload, shape: Shape, guaranteed: bool) -> Iterator[str]:
        """The keys of the work at the scheduler that must go back to the line. At a ceiling, it is
        the first in line that should be there."""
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
    """When one of these pods shows that no machine is coming, unless one is offered first.

    `offered` has each autoscaler's last word, by pod uid. None means that those cannot be read.
    """
    patience = settings.machine_timeout if offered is None else settings.unschedulable_timeout
    answers = ((pod, (offered or {}).get(pod.uid)) for pod in pods if pod.unschedulable)
    return min(
        (
            0 if got is False else max(since, pod.unschedulable_since) + patience
            for pod, got in answers
            if not got
        ),
        default=None,
    )
