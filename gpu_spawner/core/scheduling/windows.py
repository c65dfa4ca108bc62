"""A verdict, once reservations and maintenance have had their say."""

import math
from collections.abc import Iterable
from dataclasses import replace

from gpu_spawner.core.model.constraints import Selector
from gpu_spawner.core.model.verdict import STARTS_NOW, NeedsNodes, Outcome, Reserved, Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.allocations import Allocations
from gpu_spawner.core.scheduling.shape import Shape
from gpu_spawner.core.scheduling.timeline.bookings import SHUTDOWN, TIME_TO_DECIDE, next_edge
from gpu_spawner.core.scheduling.timeline.passage import Passage

_NOT_BY_ROOM = (Outcome.WAITS_FOR_QUOTA, *(outcome for outcome in Outcome if outcome.refused))


def around_windows(
    allocations: Allocations, shape: Shape, verdict: Verdict
) -> tuple[Shape, Verdict]:
    """The shape as it would start, fenced off from what is reserved, and the verdict on that."""
    timeline = allocations.timeline
    unread = verdict.outcome is Outcome.UNKNOWN and not verdict.admits
    if not timeline or unread or verdict.outcome in _NOT_BY_ROOM:
        return shape, verdict
    key = shape, verdict
    if key not in allocations.passages:
        allocations.passages[key] = _around(allocations, Passage(timeline, shape), shape, verdict)
    return allocations.passages[key]


def _around(
    allocations: Allocations, passage: Passage, shape: Shape, verdict: Verdict
) -> tuple[Shape, Verdict]:
    room = allocations.room
    if verdict.outcome is Outcome.WAITS_FOR_CAPACITY:
        obstacle = even_when_empty(allocations, shape)
        return shape, Verdict(verdict.outcome, obstacle) if obstacle else verdict
    if verdict.outcome is Outcome.STARTS_NOW and (way := passage.through(room)):
        return way, STARTS_NOW
    way = passage.to_new_nodes()
    if way is shape and verdict.outcome is not Outcome.STARTS_NOW:
        return shape, verdict
    # Only a pool that we can see will do. Another may never grow, and a fence outlasts its window.
    plan = (
        way
        and not allocations.snapshot.pools_outage
        and allocations.growth.plan(room, way.pod_sets)
    )
    if way and plan and plan.pools:
        return way, Verdict(Outcome.NEEDS_SCALE_UP, NeedsNodes(plan.names, plan.autoscaled))
    if way and any(pods.room_unseen for pods in shape.pod_sets) and passage.through(room):
        return way, verdict
    return shape, Verdict(Outcome.WAITS_FOR_CAPACITY, passage.obstacle(room))


def even_when_empty(allocations: Allocations, shape: Shape) -> Reserved | None:
    """A booking that would stop it even if all other work had ended."""
    timeline, vacant = allocations.timeline, allocations.vacant.room
    if not timeline or vacant.place(shape.pod_sets) is None:
        return None
    passage = Passage(timeline.empty, shape)
    if not passage.bookings or passage.through(vacant):
        return None
    # There is no room now, so a shorter time limit would not be enough.
    return replace(passage.obstacle(vacant), fits=0)


def is_clear(allocations: Allocations, shape: Shape) -> bool:
    """Whether it could be left at the scheduler, to take whichever GPU comes free."""
    return not (allocations.timeline and Passage(allocations.timeline, shape).bookings)


def may_stay_at_scheduler(allocations: Allocations, workload: Workload, shape: Shape) -> bool:
    """Its time limit has not begun, so the longer it waits there the more windows it meets."""
    if not allocations.timeline:
        return True
    allocations.free(holding := allocations.holdings[workload.key])
    clear = is_clear(allocations, shape)
    allocations.restore(holding)
    return clear


def clear_of_maintenance(allocations: Allocations, workload: Workload) -> Selector | None:
    """For a pod that does not queue: the nodes to hold it to, if any of those has room for it."""
    if not allocations.timeline:
        return None
    way = Passage(allocations.timeline, allocations.state.shape_of(workload)).through(
        allocations.room
    )
    return way.fence.all_pods if way and way.fence else None


def next_change(allocations: Allocations, verdicts: Iterable[Verdict]) -> float:
    """When time alone next changes one of these: at a window's edge, or as an offer lapses."""
    if not (timeline := allocations.timeline):
        return math.inf
    obstacles = (one.obstacle for one in verdicts if isinstance(one.obstacle, Reserved))
    lapses = (
        o.start - o.fits - SHUTDOWN - TIME_TO_DECIDE + 1 for o in obstacles if o.start and o.fits
    )
    return min([next_edge(allocations.snapshot.reservations, timeline.now), *lapses])
