"""When the dispatcher next goes through everything, as opposed to what has just changed."""

import math

_LONGEST_LULL = 0.2
_OVERDUE = 1
_REST = 4  # as a multiple of the time that the last one took
_LONGEST_REST = 5


class Pace:
    """A full pass holds up the next decision, so it waits for a lull, and takes a small share of
    the time. On a small cluster that is a matter of milliseconds."""

    def __init__(self) -> None:
        self._first_change = self._last_change = 0.0
        self._timer = math.inf
        self._ended = self._cost = 0.0

    @property
    def due(self) -> float:
        lull = self._last_change + min(_LONGEST_LULL, 2 * self._cost)
        wanted = min(lull, self._first_change + _OVERDUE, self._timer)
        return max(wanted, self._ended + min(_LONGEST_REST, _REST * self._cost))

    def changed(self, now: float) -> None:
        self._first_change, self._last_change = min(self._first_change, now), now

    def wake_at(self, moment: float) -> None:
        """Something falls due then, even if the cluster does not change."""
        self._timer = min(self._timer, moment)

    def passed(self, began: float, ended: float) -> None:
        self._first_change = self._last_change = self._timer = math.inf
        self._ended, self._cost = ended, ended - began
