"""What will be free over time, node by node and quota by quota.

What is free now is in the pass's room and ledgers. `Capacity` adds what running work gives back
when it ends, and takes off what is promised to work in line. A node gets a `Profile` only when a
pass changes its future, so a pass pays only for the nodes that it uses. `FreeGpus` sums the nodes,
for reservations.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from operator import itemgetter
from typing import NamedTuple, Self

from gpu_spawner.core.fit.nodes import Card
from gpu_spawner.core.fit.room import Room, Spot
from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.resources import CPU, MEMORY, NOTHING, Resources
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.quota.ledger import Ledger, NamespaceLedger
from gpu_spawner.core.scheduling.reservations.limits import Quota
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape, namespace_demand

Returns = Sequence[tuple[float, Mapping[str, int]]]  # when something comes back, and how much
# A tree and one of its nodes. For a namespace's ResourceQuotas, nothing and the namespace.
QuotaKey = tuple[str, str]
_ORDINARY_POD = PodSet(NOTHING, priority=0)


class Profile:
    """How much more than now is free on one node or quota, as a step function of time."""

    __slots__ = "_columns", "_times"

    def __init__(self, returns: Returns = ()) -> None:
        times = self._times = [-math.inf]
        columns = self._columns = dict[str, list[int]]()
        for at, amounts in sorted(returns, key=itemgetter(0)):
            if at == math.inf:
                break
            if at > times[-1]:
                times.append(at)
                for column in columns.values():
                    column.append(column[-1])
            for name, amount in amounts.items():
                if name not in columns:
                    columns[name] = [0] * len(times)
                columns[name][-1] += amount

    def copy(self) -> "Profile":
        other = Profile()
        other._times = self._times.copy()
        other._columns = {name: column.copy() for name, column in self._columns.items()}
        return other

    def add(self, amounts: Mapping[str, int], sign: int, since: float, until: float) -> None:
        if since >= until:
            return
        first = self._step_at(since)
        stop = self._step_at(until) if until < math.inf else len(self._times)
        for name, amount in amounts.items():
            column = self._columns.setdefault(name, [0] * len(self._times))
            change = sign * amount
            column[first:stop] = [value + change for value in column[first:stop]]

    def least(self, free: Mapping[str, int], since: float, until: float) -> Mapping[str, int]:
        """Return the least of each resource that is free in this time, where `free` is free now."""
        if not self._columns:
            return free
        first, stop = bisect_right(self._times, since) - 1, bisect_left(self._times, until)
        stop, least = max(stop, first + 1), dict(free)
        for name, column in self._columns.items():
            least[name] = least.get(name, 0) + min(column[first:stop])
        return least

    def earliest(self, lacking: Mapping[str, int], since: float, length: float) -> float:
        """Return the first time from which at least so much more than now is free, for so long."""
        times = self._times
        while True:
            first, stop = bisect_right(times, since) - 1, bisect_left(times, since + length)
            clear = first
            for name, amount in lacking.items():
                if (column := self._columns.get(name)) is None:
                    if amount > 0:
                        return math.inf
                elif min(column[first:stop]) < amount:
                    last = stop - 1
                    while column[last] >= amount:
                        last -= 1
                    clear = max(clear, last + 1)
            if clear == first:
                return since
            if clear == len(times):
                return math.inf
            since = times[clear]

    def next_step(self, after: float) -> float:
        at = bisect_right(self._times, after)
        return self._times[at] if at < len(self._times) else math.inf

    def _step_at(self, moment: float) -> int:
        at = bisect_left(self._times, moment)
        if at == len(self._times) or self._times[at] != moment:
            self._times.insert(at, moment)
            for column in self._columns.values():
                column.insert(at, column[at - 1])
        return at


def _with_returns(free: Mapping[str, int], returns: Returns, by: float) -> Mapping[str, int]:
    """Do as `Profile.least`, for a node with no profile, where things only come back."""
    found = dict(free)
    for at, amounts in returns:
        for name, amount in amounts.items() if at <= by else ():
            found[name] = found.get(name, 0) + amount
    return found


def _returned_by(lacking: Mapping[str, int], returns: Returns) -> float:
    """Do as `Profile.earliest`, for a node with no profile, where things only come back."""
    latest, in_order = -math.inf, sorted(returns, key=itemgetter(0))
    for name, amount in lacking.items():
        for at, amounts in in_order if amount > 0 else ():
            if (amount := amount - amounts.get(name, 0)) <= 0:
                latest = max(latest, at)
                break
        if amount > 0:
            return math.inf
    return latest


class _Charge(NamedTuple):
    leaves: Teams
    amounts: Resources
    namespace: str
    namespace_amounts: Resources


class Capacity:
    """The future of every node and quota, as one pass has changed it so far."""

    def __init__(
        self, state: ClusterState, now: float, room: Room, ledger: Ledger, spaces: NamespaceLedger
    ) -> None:
        self.state, self.now, self.room = state, now, room
        self.ledger, self._namespaces = ledger, spaces
        self.ends = state.ends  # each time that room comes back and its node, in order
        self.changed: list[str] = []  # a node for each change, for those who keep sums
        self.taken = 0  # GPUs, in all of those changes
        self.promised: set[str] = set()  # the nodes that have room set aside for work in line
        self.has_slots = False  # whether any of that is from a later time
        self._nodes: dict[str, Profile] = {}
        self._quotas: dict[QuotaKey, tuple[Profile, int]] = {}  # with how much of the log it has
        self._log: list[tuple[_Charge, int, float, float]] = []  # a quota reads it when asked
        self._wholes: dict[str, Mapping[str, int]] = {}
        self._keys: dict[Teams, frozenset[QuotaKey]] = {}

    def fork(self) -> Self:
        """Return a copy in which more can be promised. Room and ledgers must no longer change."""
        other = copy(self)
        other.changed, other.promised, other._log = [], set(self.promised), self._log.copy()
        other._nodes = {name: profile.copy() for name, profile in self._nodes.items()}
        other._quotas = {key: (profile.copy(), n) for key, (profile, n) in self._quotas.items()}
        return other

    def hold(self, allocation: Allocation, sign: int = +1) -> None:
        """Note what has just been taken from the room and the ledger, or given back if negative."""
        end = allocation.end_as_of(self.now)
        self.note(allocation.spots, allocation.charge)
        if end < math.inf:
            self._add(allocation.spots, self._charge_of(allocation), sign, end, math.inf)
        if sign > 0:
            self._ending(allocation.spots, end)

    def promise(self, shape: Shape, spots: Sequence[Spot], start: float, end: float) -> None:
        charge = _Charge(shape.leaves, shape.demand, shape.namespace, shape.namespace_demand)
        self.note(spots, shape.demand)
        self._add(spots, charge, -1, start, end)
        self._ending(spots, end)
        self.has_slots = True
        self.promised.update(spot.node for spot in spots)

    def keep(self, spots: Sequence[Spot]) -> None:
        """Note room that has just been taken for work that is still in line."""
        self.note(spots, NOTHING)
        self.promised.update(spot.node for spot in spots)

    def take_from_pools(self, spots: Sequence[Spot], end: float) -> None:
        self.note(spots, NOTHING)
        for key, requests in spots:
            self.node(key).add(requests, -1, -math.inf, end)

    def note(self, spots: Sequence[Spot], charge: Resources) -> None:
        """Record a change for `FreeGpus` and `Windows`, which keep sums across nodes."""
        if self.state.snapshot.reserving_teams:
            self.changed += (spot.node for spot in spots)
            self.taken += max(self.state.snapshot.settings.gpu_count(charge), self.gpus_on(spots))

    def gpus_on(self, spots: Sequence[Spot]) -> int:
        """Return all the GPUs of these nodes, which is the most that pods there could strand."""
        cards, pools = self.state.reservable.cards, self.state.reservable.pools
        count = self.state.snapshot.settings.gpu_count
        return sum(
            count(requests) if node in pools else sum(cards.get(node, {}).values())
            for node, requests in spots
        )

    def node(self, name: str) -> Profile:
        if (profile := self._nodes.get(name)) is None:
            profile = self._nodes[name] = Profile(self._returns(name))
        return profile

    def free(self, node: str, pods: PodSet, since: float, until: float) -> Mapping[str, int]:
        """Return the least that is free on the node for such pods, in this time."""
        free = self.room.free(pods)[node]
        if node in self._nodes:
            return self._nodes[node].least(free, since, until)
        return _with_returns(free, self._returns(node), since)

    def fits_from(self, node: str, pods: PodSet, since: float, length: float) -> float:
        """Return the first time from which one such pod fits on the node, for so long."""
        free = self.room.free(pods)[node]
        lacking = {name: n - free.get(name, 0) for name, n in pods.requests.items() if n}
        if node in self._nodes:
            return self._nodes[node].earliest(lacking, since, length)
        return max(since, _returned_by(lacking, self._returns(node)))

    def next_step(self, node: str, after: float) -> float:
        """Return when what is free on the node next changes."""
        if node in self._nodes:
            return self._nodes[node].next_step(after)
        return min((at for at, _ in self._returns(node) if at > after), default=math.inf)

    def _returns(self, node: str) -> Returns:
        return [(one.end_as_of(self.now), held) for one, held in self.state.on_node.get(node, ())]

    def whole(self, node: str) -> Mapping[str, int]:
        """Return all that a node has for queued work, or that a pool could still add."""
        if node not in self._wholes:
            self._wholes[node] = self._whole(node)
        return self._wholes[node]

    def _whole(self, node: str) -> Mapping[str, int]:
        if pool := self.state.reservable.pools.get(node):
            patience = self.state.snapshot.settings.machine_timeout
            to_come = pool.headroom(self.now) + pool.arriving(self.now, patience)
            return pool.template.allocatable * to_come
        return _with_returns(
            self.state.room.free(_ORDINARY_POD)[node], self._returns(node), math.inf
        )

    def may_have(self, node: str, pods: PodSet, resource: str, amount: int, by: float) -> bool:
        """Return False if so much of the resource is surely not free on the node by then."""
        if node in self._nodes or (free := self.room.free(pods).get(node)) is None:
            return True
        amount -= free.get(resource, 0)
        for one, held in self.state.on_node.get(node, ()):
            amount -= held.get(resource, 0) if one.end <= by else 0
        return amount <= 0

    def quota_spare(self, key: QuotaKey, resource: str, since: float, until: float) -> int:
        now = self.ledger.spare(self.ledger.forest.trees[key[0]].nodes[key[1]], resource)
        return self._quota(key).least({resource: now}, since, until)[resource]

    def quota_allows_from(self, shape: Shape, since: float, length: float) -> float:
        """Return the first time from which all of the shape's quotas have enough, for so long."""
        lacks = [(self._quota(key), lacking) for key, lacking in self.quotas_of(shape)]
        while since < math.inf:
            starts = (profile.earliest(lacking, since, length) for profile, lacking in lacks)
            latest = max(starts, default=since)
            if latest == since:
                break
            since = latest
        return since

    def quotas_of(self, shape: Shape) -> Iterator[tuple[QuotaKey, Mapping[str, int]]]:
        """Yield each quota that could ever stop the shape, and how much more it needs there."""
        most, unseen = self.state.feasible.capacity, self.state.snapshot.may_grow_unseen
        for tree, node in self.ledger.nodes(shape.leaves):
            lacking = {
                resource: asked - self.ledger.spare(node, resource)
                for resource, asked in (shape.demand.items() if tree.limits(node) else ())
                if asked and tree.counts(node, resource)
                # A quota that has as much as the nodes stops nothing that has found room.
                if unseen or not 0 < most[resource] <= node.amounts[resource]
            }
            if lacking:
                yield (tree.name, node.name), lacking
        if lacking := self._namespaces.lacking(shape.namespace, shape.namespace_demand):
            yield ("", shape.namespace), lacking

    def keys_of(self, leaves: Teams) -> frozenset[QuotaKey]:
        """Return the quota nodes that these leaves are charged to."""
        if leaves not in self._keys:
            self._keys[leaves] = frozenset((t.name, n.name) for t, n in self.ledger.nodes(leaves))
        return self._keys[leaves]

    def _quota(self, key: QuotaKey) -> Profile:
        if key not in self._quotas:
            ending = (one for one in self.state.allocations.values() if one.end < math.inf)
            returns = [
                (one.end_as_of(self.now), amounts)
                for one in ending
                if not key[0] or key in self.keys_of(one.owner.leaves)
                if (amounts := self._charged_at(key, self._charge_of(one)))
            ]
            self._quotas[key] = Profile(returns), 0
        profile, applied = self._quotas[key]
        for charge, sign, since, until in self._log[applied:]:
            if amounts := self._charged_at(key, charge):
                profile.add(amounts, sign, since, until)
        self._quotas[key] = profile, len(self._log)
        return profile

    def _charged_at(self, key: QuotaKey, charge: _Charge) -> Mapping[str, int]:
        tree, name = key
        if not tree:
            return charge.namespace_amounts if charge.namespace == name else NOTHING
        if key not in self.keys_of(charge.leaves):
            return NOTHING
        counted = self.ledger.forest.trees[tree].resources
        return {resource: n for resource, n in charge.amounts.items() if resource in counted}

    def _charge_of(self, allocation: Allocation) -> _Charge:
        workload = allocation.workload
        limited = workload.namespace in self.state.snapshot.limited_namespaces
        counted = namespace_demand(workload).at_least(allocation.charge) if limited else NOTHING
        return _Charge(allocation.owner.leaves, allocation.charge, workload.namespace, counted)

    def _add(
        self, spots: Sequence[Spot], charge: _Charge, sign: int, since: float, until: float
    ) -> None:
        self._log.append((charge, sign, since, until))
        for node, requests in spots:
            self.node(node).add(requests, sign, since, until)

    def _ending(self, spots: Sequence[Spot], end: float) -> None:
        if end < math.inf:
            self.ends = self.ends.copy()
            for spot in spots:
                insort(self.ends, (end, spot.node))


class Free(NamedTuple):
    gpus: Counter[Card]
    equipped: Counter[Card]  # those of them that have their share of the node's CPU and memory


class FreeGpus:
    """The GPUs that stay free from `start` to `end`, counted only as far as is needed.

    It leaves out the nodes that are `down`, and has those that pools could add if `pools`.
    """

    def __init__(
        self, capacity: Capacity, start: float, end: float, down: frozenset[str], pools: bool
    ) -> None:
        self._capacity, self._start, self._end = capacity, start, end
        self._reservable = capacity.state.reservable
        self._left_out = down if pools else down.union(self._reservable.pools)
        self._free = Free(Counter(), Counter())
        self._counted: dict[tuple[str, Card], tuple[int, int]] = {}
        self._uncounted: dict[Card, Iterator[str]] = {}
        self._changes_seen = len(capacity.changed)

    def count(self, cards: Iterable[Card], enough: int) -> Free:
        """Return counts in which each of these cards is exact, or else at least `enough`."""
        for node in self._capacity.changed[self._changes_seen :]:
            for card in self._reservable.cards.get(node, ()):
                if (node, card) in self._counted:
                    self._count(node, card)
        self._changes_seen = len(self._capacity.changed)
        for card in cards:
            if card not in self._uncounted:
                self._uncounted[card] = iter(self._reservable.nodes[card])
            while self._free.equipped[card] < enough and (node := next(self._uncounted[card], "")):
                self._count(node, card)
        return self._free

    def lost_to(self, spots: Sequence[Spot], start: float, end: float) -> Free:
        """Return by how much the counts would fall, if pods had these spots for that time."""
        lost, by_node = Free(Counter(), Counter()), dict[str, Resources]()
        for node, requests in spots:
            by_node[node] = by_node.get(node, NOTHING) + requests
        for node, requests in by_node.items():
            if (cards := self._reservable.cards.get(node)) and self._has(node):
                before = self._least(node, self._start, self._end)
                during = self._least(node, max(start, self._start), min(end, self._end))
                after = {r: min(n, during.get(r, 0) - requests[r]) for r, n in before.items()}
                for card in cards:
                    was, now = self._measure(node, card, before), self._measure(node, card, after)
                    lost.gpus[card] += was[0] - now[0]
                    lost.equipped[card] += was[1] - now[1]
        return lost

    def quota_spare(self, quota: Quota, start: float = 0, end: float = math.inf) -> int:
        since, until = max(start, self._start), min(end, self._end)
        return self._capacity.quota_spare((quota.tree, quota.node), quota.resource, since, until)

    def _count(self, node: str, card: Card) -> None:
        was, now = self._counted.get((node, card), (0, 0)), (0, 0)
        may_have = self._capacity.may_have
        if self._has(node) and may_have(node, _ORDINARY_POD, card.resource, 1, self._start):
            now = self._measure(node, card, self._least(node, self._start, self._end))
        self._counted[node, card] = now
        if now != was:
            self._free.gpus[card] += now[0] - was[0]
            self._free.equipped[card] += now[1] - was[1]

    def _has(self, node: str) -> bool:
        found = self._capacity.room.nodes.get(node)
        return node not in self._left_out and not (found and any(t.passes for t in found.taints))

    def _least(self, node: str, start: float, end: float) -> Mapping[str, int]:
        if node in self._reservable.pools:
            return self._capacity.node(node).least(self._capacity.whole(node), start, end)
        return self._capacity.free(node, _ORDINARY_POD, start, end)

    def _measure(self, node: str, card: Card, free: Mapping[str, int]) -> tuple[int, int]:
        """Return the node's free GPUs, and how many have an equal share of its CPU and memory."""
        gpus = max(0, free.get(card.resource, 0))
        return gpus, gpus and equipped_gpus(self._capacity.whole(node), card, free)


def equipped_gpus(whole: Mapping[str, int], card: Card, free: Mapping[str, int]) -> int:
    """Return how many of a node's free GPUs have an equal share of its CPU and memory left."""
    gpus = equipped = max(0, free.get(card.resource, 0))
    for resource in (CPU, MEMORY):
        if (amount := whole.get(resource, 0)) > 0:
            shares = free.get(resource, 0) * max(gpus, whole.get(card.resource, 0)) // amount
            equipped = min(equipped, max(0, shares))
    return equipped
