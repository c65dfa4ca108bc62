"""What reservations and maintenance leave for other work.

A reservation is a count, and is tied to no node. So a run conflicts with a window only if it would
leave too few of the GPUs that the team can use, too little of the CPU and memory that go with those
GPUs, or too little quota.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from gpu_spawner.core.fit.nodes import Card
from gpu_spawner.core.fit.room import Spot
from gpu_spawner.core.model.reservation import WEEK
from gpu_spawner.core.model.resources import model_of
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.scheduling.reservations.calendar import LEEWAY, Occurrence, Period
from gpu_spawner.core.scheduling.reservations.limits import Limit, Quota
from gpu_spawner.core.scheduling.state.shape import Shape, Waiter
from gpu_spawner.core.scheduling.time_limits import end_of
from gpu_spawner.core.scheduling.timeline.capacity import Capacity, FreeGpus, equipped_gpus

# Counting goes on to this many GPUs more than are reserved, so that one count serves many changes.
_PLENTY = 64


class Conflict(NamedTuple):
    """A window that a run would leave short of GPUs, or whose maintenance it would run into."""

    occurrence: Occurrence
    start: float  # a run that is over by then has no conflict
    end: float  # nor, with this period, has one that starts then


class TrialRun(NamedTuple):
    """Work as it would run: in these spots, or else on some node that has this kind of card."""

    shape: Shape
    start: float
    end: float
    spots: Sequence[Spot] = ()
    card: Card | None = None


class _Use(NamedTuple):
    start: float
    end: float
    spots: Sequence[Spot]


class Windows:
    """One pass's view of the windows. A window *owes* the GPUs that its team does not hold yet."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self._state, self._now = capacity, capacity.state, capacity.now
        self._calendar, self._feasible = self._state.calendar, self._state.feasible
        # Of each reserving team, by workload: in the state, and as this pass has changed them.
        self._uses: dict[str, dict[str, _Use]] = {}
        self._noted: dict[str, dict[str, _Use]] = {}
        self._free_gpus: dict[tuple[float, float, frozenset[str], bool], FreeGpus] = {}
        self._slack: dict[Period, int] = {}  # GPUs to spare, plus those taken when counted
        self._counted_at: dict[Period, tuple[int, int]] = {}
        self._owed_by_period: dict[Period, list[int]] = {}
        self._lapsed: dict[Occurrence, int] = {}  # what is left of a window after its grace period

    def note(
        self, key: str, teams: Iterable[str], start: float, end: float, spots: Sequence[Spot]
    ) -> None:
        """Count a team's own work towards its reservations. With no spots, take that back."""
        for team in self._state.snapshot.reserving_teams.intersection(teams):
            self._noted.setdefault(team, {})[key] = _Use(start, end, spots)
            self._owed_by_period.clear()

    def let_lapse(self) -> None:
        """Shrink each window past its grace period to what its team has or asked for in time."""
        for one, owed in self._open():
            if one.grace_ends <= self._now:
                waits = any(one.reservation.team in s.reserving_teams for s in self._state.shapes)
                waiters = self._state.served if waits else ()
                asking = (w.shape for w in waiters if self._is_reserved_for(w, one, owed))
                asked = sum(shape.gpus for shape in asking)
                self._lapsed[one] = one.reservation.gpus - max(0, owed - asked)
        self._owed_by_period.clear()

    @property
    def owes_gpus(self) -> bool:
        """Whether an open window has GPUs that its team has not taken yet."""
        return any(owed for _, owed in self._open())

    def owe_gpus_to(self, shape: Shape) -> bool:
        """Return whether an open window owes the shape's team enough. No slot then outranks it."""
        windows = self._open() if shape.reserving_teams else ()
        return any(self._is_for(shape, one, owed) for one, owed in windows)

    def reserved_for(self, waiters: Sequence[Waiter]) -> list[Waiter]:
        """Return the workloads that open windows' GPUs are for. Those that have room come first."""
        left = {one: owed for one, owed in self._open() if owed}
        teams = {one.reservation.team for one in left}
        asking = [w for w in waiters if w.shape.reserving_teams & teams] if left else []
        room, found = self._capacity.room.copy() if asking else self._capacity.room, {}
        for needs_room in (True, False):
            for waiter in (one for one in asking if one.workload.key not in found):
                window = next((o for o in left if self._is_reserved_for(waiter, o, left[o])), None)
                spots = room.place(waiter.shape.pod_sets) if window and needs_room else ()
                if window and spots is not None:
                    room.take(spots)
                    left[window] -= waiter.shape.gpus
                    found[waiter.workload.key] = waiter
        return list(found.values())

    def conflict(self, run: TrialRun, since: float = 0) -> Conflict | None:
        """Return the first window after `since` that this run would leave short, or shorter."""
        since, first = max(since, run.start), self.maintenance_in(run, since)
        if not self._calendar.for_teams:
            return first
        most = max(self._capacity.gpus_on(run.spots), run.shape.gpus)
        for period in self._tight_periods(since, first.start if first else run.end, most, run):
            if harmed := self._window_left_short(period, run, most):
                return Conflict(harmed, period.start, period.end)
        return first

    def maintenance_in(self, run: TrialRun, since: float = 0) -> Conflict | None:
        since = max(since, run.start)
        due = (self._calendar.maintenance(node, since, run.end) for node, _ in run.spots)
        return min(map(_closing, filter(None, due)), key=lambda one: one.start, default=None)

    def are_safe_from(self, start: float, end: float, gpus: int) -> bool:
        """Return whether every window in this time can spare so many GPUs, whichever they are."""
        return not (self._calendar.for_teams and any(self._tight_periods(start, end, gpus)))

    def closed_to(self, shape: Shape, start: float, end: float) -> tuple[set[str], set[str]]:
        """Return the nodes that the shape must not land on, whatever room they come to have.

        The first set is for all its pods, because of maintenance. The second is for its GPU pods,
        because of a reservation.
        """
        nodes = self._state.vacant.room.nodes
        down = {
            name
            for name in self._calendar.by_node.keys() & nodes.keys()
            if self._calendar.maintenance(name, start, end)
            and any(nodes[name].accepts(pods.placement) for pods in shape.pod_sets)
        }
        reserved: set[str] = set()
        if not self.are_safe_from(start, end, shape.gpus):
            for card, names in self._feasible.cards(shape).items():
                if self.conflict(TrialRun(shape, start, end, card=card)):
                    reserved |= names
        return down, reserved

    def shortages(self, occurrence: Occurrence, pools: bool = True) -> list[tuple[Limit, int]]:
        """Return how many GPUs each limit of a team's window lacks as it opens.

        Each limit is there twice: for the GPUs alone, and for those with their CPU and memory.
        """
        if not (period := self._opening(occurrence)):
            return []
        at = period.occurrences.index(occurrence)
        owed = self._owed_in(period)
        return [
            (limit, max(0, limit.total(owed) - size) if owed[at] else 0)
            for limit, size in self._sizes(period, period.gpus, pools)
            if at in limit.members
        ]

    def owed(self, occurrence: Occurrence) -> int:
        period = self._opening(occurrence)
        return self._owed_in(period)[period.occurrences.index(occurrence)] if period else 0

    def always_in_conflict(self, shape: Shape, start: float) -> Conflict | None:
        """Return a window that would keep the shape from starting then even on an empty cluster."""
        end, able = end_of(start + shape.delay, shape.time_limit), self._feasible.nodes(shape)
        found = []
        if able and able <= self._calendar.by_node.keys():
            due = [self._calendar.maintenance(name, start, end) for name in able]
            if all(due):
                found.append(max(map(_closing, filter(None, due)), key=lambda one: one.start))
        least = self._feasible.least_reservable(shape)
        is_at_risk = least < shape.gpus + self._calendar.peak(start, end)
        for period in self._calendar.periods(start, end) if is_at_risk else ():
            if harmed := self._leaves_too_few(period, shape):
                found.append(Conflict(harmed, period.start, period.end))
                break
        return min(found, key=lambda one: one.start, default=None)

    def leave_no_gap_for(self, shape: Shape) -> bool:
        """Return whether the shape is too long for the time between windows, now and ever after."""
        start, repeats_from = self._now, math.inf
        while conflict := self.always_in_conflict(shape, start) or self._crowded_out(shape, start):
            if conflict.occurrence.reservation.weekly:
                repeats_from = min(repeats_from, conflict.end)
            if (start := conflict.end) >= repeats_from + WEEK:
                return True
        return False

    def _crowded_out(self, shape: Shape, start: float) -> Conflict | None:
        """Return a window whose GPUs need the CPU or memory of every node that suits the shape."""
        reservable, whole = self._feasible.reservable, self._capacity.whole
        nodes = [*self._feasible.nodes(shape), *reservable.pools]

        def lost_on(node: str, pods: PodSet) -> Counter[Card]:
            left = {name: amount - pods.requests[name] for name, amount in whole(node).items()}
            cards = reservable.cards.get(node, {}).items()
            return Counter({c: n - equipped_gpus(whole(node), c, left) for c, n in cards})

        losses = [[lost_on(node, pods) for node in nodes] for pods in shape.pod_sets if nodes]
        for period in self._calendar.periods(start, end_of(start + shape.delay, shape.time_limit)):
            for limit in (one for one in self._limits(period) if not one.quota):
                others = _of_other_teams(period, limit, shape)
                size = limit.size(reservable.totals, attrgetter("amount"))
                spare = max(0, size - sum(map(self._reserved, others)))
                least = (min(sum(lost[c] for c in limit.cards) for lost in one) for one in losses)
                if others and max(least, default=0) > spare:
                    return Conflict(others[0], period.start, period.end)
        return None

    def _tight_periods(
        self, start: float, end: float, gpus: int, run: TrialRun | None = None
    ) -> Iterator[Period]:
        """Yield the periods in this time that may have fewer than so many GPUs to spare."""
        peak = self._calendar.peak(start, end)
        for number, period in enumerate(self._calendar.periods(start, end)):
            # One count answers for all that are left. It is tried at 0, 1, 2, 4, 8 and so on.
            if not number & (number - 1) and self._can_always_spare(period.start, peak, gpus, run):
                return
            if gpus > self._spare(period):
                yield period

    def _can_always_spare(
        self, since: float, reserved: int, gpus: int, run: TrialRun | None
    ) -> bool:
        """Return whether any team could have `reserved` GPUs from then on, with `gpus` lost."""
        down = frozenset(self._calendar.by_node)
        counter = self._free_between(max(self._now, since), math.inf, down, pools=False)
        spare = -reserved + min(
            limit.size(counter.count(limit.cards, reserved + gpus).equipped, counter.quota_spare)
            for limit in self._feasible.reservable.each_alone
        )
        if run and run.shape.gpus <= spare < gpus:
            return sum(counter.lost_to(run.spots, run.start, run.end).equipped.values()) <= spare
        return gpus <= spare

    def _spare(self, period: Period) -> int:
        """Return a lower bound on the GPUs that the period can spare."""
        taken = self._capacity.taken
        moment = len(self._capacity.changed), taken
        is_low = period not in self._slack or self._slack[period] < taken + _PLENTY // 4
        if is_low and self._counted_at.get(period) != moment:
            self._counted_at[period] = moment
            owed, sizes = self._owed_in(period), self._sizes(period, period.gpus + _PLENTY)
            spare = (size - limit.total(owed) for limit, size in sizes)
            self._slack[period] = taken + min(spare)
        return self._slack[period] - taken

    def _window_left_short(self, period: Period, run: TrialRun, most: int) -> Occurrence | None:
        owed, own = self._owed_in(period), self._owed_in(period, run)
        if not any(own):
            return None
        counter = self._free_during(period, self._counts_pools(period, run))
        charged = run.shape.demand
        keys = self._capacity.keys_of(run.shape.leaves)

        def spare_after(quota: Quota) -> int:
            if (quota.tree, quota.node) not in keys:
                return counter.quota_spare(quota)
            beside = counter.quota_spare(quota, run.start, run.end) - charged[quota.resource]
            return min(beside, counter.quota_spare(quota))

        lost = counter.lost_to(run.spots, run.start, run.end)
        if run.card:
            lost.gpus[run.card] = lost.equipped[run.card] = charged[run.card.resource]
        missing = 0  # the most GPUs that any limit lacks already
        for limit in self._limits(period):
            if not (wanted := limit.total(own)):
                continue
            free = counter.count(limit.cards, period.gpus + most)
            had, had_equipped = (limit.size(counts, counter.quota_spare) for counts in free)
            has, has_equipped = (
                limit.size({card: counts[card] - loss[card] for card in limit.cards}, spare_after)
                for counts, loss in zip(free, lost, strict=True)
            )
            # A GPU that the window still lacks brings the root's quota with it when it comes.
            credit = missing if self._is_root(limit.quota) else 0
            lacked = limit.total(owed) - had
            missing = missing if limit.quota else max(missing, lacked)
            is_harmed = wanted - has > max(credit, lacked)
            # How much CPU and memory the team's own work takes is the team's own business.
            if own == owed:
                is_harmed |= has_equipped < min(wanted - credit, had_equipped)
            if is_harmed:
                return period.occurrences[next(n for n in limit.members if own[n])]
        return None

    def _is_root(self, quota: Quota | None) -> bool:
        """Return whether this is the quota of a whole tree on all the GPUs that are reserved."""
        trees = self._state.snapshot.forest.trees
        return bool(quota and quota.node == trees[quota.tree].root and not model_of(quota.resource))

    def _leaves_too_few(self, period: Period, shape: Shape) -> Occurrence | None:
        """Return a window that would leave the shape too few of all the cluster's GPUs."""
        reservable, asked = self._feasible.reservable, shape.gpus
        cards, keys = self._feasible.cards(shape), self._capacity.keys_of(shape.leaves)
        spare, cause = {card: reservable.totals[card] for card in cards}, None
        for limit in self._limits(period):
            others = _of_other_teams(period, limit, shape)
            quota = limit.quota
            applies = (quota.tree, quota.node) in keys if quota else not limit.caps
            if not (applies and (reserved := sum(map(self._reserved, others)))):
                continue
            left = max(0, limit.size(reservable.totals, attrgetter("amount")) - reserved)
            for card in limit.cards.intersection(spare):
                spare[card] = min(spare[card], left)
                left -= spare[card]
                cause = cause or others[0]
        return cause if sum(spare.values()) < asked else None

    def _sizes(
        self, period: Period, enough: int, pools: bool | None = None
    ) -> Iterator[tuple[Limit, int]]:
        counter = self._free_during(period, self._counts_pools(period) if pools is None else pools)
        for limit in self._limits(period):
            for free in counter.count(limit.cards, enough):
                yield limit, limit.size(free, counter.quota_spare)

    def _counts_pools(self, period: Period, run: TrialRun | None = None) -> bool:
        """Return whether new nodes would come in time for the period, or the run would take one."""
        pools = self._feasible.reservable.pools
        in_time = period.start - self._now >= self._state.snapshot.settings.machine_timeout
        return bool(pools) and (in_time or bool(run and any(n in pools for n, _ in run.spots)))

    def _limits(self, period: Period) -> Sequence[Limit]:
        return self._feasible.reservable.limits([one.reservation for one in period.occurrences])

    def _free_during(self, period: Period, pools: bool) -> FreeGpus:
        """Return the period's free GPUs, without nodes that go down before its windows close."""
        start, closes = max(self._now, period.start), max(o.window.end for o in period.occurrences)
        down = (n for n in self._calendar.by_node if self._calendar.maintenance(n, start, closes))
        return self._free_between(start, period.end, frozenset(down), pools)

    def _free_between(
        self, start: float, end: float, down: frozenset[str], pools: bool
    ) -> FreeGpus:
        if (key := (start, end, down, pools)) not in self._free_gpus:
            self._free_gpus[key] = FreeGpus(self._capacity, *key)
        return self._free_gpus[key]

    def _opening(self, occurrence: Occurrence) -> Period | None:
        since = max(self._now, occurrence.window.start)
        near = self._calendar.periods(since, since + LEEWAY + 1)
        return next((period for period in near if occurrence in period.occurrences), None)

    def _open(self) -> list[tuple[Occurrence, int]]:
        """Return the windows that are open now, each with the GPUs that it owes."""
        return [(one, self.owed(one)) for one in self._open_now]

    @cached_property
    def _open_now(self) -> list[Occurrence]:
        return self._calendar.open_at(self._now)

    def _reserved(self, occurrence: Occurrence) -> int:
        is_open = self._lapsed and occurrence.window.start <= self._now
        gpus = occurrence.reservation.gpus
        return self._lapsed.get(occurrence, gpus) if is_open else gpus

    def _owed_in(self, period: Period, run: TrialRun | None = None) -> list[int]:
        """Return the GPUs that each of the period's windows owes, once `run` has started."""
        if run and not run.shape.reserving_teams.isdisjoint(period.teams):
            return self._count_owed(period, run)
        if period not in self._owed_by_period:
            self._owed_by_period[period] = self._count_owed(period, None)
        return self._owed_by_period[period]

    def _count_owed(self, period: Period, run: TrialRun | None) -> list[int]:
        at, reservable = max(self._now, period.start), self._feasible.reservable
        held: dict[str, Counter[Card]] = {}
        found = list(map(self._reserved, period.occurrences))
        # One that names a model is served first, since fewer GPUs would do for it.
        by_model = sorted(enumerate(period.occurrences), key=lambda p: not p[1].reservation.model)
        for n, one in by_model:
            if (team := one.reservation.team) not in held:
                held[team] = self._held_by(team, at, run)
            cards = reservable.usable(team, one.reservation.model).cards
            for card in filter(cards.__contains__, held[team]):
                taken = min(found[n], held[team][card])
                found[n], held[team][card] = found[n] - taken, held[team][card] - taken
        return found

    def _held_by(self, team: str, at: float, run: TrialRun | None) -> Counter[Card]:
        held, cards = Counter[Card](), self._feasible.reservable.cards
        uses = [*(self._uses_of(team) | self._noted.get(team, {})).values()]
        if run and team in run.shape.reserving_teams and run.start <= at < run.end:
            uses.append(_Use(run.start, run.end, run.spots))
            if run.card:
                held[run.card] = run.shape.demand[run.card.resource]
        for start, end, spots in uses:
            for node, requests in spots if start <= at < end else ():
                for card in cards.get(node, ()):
                    held[card] += requests[card.resource]
        return held

    def _uses_of(self, team: str) -> dict[str, _Use]:
        if team not in self._uses:
            self._uses[team] = {
                key: _Use(-math.inf, one.end_as_of(self._now), one.spots)
                for key, one in self._state.allocations.items()
                if team in one.owner.teams
            }
        return self._uses[team]

    def _is_reserved_for(self, waiter: Waiter, occurrence: Occurrence, owed: int) -> bool:
        workload = waiter.workload
        in_time = workload.queueing.created < occurrence.grace_ends
        present = in_time and not workload.phase.lets_others_pass
        return present and self._is_for(waiter.shape, occurrence, owed)

    def _is_for(self, shape: Shape, occurrence: Occurrence, owed: int) -> bool:
        reservation = occurrence.reservation
        return (
            reservation.team in shape.reserving_teams
            and 0 < shape.gpus <= owed
            and any(card.suits(reservation.model) for card in self._feasible.cards(shape))
            and self._feasible.could_start(shape)
        )


def _of_other_teams(period: Period, limit: Limit, shape: Shape) -> list[Occurrence]:
    """Return the windows that count towards a limit, apart from those of the shape's own team."""
    members = (period.occurrences[n] for n in limit.members)
    return [one for one in members if one.reservation.team not in shape.reserving_teams]


def _closing(maintenance: Occurrence) -> Conflict:
    return Conflict(maintenance, maintenance.window.start + LEEWAY, maintenance.window.end)
