"""Which idle servers stand between a waiting workload and its GPUs."""

from collections.abc import Sequence
from functools import partial

from gpu_spawner.core.judge import judge
from gpu_spawner.core.line import Line
from gpu_spawner.core.reclaim import fewest
from gpu_spawner.core.standing import Standing
from gpu_spawner.core.workload import Workload


def in_the_way(line: Line, idle: Sequence[str]) -> list[str]:
    """The fewest of `idle`, taken in order, that let a waiting workload start."""
    standing = Standing(line.standing.snapshot, line.now)
    holdings = standing.holdings
    candidates = [holdings[key] for key in idle if key in holdings and not holdings[key].leaving]
    for holding in [holding for holding in holdings.values() if holding.leaving]:
        standing.release(holding)
    for workload in (*line.admitted, *line.held_up) if candidates else ():
        if workload.absent or not standing.snapshot.settings.gpus(workload.demand):
            continue
        needed = fewest(standing, candidates, partial(_starts, standing, workload))
        if needed:
            return [holding.workload.key for holding in needed]
        if needed is not None:
            standing.admit(workload)
    return []


def _starts(standing: Standing, workload: Workload) -> bool:
    return judge(standing, workload).admits
