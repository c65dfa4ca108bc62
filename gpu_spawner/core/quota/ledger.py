"""Quota in use: one sum for each quota node, so it depends on no history."""

from collections import defaultdict
from collections.abc import Container, Iterator

from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.verdict import QuotaShortfall
from gpu_spawner.core.quota.tree import Forest, QuotaNode, Tree


class Ledger:
    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self._used: defaultdict[tuple[str, str], Resources] = defaultdict(Resources)
        self._kept: defaultdict[tuple[str, str], Resources] = defaultdict(Resources)

    def copy(self) -> "Ledger":
        other = Ledger(self.forest)
        other._used, other._kept = self._used.copy(), self._kept.copy()
        return other

    def used(self, node: QuotaNode) -> Resources:
        return self._used.get((node.tree, node.name), NOTHING)

    def charge(self, teams: Teams, demand: Resources) -> None:
        for _, node in self.nodes(teams):
            self._used[node.tree, node.name] += demand

    def refund(self, teams: Teams, demand: Resources) -> None:
        self.charge(teams, demand * -1)

    def keep(self, teams: Teams, demand: Resources) -> None:
        """Set `demand` aside for work that waits.

        Nodes above the lowest one that stops it are left alone: a team that waits for its own
        limit must not idle what other teams share.
        """
        stopped_at: dict[str, str] = {}
        for short in self.shortfalls(teams, demand):
            stopped_at.setdefault(short.tree, short.node)
        for name, leaf in teams:
            for node in self.forest.trees[name].path(leaf):
                self._kept[name, node.name] += demand
                if node.name == stopped_at.get(name) or (stopped_at and name not in stopped_at):
                    break

    def shortfalls(self, teams: Teams, demand: Resources) -> Iterator[QuotaShortfall]:
        """Each ceiling that `demand` would pass, from each leaf up."""
        resources = demand.positive().scarcest_first() if teams else ()
        for tree, node in self.nodes(teams):
            if not tree.limits(node):
                continue
            used, kept = self.used(node), self._kept.get((tree.name, node.name), NOTHING)
            for resource in resources:
                asked, limit = demand[resource], node.amounts[resource]
                if used[resource] + kept[resource] + asked > limit and tree.counts(node, resource):
                    own = node.name in tree.leaves
                    amounts = asked, used[resource], limit, kept[resource]
                    yield QuotaShortfall(tree.name, node.name, resource, *amounts, own)

    def guarantees(self, teams: Teams, demand: Resources, alone: bool = False) -> bool:
        """Whether `demand` is within the team's own amounts: beside what it uses, or `alone`."""
        for name, leaf in teams:
            tree = self.forest.trees[name]
            node = tree.nodes[leaf]
            used = NOTHING if alone else self.used(node)
            for resource in tree.resources:
                over = used[resource] + demand[resource] > node.amounts[resource]
                if over and demand[resource] and tree.counts(node, resource):
                    return False
        return True

    def would_borrow(self, teams: Teams, demand: Resources, alone: bool = False) -> bool:
        """A team with a hard limit never does: its work waits until it is within the limit."""
        trees = self.forest.trees
        soft = tuple(
            (name, leaf)
            for name, leaf in teams
            if leaf in trees[name].nodes and not trees[name].limits(trees[name].nodes[leaf])
        )
        return not self.guarantees(soft, demand, alone)

    def borrowed(self) -> set[str]:
        """The resources of which some team uses more than its own amount."""
        return {
            resource
            for tree in self.forest.trees.values()
            for leaf, *_ in tree.leaves.values()
            for resource in tree.counted_at(leaf)
            if self.used(leaf)[resource] > leaf.amounts[resource]
        }

    def borrows(self, teams: Teams, resources: Container[str] | None = None) -> bool:
        """Whether the team uses more than its own amount of one of these, or of anything."""
        return any(
            self.used(node)[resource] > node.amounts[resource]
            for name, leaf in teams
            for node in self.forest.trees[name].path(leaf)[:1]
            for resource in self.forest.trees[name].counted_at(node)
            if resources is None or resource in resources
        )

    def nodes(self, teams: Teams) -> Iterator[tuple[Tree, QuotaNode]]:
        for name, leaf in teams:
            if tree := self.forest.trees.get(name):
                for node in tree.path(leaf):
                    yield tree, node
