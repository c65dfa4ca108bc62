"""TODO"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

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
    """Free candidates in order until that is enough, then put back each that is not needed."""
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


@contextmanager
def _without(allocations: Allocations, gone: Sequence[Allocation]) -> Iterator[None]:
    for one in gone:
        allocations.free(one)
    yield
    for one in gone:
        allocations.restore(one)


def admits(allocations: Allocations, shape: Shape) -> Start | None:
    """Its start once others have left, unless that would still need a pool of ours to grow."""
    start = start_for(allocations, shape, after=_CLEARED_WITHIN)
    return start if start and start.verdict.admits else None


def _first_to_go(allocation: Allocation) -> tuple[bool, bool, int, float, float, str]:
    """Those already leaving or on notice, then the lowest priority, then the newest."""
    workload = allocation.workload
    on_notice, priority = workload.admission.evict_at is not None, workload.request.priority
    newest = -workload.admission.admitted_at, -workload.queueing.first_seen
    return not allocation.leaving, not on_notice, priority, *newest, workload.key
