"""Whether work that starts now can keep clear of every window, and on which nodes."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpu_spawner.core.fit.fence import Fence
from gpu_spawner.core.fit.room import Room, Spot
from gpu_spawner.core.model.verdict import Reserved
from gpu_spawner.core.scheduling.shape import Shape
from gpu_spawner.core.scheduling.timeline.bookings import SHUTDOWN, Booking, longest_before
from gpu_spawner.core.scheduling.timeline.moment import Gpus
from gpu_spawner.core.scheduling.timeline.stock import use_by
from gpu_spawner.core.scheduling.timeline.timeline import Timeline


class Passage:
    """For one shape, if it ran until `end`: by default, for its whole time limit from now.

    The scheduler picks the node, so the pods are fenced off from each where they would do harm.
    """

    def __init__(self, timeline: Timeline, shape: Shape, end: float | None = None) -> None:
        self._timeline, self._shape = timeline, shape
        self.end = end or timeline.now + (shape.length or math.inf) + SHUTDOWN
        state = timeline.state
        nodes = state.vacant.room.nodes
        due = [b for b in timeline.maintenance_before(self.end) if b.reservation.node in nodes]
        due = [
            b
            for b in due
            if any(nodes[b.reservation.node].accepts(p.placement) for p in shape.pod_sets)
        ]
        self._down = {booking.reservation.node for booking in due}
        self._reserved: set[str] = set()
        for card, names in timeline.stock.usable_by(shape).items():
            amount = sum(pods.requests[card.resource] * pods.count for pods in shape.pod_sets)
            for node, alike in timeline.samples(names - self._down).items():
                if booking := self._harmed_by([Gpus(node, card, amount)]):
                    self._reserved |= alike
                    due.append(booking)
        self.bookings = due  # that close some node to it

    def through(self, room: Room) -> Shape | None:
        """The shape as it would start in this room, if it can."""
        if (way := self._fenced(self._reserved)) and self._is_safe(room.place(way.pod_sets)):
            return way
        # Several pods may be too many for what is spare of each model, and yet fit in all of it.
        spots = (way := self._fenced(set())) and room.place(way.pod_sets)
        if spots and self._is_safe(spots):
            return self._fenced(self._reserved - {spot.node for spot in spots})
        return None

    def to_new_nodes(self) -> Shape | None:
        """The shape as it would wait for a pool, if the pools can spare that much."""
        way = self._fenced(self._reserved)
        gpus = way and self._timeline.stock.homeless(way.pod_sets)
        return None if gpus and self._harmed_by(gpus) else way

    def obstacle(self, room: Room) -> Reserved:
        """For work that cannot get through: the first booking that stops it."""
        now, spots = self._timeline.now, room.place(self._shape.pod_sets) or ()
        stock = self._timeline.stock
        as_placed = self._harmed_by(stock.at(spots) or stock.homeless(self._shape.pod_sets))
        found = sorted(filter(None, (*self.bookings, as_placed)), key=lambda one: one.window)
        for booking in found[:-1]:
            just_after = math.nextafter(max(now, booking.window.start), math.inf)
            if not Passage(self._timeline, self._shape, just_after).through(room):
                break
        else:
            booking = found[-1]
        start, end = booking.window
        fits = longest_before(start, now)
        claim_by = booking.claim_by if booking.gpus and now < booking.claim_by < end else None
        return Reserved(booking.reservation, start if start > now else None, end, claim_by, fits)

    def _is_safe(self, spots: Sequence[Spot] | None) -> bool:
        return spots is not None and not self._harmed_by(self._timeline.stock.at(spots))

    def _harmed_by(self, gpus: Sequence[Gpus]) -> Booking | None:
        return self._timeline.harmed_by(use_by(self._shape, self.end, gpus))

    def _fenced(self, reserved: set[str]) -> Shape | None:
        shape, state = self._shape, self._timeline.state
        if not (self._down or reserved):
            return shape
        if not all(pods.pinnable for pods in shape.pod_sets):
            return None
        nodes = state.room.nodes
        fence = Fence(nodes.all_but(frozenset(self._down)), nodes.all_but(frozenset(reserved)))
        return replace(
            shape, pod_sets=fence.around(shape.pod_sets, state.snapshot.settings), fence=fence
        )
