"""Time limits: when room comes back, when users are warned, and what batch work may ask for."""

import math
from bisect import bisect_right

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Fault
from gpu_spawner.core.model.workload import END_OF_TIME, Workload
from gpu_spawner.core.quota.owner import is_from_a_hub
from gpu_spawner.core.scheduling.state.snapshot import Snapshot

# A pod's usual grace period. Work must reach its time limit this long before a window opens.
SHUTDOWN = 30
# From the end of a time limit until the next admission in that room.
HANDOVER = 2 * SHUTDOWN
# A gap closes as time passes, so an offer of a shorter time limit must outlast being read.
TIME_TO_DECIDE = 60
_MINUTES = (1, 2, *range(5, 60, 5), 60, 90, *range(120, 30 * 24 * 60 + 1, 60))
ROUND_LIMITS = tuple(60 * minutes for minutes in _MINUTES)
WARNING = 10 * 60


def end_of(start: float, time_limit: float | None) -> float:
    """Return when the room of work that starts at `start` is free again."""
    end = start + (time_limit or math.inf) + HANDOVER
    return end if end < END_OF_TIME else math.inf


def warning_before(limit: float, shortened: bool = False) -> float:
    """Return how long before the end of such a limit its user is warned."""
    return WARNING if shortened else min(WARNING, limit / 2)


def allowed_change(asked: int, limit: float, left: float) -> int:
    """Return how many of the seconds `asked` may be added. A cut leaves time for the warning."""
    return max(asked, min(0, math.ceil(warning_before(limit) - left)))


def longest_round_limit(gap: float) -> int:
    """Return the longest round time limit worth suggesting for a gap of so many seconds, or 0."""
    count = bisect_right(ROUND_LIMITS, gap - TIME_TO_DECIDE)
    return ROUND_LIMITS[count - 1] if count else 0


def is_batch(workload: Workload, settings: Settings) -> bool:
    """Return whether it is neither a gated pod, which has no items, nor a hub's server."""
    kinds = [item.kind for item in workload.request.items]
    return bool(kinds) and not (kinds == ["Pod"] and is_from_a_hub(workload, settings))


def with_default_limit(workload: Workload, snapshot: Snapshot) -> Workload:
    """Give waiting batch work the default time limit. Running work keeps what it started with."""
    default = snapshot.default_batch_limit
    if default and not workload.request.time_limit and _is_subject(workload, snapshot):
        return workload.with_request(time_limit=default, flexible=True)
    return workload


def too_long(workload: Workload, snapshot: Snapshot) -> Fault | None:
    """Return the fault of batch work that asks for more than the longest time limit.

    It is refused, since cutting its limit would stop it before its author expects.
    """
    longest = int(snapshot.settings.max_batch_time_limit)
    asked = int(workload.request.time_limit or 0)
    if not (0 < longest < asked and _is_subject(workload, snapshot)):
        return None
    return Fault(
        f"spec.schedulingSpec.dispatchDuration.limit: {asked} seconds is more than batch work may "
        f"run for. Use {longest} or less, or ask an admin to raise the setting maxBatchTimeLimit."
    )


def _is_subject(workload: Workload, snapshot: Snapshot) -> bool:
    applies = snapshot.limits_batch and workload.phase.in_line
    return applies and is_batch(workload, snapshot.settings)
