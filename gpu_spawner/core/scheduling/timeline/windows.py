"""What reservations and maintenance leave for other work.

A reservation is a count, and is tied to no node. So a run conflicts with a window only if it would
leave too few of the GPUs that the team can use, too little of the CPU and memory that go with those
GPUs, or too little quota.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from gpu_spawner.core.fit.nodes import Card
from gpu_spawner.core.fit.room import Spot
from gpu_spawner.core.model.reservation import WEEK
from gpu_spawner.core.model.resources import model_of
from gpu_spawner.core.scheduling.reservations.calendar import LEEWAY, Occurrence, Period
from gpu_spawner.core.scheduling.reservations.limits import Limit, Quota
from gpu_spawner.core.scheduling.state.shape import Shape, Waiter
from gpu_spawner.core.scheduling.time_limits import end_of
from gpu_spawner.core.scheduling.timeline.capacity import Supply
from gpu_spawner.core.scheduling.timeline.stock import Stock

# Counting goes on to this many GPUs more than are reserved, so that one count serves many changes.
_PLENTY = 64


class Conflict(NamedTuple):
    occurrence: Occurrence
    start: float  # a run that is over by then has no conflict
    end: float  # nor, with this period, has one that starts then


class Run(NamedTuple):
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
    def __init__(self, supply: Supply) -> None:
        self._supply, self._state, self._now = supply, supply.state, supply.now
        self._calendar, self._settings = self._state.calendar, self._state.snapshot.settings
        # Of each reserving team, by workload: in the state, and as this pass has changed them.
        self._uses: dict[str, dict[str, _Use]] = {}
        self._noted: dict[str, dict[str, _Use]] = {}
        self._stocks: dict[tuple[float, float, frozenset[str], bool], Stock] = {}
        self._slack: dict[Period, int] = {}  # GPUs to spare, plus those taken when counted
        self._counted_at: dict[Period, tuple[int, int]] = {}
        self._unclaimed_in: dict[Period, list[int]] = {}
        self._lapsed: dict[Occurrence, int] = {}  # what is left of a window after its grace period

    def note(
        self, key: str, teams: Iterable[str], start: float, end: float, spots: Sequence[Spot]
    ) -> None:
        """A team's own work counts towards its reservations. No spots take that back."""
        for team in self._state.snapshot.reserving_teams.intersection(teams):
            self._noted.setdefault(team, {})[key] = _Use(start, end, spots)
            self._unclaimed_in.clear()

    def let_lapse(self) -> None:
        """After the grace period, a team keeps what it has and what it asked for in time."""
        for one, unclaimed in self._open():
            if one.grace_ends <= self._now:
                team, shapes = one.reservation.team, self._state.shapes
                waiters = (
                    self._state.served if any(team in s.reserving_teams for s in shapes) else ()
                )
                asking = (w.shape for w in waiters if self._could_claim(w, one, unclaimed))
                asked = sum(shape.gpus for shape in asking)
                self._lapsed[one] = one.reservation.gpus - max(0, unclaimed - asked)
        self._unclaimed_in.clear()

    @property
    def owes_gpus(self) -> bool:
        """Whether an open window has GPUs that its team has not taken yet."""
        return any(unclaimed for _, unclaimed in self._open())

    def owe_gpus_to(self, shape: Shape) -> bool:
        """Whether an open window has as many left for its team, which no promise then outranks."""
        owed = self._open() if shape.reserving_teams else ()
        return any(self._is_for(shape, one, unclaimed) for one, unclaimed in owed)

    def reserved_for(self, waiters: Sequence[Waiter]) -> list[Waiter]:
        """Those that the GPUs of open windows are for. One that has no room takes nobody's turn."""
        left = {one: unclaimed for one, unclaimed in self._open() if unclaimed}
        teams = {one.reservation.team for one in left}
        asking = [w for w in waiters if w.shape.reserving_teams & teams] if left else []
        room, found = self._supply.room.copy() if asking else self._supply.room, {}
        for needs_room in (True, False):
            for waiter in (one for one in asking if one.workload.key not in found):
                window = next((o for o in left if self._could_claim(waiter, o, left[o])), None)
                spots = room.place(waiter.shape.pod_sets) if window and needs_room else ()
                if window and spots is not None:
                    room.take(spots)
                    left[window] -= waiter.shape.gpus
                    found[waiter.workload.key] = waiter
        return list(found.values())

    def conflict(self, run: Run, since: float = 0) -> Conflict | None:
        """The first window after `since` that this run would leave short, or shorter than it is."""
        since, first = max(since, run.start), self.maintenance_in(run, since)
        if not self._calendar.for_teams:
            return first
        most = max(self._supply.gpus_on(run.spots), run.shape.gpus)
        for period in self._tight(since, first.start if first else run.end, most, run):
            if harmed := self._harmed(period, run, most):
                return Conflict(harmed, period.start, period.end)
        return first

    def maintenance_in(self, run: Run, since: float = 0) -> Conflict | None:
        since = max(since, run.start)
        due = (self._calendar.maintenance(node, since, run.end) for node, _ in run.spots)
        return min(map(_closing, filter(None, due)), key=lambda one: one.start, default=None)

    def are_safe_from(self, start: float, end: float, gpus: int) -> bool:
        """Whether every window in this time can spare so many GPUs, whichever they are."""
        return not (self._calendar.for_teams and any(self._tight(start, end, gpus)))

    def closed_to(self, shape: Shape, start: float, end: float) -> tuple[set[str], set[str]]:
        """The nodes that it must not land on, whatever room they have or come to have: with any
        of its pods, because of maintenance, and with its GPU pods, because of a reservation."""
        nodes = self._state.vacant.room.nodes
        down = {
            name
            for name in self._calendar.by_node.keys() & nodes.keys()
            if self._calendar.maintenance(name, start, end)
            and any(nodes[name].accepts(pods.placement) for pods in shape.pod_sets)
        }
        reserved: set[str] = set()
        if not self.are_safe_from(start, end, shape.gpus):
            for card, names in self._cards_for(shape).items():
                if self.conflict(Run(shape, start, end, card=card)):
                    reserved |= names
        return down, reserved

    def shortages(self, occurrence: Occurrence, pools: bool = True) -> list[tuple[Limit, int]]:
        """How many GPUs each limit of a team's window lacks as it opens. Each is there twice: for
        the GPUs alone, and for those that have their share of CPU and memory."""
        if not (period := self._opening(occurrence)):
            return []
        at = period.occurrences.index(occurrence)
        unclaimed = self._unclaimed(period)
        return [
            (limit, max(0, limit.total(unclaimed) - size) if unclaimed[at] else 0)
            for limit, size in self._sizes(period, period.gpus, pools)
            if at in limit.members
        ]

    def unclaimed(self, occurrence: Occurrence) -> int:
        period = self._opening(occurrence)
        return self._unclaimed(period)[period.occurrences.index(occurrence)] if period else 0

    def always_in_conflict(self, shape: Shape, start: float) -> Conflict | None:
        """A window that would stop it from starting then even if all other work had ended."""
        end, able = (
            end_of(start + shape.delay, shape.time_limit),
            self._state.prospects.nodes(shape),
        )
        found = []
        if able and able <= self._calendar.by_node.keys():
            due = [self._calendar.maintenance(name, start, end) for name in able]
            if all(due):
                found.append(max(map(_closing, filter(None, due)), key=lambda one: one.start))
        least = self._state.prospects.least_reservable(shape)
        is_at_risk = least < shape.gpus + self._calendar.peak(start, end)
        for period in self._calendar.periods(start, end) if is_at_risk else ():
            if harmed := self._leaves_too_few(period, shape):
                found.append(Conflict(harmed, period.start, period.end))
                break
        return min(found, key=lambda one: one.start, default=None)

    def leave_no_gap_for(self, shape: Shape) -> bool:
        """Whether it is too long for the time between the windows, now and ever after."""
        start, repeats_from = self._now, math.inf
        while conflict := self.always_in_conflict(shape, start):
            if conflict.occurrence.reservation.weekly:
                repeats_from = min(repeats_from, conflict.end)
            if (start := conflict.end) >= repeats_from + WEEK:
                return True
        return False

    def _tight(
        self, start: float, end: float, gpus: int, run: Run | None = None
    ) -> Iterator[Period]:
        """The periods in this time that may have fewer than so many GPUs to spare."""
        peak = self._calendar.peak(start, end)
        for number, period in enumerate(self._calendar.periods(start, end)):
            # One count answers for all that are left. It is tried at 0, 1, 2, 4, 8 and so on.
            if not number & (number - 1) and self._lasts(period.start, peak, gpus, run):
                return
            if gpus > self._spare(period):
                yield period

    def _lasts(self, since: float, reserved: int, gpus: int, run: Run | None) -> bool:
        """Whether any team could have `reserved` GPUs at any time from then on, though up to
        `gpus` were lost to the run."""
        down = frozenset(self._calendar.by_node)
        stock = self._stock(max(self._now, since), math.inf, down, pools=False)
        spare = -reserved + min(
            limit.size(stock.count(limit.cards, reserved + gpus).equipped, stock.quota_spare)
            for limit in self._state.reservable.each_alone
        )
        if run and run.shape.gpus <= spare < gpus:
            return sum(stock.lost_to(run.spots, run.start, run.end).equipped.values()) <= spare
        return gpus <= spare

    def _spare(self, period: Period) -> int:
        """At least so many GPUs can go."""
        taken = self._supply.taken
        moment = len(self._supply.changed), taken
        is_low = period not in self._slack or self._slack[period] < taken + _PLENTY // 4
        if is_low and self._counted_at.get(period) != moment:
            self._counted_at[period] = moment
            unclaimed, sizes = self._unclaimed(period), self._sizes(period, period.gpus + _PLENTY)
            spare = (size - limit.total(unclaimed) for limit, size in sizes)
            self._slack[period] = taken + min(spare)
        return self._slack[period] - taken

    def _harmed(self, period: Period, run: Run, most: int) -> Occurrence | None:
        unclaimed, own = self._unclaimed(period), self._unclaimed(period, run)
        if not any(own):
            return None
        stock, charged = self._stock_for(period, self._counts_pools(period, run)), run.shape.demand
        keys = self._supply.keys_of(run.shape.leaves)

        def spare_after(quota: Quota) -> int:
            if (quota.tree, quota.node) not in keys:
                return stock.quota_spare(quota)
            beside = stock.quota_spare(quota, run.start, run.end) - charged[quota.resource]
            return min(beside, stock.quota_spare(quota))

        lost = stock.lost_to(run.spots, run.start, run.end)
        if run.card:
            lost.gpus[run.card] = lost.equipped[run.card] = charged[run.card.resource]
        missing = 0  # the most GPUs that any limit lacks already
        for limit in self._limits(period):
            if not (wanted := limit.total(own)):
                continue
            free = stock.count(limit.cards, period.gpus + most)
            had, had_equipped = (limit.size(counts, stock.quota_spare) for counts in free)
            has, has_equipped = (
                limit.size({card: counts[card] - loss[card] for card in limit.cards}, spare_after)
                for counts, loss in zip(free, lost, strict=True)
            )
            # A GPU that the window still lacks brings the root's quota with it when it comes.
            credit = missing if self._is_root(limit.quota) else 0
            lacked = limit.total(unclaimed) - had
            missing = missing if limit.quota else max(missing, lacked)
            is_harmed = wanted - has > max(credit, lacked)
            # How much CPU and memory the team's own work takes is the team's own business.
            if own == unclaimed:
                is_harmed |= has_equipped < min(wanted - credit, had_equipped)
            if is_harmed:
                return period.occurrences[next(n for n in limit.members if own[n])]
        return None

    def _is_root(self, quota: Quota | None) -> bool:
        """Whether it is the quota of a whole tree on all the GPUs that are reserved."""
        trees = self._state.snapshot.forest.trees
        return bool(quota and quota.node == trees[quota.tree].root and not model_of(quota.resource))

    def _leaves_too_few(self, period: Period, shape: Shape) -> Occurrence | None:
        """Whether the windows would leave it too few GPUs of the cluster's whole stock."""
        reservable, asked = self._state.reservable, shape.gpus
        cards, keys = self._cards_for(shape), self._supply.keys_of(shape.leaves)
        spare, cause = {card: reservable.stock[card] for card in cards}, None
        for limit in self._limits(period):
            others = [period.occurrences[n] for n in limit.members]
            others = [o for o in others if o.reservation.team not in shape.reserving_teams]
            applies = (
                (limit.quota.tree, limit.quota.node) in keys if limit.quota else not limit.caps
            )
            if not (applies and (reserved := sum(map(self._reserved, others)))):
                continue
            left = max(0, limit.size(reservable.stock, lambda quota: quota.amount) - reserved)
            for card in limit.cards.intersection(spare):
                spare[card] = min(spare[card], left)
                left -= spare[card]
                cause = cause or others[0]
        return cause if sum(spare.values()) < asked else None

    def _sizes(
        self, period: Period, enough: int, pools: bool | None = None
    ) -> Iterator[tuple[Limit, int]]:
        stock = self._stock_for(period, self._counts_pools(period) if pools is None else pools)
        for limit in self._limits(period):
            for free in stock.count(limit.cards, enough):
                yield limit, limit.size(free, stock.quota_spare)

    def _counts_pools(self, period: Period, run: Run | None = None) -> bool:
        """Not if it is too late for a new node to be of use, unless the run would take one."""
        pools = self._state.reservable.pools
        in_time = period.start - self._now >= self._settings.machine_timeout
        return bool(pools) and (in_time or bool(run and any(n in pools for n, _ in run.spots)))

    def _limits(self, period: Period) -> Sequence[Limit]:
        return self._state.reservable.limits([one.reservation for one in period.occurrences])

    def _stock_for(self, period: Period, pools: bool) -> Stock:
        """A node that goes down while one of its windows is open is no cover for it."""
        start, closes = max(self._now, period.start), max(o.window.end for o in period.occurrences)
        down = (n for n in self._calendar.by_node if self._calendar.maintenance(n, start, closes))
        return self._stock(start, period.end, frozenset(down), pools)

    def _stock(self, start: float, end: float, down: frozenset[str], pools: bool) -> Stock:
        if (key := (start, end, down, pools)) not in self._stocks:
            self._stocks[key] = Stock(self._supply, *key)
        return self._stocks[key]

    def _opening(self, occurrence: Occurrence) -> Period | None:
        since = max(self._now, occurrence.window.start)
        near = self._calendar.periods(since, since + LEEWAY + 1)
        return next((period for period in near if occurrence in period.occurrences), None)

    def _open(self) -> list[tuple[Occurrence, int]]:
        """The windows that are open now, each with its GPUs that its team does not hold."""
        return [(one, self.unclaimed(one)) for one in self._open_now]

    @cached_property
    def _open_now(self) -> list[Occurrence]:
        return self._calendar.open_at(self._now)

    def _reserved(self, occurrence: Occurrence) -> int:
        is_open = self._lapsed and occurrence.window.start <= self._now
        gpus = occurrence.reservation.gpus
        return self._lapsed.get(occurrence, gpus) if is_open else gpus

    def _unclaimed(self, period: Period, run: Run | None = None) -> list[int]:
        """For each of its windows, the GPUs that the team's own work does not hold."""
        if run and not run.shape.reserving_teams.isdisjoint(period.teams):
            return self._count_unclaimed(period, run)
        if period not in self._unclaimed_in:
            self._unclaimed_in[period] = self._count_unclaimed(period, None)
        return self._unclaimed_in[period]

    def _count_unclaimed(self, period: Period, run: Run | None) -> list[int]:
        at, reservable = max(self._now, period.start), self._state.reservable
        held: dict[str, Counter[Card]] = {}
        found = list(map(self._reserved, period.occurrences))
        # One that names a model is first to be claimed, since fewer GPUs would do for it.
        for n, one in sorted(
            enumerate(period.occurrences), key=lambda p: not p[1].reservation.model
        ):
            if (team := one.reservation.team) not in held:
                held[team] = self._held_by(team, at, run)
            cards = reservable.usable(team, one.reservation.model).cards
            for card in filter(cards.__contains__, held[team]):
                taken = min(found[n], held[team][card])
                found[n], held[team][card] = found[n] - taken, held[team][card] - taken
        return found

    def _held_by(self, team: str, at: float, run: Run | None) -> Counter[Card]:
        held, cards = Counter[Card](), self._state.reservable.cards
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

    def _could_claim(self, waiter: Waiter, occurrence: Occurrence, unclaimed: int) -> bool:
        workload = waiter.workload
        in_time = workload.queueing.created < occurrence.grace_ends
        present = in_time and not workload.phase.lets_others_pass
        return present and self._is_for(waiter.shape, occurrence, unclaimed)

    def _is_for(self, shape: Shape, occurrence: Occurrence, unclaimed: int) -> bool:
        reservation = occurrence.reservation
        return (
            reservation.team in shape.reserving_teams
            and 0 < shape.gpus <= unclaimed
            and any(card.suits(reservation.model) for card in self._cards_for(shape))
            and self._state.prospects.could_start(shape)
        )

    def _cards_for(self, shape: Shape) -> Mapping[Card, set[str]]:
        return self._state.prospects.cards(shape)


def _closing(maintenance: Occurrence) -> Conflict:
    return Conflict(maintenance, maintenance.window.start + LEEWAY, maintenance.window.end)
