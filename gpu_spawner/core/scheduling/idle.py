"""Which idle servers stand between a waiting workload and its GPUs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.allocations import Allocations, Holding
from gpu_spawner.core.scheduling.judge import judge
from gpu_spawner.core.scheduling.line import Line, walk
from gpu_spawner.core.scheduling.victims import fewest


def in_the_way(line: Line, idle: Sequence[str]) -> list[str]:
    """The fewest GPU holders among `idle`, taken in order, that let a waiting workload start."""
    allocations = Allocations(line.allocations.snapshot, line.now)
    holdings, gpus = allocations.holdings, allocations.snapshot.settings.gpus
    leaving = [holding for holding in holdings.values() if holding.leaving]
    found = (holdings[key] for key in idle if key in holdings)
    candidates = [holding for holding in found if gpus(holding.charge) and not holding.leaving]
    for holding in leaving:
        allocations.free(holding)
    tried = set()
    for workload in (*line.admitted, *line.held_up) if candidates else ():
        if workload.absent or not gpus(workload.demand):
            continue
        needed = fewest(allocations, candidates, partial(_starts, allocations, workload))
        if needed == []:
            allocations.admit(workload)
        elif needed and (keys := frozenset(one.workload.key for one in needed)) not in tried:
            tried.add(keys)
            # What they free may be kept for work further ahead, which it is not enough for.
            if _admitted_without(line, [*leaving, *needed]) > _admitted_without(line, leaving):
                return sorted(keys)
    return []


def _starts(allocations: Allocations, workload: Workload) -> bool:
    return judge(allocations, workload).admits


def _admitted_without(line: Line, holdings: list[Holding]) -> int:
    """How many GPUs the line would be given once these have gone."""
    snapshot = line.allocations.snapshot
    keys = {holding.workload.key for holding in holdings}
    names = {(pod.namespace, pod.name) for holding in holdings for pod in holding.pods}
    after = replace(
        snapshot,
        workloads=[workload for workload in snapshot.workloads if workload.key not in keys],
        pods=[pod for pod in snapshot.pods if (pod.namespace, pod.name) not in names],
    )
    admitted = walk(after, line.now).admitted
    return sum(snapshot.settings.gpu_count(workload.demand) for workload in admitted)
