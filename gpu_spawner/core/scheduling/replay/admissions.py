"""The pass, without the work that only serves to say why the others wait.

A replay makes three passes for each run, over a line that may hold thousands. This leaves every
decision to `Line`, and admits and evicts exactly whom `Line.decide` does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from gpu_spawner.core.fit.room import copies
from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.verdict import Outcome, Verdict
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.scheduling.line import Line
from gpu_spawner.core.scheduling.order import Order
from gpu_spawner.core.scheduling.shape import Shape
from gpu_spawner.core.scheduling.state import ClusterState, Waiter

_NO_ROOM = Verdict(Outcome.WAITS_FOR_CAPACITY)


@dataclass(frozen=True, slots=True)
class _Reach:
    pod: PodSet
    scarcest: str  # of the resources that it asks for
    nodes: frozenset[str]  # that could hold it as they are, if they were empty


class Reaches(dict[Shape, _Reach]):
    """Where each shape of run could go. Nodes never change in a replay, so nor does this."""

    def __init__(self, state: ClusterState) -> None:
        self._vacant = state.vacant

    def __missing__(self, shape: Shape) -> _Reach:
        (pod,), vacant = shape.pod_sets, self._vacant
        nodes = frozenset[str]() if vacant.needs_repair((pod,)) else vacant.able_nodes((pod,))
        return self.setdefault(shape, _Reach(pod, pod.requests.scarcest_first()[0], nodes))


class Admissions(Line):
    """For workloads of one pod, on a `VirtualCluster`. It cannot be finished."""

    def __init__(self, state: ClusterState, now: float, reaches: Reaches) -> None:
        super().__init__(state, now)
        self._reaches = reaches
        self._spent: set[Shape] = set()
        self._stocked: dict[str, Sequence[str]] = {}
        self._stopped: dict[tuple[Teams, str], bool] = {}
        self._free = self.allocations.room.free(reaches[self.waiters[0].shape].pod)

    def decide(self) -> Self:
        # An eviction can open the way for work that was blocked, so then nobody is passed over.
        # Under fair share, each that waits bears on the order of the rest.
        # A reservation puts its team first, and is owed what others wait for.
        if self.state.snapshot.reclaim or self.order.fair_share or self.allocations.timeline:
            return super().decide()
        self.order = Order(self.state.ledger, self._unspent())
        turns, hopeful = self.order.turns(self.estimates.may_overtake), self._with_room()
        while True:
            while hopeful and (not self._left[hopeful[-1]] or self._is_blocked(hopeful[-1])):
                hopeful.pop()
            if not hopeful:
                return self
            for workload, shape in turns:
                if shape not in self._spent and not self._is_spent(shape):
                    self._left[shape] -= 1
                    self.consider(workload)
                    break
                self._spent.add(shape)

    def consider(self, workload: Workload) -> None:
        for way in self.allocations.ways(self.state.shape_of(workload)):
            # Given a verdict, `judge` does not search for the obstacle.
            if self._reaches[way].nodes and not self._has_room(way):
                self.allocations.misfits[way.pod_sets] = _NO_ROOM
        super().consider(workload)
        self._stopped.clear()

    def _unspent(self) -> Iterator[Waiter]:
        spent = self._spent
        return (waiter for waiter in self.waiters if waiter.shape not in spent)

    def _with_room(self) -> list[Shape]:
        return list(filter(self._has_room, self._left))

    def _is_blocked(self, shape: Shape) -> bool:
        if not self._preemption.could_help(shape) and (
            not self._has_room(shape) or self._is_stopped(shape)
        ):
            return True
        return super()._is_blocked(shape)

    def _has_room(self, shape: Shape) -> bool:
        reach = self._reaches[shape]
        if (stocked := self._stocked.get(reach.scarcest)) is None:
            # The state's own room hands its index on, so later passes need not sort the nodes.
            self.state.room.stocked(reach.pod, reach.scarcest)
            stocked = self.allocations.room.stocked(reach.pod, reach.scarcest)
            self._stocked[reach.scarcest] = stocked
        for name in filter(reach.nodes.__contains__, stocked):
            if copies(reach.pod.requests, self._free[name]):
                return True
        return False

    def _is_spent(self, shape: Shape) -> bool:
        """Whether more such work could neither start, nor set aside what others could use."""
        if self.estimates._open:
            return False
        if shape.teams:
            return self._is_stopped(shape)
        return self._reaches[shape].nodes <= self.allocations.kept_nodes and not self._has_room(
            shape
        )

    def _is_stopped(self, shape: Shape) -> bool:
        """Whether its team's own limit now stops all that the team has waiting."""
        if len(shape.teams) != 1:
            return False
        teams, resource = key = shape.teams, self._reaches[shape].scarcest
        if key not in self._stopped:
            shortfalls = self.allocations.ledger.shortfalls(teams, Resources({resource: 1}))
            self._stopped[key] = any(short.own for short in shortfalls) and all(
                other.demand[resource] for other in self._left if other.teams == teams
            )
        return self._stopped[key]
