"""The warning that a server is about to be stopped: as idle, at its time limit, or to make way."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from gpu_spawner.core.messages import budgets, running
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.endings import Cause
from gpu_spawner.core.scheduling.time_limits import warning_before
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.options.teams import team_of
from gpu_spawner.hub.server import idle
from gpu_spawner.hub.server_record import ServerRecord

# A warning that is withdrawn and given again within this time is not sent again.
_SAME_WITHIN = 10 * 60


class StopWarning(Struct, frozen=True):
    cause: Literal["idle", "time-limit", "reclaim", "reserved", "maintenance", "over-budget"]
    at: float
    message: str


def ends_at(record: ServerRecord, admitted: Workload | None) -> float | None:
    """The queue's own record is what is enforced, and its end may have been moved or lifted."""
    if admitted and not admitted.request.time_limit:
        return None
    return (admitted.ends_at if admitted else None) or record.ends_at or None


def first(
    spawner: SpawnerBase, admitted: Workload, settings: Settings, now: float, budget: str = ""
) -> tuple[StopWarning, str] | None:
    """Return the warning of the stop that would come first, and the id of its notification.

    `budget` names the one that has put the server on notice, or else that gave it its time limit.
    """
    found = _warnings(spawner, admitted, settings, now, budget)
    if not (soonest := min(found, key=lambda pair: pair[0].at, default=None)):
        return None
    (warning, mark), record = soonest, spawner.record
    if warning.cause != "time-limit":
        # A warning with an earlier mark is no repeat: its user would be counting on too much time.
        if 0 <= mark - (last := record.warned.get(warning.cause, 0)) < _SAME_WITHIN:
            mark = last
        spawner.advance(record.with_warning(warning.cause, mark))
    return warning, f"{warning.cause}:{record.run_id}:{mark:.3f}"


def _warnings(
    spawner: SpawnerBase, admitted: Workload, settings: Settings, now: float, budget: str
) -> Iterator[tuple[StopWarning, float]]:
    """Each comes with its mark: a time that tells it from an earlier warning of the same cause."""
    if (watch := spawner.record.idle_watch).warned_at:
        message = running.idle_warning(
            idle.timeout(spawner), idle.may_keep(spawner), watch.for_cost
        )
        yield StopWarning("idle", watch.stops_at, message), watch.warned_at
    if (at := admitted.admission.evict_at) and admitted.admission.evict_for == Cause.RESERVED:
        yield StopWarning("reserved", at, running.RESERVED_WARNING), at
    elif at and admitted.admission.evict_for == Cause.MAINTENANCE:
        yield StopWarning("maintenance", at, running.MAINTENANCE_WARNING), at
    elif at and admitted.admission.evict_for == Cause.OVER_BUDGET:
        yield StopWarning("over-budget", at, budgets.warning(budget)), at
    elif at:
        yield StopWarning("reclaim", at, running.RECLAIM_WARNING), at
    if admitted.request.time_limit and (at := ends_at(spawner.record, admitted)):
        limit = min(admitted.request.time_limit, settings.time_limit_for(team_of(admitted)) or at)
        if now >= at - warning_before(limit, admitted.admission.shortened):
            message = budgets.warning(budget) if budget else running.LIMIT_WARNING
            yield StopWarning("time-limit", at, message), at
