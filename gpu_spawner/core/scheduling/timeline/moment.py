"""The GPUs and the quota that will be free at one moment, set against what is reserved then."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpu_spawner.core.fit.cards import Card
from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.resources import Resources, model_of
from gpu_spawner.core.quota.tree import Forest
from gpu_spawner.core.scheduling.timeline.bookings import Booking

NEW_NODE = ""

Ceiling = tuple[str, str, str]  # a tree, a quota node and a resource


class Gpus(NamedTuple):
    node: str
    card: Card
    amount: int


class Use(NamedTuple):
    """What one workload holds until `end`."""

    end: float
    teams: Teams
    reserved_as: frozenset[str]  # the names by which reservations know its team
    charge: Resources
    gpus: Sequence[Gpus]


class Moment:
    """A reservation is a count, and is never tied to nodes. So any GPUs that are free will do.

    `stock` leaves out nodes that go down during a window. `soon` means that it is too late for a
    new node to be of use.
    """

    def __init__(
        self,
        at: float,
        bookings: Sequence[Booking],
        stock: Iterable[Gpus],
        forest: Forest,
        soon: bool,
    ) -> None:
        self.at, self._forest, self._soon = at, forest, soon
        # One that names a model is first to be claimed, since fewer GPUs would do for it.
        self.bookings = sorted(bookings, key=lambda booking: not booking.model)
        self._free, self._coming = Counter[Card](), Counter[Card]()
        self._nodes = {NEW_NODE}
        for node, card, amount in stock:
            self._nodes.add(node)
            (self._free if node else self._coming)[card] += amount
        known = {*self._free, *self._coming}
        self._cards = [{card for card in known if b.model in card.models} for b in self.bookings]
        self._claimed = Counter[tuple[str, Card]]()
        self._limits: dict[Ceiling, int] = {}
        self._ceilings = [
            self._ceilings_of(*one) for one in zip(self.bookings, self._cards, strict=True)
        ]
        self._charged = Counter[Ceiling]()
        self._above: dict[Teams, list[Ceiling]] = {}

    def count(self, use: Use, sign: int = +1) -> None:
        if use.end <= self.at:
            return
        for node, card, amount in use.gpus:
            if node in self._nodes:
                (self._free if node else self._coming)[card] -= sign * amount
                for team in use.reserved_as:
                    self._claimed[team, card] += sign * amount
        for ceiling in self._ceilings_above(use.teams):
            self._charged[ceiling] += sign * use.charge[ceiling[2]]

    def harmed_by(self, use: Use) -> Booking | None:
        """A booking that would be short, or shorter than it is, if this were added."""
        grows = any(gpus.node == NEW_NODE for gpus in use.gpus)
        before = list(self._shortages(grows))
        self.count(use)
        after = list(self._shortages(grows))
        self.count(use, -1)
        found = zip(self.bookings, before, after, strict=True)
        return next((b for b, was, now in found if any(map(int.__lt__, was, now))), None)

    def unclaimed(self) -> list[int]:
        """For each booking, the GPUs that its team's work does not hold."""
        claimed, found = self._claimed.copy(), []
        for booking, cards in zip(self.bookings, self._cards, strict=True):
            left = booking.gpus
            for key in ((booking.reservation.team, card) for card in sorted(cards, key=_order)):
                taken = min(left, claimed[key])
                left, claimed[key] = left - taken, claimed[key] - taken
            found.append(left)
        return found

    def _shortages(self, grows: bool) -> Iterator[list[int]]:
        """What each booking lacks: of GPUs, and then under each of its quota ceilings."""
        wants = list(zip(self.unclaimed(), self._cards, self._ceilings, strict=True))
        for unclaimed, cards, ceilings in wants:
            coming = sum(self._coming[card] for card in cards)
            free = sum(self._free[card] for card in cards)
            free += min(0, coming) if self._soon and not grows else coming
            lacks = [sum(n for n, theirs, _ in wants if theirs and theirs <= cards) - free]
            for ceiling in ceilings:
                wanted = sum(n for n, _, theirs in wants if ceiling in theirs)
                lacks.append(wanted + self._charged[ceiling] - self._limits[ceiling])
            yield [max(0, lack) if unclaimed else 0 for lack in lacks]

    def _ceilings_of(self, booking: Booking, cards: set[Card]) -> list[Ceiling]:
        """The limits that its team's work must be within, which borrowers may share."""
        resources = {card.resource for card in cards}
        found = {
            (tree.name, node.name, resource): node.amounts[resource]
            for tree in self._forest.trees.values()
            for node in filter(tree.limits, booking.path_in(tree))
            for resource in tree.counted_at(node)
            if (resource in resources and (node.amounts[resource] or len(resources) == 1))
            or (booking.model and model_of(resource).lower() == booking.model)
        }
        self._limits |= found
        return list(found)

    def _ceilings_above(self, teams: Teams) -> list[Ceiling]:
        if teams not in self._above:
            trees = self._forest.trees
            path = {(tree, node.name) for tree, leaf in teams for node in trees[tree].path(leaf)}
            self._above[teams] = [ceiling for ceiling in self._limits if ceiling[:2] in path]
        return self._above[teams]


def _order(card: Card) -> tuple[str, list[str]]:
    return card.resource, sorted(card.models)
