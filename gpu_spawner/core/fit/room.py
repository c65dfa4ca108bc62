"""Free room, node by node: whether pods fit in it, whether they ever could, and if not, why."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache, reduce
from itertools import chain, islice, permutations
from typing import NamedTuple, Self

from gpu_spawner.core.fit.nodes import SHAPES_REMEMBERED, Nodes
from gpu_spawner.core.fit.placement import Cost, Ranking
from gpu_spawner.core.model.cluster import Node, Pod
from gpu_spawner.core.model.constraints import Placement
from gpu_spawner.core.model.dra import CARD_PARTS, ROOM_ONLY, UNMATCHED, cards_on
from gpu_spawner.core.model.gpus import model_on
from gpu_spawner.core.model.resources import NOTHING, Resources, is_extended
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import (
    Missing,
    NoSuchGpu,
    NotTogether,
    Obstacle,
    RoomShortfall,
    SharedGpu,
    TooManyPods,
    Unselected,
    Untolerated,
    VolumeElsewhere,
)
from gpu_spawner.core.model.workload import PodSet

# Whether pod sets fit can depend on the order in which they are placed. This budget covers every
# order of up to four sets, and fewer orders of more.
_POD_SETS_TRIED = 96
_ANY_NUMBER = 1 << 62
_NO_PREEMPTION = -math.inf
# For a room that is only asked whether pods fit, and not where.
_UNSTEERED = Settings(placement="scheduler")


class Spot(NamedTuple):
    """Pods put on one node."""

    node: str
    requests: Resources  # of all of them together


def copies(requests: Resources, free: Mapping[str, int], used: Resources = NOTHING) -> int:
    """Return how many pods with these requests fit in `free`, once `used` is taken out of it."""
    most = _ANY_NUMBER
    for resource, amount in requests.items():
        if amount:
            available = free.get(resource, 0) - used.get(resource, 0)
            if available < amount:
                return 0
            if available < most * amount:
                most = available // amount
    return most


class _Free:
    """What each node has free, indexed so that a search never visits an exhausted node.

    A node's amounts are replaced and never edited, so a copy shares those that it leaves alone.
    """

    def __init__(self, nodes: Nodes, by_node: dict[str, dict[str, int]]) -> None:
        self.by_node = by_node
        self._nodes = nodes
        self._stocked: dict[str, list[str]] = {}
        self._rankings: dict[str, Ranking] = {}

    def stocked(self, resource: str) -> list[str]:
        """Return the nodes that have any of this resource free, smallest first."""
        if resource not in self._stocked:
            names = [name for name, free in self.by_node.items() if free.get(resource, 0) > 0]
            self._stocked[resource] = names
        return self._stocked[resource]

    def ranking(self, gpu: str) -> Ranking:
        if gpu not in self._rankings:
            free = {name: amounts.get(gpu, 0) for name, amounts in self.by_node.items()}
            self._rankings[gpu] = Ranking(self._nodes.types(gpu), free)
        return self._rankings[gpu]

    def add(self, node: str, amounts: Resources, sign: int) -> None:
        free = self.by_node[node] = dict(self.by_node[node])
        for resource, amount in amounts.items():
            before = free.get(resource, 0)
            after = free[resource] = before + sign * amount
            if resource in self._rankings:
                self._rankings[resource].move(node, before, after)
            if resource in self._stocked and (before > 0) != (after > 0):
                stocked, order = self._stocked[resource], self._nodes.order.__getitem__
                if after > 0:
                    insort(stocked, node, key=order)
                else:
                    del stocked[bisect_left(stocked, order(node), key=order)]

    def copy(self) -> "_Free":
        other = _Free(self._nodes, self.by_node.copy())
        other._stocked = {name: nodes.copy() for name, nodes in list(self._stocked.items())}
        other._rankings = {name: one.copy() for name, one in list(self._rankings.items())}
        return other


class Room:
    """Allocatable less the requests of bound, unfinished pods, and less what a pass has taken.

    Pods from outside the queue take no room from a pod that may preempt them.
    """

    def __init__(
        self, nodes: Iterable[Node], pods: Iterable[Pod] = (), settings: Settings = _UNSTEERED
    ) -> None:
        self.nodes = Nodes(nodes, settings)
        by_node = {name: dict(node.allocatable) for name, node in self.nodes.items()}
        self._preemptible: dict[int, dict[str, Pod]] = {}  # by priority, then by key
        for pod in pods:
            free = by_node.get(pod.node)
            if free is None or pod.finished:
                continue
            for resource, amount in (pod.room if pod.overlaps else pod.requests).items():
                # This runs for every resource of every pod, and dict.get() is measurably slower.
                try:
                    free[resource] -= amount
                except KeyError:
                    free[resource] = -amount
            if pod.member is None:
                self._preemptible.setdefault(pod.priority, {})[pod.key] = pod
        # Each view treats the unmanaged pods up to some priority as gone, and is keyed by that.
        self._views: dict[float, _Free] = {_NO_PREEMPTION: _Free(self.nodes, by_node)}
        self._misfits: set[tuple[PodSet, ...]] = set()

    def copy(self) -> Self:
        """Return a room that can be taken from without changing this one."""
        other = copy(self)
        other._views = {level: view.copy() for level, view in list(self._views.items())}
        other._misfits = set()
        return other

    def with_pods(self, gone: Sequence[Pod], come: Sequence[Pod]) -> Self:
        """Return the room once pods have gone and come. A changed pod is in both lists."""
        other = self.copy()
        touched = {pod.priority for pod in (*gone, *come) if pod.member is None}
        other._preemptible = self._preemptible | {
            priority: dict(self._preemptible.get(priority, ())) for priority in touched
        }
        for sign, pods in ((+1, gone), (-1, come)):
            for pod in pods:
                if pod.node in self.nodes and not pod.finished:
                    other._count(pod, sign)
        return other

    def _count(self, pod: Pod, sign: int) -> None:
        for level, view in self._views.items():
            if pod.member or pod.priority > level:
                view.add(pod.node, pod.room, sign)
        if pod.member is None and sign > 0:
            del self._preemptible[pod.priority][pod.key]
        elif pod.member is None:
            self._preemptible[pod.priority][pod.key] = pod

    def free(self, pod_set: PodSet) -> Mapping[str, Mapping[str, int]]:
        """Return what is free for `pod_set` on each node, whether or not it may use the node."""
        return self._view(pod_set).by_node

    def stocked(self, pod_set: PodSet, resource: str) -> Sequence[str]:
        """Return the nodes that have any of this resource free for `pod_set`."""
        return self._view(pod_set).stocked(resource)

    def candidates(self, pod_set: PodSet, first: Sequence[str] = ()) -> Iterator[str]:
        """Yield the nodes that these pods may use and that have what they need most, best first."""
        if node := pod_set.placement.attached_to:
            return self.nodes.accepting(pod_set.placement, filter(self.nodes.get, [node]))
        if first:
            named = self.nodes.accepting(pod_set.placement, filter(self.nodes.get, first))
            return chain(named, self.candidates(pod_set))
        view = self._view(pod_set)
        asked = pod_set.requests.positive()
        devices = [resource for resource in asked if is_extended(resource)]
        if gpu := next(filter(self.nodes.packs, devices), None):
            return self.nodes.accepting(
                pod_set.placement, view.ranking(gpu).cheapest_first(asked[gpu])
            )
        stocks = [view.stocked(resource) for resource in devices or asked]
        scarcest = min(stocks, key=len) if stocks else list(self.nodes)
        return self.nodes.accepting(pod_set.placement, scarcest)

    def index_for(self, pod_set: PodSet) -> None:
        """Make the indexes that a search for these pods reads, so that copies inherit them."""
        self.stocked(pod_set, pod_set.scarcest)
        if self.nodes.packs(pod_set.scarcest):
            self._view(pod_set).ranking(pod_set.scarcest)

    def place(self, pod_sets: tuple[PodSet, ...]) -> list[Spot] | None:
        """Return where all the pods fit at once, or None. Nothing is taken."""
        if pod_sets in self._misfits:
            return None
        largest_first = sorted(pod_sets, key=lambda pod_set: pod_set.requests.size(), reverse=True)
        orders = 1 + _POD_SETS_TRIED // max(1, len(pod_sets))
        for order in islice(permutations(largest_first), orders):
            for roomy_first in (False, True) if len(order) > 1 else (False,):
                spots, left_over = self.fill(order, roomy_first)
                if not left_over:
                    return spots
        self._misfits.add(pod_sets)
        return None

    def fill(
        self, pod_sets: Sequence[PodSet], roomy_first: bool = False, first: Sequence[str] = ()
    ) -> tuple[list[Spot], list[tuple[PodSet, int]]]:
        """Return where as many of the pods as possible go, and how many of each set are left over.

        The nodes in `first` are tried before the others.
        """
        spots = []
        left_over = []
        used: dict[str, Resources] = {}
        for pod_set in pod_sets:
            free = self.free(pod_set)
            remaining = pod_set.count
            candidates = self.candidates(pod_set, first)
            for name in reversed(list(candidates)) if roomy_first else candidates:
                taken = used.get(name, NOTHING)
                if count := min(remaining, copies(pod_set.requests, free[name], taken)):
                    spots.append(Spot(name, pod_set.requests * count))
                    used[name] = taken + spots[-1].requests
                    remaining -= count
                    if not remaining:
                        break
            if remaining:
                left_over.append((pod_set, remaining))
        return spots, left_over

    def preference(self, spots: Iterable[Spot]) -> list[Cost]:
        """Return a sort key for placements that are not yet taken. The lowest spares the most.

        One on several nodes is judged by the costliest of them first.
        """
        view = self._views[_NO_PREEMPTION]
        costs = (
            view.ranking(gpu).cost(name, view.by_node[name][gpu], count)
            for name, requests in spots
            for gpu, count in self.nodes.settings.gpus(requests).items()
        )
        return sorted(costs, reverse=True)

    def take(self, spots: Iterable[Spot]) -> None:
        self._change(spots, -1)

    def give_back(self, spots: Iterable[Spot]) -> None:
        self._misfits = set()
        self._change(spots, +1)

    def _change(self, spots: Iterable[Spot], sign: int) -> None:
        for node, requests in spots:
            if node in self.nodes:
                for view in self._views.values():
                    view.add(node, requests, sign)

    def _view(self, pod_set: PodSet) -> _Free:
        if not self._preemptible:
            return self._views[_NO_PREEMPTION]
        priority = (pod_set.priority or 0) if pod_set.preempts else _NO_PREEMPTION
        lower = [other for other in self._preemptible if other < priority]
        level = max(lower, default=_NO_PREEMPTION)
        if level not in self._views:
            view = self._views[_NO_PREEMPTION].copy()
            for other in lower:
                for pod in self._preemptible[other].values():
                    view.add(pod.node, pod.room, +1)
            self._views[level] = view
        return self._views[level]


class Vacant:
    """The nodes at their best: what could ever run on them, once other work has left.

    Its answers hold until a node, or a pod that stays as long as its node does, changes.
    """

    def __init__(self, nodes: Sequence[Node], pods: Sequence[Pod]) -> None:
        self._nodes, self._pods = nodes, pods
        self.able_nodes = lru_cache(SHAPES_REMEMBERED)(self._able_nodes)

    @cached_property
    def residents(self) -> list[Pod]:
        return [pod for pod in self._pods if pod.resident]

    @cached_property
    def room(self) -> Room:
        """The room with every node back in service, and nothing on it but DaemonSets."""
        counted = (node.in_service().allocatable for node in self._nodes if not node.uncounted)
        any_uncounted = any(node.uncounted for node in self._nodes)
        largest = reduce(Resources.at_least, counted, NOTHING) if any_uncounted else NOTHING
        return Room((node.at_best(largest) for node in self._nodes), self.residents)

    def needs_repair(self, pod_sets: tuple[PodSet, ...]) -> bool:
        """Return whether these pods fit only once a node that is out of service has come back."""
        return self._impaired and self._as_they_are.place(pod_sets) is None

    @cached_property
    def _impaired(self) -> bool:
        return any(self.room.nodes[node.name] is not node for node in self._nodes)

    @cached_property
    def _as_they_are(self) -> Room:
        return Room(self._nodes) if self._impaired else self.room

    def _able_nodes(self, pod_sets: tuple[PodSet, ...]) -> frozenset[str]:
        """Return the nodes in service that could hold one of these pods."""
        able = set()
        for pods in pod_sets:
            free, candidates = self.room.free(pods), self.room.candidates(pods)
            usable = self._as_they_are.nodes.accepting(pods.placement, candidates)
            able |= {name for name in usable if copies(pods.requests, free[name])}
        return frozenset(able)


def find_obstacle(room: Room, pod_sets: tuple[PodSet, ...]) -> Obstacle:
    """Return the reason most worth telling, for pods that `room.place` found no place for."""
    for pod_set in pod_sets:
        one = replace(pod_set, count=1)
        if room.place((one,)) is None:
            return _obstacle_for_one(room, one)
    _, left_over = room.fill(pod_sets)
    pods = sum(pod_set.count for pod_set in pod_sets)
    return TooManyPods(pods, pods - sum(count for _, count in left_over))


def _obstacle_for_one(room: Room, pod: PodSet) -> Obstacle:
    devices = tuple(filter(is_extended, pod.requests))
    names, free = room.nodes.suited(pod.placement, devices), room.free(pod)
    if (not names or pod.placement.volumes) and (obstacle := _lasting_obstacle(room, pod, devices)):
        return obstacle
    # Each resource is judged on the nodes that have enough of the scarcer ones.
    for resource in pod.requests.scarcest_first():
        asked, amounts = pod.requests[resource], [free[name].get(resource, 0) for name in names]
        if (most := max(amounts)) < asked:
            break
        names = [name for name, amount in zip(names, amounts, strict=True) if amount >= asked]
    best = next(name for name in names if free[name].get(resource, 0) == most)
    if resource.startswith(ROOM_ONLY) and devices:
        most = 0 if resource == CARD_PARTS else most
        resource, asked = devices[0], pod.requests[devices[0]]
    return RoomShortfall(resource, asked, max(0, most), best)


def _lasting_obstacle(room: Room, pod: PodSet, devices: tuple[str, ...]) -> Obstacle | None:
    """Return an obstacle that freeing room would not remove, if there is one."""
    placement, free = pod.placement, room.free(pod)
    for resource in devices:
        if not any(node.allocatable[resource] for node in room.nodes.values()):
            return Missing(resource)
    nodes = [node for node in room.nodes.values() if all(node.allocatable[d] for d in devices)]
    if not nodes:
        return NotTogether(tuple(sorted(devices))) if devices else Missing("nodes")
    required = (one for selector in placement.selectors for term in selector.terms for one in term)
    if unmatched := next((one for one in required if one.key == UNMATCHED), None):
        return Unselected(claim=unmatched.values[0])
    for resource, need in placement.needs:
        cards = [card for node in nodes for card in cards_on(node.labels, resource).values()]
        if not any(need.met_on(card, resource) for card in cards):
            models = {model_on(card, resource) for card in cards}
            return NoSuchGpu(need, tuple(sorted(models, key=lambda one: (-one.memory, one))))
    selected = [node for node in nodes if placement.selects(node.name, node.labels)]
    if not selected:
        return Unselected(mixed=next((n.name for n in nodes if _has_some_needed(n, placement)), ""))
    tolerated = [node for node in selected if not placement.untolerated(node.taints)]
    shared = [placement.overshared(node.labels) for node in tolerated]
    if shared and all(shared):
        return SharedGpu(shared[0])
    tolerated = [node for node, device in zip(tolerated, shared, strict=True) if not device]
    reachable = room.nodes.suited(placement, devices)
    # A volume is the obstacle if no node can mount it, or if a node that cannot has the room.
    for node in tolerated:
        volume = placement.unreachable(node.name, node.labels)
        if volume and (not reachable or copies(pod.requests, free[node.name])):
            return VolumeElsewhere(volume.claim, volume.place)
    for node in selected:
        if not tolerated and (taint := placement.untolerated(node.taints)):
            return Untolerated(taint, node.name)
    return None


def _has_some_needed(node: Node, placement: Placement) -> bool:
    """Return whether the node would do, if the pod could be kept off some of its GPUs."""
    return replace(placement, needs=()).selects(node.name, node.labels) and all(
        any(need.met_on(card, resource) for card in cards_on(node.labels, resource).values())
        for resource, need in placement.needs
    )
