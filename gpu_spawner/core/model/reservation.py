"""GPUs that are set aside for a team, or a node for maintenance, once or every week."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import count, takewhile
from typing import NamedTuple

WEEK = 7 * 86400
DEFAULT_GRACE = 15 * 60


class Window(NamedTuple):
    """One period of a reservation, in seconds since the epoch: with its start, without its end."""

    start: float
    end: float  # infinite for maintenance that lasts until it is cancelled

    def overlaps(self, other: "Window") -> bool:
        return self.start < other.end and other.start < self.end


@dataclass(frozen=True, slots=True)
class Reservation:
    name: str
    start: float  # of the first window
    length: float = math.inf
    team: str = ""
    gpus: int = 0
    model: str = ""  # any, if empty
    node: str = ""  # maintenance has this, and no team, count or model
    weekly: bool = False
    zone: tzinfo = UTC  # a weekly window opens at the same time on this zone's clocks
    stops: bool = False  # whether work that is in its way is stopped
    grace: float = DEFAULT_GRACE  # how far into a window unused GPUs stay reserved
    created: float = 0

    def windows(self, since: float, until: float = math.inf) -> Iterator[Window]:
        """Yield the windows that end after `since` and start before `until`, perhaps for ever."""
        # A change of the clocks moves a window by hours, so one week of slack is enough.
        passed = max(0, int((since - self.start - self.length) // WEEK) - 1) if self.weekly else 0
        starts = map(self._start_in, count(passed) if self.weekly else (0,))
        for start in takewhile(lambda at: at < until, starts):
            if start + self.length > since:
                yield Window(start, start + self.length)

    def window(self, now: float) -> Window | None:
        """Return the window that is open, or else the next. None once the last has closed."""
        return next(self.windows(now), None)

    def _start_in(self, week: int) -> float:
        """Return when the window opens, so many weeks after the first.

        As in iCalendar, a time that occurs twice is the first of the two, and one that the clocks
        skip is as much later as they jumped.
        """
        if not week:
            return self.start
        first = datetime.fromtimestamp(self.start, self.zone)
        return (first + timedelta(weeks=week)).timestamp()
