"""Where each shape could run. The answers are remembered from one pass to the next."""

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

_REMEMBERED = 4096


class Feasibility:
    """Where a shape could run if all other work left. It holds until nodes or rules change."""

    def __init__(self, snapshot: Snapshot, nodes: Nodes, vacant: Vacant) -> None:
        self._snapshot, self._present, self._vacant = snapshot, nodes, vacant
        self._unused = Ledger(snapshot.forest)
        self.flavors = lru_cache(_REMEMBERED)(self._flavors)
        self.nodes = lru_cache(_REMEMBERED)(self._nodes)
        self.cards = lru_cache(_REMEMBERED)(self._cards)
        self.least_reservable = lru_cache(_REMEMBERED)(self._least_reservable)
        self.could_start = lru_cache(_REMEMBERED)(self._could_start)
        self.needs_present_room = lru_cache(_REMEMBERED)(self._needs_present_room)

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
        """The most GPUs that one node has."""
        return max((sum(cards.values()) for cards in self.reservable.cards.values()), default=0)

    @cached_property
    def reservable(self) -> Reservable:
        return Reservable(self._snapshot, self._present.cards)

    def _cards(self, shape: Shape) -> Mapping[Card, set[str]]:
        """Return the kinds of GPU that the shape could land on, each with its present nodes."""
        found: dict[Card, set[str]] = {}
        reservable, nodes = self.reservable, self._vacant.room.nodes
        for pods in shape.pod_sets:
            pools = [k for k, p in reservable.pools.items() if p.template.accepts(pods.placement)]
            for resource in self._snapshot.settings.gpus(pods.requests):
                for name in (*nodes.suited(pods.placement, (resource,)), *pools):
                    for card in reservable.cards.get(name, ()):
                        if card.resource == resource:
                            found.setdefault(card, set()).add(name)
        return {card: names.difference(reservable.pools) for card, names in found.items()}

    def _least_reservable(self, shape: Shape) -> float:
        """Return the fewest GPUs that a reservation draws on, of those that share the shape's."""
        reservable, cards = self.reservable, self.cards(shape)
        shared = (limit for limit in reservable.each_alone if not limit.cards.isdisjoint(cards))
        sizes = (limit.size(reservable.totals, attrgetter("amount")) for limit in shared)
        return min(sizes, default=math.inf)

    def _nodes(self, shape: Shape) -> frozenset[str]:
        """Return the nodes in service that could hold one of the shape's pods."""
        return self._vacant.able_nodes(shape.pod_sets)

    def _could_start(self, shape: Shape) -> bool:
        """Return whether the shape would start once enough other work had left."""
        return not shape.fault and any(
            not self._is_forbidden(one)
            and (self._may_run_unseen(one) or self._could_ever_run(one.pod_sets))
            for one in self.flavors(shape)
        )

    def _needs_present_room(self, shape: Shape) -> bool:
        """Return whether the shape can start only on the nodes that we see now."""
        return bool(shape.pod_sets) and not (self._snapshot.growable or self._may_run_unseen(shape))

    def _flavors(self, shape: Shape) -> Sequence[Shape]:
        """Return the shapes that it could start as: itself, unless it has a choice."""
        if not shape.flavors:
            return (shape,)
        known = [one for one in shape.flavors if self._could_ever_run(one.pod_sets)]
        # Work leaves the line at once for a claim whose room we cannot see, so that comes last.
        if any(not (one.is_unsure or self._is_forbidden(one)) for one in known):
            known = [one for one in known if not one.is_unsure]
        known = known or [one for one in shape.flavors if one.by_claim and one.is_unsure]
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
        """Return whether the shape could be admitted, though it fits no node that we see."""
        snapshot = self._snapshot
        if snapshot.may_grow_unseen or snapshot.capacity_unseen:
            return True
        asked = (resource for pods in shape.pod_sets for resource in pods.requests)
        return any(pods.room_unseen for pods in shape.pod_sets) or any(
            r in snapshot.dra_resources or r.startswith(CLASS_RESOURCE) for r in asked
        )

    def _could_ever_run(self, pod_sets: tuple[PodSet, ...]) -> bool:
        room, snapshot = self._vacant.room, self._snapshot
        if room.place(pod_sets) is not None:
            return True
        return bool(Growth.at_best(snapshot.growable, snapshot.settings).plan(room, pod_sets))


class _Answers(NamedTuple):
    """Which shapes fit one node, with certain amounts free."""

    tried: set[Shape]
    fitting: set[Shape]


class RoomFilter:
    """Finds the shapes that have no room now, many at a time.

    On a full cluster that is nearly all of them, in every pass. From one pass to the next most
    nodes have the same amounts free, so the answers for those amounts are remembered.
    """

    def __init__(self, feasible: Feasibility) -> None:
        self._feasible = feasible
        self._answers = lru_cache(_REMEMBERED)(lambda *_: _Answers(set(), set()))
        self._seen: set[Shape] = set()
        # Pods that find their scarcest resource on the same nodes: one of them, and their shapes.
        self._groups: dict[object, tuple[PodSet, set[Shape]]] = {}

    @property
    def is_full(self) -> bool:
        """Whether to make a new filter, since one keeps every shape that it has seen."""
        return len(self._seen) > _REMEMBERED

    def without_room(self, room: Room, shapes: Iterable[Shape]) -> set[Shape]:
        """Return the shapes that are of one pod, need a node that is there now, and fit none."""
        asked, found = set(shapes), set[Shape]()
        for shape in asked - self._seen:
            self._sort(shape)
        for pods, members in list(self._groups.values()):
            left, free = members & asked, room.free(pods)
            for name in room.stocked(pods, pods.scarcest) if left else ():
                tried, fitting = self._answers(name, *free[name], *free[name].values())
                for shape in left - tried:
                    is_able = name in self._feasible.nodes(shape)
                    if is_able and copies(shape.pod_sets[0].requests, free[name]):
                        fitting.add(shape)
                    tried.add(shape)
                if not (left := left - fitting):
                    break
            found |= left
        return found

    def _sort(self, shape: Shape) -> None:
        # Held to one kind of device, a pod may suit a node that it does not suit as written.
        pods = None if any(one.device_kind for one in shape.flavors) else shape.one_pod
        if pods and self._feasible.needs_present_room(shape):
            key = pods.scarcest, pods.priority, pods.preempts
            self._groups.setdefault(key, (pods, set()))[1].add(shape)
        self._seen.add(shape)
