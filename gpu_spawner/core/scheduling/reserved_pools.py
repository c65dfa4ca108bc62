"""What reservations ask of the pools that we resize: nodes ahead of a window, kept throughout."""

import math
from collections import Counter
from dataclasses import replace

from gpu_spawner.core.model.pool import Pool
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.scheduling.in_the_way import lacking, occupants, window_to_clear
from gpu_spawner.core.scheduling.reservable import Limit, Reservable
from gpu_spawner.core.scheduling.reservation_check import open_at
from gpu_spawner.core.scheduling.state import ClusterState


class ReservedPools:
    """Nodes are asked for as long before a window as a machine may take to come."""

    def __init__(self, state: ClusterState, now: float) -> None:
        self.wanted: Counter[str] = Counter()  # more nodes, by pool
        self.kept: set[str] = set()  # nodes
        self.due = math.inf  # when time alone changes either
        self._state, self._now = state, now
        self._lead = state.snapshot.settings.machine_timeout
        self._pools = sorted(state.snapshot.growable, key=lambda p: (p.template.size, p.key))
        for reservation in state.snapshot.reservations if self._pools else ():
            if reservation.team:
                self._prepare(reservation)

    def _prepare(self, reservation: Reservation) -> None:
        now = self._now
        for window in reservation.windows(now):
            if window.start - self._lead > now:
                self.due = min(self.due, window.start - self._lead)
                return
            self.due = min(self.due, window.end)
            snapshot, at = self._state.snapshot, max(now, window.start)
            reservable = Reservable(snapshot)
            self.kept.update(one.node for one in reservable.of(reservation.model))
            if window == window_to_clear(reservation, now):
                for limit in reservable.limits(reservation, open_at(snapshot.reservations, at)):
                    if not limit.quota:
                        self._fill(limit, reservable, at)

    def _fill(self, limit: Limit, reservable: Reservable, at: float) -> None:
        nodes = self._state.snapshot.nodes
        up = {node.name for node in nodes if node.leaving or node.in_service() is node}
        stock = [one for one in limit.stock if one.node in up]
        present = replace(limit, stock=stock, size=sum(one.count for one in stock))
        short = lacking(present, occupants(self._state, at), reservable)
        each = {pool.key: _gpus_of(pool, limit.model, reservable) for pool in self._pools}
        for pool in self._pools:
            coming = pool.arriving(self._now, self._lead) + self.wanted[pool.key]
            short -= coming * each[pool.key]
        for pool in self._pools:
            if short > 0 and pool.ours and each[pool.key]:
                room = pool.headroom(self._now) - self.wanted[pool.key]
                count = min(room, math.ceil(short / each[pool.key]))
                self.wanted[pool.key] += count
                short -= count * each[pool.key]


def _gpus_of(pool: Pool, model: str, reservable: Reservable) -> int:
    return sum(one.count for one in reservable.on(pool.template) if one.suits(model))
