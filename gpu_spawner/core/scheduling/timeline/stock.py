"""The GPUs that stay free throughout one stretch of time, counted only as far as is needed."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_spawner.core.fit.nodes import Card
from gpu_spawner.core.fit.room import Spot
from gpu_spawner.core.model.resources import CPU, MEMORY, NOTHING, Resources
from gpu_spawner.core.scheduling.reservations.limits import Quota
from gpu_spawner.core.scheduling.timeline.capacity import ORDINARY_POD, Supply


class Free(NamedTuple):
    gpus: Counter[Card]
    equipped: Counter[Card]  # those of them that have their share of the node's CPU and memory


class Stock:
    """It leaves out the nodes that are `down`, and has those that pools could add if `pools`."""

    def __init__(
        self, supply: Supply, start: float, end: float, down: frozenset[str], pools: bool
    ) -> None:
        self._supply, self._start, self._end = supply, start, end
        self._reservable = supply.state.reservable
        self._left_out = down if pools else down.union(self._reservable.pools)
        self._free = Free(Counter(), Counter())
        self._counted: dict[tuple[str, Card], tuple[int, int]] = {}
        self._uncounted: dict[Card, Iterator[str]] = {}
        self._changes_seen = len(supply.changed)

    def count(self, cards: Iterable[Card], enough: int) -> Free:
        """The count of each of these cards is exact, or else at least `enough`."""
        for node in self._supply.changed[self._changes_seen :]:
            for card in self._reservable.cards.get(node, ()):
                if (node, card) in self._counted:
                    self._count(node, card)
        self._changes_seen = len(self._supply.changed)
        for card in cards:
            if card not in self._uncounted:
                self._uncounted[card] = iter(self._reservable.nodes[card])
            while self._free.equipped[card] < enough and (node := next(self._uncounted[card], "")):
                self._count(node, card)
        return self._free

    def lost_to(self, spots: Sequence[Spot], start: float, end: float) -> Free:
        """By how much the counts would fall, if pods had these spots for that time."""
        lost, by_node = Free(Counter(), Counter()), dict[str, Resources]()
        for node, requests in spots:
            by_node[node] = by_node.get(node, NOTHING) + requests
        for node, requests in by_node.items():
            if (cards := self._reservable.cards.get(node)) and self._has(node):
                before = self._least(node, self._start, self._end)
                during = self._least(node, max(start, self._start), min(end, self._end))
                after = {r: min(n, during.get(r, 0) - requests[r]) for r, n in before.items()}
                for card in cards:
                    was, now = self._measure(node, card, before), self._measure(node, card, after)
                    lost.gpus[card] += was[0] - now[0]
                    lost.equipped[card] += was[1] - now[1]
        return lost

    def quota_spare(self, quota: Quota, start: float = 0, end: float = math.inf) -> int:
        since, until = max(start, self._start), min(end, self._end)
        return self._supply.quota_spare((quota.tree, quota.node), quota.resource, since, until)

    def _count(self, node: str, card: Card) -> None:
        was, now = self._counted.get((node, card), (0, 0)), (0, 0)
        if self._has(node) and self._supply.may_have(
            node, ORDINARY_POD, card.resource, 1, self._start
        ):
            now = self._measure(node, card, self._least(node, self._start, self._end))
        self._counted[node, card] = now
        if now != was:
            self._free.gpus[card] += now[0] - was[0]
            self._free.equipped[card] += now[1] - was[1]

    def _has(self, node: str) -> bool:
        found = self._supply.room.nodes.get(node)
        return node not in self._left_out and not (found and any(t.passes for t in found.taints))

    def _least(self, node: str, start: float, end: float) -> Mapping[str, int]:
        if node in self._reservable.pools:
            return self._supply.node(node).least(self._supply.whole(node), start, end)
        return self._supply.free(node, ORDINARY_POD, start, end)

    def _measure(self, node: str, card: Card, free: Mapping[str, int]) -> tuple[int, int]:
        """A GPU's share is an equal part of what the node has for queued work."""
        if (gpus := free.get(card.resource, 0)) <= 0:
            return 0, 0
        whole, equipped = self._supply.whole(node), gpus
        for resource in (CPU, MEMORY):
            if (amount := whole.get(resource, 0)) > 0:
                shares = free.get(resource, 0) * max(gpus, whole.get(card.resource, 0)) // amount
                equipped = min(equipped, max(0, shares))
        return gpus, equipped
