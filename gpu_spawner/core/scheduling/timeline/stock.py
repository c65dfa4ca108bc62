"""The GPUs that reservations could have, and work in the terms that a `Moment` counts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpu_spawner.core.fit.cards import Card, card_on
from gpu_spawner.core.fit.room import Spot
from gpu_spawner.core.model.resources import NOTHING
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.scheduling.holding import Holding
from gpu_spawner.core.scheduling.shape import Shape, reserved_as
from gpu_spawner.core.scheduling.state import ClusterState
from gpu_spawner.core.scheduling.timeline.bookings import SHUTDOWN, gone_by
from gpu_spawner.core.scheduling.timeline.moment import NEW_NODE, Gpus, Use


class Stock:
    def __init__(self, state: ClusterState, now: float) -> None:
        self._state, self._now, self._settings = state, now, state.snapshot.settings
        self._models = frozenset(one.model.lower() for one in state.snapshot.reservations)
        self.cards = state.room.nodes.cards(self._models)
        self._usable: dict[Shape, dict[Card, set[str]]] = {}
        self.gpus = [*self._present(), *self._to_come()]

    def _present(self) -> Iterator[Gpus]:
        """Pods from outside the queue have no time limit, so their GPUs are left out."""
        state, queued = self._state, Counter[tuple[str, str]]()
        for holding in state.holdings.values():
            for node, card, amount in self.at(holding.spots):
                queued[node, card.resource] += amount
        free = state.room.free(PodSet(NOTHING, priority=0))
        for (name, resource), card in self.cards.items():
            in_service = not any(taint.passes for taint in state.room.nodes[name].taints)
            if in_service:
                yield Gpus(name, card, free[name].get(resource, 0) + queued[name, resource])

    def _to_come(self) -> Iterator[Gpus]:
        now, patience = self._now, self._settings.machine_timeout
        for pool in self._state.snapshot.growable:
            nodes = pool.headroom(now) + pool.arriving(now, patience)
            for resource, amount in self._settings.gpus(pool.template.allocatable).items():
                yield Gpus(NEW_NODE, card_on(pool.template, resource, self._models), nodes * amount)

    def at(self, spots: Iterable[Spot]) -> list[Gpus]:
        return [
            Gpus(node, card, amount)
            for node, requests in spots
            for resource, amount in requests.items()
            if (card := self.cards.get((node, resource)))
        ]

    def homeless(self, pod_sets: Iterable[PodSet]) -> list[Gpus]:
        """For pods that have no room yet: the first kind of card that they could be given."""
        state, found = self._state, []
        for pods in pod_sets:
            nodes = [pool.template for pool in state.snapshot.growable]
            spots = state.vacant.room.place((replace(pods, count=1),)) or ()
            nodes += (state.vacant.room.nodes[spot.node] for spot in spots)
            for resource, amount in self._settings.gpus(pods.requests).items():
                able = (n for n in nodes if n.allocatable[resource] >= amount)
                if node := next((n for n in able if n.accepts(pods.placement)), None):
                    card = card_on(node, resource, self._models)
                    found.append(Gpus(NEW_NODE, card, amount * pods.count))
        return found

    def usable_by(self, shape: Shape) -> dict[Card, set[str]]:
        """The nodes that its GPU pods could land on."""
        if shape not in self._usable:
            usable = self._usable[shape] = {}
            for pods in shape.pod_sets:
                for resource in self._settings.gpus(pods.requests):
                    for name in self._state.vacant.room.nodes.suited(pods.placement, (resource,)):
                        if card := self.cards.get((name, resource)):
                            usable.setdefault(card, set()).add(name)
        return self._usable[shape]

    def held_by(self, holding: Holding) -> Use:
        end = self._now + SHUTDOWN if holding.leaving else gone_by(holding.workload, self._now)
        names = reserved_as(holding.workload, holding.teams, self._state.snapshot)
        gpus = [*self.at(holding.spots), *self.homeless(holding.homeless)]
        return Use(end, holding.teams, names, holding.charge, gpus)


def use_by(shape: Shape, end: float, gpus: Sequence[Gpus]) -> Use:
    return Use(end, shape.teams, shape.reserved_as, shape.demand, gpus)
