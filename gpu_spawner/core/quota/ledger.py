"""Quota in use: at each node of our trees, and under each namespace's ResourceQuotas."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.verdict import NamespaceShortfall, QuotaShortfall
from gpu_spawner.core.quota.tree import Forest, QuotaNode, Tree

ByNode = Mapping[tuple[str, str], Resources]  # by tree and node


class Ledger:
    """One sum for each quota node, so that it depends on no history."""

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

    def spare(self, node: QuotaNode, resource: str) -> int:
        kept = self._kept.get((node.tree, node.name), NOTHING)
        return node.amounts[resource] - self.used(node)[resource] - kept[resource]

    def overlap(
        self, teams: Teams, demand: Resources, others: Iterable[tuple[Teams, Resources]]
    ) -> ByNode:
        """Return how much of `demand`, at each of its nodes, these others are already charged."""
        theirs = Ledger(self.forest)
        for other in others:
            theirs.charge(*other)
        return {
            (tree.name, node.name): Resources(
                {name: min(amount, theirs.used(node)[name]) for name, amount in demand.items()}
            )
            for tree, node in self.nodes(teams)
        }

    def adjust(self, amounts: ByNode, sign: int) -> None:
        for key, amount in amounts.items():
            self._used[key] += amount * sign

    def keep(self, teams: Teams, demand: Resources, less: ByNode | None = None) -> None:
        """Set `demand` aside for work that waits, apart from what it is sure of at each node.

        Nodes above the lowest one that stops it are left alone: a team that waits for its own
        limit must not idle what other teams share.
        """
        stopped_at: dict[str, str] = {}
        for short in self.shortfalls(teams, demand):
            stopped_at.setdefault(short.tree, short.node)
        for name, leaf in teams:
            for node in self.forest.trees[name].path(leaf):
                sure = (less or {}).get((name, node.name), NOTHING)
                self._kept[name, node.name] += (demand - sure).positive()
                if node.name == stopped_at.get(name) or (stopped_at and name not in stopped_at):
                    break

    def shortfalls(self, teams: Teams, demand: Resources) -> Iterator[QuotaShortfall]:
        """Yield each limit that `demand` would pass, from each leaf up."""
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

    def is_over_a_limit(self, teams: Teams, charge: Resources) -> bool:
        """Return whether more of something in `charge` is in use than a limit now allows."""
        return any(
            self.used(node)[resource] > node.amounts[resource] and tree.counts(node, resource)
            for tree, node in self.nodes(teams)
            for resource in (charge.positive() if tree.limits(node) else ())
        )

    def guarantees(self, teams: Teams, demand: Resources, alone: bool = False) -> bool:
        """Return whether `demand` is within the team's own amounts: beside its use, or `alone`."""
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
        """Return whether `demand` would borrow. A team with a hard limit waits instead."""
        return not self.guarantees(self._soft(teams), demand, alone)

    def is_soft(self, teams: Teams) -> bool:
        """Return whether the team may borrow."""
        return bool(self._soft(teams))

    def _soft(self, teams: Teams) -> Teams:
        trees = self.forest.trees
        return tuple(
            (name, leaf)
            for name, leaf in teams
            if leaf in trees[name].nodes and not trees[name].limits(trees[name].nodes[leaf])
        )

    def borrowed(self) -> set[str]:
        """Return the resources of which some team uses more than its own amount."""
        return {
            resource
            for tree in self.forest.trees.values()
            for leaf, *_ in tree.leaves.values()
            for resource in tree.counted_at(leaf)
            if self.used(leaf)[resource] > leaf.amounts[resource]
        }

    def borrows(self, teams: Teams, resources: Container[str] | None = None) -> bool:
        """Return whether the team uses more than its own amount of one of these, or of anything."""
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


@dataclass(frozen=True, slots=True)
class NamespaceQuota:
    """A ResourceQuota: a namespace's own limits, which Kubernetes enforces beside our quota."""

    namespace: str
    name: str
    hard: Resources  # by its own keys, such as requests.cpu
    used: Resources


class NamespaceLedger:
    """ResourceQuotas in use. Kubernetes counts the pods that exist; we add admitted work's."""

    def __init__(self, quotas: Sequence[NamespaceQuota]) -> None:
        self._quotas: dict[str, list[NamespaceQuota]] = {}
        for quota in quotas:
            self._quotas.setdefault(quota.namespace, []).append(quota)
        self._expected: defaultdict[str, Resources] = defaultdict(Resources)

    def charge(self, namespace: str, amounts: Resources) -> None:
        if amounts:
            self._expected[namespace] += amounts

    def lacking(self, namespace: str, amounts: Resources) -> dict[str, int]:
        """Return by how much each amount is more than is left. Less than 0 is what would remain."""
        found: dict[str, int] = {}
        for quota in self._quotas.get(namespace, ()):
            for key, limit in quota.hard.items():
                if asked := amounts[counted := counted_as(key)]:
                    lack = quota.used[key] + self._expected[namespace][counted] + asked - limit
                    found[counted] = max(lack, found.get(counted, lack))
        return found

    def shortfalls(self, namespace: str, amounts: Resources) -> Iterator[NamespaceShortfall]:
        for quota in self._quotas.get(namespace, ()):
            for key in quota.hard.scarcest_first():
                counted = counted_as(key)
                asked, limit = amounts[counted], quota.hard[key]
                used = quota.used[key] + self._expected[namespace][counted]
                if asked and used + asked > limit:
                    resource = counted.removeprefix("limits.")
                    yield NamespaceShortfall(
                        namespace, quota.name, key, resource, asked, used, limit
                    )


def counted_as(key: str) -> str:
    """Return our name for a ResourceQuota's key: a resource, or `limits.` and one."""
    return key.removeprefix("requests.").removeprefix("count/")
