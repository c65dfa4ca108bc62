"""The limits that reservations share: the cluster's GPUs, those of each model, and quota."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpu_spawner.core.model.cluster import Node, Teams
from gpu_spawner.core.model.gpu_model import model_on, names_on
from gpu_spawner.core.model.pool import Pool
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.model.resources import model_of
from gpu_spawner.core.quota.tree import DEFAULT_TEAM, QuotaNode, Tree
from gpu_spawner.core.scheduling.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class Stock:
    """The GPUs of one kind on one node, or on the nodes that a pool has yet to add."""

    node: str  # empty for a pool's
    resource: str
    count: int
    model: str
    names: frozenset[str]  # all that its model goes by, in lower case

    def suits(self, model: str) -> bool:
        return not model or model.lower() in self.names


@dataclass(frozen=True, slots=True)
class Limit:
    size: int
    reservations: Sequence[Reservation]  # the teams' that count towards it
    stock: Sequence[Stock]  # the GPUs that it is about
    model: str = ""
    quota: QuotaNode | None = None  # None for the GPUs themselves
    closed: Sequence[Reservation] = ()  # the maintenance that has made it smaller

    @property
    def reserved(self) -> int:
        return sum(one.gpus for one in self.reservations)


class Reservable:
    """A node that is cordoned or not ready counts, since it should be back by the window."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_model: dict[str, list[Stock]] = {}
        self.stock = [
            one for node in snapshot.nodes for one in self.on(node.in_service(), node.name)
        ]
        for pool in snapshot.growable:
            self.stock += self.on(pool.template, "", _to_come(pool))

    def on(self, node: Node, name: str = "", copies: int = 1) -> Iterator[Stock]:
        for resource, count in self._snapshot.settings.gpus(node.allocatable * copies).items():
            names = frozenset(names_on(node.labels, resource))
            yield Stock(name, resource, count, model_on(node.labels, resource).id, names)

    def of(self, model: str) -> list[Stock]:
        if model not in self._by_model:
            self._by_model[model] = [one for one in self.stock if one.suits(model)]
        return self._by_model[model]

    def leaves(self, team: str) -> Teams:
        """Where the team's work is charged."""
        trees = self._snapshot.forest.trees.values()
        return tuple((tree.name, team if team in tree.leaves else DEFAULT_TEAM) for tree in trees)

    def limits(self, reservation: Reservation, together: Sequence[Reservation]) -> Iterator[Limit]:
        """Those that `reservation` bears on, while all of `together`, itself included, are open."""
        teams = [one for one in together if one.team]
        for model in sorted({"", *(one.model for one in teams)}, reverse=True):
            stock = self.of(model)
            nodes = {one.node for one in stock}
            closed = [one for one in together if one.node and one.node in nodes]
            counted = [one for one in teams if self._within(one.model, model)]
            if reservation in (*closed, *counted):
                away = {one.node for one in closed}
                left = [one for one in stock if one.node not in away]
                yield Limit(sum(one.count for one in left), counted, left, model, closed=closed)
        for name, leaf in self.leaves(reservation.team) if reservation.team else ():
            tree = self._snapshot.forest.trees[name]
            for node in filter(tree.limits, tree.path(leaf)):
                below = [one for one in teams if self.is_below(self.leaves(one.team), node)]
                yield from self._quotas(reservation, below, tree, node)

    def working(self, limit: Limit) -> Limit:
        """Without the GPUs that are out of service now, which the pass does not rely on either."""
        if limit.quota:
            return limit
        nodes, stock = self._snapshot.nodes_by_name, []
        for one in limit.stock:
            if not (node := nodes.get(one.node)):
                stock.append(one)
            elif not any(taint.passes for taint in node.taints):
                stock.append(replace(one, count=node.allocatable[one.resource]))
        return replace(limit, stock=stock, size=sum(one.count for one in stock))

    def is_below(self, teams: Teams, node: QuotaNode) -> bool:
        tree = self._snapshot.forest.trees[node.tree]
        above = (one for name, leaf in teams if name == node.tree for one in tree.path(leaf))
        return any(one is node for one in above)

    def _quotas(
        self, reservation: Reservation, below: Sequence[Reservation], tree: Tree, node: QuotaNode
    ) -> Iterator[Limit]:
        for resource, size in node.amounts.items():
            if (model := model_of(resource)) and self._within(reservation.model, model):
                counted = [one for one in below if self._within(one.model, model)]
                yield Limit(size, counted, self.of(model), model, node)
        resources = self._resources(reservation)
        if resources and resources <= tree.resources:
            counted = [one for one in below if self._resources(one) <= resources]
            stock = [one for one in self.stock if one.resource in resources]
            yield Limit(sum(node.amounts[one] for one in resources), counted, stock, quota=node)

    def _resources(self, reservation: Reservation) -> set[str]:
        return {one.resource for one in self.of(reservation.model)}

    def _within(self, model: str, other: str) -> bool:
        """Whether every GPU that would do for `model` is one of `other`."""
        if not other or model.lower() == other.lower():
            return True
        stock = self.of(model)
        return bool(stock) and all(one.suits(other) for one in stock)


def _to_come(pool: Pool) -> int:
    return max(0, max(pool.maximum, pool.size) - len(pool.nodes))
