"""Making room for a reservation's next window: which work must leave, and which nodes to add."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from gpu_spawner.core.fit.room import Spot
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.model.resources import NOTHING
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.owner import Owner, OwnerKey
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.preemption.search import eviction_order, fewest
from gpu_spawner.core.scheduling.reservations.calendar import Occurrence
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, ClusterState
from gpu_spawner.core.scheduling.time_limits import HANDOVER

_NOBODY = Owner((), (), OwnerKey("", ""))


def window_to_clear(reservation: Reservation, now: float) -> Occurrence | None:
    """Return the reservation's next window, or its open one while that keeps others out."""
    grace = math.inf if reservation.node else reservation.grace
    window = next((one for one in reservation.windows(now) if now < one.start + grace), None)
    return Occurrence(reservation, window) if window else None


def in_the_way(allocations: Allocations, reservation: Reservation) -> list[Allocation]:
    """Return the work that must leave for the reservation's next window.

    For maintenance that is all the work on the node, and for a team as little as frees enough.
    """
    if not (occurrence := window_to_clear(reservation, now := allocations.now)):
        return []
    # Work that reaches its time limit as the window opens needs no stopping.
    in_time = max(now, occurrence.window.start) + HANDOVER
    if reservation.node:
        present = _present(allocations, in_time)
        return [one for one in present if any(spot.node == reservation.node for spot in one.spots)]
    if not any(short for _, short in allocations.timeline.windows.shortages(occurrence)):
        return []
    ending = (one for one in allocations.by_key.values() if not 0 < one.end <= in_time - HANDOVER)
    with allocations.without([one for one in ending if one.leaving or one.end <= in_time]):
        present = _present(allocations, in_time)
        others = (one for one in present if reservation.team not in one.owner.teams)
        candidates = sorted(others, key=lambda one: (is_unmanaged(one), eviction_order(one)))
        return _clearing(allocations, occurrence, candidates)


def _clearing(
    allocations: Allocations, occurrence: Occurrence, candidates: Sequence[Allocation]
) -> list[Allocation]:
    windows = allocations.timeline.windows

    def lacks() -> list[int]:
        return [short for _, short in windows.shortages(occurrence)]

    def within(bearable: list[int]) -> Callable[[], bool]:
        return lambda: all(map(int.__le__, lacks(), bearable))

    # Any lack beyond this team's own is for the other reservations to clear.
    bearable = [max(0, short - windows.owed(occurrence)) for short in lacks()]
    if (found := fewest(allocations, candidates, within(bearable))) is not None:
        return found
    # Even all of them would not be enough, so take those that bring it nearest.
    with allocations.without(candidates):
        bearable = list(map(max, bearable, lacks()))
    return fewest(allocations, candidates, within(bearable)) or []


def is_unmanaged(allocation: Allocation) -> bool:
    """Return whether it stands for a pod from outside the queue, which we cannot stop."""
    return allocation.owner is _NOBODY


def _present(allocations: Allocations, at: float) -> Iterator[Allocation]:
    """Yield all the work that may still be running at that time, unmanaged pods included."""
    for one in allocations.by_key.values():
        if not one.leaving and one.end_as_of(allocations.now) > at:
            yield one
    for pod in allocations.snapshot.pods:
        if pod.node and not (pod.member or pod.resident or pod.finished or pod.terminating):
            workload = Workload(pod.namespace, pod.name, phase=Phase.RUNNING, exists=True)
            yield Allocation(workload, _NOBODY, NOTHING, [Spot(pod.node, pod.requests)])


class ReservedPools:
    """What reservations ask of the pools that we resize: nodes before a window, kept throughout.

    Nodes are asked for as long before a window as a machine may take to come.
    """

    def __init__(self, state: ClusterState, now: float) -> None:
        self.wanted: Counter[str] = Counter()  # more nodes, by pool
        self.kept: set[str] = set()  # nodes
        self.due = math.inf  # when time alone changes either
        self._state, self._now = state, now
        self._lead = state.snapshot.settings.machine_timeout
        self._pools = sorted(state.snapshot.growable, key=lambda p: (p.template.size, p.key))
        near = []
        for reservation in state.calendar.for_teams if self._pools else ():
            for window in reservation.windows(now):
                if window.start - self._lead > now:
                    self.due = min(self.due, window.start - self._lead)
                    break
                self.due = min(self.due, window.end)
                near.append(Occurrence(reservation, window))
        if near:
            allocations = Allocations(state, now)
            for one in near:
                self._prepare(one, allocations)

    def _prepare(self, occurrence: Occurrence, allocations: Allocations) -> None:
        reservable = self._state.reservable
        for limit, short in allocations.timeline.windows.shortages(occurrence, pools=False):
            if limit.quota:
                continue
            self.kept.update(node for card in limit.cards for node in reservable.nodes[card])
            each = {
                pool.key: sum(n for c, n in reservable.cards[pool.key].items() if c in limit.cards)
                for pool in self._pools
            }
            self._fill(short if self._now < occurrence.grace_ends else 0, each)

    def _fill(self, short: int, each: dict[str, int]) -> None:
        """Ask for nodes with `short` GPUs. `each` has the suitable GPUs on a node of each pool."""
        for pool in self._pools:
            coming = pool.arriving(self._now, self._lead) + self.wanted[pool.key]
            short -= coming * each[pool.key]
        for pool in self._pools:
            if short > 0 and pool.ours and each[pool.key]:
                room = pool.headroom(self._now) - self.wanted[pool.key]
                count = min(room, math.ceil(short / each[pool.key]))
                self.wanted[pool.key] += count
                short -= count * each[pool.key]
