"""Free room, node by node, and whether pods fit in it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, permutations
from typing import NamedTuple

from gpu_spawner.core.model.cluster import Node, Pod
from gpu_spawner.core.model.constraints import Placement
from gpu_spawner.core.model.resources import NOTHING, Resources, is_extended
from gpu_spawner.core.model.workload import PodSet

# Every order of up to four pod sets is tried, and fewer orders of more.
_POD_SETS_TRIED = 96
_ANY_NUMBER = 1 << 62


class Spot(NamedTuple):
    """Pods put on one node."""

    node: str
    requests: Resources  # of all of them together


def copies(requests: Resources, free: Mapping[str, int], used: Resources = NOTHING) -> int:
    """How many pods with these requests fit in `free`, once `used` is taken out of it."""
    most = _ANY_NUMBER
    for resource, amount in requests.items():
        if amount:
            available = free.get(resource, 0) - used.get(resource, 0)
            if available < amount:
                return 0
            most = min(most, available // amount)
    return most


class _Free:
    """What each node has free, indexed so that a search never visits an exhausted node."""

    def __init__(self, by_node: dict[str, dict[str, int]]) -> None:
        self.by_node = by_node
        self._stocked: dict[str, dict[str, None]] = {}

    def stocked(self, resource: str) -> dict[str, None]:
        if resource not in self._stocked:
            self._stocked[resource] = {
                name: None for name, free in self.by_node.items() if free.get(resource, 0) > 0
            }
        return self._stocked[resource]

    def add(self, node: str, amounts: Resources, sign: int) -> None:
        free = self.by_node[node]
        for resource, amount in amounts.items():
            free[resource] = free.get(resource, 0) + sign * amount
            if (stocked := self._stocked.get(resource)) is not None:
                if free[resource] > 0:
                    stocked[node] = None
                else:
                    stocked.pop(node, None)

    def copy(self) -> "_Free":
        return _Free({name: dict(free) for name, free in self.by_node.items()})


class Room:
    """Allocatable less the requests of bound, unfinished pods, and less what a pass has promised.

    Pods from outside the queue take no room from a pod that may preempt them.
    """

    def __init__(self, nodes: Iterable[Node], pods: Iterable[Pod] = ()) -> None:
        # Small nodes come first, so that a prediction leaves the large ones for large work.
        self.nodes = {node.name: node for node in sorted(nodes, key=lambda node: node.size)}
        by_node = {name: dict(node.allocatable) for name, node in self.nodes.items()}
        self._preemptible: dict[int, list[Pod]] = defaultdict(list)
        for pod in pods:
            free = by_node.get(pod.node)
            if free is None or pod.finished:
                continue
            for resource, amount in pod.requests.items():
                # The hottest line of a page's verdicts, where dict.get() is measurably slower.
                try:
                    free[resource] -= amount
                except KeyError:
                    free[resource] = -amount
            if pod.member is None:
                self._preemptible[pod.priority].append(pod)
        self._priorities = sorted(self._preemptible)
        # Keyed by how many of those priorities lie below the pod that is looking.
        self._views = {0: _Free(by_node)}
        self._accepts: dict[Placement, dict[str, bool]] = {}
        self._misfits: set[tuple[PodSet, ...]] = set()

    def free(self, pod_set: PodSet) -> Mapping[str, Mapping[str, int]]:
        """What is free for `pod_set` on each node, whether or not it may use the node."""
        return self._view(pod_set).by_node

    def usable(self, pod_set: PodSet, names: Iterable[str]) -> Iterator[str]:
        """Those of `names` whose taints, labels and zone let `pod_set` in."""
        accepts = self._accepts.setdefault(pod_set.placement, {})
        for name in names:
            if name not in accepts:
                accepts[name] = self.nodes[name].accepts(pod_set.placement)
            if accepts[name]:
                yield name

    def candidates(self, pod_set: PodSet) -> Iterator[str]:
        """The nodes that it may use and that have not run out of what it needs most."""
        view = self._view(pod_set)
        asked = pod_set.requests.positive()
        stocks = map(view.stocked, [name for name in asked if is_extended(name)] or asked)
        scarcest = min(stocks, key=len, default=self.nodes)
        return self.usable(pod_set, scarcest)

    def place(self, pod_sets: tuple[PodSet, ...]) -> list[Spot] | None:
        """Where all the pods fit at once. Nothing is taken."""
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
        self, pod_sets: Sequence[PodSet], roomy_first: bool = False
    ) -> tuple[list[Spot], list[tuple[PodSet, int]]]:
        """Where as many of the pods as possible go, and how many of each set are left over."""
        spots = []
        left_over = []
        used: dict[str, Resources] = {}
        for pod_set in pod_sets:
            free = self.free(pod_set)
            remaining = pod_set.count
            candidates = self.candidates(pod_set)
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

    def take(self, spots: Iterable[Spot]) -> None:
        self._change(spots, -1)

    def give_back(self, spots: Iterable[Spot]) -> None:
        self._misfits.clear()
        self._change(spots, +1)

    def _change(self, spots: Iterable[Spot], sign: int) -> None:
        for node, requests in spots:
            if node in self.nodes:
                for view in self._views.values():
                    view.add(node, requests, sign)

    def _view(self, pod_set: PodSet) -> _Free:
        level = bisect_left(self._priorities, pod_set.priority or 0) if pod_set.preempts else 0
        if level not in self._views:
            view = self._views[level] = self._views[0].copy()
            for priority in self._priorities[:level]:
                for pod in self._preemptible[priority]:
                    view.add(pod.node, pod.requests, +1)
        return self._views[level]
