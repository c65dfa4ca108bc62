"""Moving a start estimate past the windows that leave no room for the work."""

import math
from collections.abc import Callable, Mapping

from gpu_spawner.core.fit.room import copies
from gpu_spawner.core.model.reservation import Window
from gpu_spawner.core.model.resources import model_of
from gpu_spawner.core.scheduling.shape import Shape
from gpu_spawner.core.scheduling.supply import Supply
from gpu_spawner.core.scheduling.timeline.bookings import SHUTDOWN, Booking
from gpu_spawner.core.scheduling.timeline.moment import Ceiling
from gpu_spawner.core.scheduling.timeline.timeline import Timeline

# Work that is too long for the gap between weekly windows would be put off for ever.
_MOST_WINDOWS = 16

Cost = Callable[[Booking], int]  # the most that a booking could take of one supply


def postponed(
    timeline: Timeline,
    shape: Shape,
    at: float,
    needs: Mapping[Supply, int],
    ceilings: Mapping[Supply, Ceiling],
) -> tuple[float, dict[Supply, int]]:
    """The first time from `at` on at which it is sure to start, and how much of each supply it
    then needs, for itself and for the bookings. Teams are taken to use their whole windows."""
    costs = {
        supply: _quota_lost(timeline, shape, ceilings[supply])
        if supply in ceilings
        else _slots_lost(timeline, shape)
        for supply in needs
    }
    for _ in range(_MOST_WINDOWS):
        if at == math.inf:
            break
        later, wanted = at, dict(needs)
        run = Window(at, at + (shape.length or math.inf) + 2 * SHUTDOWN)
        bookings = list(timeline.during(run))
        for booking in bookings:
            opens = max(at, booking.window.start)
            together = [one for one in bookings if one.window.overlaps(booking.window)]
            for supply, cost in costs.items():
                need = needs[supply]
                taken = sum(map(cost, together)) if cost(booking) else 0
                if taken and (enough := supply.reaches(need + taken)) > opens:
                    later = max(later, min(enough, booking.window.end))
                wanted[supply] = max(wanted[supply], need + taken)
        if later == at:
            return at, wanted
        at = later
    return math.inf, {}


def _slots_lost(timeline: Timeline, shape: Shape) -> Cost:
    (pods,), vacant = shape.pod_sets, timeline.state.vacant
    nodes, cards = vacant.able_nodes((pods,)), timeline.stock.usable_by(shape)

    def cost(booking: Booking) -> int:
        if node := booking.reservation.node:
            return copies(pods.requests, vacant.room.free(pods)[node]) if node in nodes else 0
        competes = any(booking.model in card.models for card in cards)
        return booking.gpus if competes and not _is_own(booking, shape) else 0

    return cost


def _quota_lost(timeline: Timeline, shape: Shape, ceiling: Ceiling) -> Cost:
    (tree, node, resource), snapshot = ceiling, timeline.state.snapshot
    counts = snapshot.settings.is_gpu(resource)

    def cost(booking: Booking) -> int:
        path = booking.path_in(snapshot.forest.trees[tree])
        counted = counts or (booking.model and model_of(resource).lower() == booking.model)
        shared = counted and any(one.name == node for one in path)
        return booking.gpus if shared and not _is_own(booking, shape) else 0

    return cost


def _is_own(booking: Booking, shape: Shape) -> bool:
    return booking.reservation.team in shape.reserved_as
