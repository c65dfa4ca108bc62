"""How much of something is sure to be free at each time from now on."""

import math
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import NamedTuple

from gpu_spawner.core.scheduling.shape import Shape

_READ_AHEAD = 16


class Claim(NamedTuple):
    """Work that may be running until `end`, on nodes that are not known yet."""

    shape: Shape
    end: float


class Supply:
    """Slots for one shape of pod, or what is left under one quota ceiling.

    `cost` is the most that other work could take of it. `returns` is what the present holders
    give back and when, soonest first. Only as much of that is read as a question needs.
    """

    def __init__(
        self, cost: Callable[[Shape], int], now: int, returns: Iterator[tuple[float, int]]
    ) -> None:
        self.cost = cache(cost)
        self._now, self._unread = now, returns
        self._returns: list[tuple[float, int]] = []
        self._read_until = -math.inf  # every return before this time is in `_returns`
        self._taken_off = 0

    def take_off(self, claims: Sequence[Claim]) -> None:
        """`claims` only ever grows, and each is taken off once."""
        for shape, end in claims[self._taken_off :]:
            if cost := self.cost(shape):
                self._now -= cost
                if end < math.inf:
                    insort(self._returns, (end, cost))
        self._taken_off = len(claims)

    def reaches(self, need: int) -> float:
        """When there is this much: 0 if there is now, and infinity if that is never sure."""
        while True:
            have, at = self._now, 0.0
            for end, amount in self._returns:
                if have >= need:
                    break
                have, at = have + amount, end
            at = at if have >= need else math.inf
            if at <= self._read_until or not at:
                return at
            self._read_on()

    def at(self, moment: float) -> int:
        while self._read_until <= moment < math.inf:
            self._read_on()
        return self._now + sum(amount for end, amount in self._returns if end <= moment)

    def _read_on(self) -> None:
        more = list(islice(self._unread, _READ_AHEAD + len(self._returns)))
        self._read_until = more[-1][0] if more else math.inf
        self._returns = sorted([*self._returns, *(one for one in more if one[1])])
