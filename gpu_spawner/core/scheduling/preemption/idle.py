"""Which idle servers stand between a waiting workload and its GPUs."""

from collections.abc import Sequence
from functools import cache

from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.preemption.search import admits, fewest
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, Changes
from gpu_spawner.core.scheduling.state.shape import Shape

# Each waiter that is served costs a trial pass down the line. The others are served next time.
_WAITERS_AT_ONCE = 30


def idle_in_the_way(line: Line, idle: Sequence[str]) -> dict[str, Workload]:
    """Return the fewest GPU holders among `idle`, taken in order, that let waiting work start.

    Each has the waiter that it would make way for. It serves many waiters at once, so that
    one waiter's warning does not wait for another's.
    """
    allocations = Allocations(line.state, line.now)
    held, gpus = allocations.by_key, allocations.snapshot.settings.gpus
    leaving = tuple(one for one in held.values() if one.leaving)
    found = (held[key] for key in idle if key in held)
    candidates = [one for one in found if gpus(one.charge) and not one.leaving]
    by_key = {one.workload.key: one for one in candidates}
    for one in leaving:
        allocations.free(one)

    @cache
    def given(without: frozenset[str], only_guaranteed: bool) -> int:
        return _admitted_without(line, only_guaranteed, [*leaving, *(by_key[k] for k in without)])

    chosen: dict[str, Workload] = {}
    blocked: set[Shape] = set()
    served = 0
    admitted = (one for one in line.admitted if not one.request.spare)
    for workload in (*admitted, *(one.workload for one in line.held_up)):
        if not candidates or served == _WAITERS_AT_ONCE:
            break
        shape = line.state.shape_of(workload)
        if workload.phase.lets_others_pass or not gpus(workload.request.demand) or shape in blocked:
            continue
        if not admits(allocations, shape):
            needed, guaranteed = _making_way(allocations, shape, candidates)
            more = chosen | {one.workload.key: workload for one in needed or ()}
            # What they free may be kept for work further ahead, and not be enough for that work.
            if needed and given(frozenset(more), guaranteed) > given(frozenset(chosen), guaranteed):
                chosen, served = more, served + 1
                candidates = [one for one in candidates if one.workload.key not in chosen]
                for one in needed:
                    allocations.free(one)
        if start := admits(allocations, shape):
            allocations.admit(workload, start.shape, start.slot.spots, start.slot.end)
        else:
            blocked.add(shape)
    return chosen


def _making_way(
    allocations: Allocations, shape: Shape, idle: list[Allocation]
) -> tuple[list[Allocation] | None, bool]:
    """Return who must stop, and whether that is justified only for work within its guarantee."""
    ledger, gpus = allocations.ledger, allocations.snapshot.settings.gpus

    def starts() -> bool:
        return bool(admits(allocations, shape))

    # This filter is lazy, so a team is spared as soon as it is back within its guarantee.
    borrowers = (one for one in idle if ledger.borrows(one.owner.leaves, gpus(one.charge)))
    anybody = fewest(
        allocations, idle, lambda: starts() and not ledger.would_borrow(shape.leaves, shape.demand)
    )
    return (anybody, True) if anybody else (fewest(allocations, borrowers, starts), False)


def _admitted_without(line: Line, only_guaranteed: bool, held: list[Allocation]) -> int:
    """Return how many GPUs the line would be given once these allocations have gone."""
    snapshot = line.state.snapshot
    gone = Changes(
        pods=dict.fromkeys(pod.key for one in held for pod in one.pods),
        workloads=dict.fromkeys(one.workload.key for one in held),
    )
    after = Line(line.state.supposing(gone), line.now).decide()
    admitted = (one for one in after.admitted if not one.request.spare)
    clearing = (one.workload for one in after.held_up if one.workload.key in after.clearing)
    return sum(
        snapshot.settings.gpu_count(workload.request.demand)
        for workload in (*admitted, *clearing)
        if not (only_guaranteed and workload.key in after.order.borrowers)
    )
