"""What would become of work that is not submitted yet: one request, or a file for `simulate`."""

import math
from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import takewhile

from gpu_spawner.core.fit.nodes import Exclusion
from gpu_spawner.core.model.constraints import Selector
from gpu_spawner.core.model.verdict import STARTS_NOW, Outcome, Verdict
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.flavors.quota_by_model import without_model_affinity
from gpu_spawner.core.scheduling.flavors.sources import without_claim
from gpu_spawner.core.scheduling.scheduling_pass import Line, whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.shape import by_rank
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.time_limits import ROUND_LIMITS, TIME_TO_DECIDE

_BETWEEN_ARRIVALS = 1e-3


class NewRequest:
    """A request, put in the line where it would be. One that is made again keeps its age."""

    def __init__(self, request: Workload, state: ClusterState, now: float) -> None:
        self._state, self._now = state, now
        earlier = (one.workload for one in state.waiting if one.workload.key == request.key)
        was = next(earlier, request.with_queueing(created=now, first_seen=math.inf, arrival=2**63))
        self._request = replace(request, queueing=was.queueing)
        self._waiters = [one for one in state.served if one.workload.key != request.key]
        if not request.request.spare:
            insort(self._waiters, state.waiter(self._request), key=by_rank)

    def ahead(self) -> tuple[str, ...]:
        """Return the keys of the work ahead. Requests with the same answer can share a `line`."""
        order = Line(self._state, self._now, self._waiters).order
        ahead = takewhile(lambda one: one.workload is not self._request, order)
        return tuple(one.workload.key for one in ahead)

    def line(self) -> Line:
        """Return the pass as far as the request's place."""
        return Line(self._state, self._now, self._waiters).finish(before=self._request)


def longest_to_start_now(line: Line, request: Workload) -> int | None:
    """Return the longest round time limit, below its own, with which `request` starts now."""

    def must_wait(seconds: int) -> bool:
        verdict = line.judge(request.with_request(time_limit=seconds + TIME_TO_DECIDE))
        return verdict.outcome is not Outcome.STARTS_NOW or bool(verdict.time_given)

    limits = ROUND_LIMITS[: bisect_left(ROUND_LIMITS, request.request.time_limit or math.inf)]
    # Most work that waits has no room at all, which one verdict shows.
    if not limits or must_wait(limits[0]):
        return None
    return limits[bisect_left(limits, True, key=must_wait) - 1]


def clear_of_maintenance(allocations: Allocations, workload: Workload) -> Selector | None:
    """Return the nodes that a pod which does not queue should keep to, if one has room for it."""
    shape, timeline = allocations.state.shape_of(workload), allocations.timeline
    down, _ = timeline.windows.closed_to(shape, timeline.now, math.inf)
    others = allocations.room.nodes.all_but(frozenset(down))
    clear = shape.excluded_by(Exclusion(others), allocations.snapshot)
    return others if allocations.room.place(clear.pod_sets) is not None else None


@dataclass(slots=True)
class Prediction:
    """What `simulate` finds for one workload."""

    workload: Workload
    verdict: Verdict = STARTS_NOW
    adds: Counter[str] = field(default_factory=Counter)  # new nodes, by pool
    evicted_for: str = ""
    evicts: list[str] = field(default_factory=list)


def simulate(snapshot: Snapshot, now: float) -> dict[str, Prediction]:
    """Submit each waiting workload once the one before it has been decided. Nothing finishes."""
    live = [workload for workload in snapshot.workloads if workload.phase is not Phase.ENDED]
    arrivals = [workload for workload in live if workload.phase.in_line]
    present = [
        one.with_admission(admitted_at=one.admission.admitted_at or one.queueing.created or now)
        for one in snapshot.workloads
        if not one.phase.in_line
    ]
    predictions = {workload.key: Prediction(workload) for workload in live}
    line = whole_pass(replace(snapshot, workloads=present), now)
    for order, workload in enumerate(arrivals, 1):
        at = now + order * _BETWEEN_ARRIVALS
        created = workload.queueing.created or now
        workload = workload.with_queueing(created=created, first_seen=at)
        line.consider(line.state.waiter(workload.with_admission(admitted_at=at)))
        while line.victims:
            _record(line, predictions)
            line = whole_pass(_after_evictions(line), now)
    _record(line, predictions)
    return predictions


def _record(line: Line, predictions: dict[str, Prediction]) -> None:
    for key, verdict in line.verdicts.items():
        predictions[key].verdict = verdict
        predictions[key].adds = line.allocations.new_nodes.get(key, Counter())
    for key, preemptor in line.victims.items():
        predictions[key].evicted_for = preemptor.key
        predictions[preemptor.key].evicts.append(key)


def _after_evictions(line: Line) -> Snapshot:
    snapshot = line.allocations.snapshot
    workloads = {workload.key: workload for workload in snapshot.workloads}
    workloads |= {one.workload.key: one.workload for one in line.considered}
    for workload in line.admitted:
        admitted = line.flavors[workload.key].applied_to(workload, snapshot)
        workloads[workload.key] = replace(admitted, phase=Phase.STARTING)
    gone = set()
    for key, preemptor in line.victims.items():
        gone |= {(pod.namespace, pod.name) for pod in line.state.pods_of(workloads[key])}
        evicted = without_model_affinity(without_claim(workloads[key])).with_admission(teams=())
        evicted = evicted.with_queueing(was_evicted=True)
        workloads[key] = replace(evicted, phase=Phase.WAITING)
        workloads[preemptor.key] = replace(preemptor, phase=Phase.PREEMPTING)
    pods = [pod for pod in snapshot.pods if (pod.namespace, pod.name) not in gone]
    return replace(snapshot, workloads=list(workloads.values()), pods=pods)
