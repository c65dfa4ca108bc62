"""Who must leave so that work within its team's guarantee can start."""

from gpu_spawner.core.fit.room import copies
from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.ledger import Ledger
from gpu_spawner.core.scheduling.allocations import Allocations, Holding
from gpu_spawner.core.scheduling.judge import judge
from gpu_spawner.core.scheduling.victims import fewest


def find_victims(allocations: Allocations, newcomer: Workload) -> list[Holding] | None:
    """Holdings without which `newcomer` starts and with any of which it does not, or None.

    Work that is already leaving is counted on first. `allocations` is left as it was found.
    """
    # Without this rule, evictions can go round for ever.
    if newcomer.was_evicted:
        return None
    teams = allocations.teams(newcomer)
    if not _guaranteed(Ledger(allocations.ledger.forest), teams, newcomer):
        return None
    claim = _Claim(allocations, teams, newcomer)
    candidates = sorted(filter(claim.may_take, allocations.holdings.values()), key=_first_to_go)
    # The filter is lazy, so a team is spared from the moment that it is back within its guarantee.
    victims = fewest(allocations, filter(claim.may_take, candidates), claim.starts)
    if victims is not None:
        return victims
    # Work that was no help may have used up what its team borrows, and so shielded work that is.
    victims = fewest(allocations, candidates, claim.starts)
    return victims if victims and claim.may_take_all(victims) else None


class _Claim:
    """A newcomer's claim on the work of others, judged against the allocations as it changes."""

    def __init__(self, allocations: Allocations, teams: Teams, newcomer: Workload) -> None:
        self._allocations, self._teams, self._newcomer = allocations, teams, newcomer
        ledger = allocations.ledger
        self._ours = {(node.tree, node.name) for _, node in ledger.nodes(teams)}
        self._quota_short = {found.resource for found in ledger.shortfalls(teams, newcomer.demand)}
        self._room_short = _short_by_node(allocations, newcomer)

    def starts(self) -> bool:
        allocations, newcomer = self._allocations, self._newcomer
        within = _guaranteed(allocations.ledger, self._teams, newcomer)
        return within and judge(allocations, newcomer).admits

    def may_take(self, holding: Holding) -> bool:
        if holding.leaving:
            return True
        # Work admitted in this same pass has not started, so there is nothing to give notice to.
        if not holding.workload.admitted_at:
            return False
        if not self._allocations.snapshot.serves(holding.workload.namespace):
            return False
        if holding.teams == self._teams:
            return holding.workload.priority < self._newcomer.priority
        return self._borrows(holding)

    def may_take_all(self, holdings: list[Holding]) -> bool:
        """Whether each may still be taken once those before it have gone."""
        allowed = True
        for holding in sorted(holdings, key=_first_to_go):
            allowed = allowed and self.may_take(holding)
            self._allocations.free(holding)
        for holding in holdings:
            self._allocations.restore(holding)
        return allowed

    def _borrows(self, holding: Holding) -> bool:
        ledger = self._allocations.ledger
        short = self._quota_short.union(*(self._room_short.get(s.node, ()) for s in holding.spots))
        for name, leaf in holding.teams:
            tree = ledger.forest.trees[name]
            below_shared = [node for node in tree.path(leaf) if (name, node.name) not in self._ours]
            for resource in short & tree.resources & holding.charge.positive().keys():
                if below_shared and all(
                    ledger.used(node)[resource] > node.amounts[resource] for node in below_shared
                ):
                    return True
        return False


def _first_to_go(holding: Holding) -> tuple[bool, bool, int, float, float]:
    """Those already leaving or on notice, then the lowest priority, then the newest."""
    workload = holding.workload
    on_notice = workload.evict_at is not None
    newest = -workload.admitted_at, -workload.first_seen
    return not holding.leaving, not on_notice, workload.priority, *newest


def _guaranteed(ledger: Ledger, teams: Teams, newcomer: Workload) -> bool:
    for name, leaf in teams:
        tree = ledger.forest.trees[name]
        node = tree.nodes[leaf]
        for resource in newcomer.demand.positive().keys() & tree.resources:
            if ledger.used(node)[resource] + newcomer.demand[resource] > node.amounts[resource]:
                return False
    return True


def _short_by_node(allocations: Allocations, newcomer: Workload) -> dict[str, set[str]]:
    """What each node lacks for as many of the newcomer's pods as it could ever hold."""
    pod_sets = allocations.snapshot.resolve(newcomer.namespace, newcomer.pod_sets)
    if allocations.room.place(pod_sets) is not None:
        return {}
    wanted: dict[str, Resources] = {}
    short: dict[str, set[str]] = {}
    for pod_set in pod_sets:
        free, vacant = allocations.room.free(pod_set), allocations.vacant.free(pod_set)
        for name in allocations.able_nodes((pod_set,)):
            count = min(pod_set.count, copies(pod_set.requests, vacant[name]))
            wanted[name] = wanted.get(name, NOTHING) + pod_set.requests * count
            short[name] = {r for r, asked in wanted[name].items() if free[name].get(r, 0) < asked}
    return short
