"""The windows of all reservations, laid out in time."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from gpu_spawner.core.model.reservation import WEEK, Reservation, Window
from gpu_spawner.core.scheduling.time_limits import HANDOVER, SHUTDOWN

# A run is counted until the next admission in its room, but a window needs only its pods to have
# gone. So the calendar has each window open this much later.
LEEWAY = HANDOVER - SHUTDOWN
# Work only ends as time goes on, so a weekly window that is safe twice is safe ever after.
_REPEATS = 2 * WEEK


class Occurrence(NamedTuple):
    """One window of a reservation."""

    reservation: Reservation
    window: Window

    @property
    def grace_ends(self) -> float:
        """When the GPUs that the team has not asked for go back to everyone."""
        return min(self.window.start + self.reservation.grace, self.window.end)


@dataclass(frozen=True, slots=True, eq=False)
class Period:
    """A time throughout which the same teams' windows are open."""

    start: float
    end: float
    occurrences: tuple[Occurrence, ...]
    gpus: int  # that they reserve in all
    teams: frozenset[str]


class Calendar:
    """The windows of these reservations, laid out a week at a time as they are asked about."""

    def __init__(self, reservations: Sequence[Reservation]) -> None:
        self.for_teams = [one for one in reservations if one.team]
        self.by_node: dict[str, list[Reservation]] = {}
        for one in reservations:
            if one.node:
                self.by_node.setdefault(one.node, []).append(one)
        self._firsts = sorted({(one.start, min(one.length, WEEK)) for one in reservations})
        self._week = lru_cache(128)(self._lay_out)
        self._edges = lru_cache(4)(self._edges_in)
        self._peak = lru_cache(128)(self._peak_in)
        self._all = reservations

    def periods(self, since: float, until: float) -> Iterator[Period]:
        """Yield the periods that overlap this time, in order, without weeks that add nothing."""
        reached = min(until, since + _REPEATS)
        yield from self._periods(since, reached)
        for start, length in self._firsts[bisect_right(self._firsts, (since + WEEK, 0)) :]:
            if start >= until:
                return
            if start + length > reached:
                since, reached = max(reached, start), min(until, start + length)
                yield from self._periods(since, reached)

    def peak(self, since: float, until: float) -> int:
        """Return an upper bound on the GPUs that any period in this time reserves."""
        return self._peak(since // WEEK, until if until == math.inf else until // WEEK)

    def _peak_in(self, first_week: float, last_week: float) -> int:
        until = (last_week + 1) * WEEK
        spans = (self.periods(week * WEEK, until) for week in (first_week, first_week + 1))
        return max((period.gpus for span in spans for period in span), default=0)

    def open_at(self, moment: float) -> list[Occurrence]:
        """Return the teams' windows that are open at this moment."""
        near = self._periods(moment, moment + LEEWAY + 1)
        found = dict.fromkeys(one for period in near for one in period.occurrences)
        return [one for one in found if one.window.start <= moment < one.window.end]

    def maintenance(self, node: str, since: float, until: float) -> Occurrence | None:
        """Return the first maintenance window that a run on this node would meet."""
        found = (
            Occurrence(one, window)
            for one in self.by_node.get(node, ())
            if (window := one.window(since)) and window.start + LEEWAY < until
        )
        return min(found, key=attrgetter("window"), default=None)

    def next_edge(self, now: float) -> float:
        """Return when a window next opens or closes, or a grace period ends."""
        edges = self._edges(int(now // WEEK))
        return edges[at] if (at := bisect_right(edges, now)) < len(edges) else math.inf

    def _edges_in(self, week: int) -> list[float]:
        """Return the edges of this week's windows, and of each reservation's next one after it."""
        since, until = week * WEEK, (week + 1) * WEEK
        edges: list[float] = []
        for one in self._all:
            for window in one.windows(since):
                edges += *window, Occurrence(one, window).grace_ends
                if window.start >= until:
                    break
        return sorted(edges)

    def _periods(self, since: float, until: float) -> Iterator[Period]:
        for week in range(int(since // WEEK), int(until // WEEK) + 1) if self.for_teams else ():
            periods = self._week(week)
            for at in range(bisect_right(periods, since, key=attrgetter("end")), len(periods)):
                if periods[at].start >= until:
                    return
                yield periods[at]

    def _lay_out(self, week: int) -> list[Period]:
        since, until = week * WEEK, (week + 1) * WEEK
        opening: dict[float, list[Occurrence]] = {}
        edges: set[float] = set()
        for one in self.for_teams:
            for window in one.windows(since, until):
                opens = max(since, min(window.start + LEEWAY, (window.start + window.end) / 2))
                opening.setdefault(opens, []).append(Occurrence(one, window))
                edges |= {min(opens, until), min(window.end, until)}
        periods: list[Period] = []
        present: list[Occurrence] = []
        for start, end in pairwise(sorted(edges)):
            present = [one for one in (*present, *opening.get(start, ())) if one.window.end > start]
            if present:
                gpus = sum(one.reservation.gpus for one in present)
                teams = frozenset(one.reservation.team for one in present)
                periods.append(Period(start, end, tuple(present), gpus, teams))
        return periods
