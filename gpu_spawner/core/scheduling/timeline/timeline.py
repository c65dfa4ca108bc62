"""The one query: where and from when a request fits, for the whole of its run.

"Can it start now?", "when will it?" and "would it make anybody late?" all come down to this, since
the room that is promised to work ahead and the windows of reservations are on the same timeline.
Slurm's backfill scheduler works in the same way.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from heapq import heappop, heappush
from itertools import chain
from typing import NamedTuple, Self

from gpu_spawner.core.fit.room import Spot, copies
from gpu_spawner.core.model.reservation import WEEK
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.workload import END_OF_TIME, PodSet
from gpu_spawner.core.scheduling.state.cluster_state import Allocation
from gpu_spawner.core.scheduling.state.shape import Shape
from gpu_spawner.core.scheduling.time_limits import HANDOVER, end_of
from gpu_spawner.core.scheduling.timeline.capacity import Capacity
from gpu_spawner.core.scheduling.timeline.windows import Conflict, TrialRun, Windows

# Work that cannot have all its time starts with an end before the window, if it gets this long.
# After a window that does not come again it could have all its time, so then it sooner waits.
_WORTH_STARTING_WEEKLY, _WORTH_STARTING_ONCE = 3600, 86400
_SHORTEST_RUN = 60
# How many of the latest endings are tried for a slot, before a node that would stand idle.
_RECENT_ENDS = 32
# How far a search follows weekly windows that keep a request out.
_FURTHEST = 8 * WEEK


class Slot(NamedTuple):
    """Where and when one workload is to run."""

    start: float
    end: float
    spots: Sequence[Spot]
    cut_by: Conflict | None = None  # the window that it is to end before, short of its time


class Timeline:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity, self.windows, self.now = capacity, Windows(capacity), capacity.now
        self._state, self._room = capacity.state, capacity.room
        self._has_windows = bool(self.now and self._state.snapshot.reservations)
        self._is_exact = True  # False in a forecast
        self._openings: dict[tuple[PodSet, float], _Openings] = {}
        self._no_room: set[Hashable] = set()  # for these pods from now, until this end
        self._not_before: dict[Shape, float] = {}  # the last slot that each shape was found

    def for_forecast(self) -> Self:
        """Return a copy for the far end of the line, which no decision reads.

        It is much quicker, since it looks for no gaps and heeds only the windows that would keep a
        request out whatever else ran.
        """
        other = copy(self)
        other.capacity, other._is_exact = self.capacity.fork(), False
        other._openings, other._not_before = {}, {}
        return other

    @property
    def will_change(self) -> bool:
        """Whether it is known that anything will be free later that is not now."""
        return bool(self.capacity.ends or self._has_windows)

    @property
    def is_unconstrained(self) -> bool:
        """Whether all that fits now fits for good, since nothing is promised from a later time."""
        return not (self._has_windows or self.capacity.has_slots)

    def hold(self, allocation: Allocation, sign: int = +1) -> None:
        """Note what has just been taken from the room and the ledger, or given back if negative."""
        self.capacity.hold(allocation, sign)
        end, spots = allocation.end_as_of(self.now), allocation.spots if sign > 0 else ()
        self.windows.note(allocation.workload.key, allocation.owner.teams, -math.inf, end, spots)
        if sign < 0:
            self._openings, self._not_before, self._no_room = {}, {}, set()

    def await_nodes(self, allocation: Allocation, spots: Sequence[Spot]) -> None:
        """Note spots on nodes that are still to come. Each has a pool's key as its node."""
        key, end = allocation.workload.key, allocation.end_as_of(self.now)
        self.capacity.take_from_pools(spots, end)
        self.windows.note(key, allocation.owner.teams, -math.inf, end, [*allocation.spots, *spots])

    def promise(self, key: str, shape: Shape, slot: Slot) -> None:
        """Set a slot aside for a waiting workload, so that later work leaves it alone."""
        self.capacity.promise(shape, slot.spots, slot.start, slot.end)
        if self._is_exact:
            self.windows.note(key, shape.reserving_teams, slot.start, slot.end, slot.spots)

    def slot_now(
        self, shape: Shape, delay: float = 0, prefer: Sequence[str] = (), skips_slots: bool = False
    ) -> Slot | None:
        """Return where the shape can start at once, or within `delay`.

        With `skips_slots`, what is promised to work ahead does not count.
        """
        end = end_of(self.now + delay + shape.delay, shape.time_limit)
        skips_slots = skips_slots or self.windows.owe_gpus_to(shape)
        may_be_cut = self._has_windows and shape.accepts_end
        has_no_room = not may_be_cut and (shape.pod_sets, end, skips_slots) in self._no_room
        if has_no_room or (spots := self._room.place(shape.pod_sets)) is None:
            return None
        if self.is_unconstrained and not prefer:
            return Slot(self.now, end, spots)
        place = partial(self._place_now, shape, spots, prefer, skips_slots)
        if (found := place(end)) is not None:
            return Slot(self.now, end, found)
        if may_be_cut and (slot := self._longest(shape, end, place)):
            cut_by = slot.cut_by
            if cut_by and self.is_worth_starting(shape, self.now + delay, cut_by):
                return (
                    slot
                    if skips_slots or self.keeps_promises(shape, slot.spots, slot.end)
                    else None
                )
        return None

    def in_the_way(self, shape: Shape) -> Conflict | None:
        """Return the window that keeps the shape from starting, though it has room now."""
        spots = self._room.place(shape.pod_sets) if self._has_windows else None
        if spots is None:
            return None
        end = end_of(self.now + shape.delay, shape.time_limit)
        longest = self._longest(shape, end, partial(self._place_now, shape, spots, (), True))
        if longest:
            return longest.cut_by
        return self.windows.conflict(TrialRun(shape, self.now, end, spots))

    def always_in_the_way(self, shape: Shape) -> Conflict | None:
        """Return a window that would keep the shape from starting now even on an empty cluster."""
        conflict = self.windows.always_in_conflict(shape, self.now) if self._has_windows else None
        return None if conflict and self.is_worth_starting(shape, self.now, conflict) else conflict

    def is_clear(self, shape: Shape) -> bool:
        """Return whether the shape could take any room that comes free, and meet no window."""
        end = end_of(self.now, shape.time_limit)
        return not (self._has_windows and any(self.windows.closed_to(shape, self.now, end)))

    def is_worth_starting(self, shape: Shape, start: float, conflict: Conflict) -> bool:
        """Return whether the shape should start then, with an end that comes before this window."""
        length = conflict.start - HANDOVER - start - shape.delay
        if not shape.accepts_end or length < _SHORTEST_RUN:
            return False
        if shape.has_held_offer:
            return True
        weekly = conflict.occurrence.reservation.weekly
        worth = length >= (_WORTH_STARTING_WEEKLY if weekly else _WORTH_STARTING_ONCE)
        return worth and (not shape.avoids_end or self.windows.leave_no_gap_for(shape))

    def keeps_promises(self, shape: Shape, spots: Sequence[Spot], end: float) -> bool:
        """Return whether a run from now until `end` leaves all that is promised to work ahead."""
        capacity = self.capacity
        if not capacity.promised:
            return True
        taken: dict[str, Resources] = {}
        for node, requests in spots:
            if node in capacity.promised:
                taken[node] = taken.get(node, NOTHING) + requests
        pods = min(shape.pod_sets, key=lambda one: one.priority or 0, default=PodSet(NOTHING))
        fits = all(copies(n, capacity.free(node, pods, self.now, end)) for node, n in taken.items())
        return fits and capacity.quota_allows_from(shape, self.now, end - self.now) == self.now

    def unsafe_nodes(self, shape: Shape, slot: Slot) -> tuple[set[str], set[str]]:
        """Return the nodes that any of the shape's pods must avoid, and those that GPU pods must.

        kube-scheduler knows nothing of slots and windows, and sees only the pods that are bound.
        """
        if not (self._has_windows or self.capacity.promised):
            return set(), set()
        now, bound, gpus = self.now, self._state.room, self._state.snapshot.settings.gpus
        for_all, for_gpus = self.windows.closed_to(shape, now, slot.end)
        for pods in shape.pod_sets:
            unsafe, free = for_gpus if gpus(pods.requests) else for_all, bound.free(pods)
            most = self._state.feasible.most_gpus * pods.count
            tight = self._has_windows and not self.windows.are_safe_from(now, slot.end, most)
            names = bound.candidates(pods) if tight else self.capacity.promised & free.keys()
            for name in bound.nodes.accepting(pods.placement, names):
                count = min(pods.count, copies(pods.requests, free[name]))
                if count and name not in unsafe:
                    spots = [Spot(name, pods.requests * count)]
                    late = name in self.capacity.promised and not copies(
                        spots[0].requests, self.capacity.free(name, pods, now, slot.end)
                    )
                    if late or (
                        tight and self.windows.conflict(TrialRun(shape, now, slot.end, spots))
                    ):
                        unsafe.add(name)
        planned = {spot.node for spot in slot.spots}
        return for_all - planned, for_gpus - planned

    def has_no_slot(self, shape: Shape) -> bool:
        """Return whether `earliest_slot` has already found that the shape has none."""
        return self._not_before.get(shape) == math.inf

    def earliest_slot(self, shape: Shape, since: float = 0) -> Slot | None:
        """Return the first slot that the shape is sure of, if all work runs to its time limit."""
        floor = self._not_before.get(shape, self.now)
        if floor == math.inf:
            return None
        searches = [_Search(self._openings_for(shape, pods)) for pods in _largest_first(shape)]
        start, slot, give_up = max(floor, since), None, float(END_OF_TIME)
        while not slot and start < give_up:
            start = max([start, *(search.first for search in searches)])
            start = self.capacity.quota_allows_from(shape, start, _length(shape))
            if start < END_OF_TIME:
                met: list[Conflict] = []
                slot, start = self._slot_at(shape, start, searches, met)
                give_up = min([give_up, *map(self._repeats_from, met)])
        for search in searches:
            search.close()
        # The timeline only fills up, so the next of this shape starts no sooner.
        if since <= floor:
            self._not_before[shape] = slot.start if slot else math.inf
        return slot

    def _slot_at(
        self, shape: Shape, start: float, searches: Sequence["_Search"], met: list[Conflict]
    ) -> tuple[Slot | None, float]:
        """Return the slot if the shape fits at `start`, and the next time that is worth trying.

        The windows that were in its way are added to `met`.
        """
        end, by_pods = start + _length(shape), {search.pods: search for search in searches}
        later = [math.inf]

        def nodes(pods: PodSet) -> Iterator[str]:
            search = by_pods[pods]
            freed = self._freed_by(start, search.able) if search.first < start else ()
            for name in chain(freed, search.nodes_by(start)):
                later.append(self.capacity.next_step(name, start))
                yield name

        def is_obstacle(conflict: Conflict | None) -> bool:
            if not conflict or self.is_worth_starting(shape, start, conflict):
                return False
            later.append(conflict.end)
            met.append(conflict)
            return True

        def allows(spots: Sequence[Spot]) -> bool:
            run, windows = TrialRun(shape, start, end, spots), self.windows
            found = windows.conflict if self._is_exact else windows.maintenance_in
            return not (self._has_windows and is_obstacle(found(run)))

        if self._has_windows and is_obstacle(self.windows.always_in_conflict(shape, start)):
            return None, later[-1]
        until = end if self._is_exact else math.inf
        free = partial(self.capacity.free, since=start, until=until)
        spots = _fill(shape, nodes, free, allows)
        if spots is not None:
            return Slot(start, end if end < END_OF_TIME else math.inf, spots), start
        later += (search.next_opening for search in searches)
        return None, min(at for at in later if at > start)

    def _repeats_from(self, conflict: Conflict) -> float:
        """Return when a search that has met this window has seen every week that differs."""
        if not conflict.occurrence.reservation.weekly:
            return math.inf
        last_end = self.capacity.ends[-1][0] if self.capacity.ends else 0
        return max(conflict.end, min(last_end, conflict.end + _FURTHEST)) + WEEK

    def _freed_by(self, moment: float, able: frozenset[str]) -> list[str]:
        """Return the nodes where work ends just before then. A slot there leaves no GPU idle."""
        ends = self.capacity.ends
        stop = bisect_right(ends, moment, key=lambda end: end[0])
        recent = ends[max(0, stop - _RECENT_ENDS) : stop]
        return [name for _, name in reversed(recent) if name in able]

    def _openings_for(self, shape: Shape, pods: PodSet) -> "_Openings":
        length = _length(shape) if self._is_exact else math.inf
        if (pods, length) not in self._openings:
            self._openings[pods, length] = _Openings(self.capacity, pods, length)
        return self._openings[pods, length]

    def _place_now(
        self,
        shape: Shape,
        best: Sequence[Spot],
        prefer: Sequence[str],
        skips_slots: bool,
        end: float,
    ) -> Sequence[Spot] | None:
        """Return spots from now to `end`. `best` would do if nothing were promised or reserved."""
        now, room, refused = self.now, self._room, []

        def allows(spots: Sequence[Spot]) -> bool:
            if conflict := self._has_windows and self.windows.conflict(
                TrialRun(shape, now, end, spots)
            ):
                refused.append(spots)
            return not conflict

        def free(node: str, pods: PodSet) -> Mapping[str, int]:
            promised = not skips_slots and node in self.capacity.promised
            return self.capacity.free(node, pods, now, end) if promised else room.free(pods)[node]

        asked = shape.pod_sets, end, skips_slots
        if asked in self._no_room or not (skips_slots or self.keeps_promises(shape, (), end)):
            return None
        if not prefer and (skips_slots or self.keeps_promises(shape, best, end)) and allows(best):
            return best
        spots = _fill(shape, partial(room.candidates, first=prefer), free, allows)
        if spots is None and not refused and len(shape.pod_sets) == 1:
            self._no_room.add(asked)
        return spots

    def _longest(
        self, shape: Shape, end: float, place: Callable[[float], Sequence[Spot] | None]
    ) -> Slot | None:
        """Return the slot from now that runs longest before it meets a window, or reaches `end`."""
        slot, past = None, self.now + HANDOVER + 1
        while (spots := place(past)) is not None:
            if not (conflict := self.windows.conflict(TrialRun(shape, self.now, end, spots))):
                return Slot(self.now, end, spots)
            slot, past = Slot(self.now, conflict.start, spots, conflict), conflict.start + 1
        return slot


def _fill(
    shape: Shape,
    nodes: Callable[[PodSet], Iterable[str]],
    free: Callable[[str, PodSet], Mapping[str, int]],
    allows: Callable[[Sequence[Spot]], bool],
) -> list[Spot] | None:
    """Return spots for all the shape's pods, on `nodes` in order, or None if some are left over."""
    spots: list[Spot] = []
    used: dict[str, Resources] = {}
    for pods in _largest_first(shape):
        remaining = pods.count
        for name in nodes(pods):
            taken = used.get(name, NOTHING)
            count = min(remaining, copies(pods.requests, free(name, pods), taken))
            while count and not allows([*spots, Spot(name, pods.requests * count)]):
                count -= 1
            if count:
                spots.append(Spot(name, pods.requests * count))
                used[name] = taken + spots[-1].requests
                if not (remaining := remaining - count):
                    break
        if remaining:
            return None
    return spots


class _Openings:
    """The nodes in the order in which one kind of pod first fits on them.

    A node can first have room now, or when something on it ends. So nodes are looked at only as the
    search reaches their endings. Room only shrinks during a pass, so a time found earlier is a
    lower bound, and is worked out again when it comes to the top.
    """

    def __init__(self, capacity: Capacity, pods: PodSet, length: float) -> None:
        self._capacity, self.pods, self._length, state = capacity, pods, length, capacity.state
        self.able = state.vacant.able_nodes((pods,))
        self._scarcest, self._free = pods.scarcest, state.room.free(pods)
        self._heap: list[tuple[float, int, int, str]] = []
        self._unseen = set(self.able)
        self._ends = iter(capacity.ends)
        self._next_end = next(self._ends, None)
        for name in self.able.intersection(state.room.stocked(pods, self._scarcest)):
            if self._may_have(name, by=capacity.now):
                self.push(capacity.now, name)

    def push(self, at: float, name: str) -> None:
        """Add a node. Of those that open together, the one with the least left idle comes first."""
        self._unseen.discard(name)
        idle, order = self._free[name].get(self._scarcest, 0), self._capacity.room.nodes.order[name]
        heappush(self._heap, (at, idle, order, name))

    def peek(self) -> float:
        """Return the time of the next opening, and leave its node on top for `pop`."""
        while True:
            top = self._heap[0][0] if self._heap else math.inf
            if self._unseen and self._next_end and self._next_end[0] <= top:
                (at, name), self._next_end = self._next_end, next(self._ends, None)
                if name in self._unseen and self._may_have(name, by=at):
                    self.push(max(self._capacity.now, at), name)
            elif top == math.inf or (at := self._opening(self._heap[0][3], top)) == top:
                return top
            elif (name := self.pop()[1]) and at < math.inf:
                self.push(at, name)

    def _may_have(self, name: str, by: float) -> bool:
        amount = self.pods.requests[self._scarcest]
        return self._capacity.may_have(name, self.pods, self._scarcest, amount, by)

    def _opening(self, name: str, since: float) -> float:
        return self._capacity.fits_from(name, self.pods, since, self._length)

    def pop(self) -> tuple[float, str]:
        at, *_, name = heappop(self._heap)
        return at, name


class _Search:
    """One query's way through the openings. `close` puts back the nodes that it has visited."""

    def __init__(self, openings: _Openings) -> None:
        self.pods, self.able, self._openings = openings.pods, openings.able, openings
        self._visited: list[tuple[float, str]] = []
        self.first = openings.peek()

    @property
    def next_opening(self) -> float:
        return self._openings.peek()

    def nodes_by(self, moment: float) -> Iterator[str]:
        if not self._visited and self.first <= moment:
            self._visited.append(self._openings.pop())
        yield from [name for _, name in self._visited]
        while self._openings.peek() <= moment:
            self._visited.append(self._openings.pop())
            yield self._visited[-1][1]

    def close(self) -> None:
        for at, name in self._visited:
            self._openings.push(at, name)


def _length(shape: Shape) -> float:
    return shape.delay + (shape.time_limit or math.inf) + HANDOVER


def _largest_first(shape: Shape) -> list[PodSet]:
    return sorted(shape.pod_sets, key=lambda pods: pods.requests.size(), reverse=True)
