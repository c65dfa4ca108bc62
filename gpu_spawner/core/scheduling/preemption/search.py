"""The one search for victims, which every cause of preemption uses.

Each cause gives `fewest` its candidates in the order in which they are to go, and a test of whether
enough have. The causes are `reclaim`, `spare`, `idle` and `reservations.make_room`.
"""

from collections.abc import Callable, Iterable

from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.judge import Start, start_for
from gpu_spawner.core.scheduling.state.cluster_state import Allocation
from gpu_spawner.core.scheduling.state.shape import Shape

# Allowed for the victims' notice and their shutdown, so that nobody is evicted for work that would
# by then run into a window.
_CLEARED_WITHIN = 5 * 60


def fewest(
    allocations: Allocations, candidates: Iterable[Allocation], enough: Callable[[], bool]
) -> list[Allocation] | None:
    """Return the candidates that must go for `enough` to hold, or None if all would not do.

    It frees them in order until that is enough, and then puts back each that is not needed.
    `allocations` ends as it began.
    """
    if enough():
        return []
    gone: list[Allocation] = []
    found = False
    for one in candidates:
        allocations.free(one)
        gone.append(one)
        if found := enough():
            break
    needed = []
    for one in reversed(gone):
        allocations.restore(one)
        if found and not enough():
            allocations.free(one)
            needed.append(one)
    for one in needed:
        allocations.restore(one)
    return needed[::-1] if found else None


def admits(allocations: Allocations, shape: Shape) -> Start | None:
    """Return the shape's start once others have left, unless a pool of ours must still grow."""
    start = start_for(allocations, shape, after=_CLEARED_WITHIN)
    return start if start and start.verdict.admits else None


def eviction_order(allocation: Allocation) -> tuple[bool, bool, int, float, float, str]:
    """Sort key: those already leaving or on notice, then the lowest priority, then the newest."""
    workload = allocation.workload
    on_notice, priority = workload.admission.evict_at is not None, workload.request.priority
    newest = -workload.admission.admitted_at, -workload.queueing.first_seen
    return not allocation.leaving, not on_notice, priority, *newest, workload.key
