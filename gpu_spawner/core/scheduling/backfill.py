"""How short a request must be to start now, ahead of longer work that waits."""

from bisect import bisect_left
from dataclasses import replace

from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.line import Line

# The gap before the work ahead closes as time passes, and an offer must outlast being read.
TIME_TO_DECIDE = 60

_MINUTES = (1, 2, *range(5, 60, 5), 60, 90, *range(120, 30 * 24 * 60 + 1, 60))
_ROUND_LENGTHS = tuple(60 * minutes for minutes in _MINUTES)


def longest_to_start_now(line: Line, newcomer: Workload) -> int | None:
    """The longest round time limit, below its own, with which it would start behind `line`."""

    def must_wait(seconds: int) -> bool:
        shorter = replace(newcomer, time_limit=seconds + TIME_TO_DECIDE)
        return line.judge(shorter).outcome is not Outcome.STARTS_NOW

    lengths = _ROUND_LENGTHS[: bisect_left(_ROUND_LENGTHS, newcomer.time_limit or 0)]
    # Most work that waits has no room at all, which one verdict shows.
    if not lengths or must_wait(lengths[0]):
        return None
    return lengths[bisect_left(lengths, True, key=must_wait) - 1]
