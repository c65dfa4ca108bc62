"""The fewest holders whose leaving would let a workload start."""

from collections.abc import Callable, Iterable

from gpu_spawner.core.scheduling.allocations import Allocations
from gpu_spawner.core.scheduling.holding import Holding


def fewest(
    allocations: Allocations, candidates: Iterable[Holding], starts: Callable[[], bool]
) -> list[Holding] | None:
    """Free candidates in order until it starts, then put back each that it can do without."""
    if starts():
        return []
    gone: list[Holding] = []
    enough = False
    for holding in candidates:
        allocations.free(holding)
        gone.append(holding)
        if enough := starts():
            break
    needed = []
    for holding in reversed(gone):
        allocations.restore(holding)
        if enough and not starts():
            allocations.free(holding)
            needed.append(holding)
    for holding in needed:
        allocations.restore(holding)
    return needed if enough else None
