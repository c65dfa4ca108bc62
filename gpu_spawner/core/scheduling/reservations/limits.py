"""The limits that reservations share, and the check that a new reservation stays within them.

The limits are the GPUs that the teams can use, and those teams' quota. `refusal` holds them against
all that the cluster has, for the command, the page and the dispatcher alike. The timeline holds the
same limits against what will be free.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Literal, NamedTuple

from gpu_spawner.core.fit.nodes import Card, Cards
from gpu_spawner.core.model.cluster import Pool
from gpu_spawner.core.model.reservation import WEEK, Reservation
from gpu_spawner.core.model.resources import model_of
from gpu_spawner.core.quota.owner import leaves_of
from gpu_spawner.core.scheduling.state.snapshot import Snapshot

# Every start is checked against them all.
MOST_RESERVATIONS = 2000
# Weekly windows in different zones drift against each other, and after a year they repeat.
_YEAR = 53 * WEEK
_MOST_DRIFT = 3 * 3600
# How long ago a start may be and still mean now.
_JUST_PAST = 10 * 60
_Unusable = frozenset[Literal["tainted", "sliced", "quota"]]


class Quota(NamedTuple):
    """One amount of a hard quota node, or of a root."""

    tree: str
    node: str
    resource: str
    amount: int
    cards: frozenset[Card]  # that count against it


class Usable(NamedTuple):
    """What one team can use for a reservation of one model, or of any."""

    cards: frozenset[Card]
    quotas: tuple[Quota, ...]  # that all of those count against
    caps: tuple[Quota, ...]  # that only some of them do


@dataclass(frozen=True, slots=True)
class Limit:
    """GPUs, or a quota on them, that some reservations which are open at once must share."""

    members: Sequence[int]  # the reservations that count towards it, by position
    cards: frozenset[Card]
    quota: Quota | None = None  # None for the GPUs themselves
    caps: Sequence[Quota] = ()

    def total(self, counts: Sequence[int]) -> int:
        """Return the sum over its members, given a count for each reservation."""
        return sum([counts[member] for member in self.members])

    def size(self, free: Mapping[Card, int], spare: Callable[[Quota], int]) -> int:
        """Return how many GPUs it allows, given the free cards and what each quota has to spare."""
        if self.quota:
            return spare(self.quota)
        if not self.caps:
            return sum(free[card] for card in self.cards)
        usable = {card: free[card] for card in sorted(self.cards, key=_by_name)}
        for cap in self.caps:
            left = max(0, spare(cap))
            for card in filter(cap.cards.__contains__, usable):
                usable[card] = min(usable[card], left)
                left -= usable[card]
        return sum(usable.values())


class Reservable:
    """The GPUs that reservations can draw on, with those that pools could add.

    A node that is cordoned or not ready counts, since it should be back by the window.
    """

    def __init__(self, snapshot: Snapshot, cards: Cards | None = None) -> None:
        self._forest, self._reservations = snapshot.forest, snapshot.reservations
        cards = cards or Cards(snapshot.nodes, snapshot.settings)
        self.pools = {pool.key: pool for pool in snapshot.growable}
        # By node, and by the key of each pool for one of its new nodes.
        self.cards = cards.by_node | {key: cards.on(p.template) for key, p in self.pools.items()}
        # A node that its pool has given back is counted among those that the pool could add.
        given_back = {name for pool in snapshot.growable for name in pool.uncounted}
        for node in snapshot.nodes if given_back else ():
            if node.leaving and node.name in given_back:
                self.cards.pop(node.name, None)
        self.nodes: dict[Card, list[str]] = {}
        self.totals: Counter[Card] = Counter()
        for name, found in self.cards.items():
            node_count = _to_come(self.pools[name]) if name in self.pools else 1
            for card, count in found.items():
                self.nodes.setdefault(card, []).append(name)
                self.totals[card] += count * node_count
        self.usable = lru_cache(maxsize=None)(self._usable)
        self._limits = lru_cache(8192)(self._limits_for)

    def suiting(self, model: str) -> list[Card]:
        return [card for card in self.totals if card.suits(model)]

    def limits(self, together: Sequence[Reservation]) -> Sequence[Limit]:
        """Return the limits on teams' reservations that are open at once, the narrowest first."""
        return self._limits(tuple((one.team, one.model) for one in together))

    @cached_property
    def each_alone(self) -> Sequence[Limit]:
        """The limits on each team's reservation by itself."""
        wanted = {(one.team, one.model) for one in self._reservations if one.team}
        by_use = {self.usable(*one): one for one in wanted}
        return [limit for one in by_use.values() for limit in self._limits((one,))]

    def _limits_for(self, wanted: tuple[tuple[str, str], ...]) -> Sequence[Limit]:
        usable = [self.usable(*one) for one in wanted]
        kinds = dict.fromkeys(one.cards for one in usable)
        kinds[frozenset[Card]().union(*kinds)] = None
        limits = [
            Limit([at for at, one in enumerate(usable) if one.cards <= cards], cards)
            for cards in sorted(kinds, key=len)
        ]
        limits += (
            Limit([at for at, other in enumerate(usable) if other == one], one.cards, caps=one.caps)
            for one in dict.fromkeys(usable)
            if one.caps
        )
        limits += (
            Limit([at for at, one in enumerate(usable) if quota in one.quotas], quota.cards, quota)
            for quota in dict.fromkeys(quota for one in usable for quota in one.quotas)
        )
        return limits

    def _usable(self, team: str, model: str) -> Usable:
        cards = {card for card in self.suiting(model) if not card.tainted}
        # A slice is no GPU, unless the reservation names it or the cluster has nothing else.
        if not model and not all(card.sliced for card in self.totals):
            cards = {card for card in cards if not card.sliced}
        quotas = list(self._quotas(team))
        denied = {card for quota in quotas if not quota.amount for card in quota.cards}
        cards = cards - denied or cards
        met = sorted((one for one in quotas if cards & one.cards), key=lambda one: len(one.cards))
        return Usable(
            frozenset(cards),
            tuple(quota for quota in met if cards <= quota.cards),
            tuple(quota for quota in met if not cards <= quota.cards),
        )

    def _quotas(self, team: str) -> Iterator[Quota]:
        """Yield the quotas on the team's GPUs that allow fewer than there are."""
        for name, leaf in leaves_of(team, self._forest):
            tree = self._forest.trees[name]
            for node in filter(tree.limits, tree.path(leaf)):
                for resource in sorted(tree.counted_at(node)):
                    model = model_of(resource).lower()
                    cards = [c for c in self.totals if c.resource == resource or model in c.names]
                    if (amount := node.amounts[resource]) < sum(self.totals[c] for c in cards):
                        yield Quota(name, node.name, resource, amount, frozenset(cards))


def _to_come(pool: Pool) -> int:
    return max(0, max(pool.maximum, pool.size) - len(pool.nodes))


def _by_name(card: Card) -> tuple[str, bool, list[str]]:
    return card.model, card.tainted, sorted(card.names)


@dataclass(frozen=True, slots=True)
class Over:
    """The reservation's last window has closed."""


@dataclass(frozen=True, slots=True)
class Past:
    """The reservation's start has gone by, so its date is probably a slip."""

    next_start: float | None  # of a weekly one


@dataclass(frozen=True, slots=True)
class TooMany:
    most: int


@dataclass(frozen=True, slots=True)
class Unknown:
    what: Literal["team", "model", "node"]
    name: str
    known: frozenset[str]


@dataclass(frozen=True, slots=True)
class Exceeds:
    """Reservations would hold more GPUs than a limit's `size`."""

    size: int
    reservations: Sequence[Reservation]  # the teams' that count towards it
    model: str = ""
    quota: str = ""  # the quota node whose limit it is, if it is not the GPUs themselves
    closed: Sequence[Reservation] = ()  # the maintenance that has made it smaller
    unusable: _Unusable = frozenset()  # why more do not count
    at: float | None = None  # when it clashes with others, or None if it is too much alone


@dataclass(frozen=True, slots=True)
class AlreadyClosed:
    """The node has other maintenance at that time."""

    by: Reservation
    at: float


Refusal = Over | Past | TooMany | Unknown | Exceeds | AlreadyClosed


def refusal(
    new: Reservation,
    snapshot: Snapshot,
    now: float,
    reservable: Reservable | None = None,
    not_before: float = -math.inf,
) -> Refusal | None:
    """Return why `new` cannot join the snapshot's reservations. It replaces one of its name."""
    if not new.window(now):
        return Over()
    if new.start < not_before - _JUST_PAST:
        return Past(next((one.start for one in new.windows(now) if one.start > now), None))
    live = (one for one in snapshot.reservations if one.weekly or one.start + one.length > now)
    others = [one for one in live if one.name != new.name]
    if len(others) >= MOST_RESERVATIONS:
        return TooMany(MOST_RESERVATIONS)
    reservable = reservable or Reservable(snapshot)
    if why := _unknown(new, snapshot, reservable) or _exceeded(reservable, new, []):
        return why
    for at, beside in _overlaps(new, [one for one in others if _may_meet(new, one)], now):
        if same := next((one for one in beside if one.node and one.node == new.node), None):
            return AlreadyClosed(same, at)
        if why := _exceeded(reservable, new, beside, at):
            return why
    return None


def _unknown(new: Reservation, snapshot: Snapshot, reservable: Reservable) -> Unknown | None:
    if new.node and new.node not in snapshot.nodes_by_name:
        return Unknown("node", new.node, frozenset(snapshot.nodes_by_name))
    return unknown_name(new.team, new.model, snapshot, reservable)


def unknown_name(
    team: str, model: str, snapshot: Snapshot, reservable: Reservable
) -> Unknown | None:
    """Return the team or the GPU model if the cluster has no such one. Either may be empty."""
    if team and snapshot.forest.binding and team not in snapshot.forest.teams:
        return Unknown("team", team, snapshot.forest.teams)
    if model and not reservable.suiting(model):
        return Unknown("model", model, frozenset(card.model for card in reservable.totals))
    return None


def _exceeded(
    reservable: Reservable, new: Reservation, beside: Sequence[Reservation], at: float | None = None
) -> Exceeds | None:
    teams = [one for one in (*beside, new) if one.team]
    down = {one: reservable.cards.get(one.node, {}) for one in (*beside, new) if one.node}
    totals = reservable.totals.copy()
    for cards in {one.node: cards for one, cards in down.items()}.values():
        totals.subtract(cards)
    for limit in reservable.limits(teams):
        members = [teams[position] for position in limit.members]
        closed = [one for one in down if not (limit.quota or limit.cards.isdisjoint(down[one]))]
        size = limit.size(totals, attrgetter("amount"))
        if new in (*members, *closed) and sum(one.gpus for one in members) > size:
            if quota := limit.quota:
                return Exceeds(size, members, model_of(quota.resource), quota.node, at=at)
            model = min((one.model for one in members), key=lambda m: -len(reservable.suiting(m)))
            unusable = _unusable(reservable, limit, model)
            return Exceeds(size, members, model, "", closed, unusable, at)
    return None


def _unusable(reservable: Reservable, limit: Limit, model: str) -> _Unusable:
    left_out = [card for card in reservable.suiting(model) if card not in limit.cards]
    return frozenset(
        "tainted" if card and card.tainted else "sliced" if card and card.sliced else "quota"
        for card in (*left_out, *([None] if limit.caps else []))
    )


def _may_meet(one: Reservation, other: Reservation) -> bool:
    """Return False if, by the time of week, two reservations are surely never open at once."""
    after = (other.start - one.start) % WEEK
    return after < one.length + _MOST_DRIFT or WEEK - after < other.length + _MOST_DRIFT


def _overlaps(
    new: Reservation, others: Sequence[Reservation], now: float
) -> Iterator[tuple[float, Sequence[Reservation]]]:
    """Yield each set of the others that is ever open beside `new`, and when it first is."""
    horizon = max(now, new.start, *(one.start for one in others)) + _YEAR
    seen: set[tuple[str, ...]] = {()}
    for window in new.windows(now, horizon) if others else ():
        since, until = max(now, window.start), min(window.end, horizon)
        met = [(found, one) for one in others for found in one.windows(since, until)]
        for at in sorted({max(since, found.start) for found, _ in met}):
            beside = [one for found, one in met if found.start <= at < found.end]
            if (names := tuple(one.name for one in beside)) not in seen:
                seen.add(names)
                yield at, beside
