"""Where each shape could ever run. The answers hold until the nodes, pools or rules change."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import NamedTuple

from gpu_spawner.core.fit.nodes import Card, Nodes
from gpu_spawner.core.fit.room import Room, Vacant, copies
from gpu_spawner.core.model.dra import CLASS_RESOURCE
from gpu_spawner.core.model.resources import Resources, total
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.quota.ledger import Ledger
from gpu_spawner.core.scaling.growth import Growth
from gpu_spawner.core.scheduling.flavors.quota_by_model import names_a_model
from gpu_spawner.core.scheduling.reservations.limits import Reservable
from gpu_spawner.core.scheduling.state.shape import Shape
from gpu_spawner.core.scheduling.state.snapshot import Snapshot

# WAS Where each shape could ever run. The answers hold until the nodes, pools or rules change.
_SHAPES_REMEMBERED = 4096


class Prospects:
    def __init__(self, snapshot: Snapshot, nodes: Nodes, vacant: Vacant) -> None:
        self._snapshot, self._present, self._vacant = snapshot, nodes, vacant
        self._unused = Ledger(snapshot.forest)
        self.flavors = lru_cache(_SHAPES_REMEMBERED)(self._flavors)
        self.nodes = lru_cache(_SHAPES_REMEMBERED)(self._nodes)
        self.cards = lru_cache(_SHAPES_REMEMBERED)(self._cards)
        self.least_reservable = lru_cache(_SHAPES_REMEMBERED)(self._least_reservable)
        self.could_start = lru_cache(_SHAPES_REMEMBERED)(self._could_start)
        self.needs_present_room = lru_cache(_SHAPES_REMEMBERED)(self._needs_present_room)

    @cached_property
    def capacity(self) -> Resources:
        """What all the nodes have, with every pool at its maximum."""
        pools = (pool.template.allocatable * pool.maximum for pool in self._snapshot.growable)
        return total((*(node.allocatable for node in self._vacant.room.nodes.values()), *pools))

    @cached_property
    def pool_nodes(self) -> frozenset[str]:
        return frozenset(node.name for pool in self._snapshot.growable for node in pool.nodes)

    @cached_property
    def most_gpus(self) -> int:
        """That one node has."""
        return max((sum(cards.values()) for cards in self.reservable.cards.values()), default=0)

    @cached_property
    def reservable(self) -> Reservable:
        return Reservable(self._snapshot, self._present.cards)

    def _cards(self, shape: Shape) -> Mapping[Card, set[str]]:
        """The kinds of GPU that it could land on, each with its nodes. A pool's have none yet."""
        found: dict[Card, set[str]] = {}
        reservable, nodes = self.reservable, self._vacant.room.nodes
        for pods in shape.pod_sets:
            pools = [
                key for key, p in reservable.pools.items() if p.template.accepts(pods.placement)
            ]
            for resource in self._snapshot.settings.gpus(pods.requests):
                for name in (*nodes.suited(pods.placement, (resource,)), *pools):
                    for card in reservable.cards.get(name, ()):
                        if card.resource == resource:
                            found.setdefault(card, set()).add(name)
        return {card: names.difference(reservable.pools) for card, names in found.items()}

    def _least_reservable(self, shape: Shape) -> float:
        """The fewest GPUs that a reservation draws from, of those that could draw from its own."""
        reservable, cards = self.reservable, self.cards(shape)
        shared = (limit for limit in reservable.each_alone if not limit.cards.isdisjoint(cards))
        sizes = (limit.size(reservable.stock, attrgetter("amount")) for limit in shared)
        return min(sizes, default=math.inf)

    def _nodes(self, shape: Shape) -> frozenset[str]:
        """Those in service that could hold one of its pods."""
        return self._vacant.able_nodes(shape.pod_sets)

    def _could_start(self, shape: Shape) -> bool:
        """Whether it would, once enough other work had left."""
        return not shape.fault and any(
            not self._is_forbidden(one)
            and (self._may_run_unseen(one) or self._could_ever_run(one.pod_sets))
            for one in self.flavors(shape)
        )

    def _needs_present_room(self, shape: Shape) -> bool:
        """Whether it can start only on the nodes that we see now."""
        return bool(shape.pod_sets) and not (self._snapshot.growable or self._may_run_unseen(shape))

    def _flavors(self, shape: Shape) -> Sequence[Shape]:
        """The shapes that it could start as: itself, unless its team has a quota by model."""
        if not shape.flavors:
            return (shape,)
        known = [one for one in shape.flavors if self._could_ever_run(one.pod_sets)]
        if self._snapshot.may_grow_unseen and not any(map(names_a_model, shape.pod_sets)):
            # A pool that we cannot see may have a model that the team is allowed.
            known = [one for one in known if not self._is_forbidden(one)]
        if not (known or self._may_run_unseen(shape) or self._could_ever_run(shape.pod_sets)):
            # Its own obstacle says more than that of any one model.
            return (shape,)
        return known or shape.meant or shape.flavors

    def _is_forbidden(self, shape: Shape) -> bool:
        return any(self._unused.shortfalls(shape.leaves, shape.demand))

    def _may_run_unseen(self, shape: Shape) -> bool:
        """Whether it could be let through to the scheduler, though it fits no node that we see."""
        snapshot = self._snapshot
        return bool(snapshot.may_grow_unseen or snapshot.capacity_unseen) or any(
            pods.room_unseen
            or any(
                r in snapshot.dra_resources or r.startswith(CLASS_RESOURCE) for r in pods.requests
            )
            for pods in shape.pod_sets
        )

    def _could_ever_run(self, pod_sets: tuple[PodSet, ...]) -> bool:
        room, snapshot = self._vacant.room, self._snapshot
        if room.place(pod_sets) is not None:
            return True
        return bool(Growth.at_best(snapshot.growable, snapshot.settings).plan(room, pod_sets))


# WAS Sorts out, many at a time, the shapes that have no room.
# WAS On a full cluster that is nearly all of them, in every pass. From one pass to the next most nodes
# WAS have the same amounts free, so the answers for those amounts are remembered.
_REMEMBERED = 4096


class _Answers(NamedTuple):
    """For one node with certain amounts free."""

    tried: set[Shape]
    fitting: set[Shape]


class Sieve:
    def __init__(self, prospects: Prospects) -> None:
        self._prospects = prospects
        self._answers = lru_cache(_REMEMBERED)(lambda *_: _Answers(set(), set()))
        self._seen: set[Shape] = set()
        # Pods that find their scarcest resource on the same nodes: one of them, and their shapes.
        self._groups: dict[object, tuple[PodSet, set[Shape]]] = {}

    @property
    def is_worn(self) -> bool:
        """Whether to make a new one, since it keeps every shape that it has seen."""
        return len(self._seen) > _REMEMBERED

    def without_room(self, room: Room, shapes: Iterable[Shape]) -> set[Shape]:
        """Those that are of one pod, need a node that is there now, and fit none."""
        asked, found = set(shapes), set[Shape]()
        for shape in asked - self._seen:
            self._sort(shape)
        for pods, members in list(self._groups.values()):
            left, free = members & asked, room.free(pods)
            for name in room.stocked(pods, pods.scarcest) if left else ():
                tried, fitting = self._answers(name, *free[name], *free[name].values())
                for shape in left - tried:
                    is_able = name in self._prospects.nodes(shape)
                    if is_able and copies(shape.pod_sets[0].requests, free[name]):
                        fitting.add(shape)
                    tried.add(shape)
                if not (left := left - fitting):
                    break
            found |= left
        return found

    def _sort(self, shape: Shape) -> None:
        if (pods := shape.one_pod) and self._prospects.needs_present_room(shape):
            key = pods.scarcest, pods.priority, pods.preempts
            self._groups.setdefault(key, (pods, set()))[1].add(shape)
        self._seen.add(shape)
