"""When each waiting workload will start, and whether that is a promise or only expected.

The front of the line is given slots on the timeline, which later work must leave alone. The rest is
forecast on a copy, so a long line costs a decision nothing.

Every pass plans afresh, and work ahead that starts early may land on another node than was planned.
So a time is promised only where no such move could delay it.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

from gpu_spawner.core.scheduling.state.shape import Shape
from gpu_spawner.core.scheduling.timeline.capacity import QuotaKey
from gpu_spawner.core.scheduling.timeline.timeline import Slot, Timeline

# How many in line have slots. Each one costs every decision some time.
WITH_SLOTS = 100


class Estimate(NamedTuple):
    at: float
    expected: bool  # if not, it starts by then at the latest


class _Planned(NamedTuple):
    key: str
    shape: Shape
    slot: Slot | None
    place_is_final: bool


@dataclass(slots=True)
class _Rivals:
    """The workloads of one shape that have been planned so far."""

    nodes: frozenset[str]
    quotas: set[QuotaKey]
    latest_start: float = 0  # infinite unless each of them has a promise


class Estimates:
    """The estimates of one pass. Tell it of each workload that does not start, in order."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._feasible = timeline, timeline.capacity.state.feasible
        self._planned: list[_Planned] = []
        self._unplanned: list[tuple[str, Shape, float]] = []
        self._slots = 0

    @property
    def has_slots_left(self) -> bool:
        return self._timeline.will_change and not self.is_full

    @property
    def is_full(self) -> bool:
        """Whether those behind must move up before they get a slot, as in time they will."""
        return self._slots >= WITH_SLOTS

    def may_get_slot(self, shape: Shape) -> bool:
        """Return False if `plan` would surely give the shape no slot."""
        flavors = self._feasible.flavors(shape) if self.has_slots_left else ()
        return not all(map(self._timeline.has_no_slot, flavors))

    def plan(self, key: str, shape: Shape, place_is_final: bool) -> Slot | None:
        """Give a workload the earliest slot, if it is near enough the front and there is one."""
        if not self.has_slots_left:
            self._unplanned.append((key, shape, 0))
            return None
        slot = self._promise(self._timeline, key, shape)
        self._planned.append(_Planned(key, shape, slot, place_is_final))
        self._slots += bool(slot)
        return slot

    def pass_over(self, key: str, shape: Shape, returns_at: float = math.inf) -> None:
        """Note a workload that lets others pass for now, and may then take any room."""
        if self.has_slots_left:
            self._planned.append(_Planned(key, shape, None, False))
        if returns_at < math.inf:
            self._unplanned.append((key, shape, returns_at))

    @cached_property
    def by_key(self) -> dict[str, Estimate]:
        """Each waiting workload's estimate. Read this only once the pass has ended."""
        _, promised = self._promises
        slots = {one.key: one.slot for one in self._planned} | self._forecast[1]
        return {
            key: Estimate(slot.start, key not in promised)
            for key, slot in slots.items()
            if slot and slot.start > self._timeline.now
        }

    def at_the_end(self, shape: Shape, place_is_final: bool) -> Estimate | None:
        """Return the estimate that a new request of this shape would get."""
        timeline = self._timeline if self.has_slots_left else self._forecast[0]
        _, slot = self._earliest(timeline, shape)
        if not slot or slot.start <= timeline.now:
            return None
        planned = _Planned("", shape, slot, place_is_final and timeline is self._timeline)
        return Estimate(slot.start, not self._is_promise(planned, self._promises[0]))

    @cached_property
    def _forecast(self) -> tuple[Timeline, dict[str, Slot | None]]:
        timeline = self._timeline.for_forecast()
        rest = self._unplanned if timeline.will_change else ()
        return timeline, {key: self._promise(timeline, key, shape, at) for key, shape, at in rest}

    def _promise(self, timeline: Timeline, key: str, shape: Shape, since: float = 0) -> Slot | None:
        flavor, slot = self._earliest(timeline, shape, since)
        if slot:
            timeline.promise(key, flavor, slot)
        return slot

    def _earliest(
        self, timeline: Timeline, shape: Shape, since: float = 0
    ) -> tuple[Shape, Slot | None]:
        slots = ((one, timeline.earliest_slot(one, since)) for one in self._feasible.flavors(shape))
        found = [(slot.start, flavor, slot) for flavor, slot in slots if slot]
        return min(found, key=itemgetter(0))[1:] if found else (shape, None)

    @cached_property
    def _promises(self) -> tuple[dict[Shape, _Rivals], set[str]]:
        rivals: dict[Shape, _Rivals] = {}
        promised = set()
        for planned in self._planned:
            key, shape, slot, _ = planned
            if is_promise := self._is_promise(planned, rivals):
                promised.add(key)
            alike = rivals.setdefault(shape, self._as_rival(shape))
            # Nobody knows which of its offers a person will take.
            sure = slot and is_promise and not shape.delay
            alike.latest_start = max(alike.latest_start, slot.start if slot and sure else math.inf)
        return rivals, promised

    def _is_promise(self, planned: _Planned, rivals: dict[Shape, _Rivals]) -> bool:
        """Return whether each rival ahead starts no later, and has no choice of node that matters.

        A rival that then starts early also ends early, and leaves at least as much room.
        """
        _, shape, slot, place_is_final = planned
        if not (slot and place_is_final) or self._meets_a_window(shape, slot):
            return False
        ours = self._as_rival(shape)
        for other, theirs in rivals.items():
            shares_nodes = not ours.nodes.isdisjoint(theirs.nodes)
            if not shares_nodes and ours.quotas.isdisjoint(theirs.quotas):
                continue
            alike = shape.one_pod and shape.one_pod == other.one_pod
            may_move = shares_nodes and len(theirs.nodes) > 1 and not alike
            first, *others = self._feasible.flavors(other)
            if may_move or others or first.model_affinity or theirs.latest_start > slot.start:
                return False
        return True

    def _meets_a_window(self, shape: Shape, slot: Slot) -> bool:
        """Return whether a window comes before the slot ends. Its team could go first, and stay."""
        calendar, now = self._timeline.capacity.state.calendar, self._timeline.now
        closing = self._feasible.nodes(shape) & calendar.by_node.keys()
        return any(calendar.periods(now, slot.end)) or any(
            calendar.maintenance(name, now, slot.end) for name in closing
        )

    def _as_rival(self, shape: Shape) -> _Rivals:
        shape = shape.unattached or shape  # its volume's holder may leave at any time
        quotas_of, flavors = self._timeline.capacity.quotas_of, self._feasible.flavors(shape)
        quotas = {key for one in flavors for key, _ in quotas_of(one)}
        return _Rivals(self._feasible.nodes(shape), quotas)
