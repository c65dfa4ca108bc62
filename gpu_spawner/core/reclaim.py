"""Who must leave so that work within its team's guarantee can start."""

from gpu_spawner.core.judge import judge
from gpu_spawner.core.ledger import Ledger
from gpu_spawner.core.standing import Holding, Standing
from gpu_spawner.core.teams import Teams
from gpu_spawner.core.workload import Workload


def find_victims(standing: Standing, newcomer: Workload) -> list[Holding] | None:
    """Holdings without which `newcomer` starts and with any of which it does not, or None.

    Work that is already leaving is counted on first. `standing` is left as it was found.
    """
    # Without this rule, evictions can go round for ever.
    if newcomer.was_evicted:
        return None
    ledger, teams = standing.ledger, standing.teams(newcomer)
    if not _could_be_guaranteed(ledger, teams, newcomer):
        return None

    def starts() -> bool:
        return _guaranteed(ledger, teams, newcomer) and judge(standing, newcomer).admits

    short = _short_resources(standing, teams, newcomer)
    gone: list[Holding] = []
    enough = False
    for holding in sorted(standing.holdings.values(), key=_first_to_go):
        if holding.leaving or _may_evict(ledger, teams, newcomer, holding, short):
            standing.release(holding)
            gone.append(holding)
            if enough := starts():
                break
    needed = []
    for holding in reversed(gone):
        standing.restore(holding)
        if enough and not starts():
            standing.release(holding)
            needed.append(holding)
    for holding in needed:
        standing.restore(holding)
    return needed if enough else None


def _first_to_go(holding: Holding) -> tuple[bool, bool, int, float, float]:
    """Those already leaving or on notice, then the lowest priority, then the newest."""
    workload = holding.workload
    on_notice = workload.evict_at is not None
    newest = -workload.admitted_at, -workload.first_seen
    return not holding.leaving, not on_notice, workload.priority, *newest


def _could_be_guaranteed(ledger: Ledger, teams: Teams, newcomer: Workload) -> bool:
    return _guaranteed(Ledger(ledger.forest), teams, newcomer)


def _guaranteed(ledger: Ledger, teams: Teams, newcomer: Workload) -> bool:
    for name, leaf in teams:
        tree = ledger.forest.trees[name]
        node = tree.nodes[leaf]
        for resource in newcomer.demand.positive().keys() & tree.resources:
            if ledger.used(node)[resource] + newcomer.demand[resource] > node.amounts[resource]:
                return False
    return True


def _short_resources(standing: Standing, teams: Teams, newcomer: Workload) -> set[str]:
    short = {found.resource for found in standing.ledger.shortfalls(teams, newcomer.demand)}
    pod_sets = standing.snapshot.resolve(newcomer.namespace, newcomer.pod_sets)
    if standing.room.place(pod_sets) is None:
        for pod_set in pod_sets:
            free = standing.room.free(pod_set)
            short |= {
                resource
                for name in standing.able_nodes((pod_set,))
                for resource, asked in pod_set.requests.items()
                if free[name].get(resource, 0) < asked * pod_set.count
            }
    return short


def _may_evict(
    ledger: Ledger, teams: Teams, newcomer: Workload, holding: Holding, short: set[str]
) -> bool:
    victim = holding.workload
    # Work admitted in this same pass has not started, so there is nothing to give notice to.
    if not victim.admitted_at:
        return False
    if holding.teams == teams:
        return victim.priority < newcomer.priority
    ours = {(node.tree, node.name) for _, node in ledger.nodes(teams)}
    for name, leaf in holding.teams:
        tree = ledger.forest.trees[name]
        below_shared = [node for node in tree.path(leaf) if (name, node.name) not in ours]
        for resource in short & tree.resources & holding.charge.positive().keys():
            if below_shared and all(
                ledger.used(node)[resource] > node.amounts[resource] for node in below_shared
            ):
                return True
    return False
