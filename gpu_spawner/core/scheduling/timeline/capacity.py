"""How much is free on one node, or under one quota, as a step function of time."""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from operator import itemgetter
from typing import NamedTuple, Self

from gpu_spawner.core.fit.room import Room, Spot
from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.quota.ledger import Ledger, NamespaceLedger
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape, namespace_demand

# WAS How much is free on one node, or under one quota, as a step function of time.
Returns = Sequence[tuple[float, Mapping[str, int]]]  # when something comes back, and how much


def with_returns(free: Mapping[str, int], returns: Returns, by: float) -> Mapping[str, int]:
    """`Profile.least`, where things only come back."""
    found = dict(free)
    for at, amounts in returns:
        for name, amount in amounts.items() if at <= by else ():
            found[name] = found.get(name, 0) + amount
    return found


def returned_by(lacking: Mapping[str, int], returns: Returns) -> float:
    """`Profile.earliest`, where things only come back."""
    latest, in_order = -math.inf, sorted(returns, key=itemgetter(0))
    for name, amount in lacking.items():
        for at, amounts in in_order if amount > 0 else ():
            if (amount := amount - amounts.get(name, 0)) <= 0:
                latest = max(latest, at)
                break
        if amount > 0:
            return math.inf
    return latest


class Profile:
    """Its values are relative: how much more than now will be free. So they start at zero."""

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
        """The least of each resource that is free in this time, where `free` is free now."""
        if not self._columns:
            return free
        first, stop = bisect_right(self._times, since) - 1, bisect_left(self._times, until)
        stop, least = max(stop, first + 1), dict(free)
        for name, column in self._columns.items():
            least[name] = least.get(name, 0) + min(column[first:stop])
        return least

    def earliest(self, lacking: Mapping[str, int], since: float, length: float) -> float:
        """The first time from which at least so much more than now is free, for so long."""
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


# WAS What will be free, node by node and quota by quota.
# WAS What is free now is in the pass's room and ledgers. This adds what running work gives back when it
# WAS ends, and takes off what is promised to work in line. A node gets a profile only when a pass changes
# WAS its future, so a pass pays only for the nodes that it uses.
# A tree and one of its nodes. For a namespace's ResourceQuotas, nothing and the namespace.
QuotaKey = tuple[str, str]

ORDINARY_POD = PodSet(NOTHING, priority=0)


class _Charge(NamedTuple):
    leaves: Teams
    amounts: Resources
    namespace: str
    namespace_amounts: Resources


class Supply:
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
        self._log: list[tuple[_Charge, int, float, float]] = []
        self._wholes: dict[str, Mapping[str, int]] = {}
        self._keys: dict[Teams, frozenset[QuotaKey]] = {}

    def fork(self) -> Self:
        """One in which more can be promised. The room and the ledgers must no longer change."""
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
        if end < math.inf and sign > 0:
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
        if self.state.snapshot.reserving_teams:
            self.changed += (spot.node for spot in spots)
            self.taken += max(self.state.snapshot.settings.gpu_count(charge), self.gpus_on(spots))

    def gpus_on(self, spots: Sequence[Spot]) -> int:
        """All that these nodes have, which is the most that pods there could make useless."""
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
        """The least that is free there for such pods, in this time."""
        free = self.room.free(pods)[node]
        if node in self._nodes:
            return self._nodes[node].least(free, since, until)
        return with_returns(free, self._returns(node), since)

    def fits_from(self, node: str, pods: PodSet, since: float, length: float) -> float:
        """The first time from which one such pod fits there, for so long."""
        free = self.room.free(pods)[node]
        lacking = {name: n - free.get(name, 0) for name, n in pods.requests.items() if n}
        if node in self._nodes:
            return self._nodes[node].earliest(lacking, since, length)
        return max(since, returned_by(lacking, self._returns(node)))

    def next_step(self, node: str, after: float) -> float:
        """When what is free there next changes."""
        if node in self._nodes:
            return self._nodes[node].next_step(after)
        return min((at for at, _ in self._returns(node) if at > after), default=math.inf)

    def _returns(self, node: str) -> Returns:
        return [(one.end_as_of(self.now), held) for one, held in self.state.on_node.get(node, ())]

    def whole(self, node: str) -> Mapping[str, int]:
        """All that a node has for queued work, or that a pool could still add."""
        if node not in self._wholes:
            self._wholes[node] = self._whole(node)
        return self._wholes[node]

    def _whole(self, node: str) -> Mapping[str, int]:
        if pool := self.state.reservable.pools.get(node):
            patience = self.state.snapshot.settings.machine_timeout
            to_come = pool.headroom(self.now) + pool.arriving(self.now, patience)
            return pool.template.allocatable * to_come
        return with_returns(self.state.room.free(ORDINARY_POD)[node], self._returns(node), math.inf)

    def may_have(self, node: str, pods: PodSet, resource: str, amount: int, by: float) -> bool:
        """A quick test of whether so much of it is free there by then. False is certain."""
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
        """The first time from which all of its quotas have enough, for so long."""
        lacks = [(self._quota(key), lacking) for key, lacking in self.quotas_of(shape)]
        while since < math.inf:
            latest = max(
                (p.earliest(lacking, since, length) for p, lacking in lacks), default=since
            )
            if latest == since:
                break
            since = latest
        return since

    def quotas_of(self, shape: Shape) -> Iterator[tuple[QuotaKey, Mapping[str, int]]]:
        """Each that could ever stop it, and how much more than now it needs there."""
        capacity, unseen = self.state.prospects.capacity, self.state.snapshot.may_grow_unseen
        for tree, node in self.ledger.nodes(shape.leaves):
            lacking = {
                resource: asked - self.ledger.spare(node, resource)
                for resource, asked in (shape.demand.items() if tree.limits(node) else ())
                if asked and tree.counts(node, resource)
                # A quota that has as much as the nodes stops nothing that has found room.
                if unseen or not 0 < capacity[resource] <= node.amounts[resource]
            }
            if lacking:
                yield (tree.name, node.name), lacking
        if lacking := self._namespaces.lacking(shape.namespace, shape.namespace_demand):
            yield ("", shape.namespace), lacking

    def keys_of(self, leaves: Teams) -> frozenset[QuotaKey]:
        """The quota nodes that these leaves are charged to."""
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
