"""How much longer running work may run, without making anybody in line later."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from enum import StrEnum

from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, Changes, ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape
from gpu_spawner.core.scheduling.time_limits import is_batch
from gpu_spawner.core.scheduling.timeline.windows import Conflict, TrialRun

# What one request adds, if nothing is in the way.
STEP = 3600
# Each length that is tried costs a pass down the line, so there are only a few.
_SHORTER = (5 * 60, 15 * 60, 30 * 60)


class Bound(StrEnum):
    """Why less was added than was asked for."""

    LINE = "line"  # somebody who waits would start later
    TEAM_LIMIT = "team-limit"  # it would have more time left than its team's limit
    TOTAL_TIME = "total-time"  # it would run for longer than any server may
    BATCH_LIMIT = "batch-limit"  # it would run for longer than any batch work may
    RESERVED = "reserved"  # it would run into a reservation, or its node's maintenance
    QUOTA = "quota"  # its team uses more than a hard limit now allows
    BUDGET = "budget"  # a budget has no more hours left
    SHORTENED = "shortened"  # an admin has cut its time
    NO_END = "no-end"  # it has no time limit that is running


@dataclass(frozen=True, slots=True)
class Extension:
    added: int
    bound: Bound | None = None


def extension(line: Line, key: str, asked: int = STEP) -> Extension:
    """Return how many of the seconds `asked` this running workload may have, given a whole pass."""
    state, allocation = line.state, line.state.allocations.get(key)
    if not allocation or (end := allocation.workload.ends_at) is None:
        return Extension(0, Bound.NO_END)
    workload = allocation.workload
    if workload.admission.shortened:
        return Extension(0, Bound.SHORTENED)
    if state.ledger.is_over_a_limit(allocation.owner.leaves, allocation.charge):
        return Extension(0, Bound.QUOTA)
    settings, most, cap = state.snapshot.settings, asked, Bound.TEAM_LIMIT
    if is_batch(workload, settings):
        settings = replace(settings, max_total_time=0)
    if settings.max_batch_time_limit and is_batch(workload, settings):
        left = settings.max_batch_time_limit - (workload.request.time_limit or 0)
        most, cap = min(asked, math.floor(left)), Bound.BATCH_LIMIT
    elif limit := settings.time_limit_for(workload.submitter.labels.get(TEAM_LABEL, "")):
        most = min(asked, math.floor(line.now + limit - end))
        left = settings.max_total_time - (workload.request.time_limit or 0)
        if settings.max_total_time and left <= most:
            most, cap = math.floor(left), Bound.TOTAL_TIME
    if (paid := line.allocations.budgets.more_time(key)) < most:
        most, cap = math.floor(paid), Bound.BUDGET
    if most <= 0:
        return Extension(0, cap)
    if workload.admission.evict_at or _holds_up_work_with_no_estimate(line, allocation):
        return Extension(0, Bound.LINE)

    def is_reserved(seconds: int) -> bool:
        return bool(window_in_the_way(state, line.now, key, seconds))

    def too_long(seconds: int) -> bool:
        return is_reserved(seconds) or _is_later(extended(line, key, seconds), line)

    if not too_long(most):
        return Extension(most, cap if most < asked else None)
    shorter = [seconds for seconds in _SHORTER if seconds < most]
    fit = bisect_left(shorter, True, key=too_long)
    bound = Bound.RESERVED if is_reserved([*shorter, most][fit]) else Bound.LINE
    return Extension([0, *shorter][fit], bound)


def window_in_the_way(state: ClusterState, now: float, key: str, seconds: float) -> Conflict | None:
    """Return the first window that this running workload would meet with so much more time."""
    if not (state.snapshot.reservations and key in state.allocations):
        return None
    allocations = Allocations(state, now)
    allocation = allocations.by_key[key]
    allocations.free(allocation)
    shape, end = state.shape_of(allocation.workload), allocation.end_as_of(now)
    run = TrialRun(shape, now, end + seconds, allocation.spots)
    # Work that is in a window's way already must not stay in it for longer.
    return allocations.timeline.windows.conflict(run, since=end)


def extended(line: Line, key: str, seconds: int) -> Line:
    """Return the same pass, had this running workload been given so much more time."""
    workload = line.state.allocations[key].workload
    longer = workload.with_request(time_limit=(workload.request.time_limit or 0) + seconds)
    state = line.state.supposing(Changes(workloads={key: longer}))
    return Line(state, line.now, line.waiters).finish()


def _is_later(after: Line, before: Line) -> bool:
    starts = _latest_starts(after)
    return any(starts.get(key, math.inf) > at for key, at in _latest_starts(before).items())


def _latest_starts(line: Line) -> dict[str, float]:
    starts = {key: estimate.at for key, estimate in line.estimates.items()}
    return {one.key: line.now for one in line.admitted if not one.request.spare} | starts


def _holds_up_work_with_no_estimate(line: Line, allocation: Allocation) -> bool:
    """Return whether work with no estimate to compare lacks something that this one holds."""
    state, allocations = line.state, line.allocations
    in_line = {
        one.shape
        for one in line.held_up
        if not (one.workload.phase is Phase.AWAY or one.workload.key in line.estimates)
    }
    flavors = [flavor for shape in in_line for flavor in state.feasible.flavors(shape)]
    without_room = [one for one in flavors if allocations.room.place(one.pod_sets) is None]
    without_room += (
        state.shape_of(one)
        for one in state.at_scheduler
        if one.key not in line.estimates and allocations.by_key[one.key].roomless
    )
    nodes = {spot.node for spot in allocation.spots}
    return any(_lacks_quota_of(line, flavor, allocation) for flavor in flavors) or any(
        state.snapshot.capacity_unseen or nodes & state.feasible.nodes(shape)
        for shape in without_room
    )


def _lacks_quota_of(line: Line, shape: Shape, allocation: Allocation) -> bool:
    ledger = line.allocations.ledger
    charged_at = line.allocations.timeline.capacity.keys_of(allocation.owner.leaves)
    lacking = [
        short.resource
        for short in ledger.shortfalls(shape.leaves, shape.demand)
        if (short.tree, short.node) in charged_at
    ]
    if shape.namespace == allocation.workload.namespace:
        lacking += (short.resource for short in line.allocations.namespace_shortfalls(shape))
    return any(allocation.charge[resource] for resource in lacking)
