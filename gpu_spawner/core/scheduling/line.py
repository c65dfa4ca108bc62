"""One pass down the line: who starts, who waits and why, and who must make way."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from gpu_spawner.core.model.verdict import Outcome, OutOfService, RoomShortfall, Verdict
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.scheduling.allocations import Allocations, Holding
from gpu_spawner.core.scheduling.judge import judge, judge_room
from gpu_spawner.core.scheduling.position import Positions
from gpu_spawner.core.scheduling.preemption import find_victims
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.core.scheduling.start_estimates import StartEstimates
from gpu_spawner.core.scheduling.unmanaged_pods import UnmanagedPods


@dataclass
class Line:
    """Call `consider` for each workload in turn. Each sees what those before it were given."""

    allocations: Allocations
    now: float
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    considered: list[Workload] = field(default_factory=list)
    admitted: list[Workload] = field(default_factory=list)
    held_up: list[Workload] = field(default_factory=list)
    victims: dict[str, Workload] = field(default_factory=dict)  # who each makes way for
    reclaiming: set[str] = field(default_factory=set)
    unmanaged_pods: UnmanagedPods = field(init=False)
    estimates: StartEstimates = field(init=False)
    _making_way: list[Holding] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.unmanaged_pods = UnmanagedPods(self.allocations)
        self.estimates = StartEstimates(self.allocations, self.now)

    @cached_property
    def positions(self) -> Positions:
        return Positions(self.allocations, self.held_up)

    @cached_property
    def held(self) -> Allocations:
        """What is held now. `allocations` also has what this pass has given out."""
        return Allocations(self.allocations.snapshot, self.now)

    def judge(self, workload: Workload) -> Verdict:
        """The verdict on work behind all that has been considered. It takes nothing."""
        verdict = judge(self.allocations, workload)
        if verdict.outcome is Outcome.STARTS_NOW and self.estimates.would_break(workload):
            resource = workload.demand.scarcest_first()[0]
            kept = RoomShortfall(resource, workload.demand[resource], 0, "", kept=True)
            return Verdict(Outcome.WAITS_FOR_CAPACITY, kept)
        return verdict

    def starts_by(self, newcomer: Workload) -> float | None:
        return (
            None if self.unmanaged_pods.contests(newcomer) else self.estimates.at_the_end(newcomer)
        )

    def consider(self, workload: Workload) -> Verdict:
        verdict = self.verdicts[workload.key] = self.judge(workload)
        self.considered.append(workload)
        # A workload that still has pods from its last run must see them go first.
        leaving = workload.key in self.allocations.holdings
        ready = not (workload.absent or leaving or workload.not_before > self.now)
        if ready and (verdict.admits or self.unmanaged_pods.must_ungate(workload, verdict)):
            self.allocations.admit(workload)
            self.estimates.admit(workload)
            self.admitted.append(workload)
            return verdict
        blocked = ready and verdict.outcome.waits
        if not verdict.outcome.refused:
            self.estimates.wait(workload, blocked and not self.unmanaged_pods.contests(workload))
        if ready and verdict.outcome is Outcome.NEEDS_SCALE_UP:
            self.allocations.await_nodes(workload)
        elif not verdict.outcome.refused:
            self.held_up.append(workload)
        if blocked and not self._reclaim(workload):
            waited = self.now - max(workload.created, workload.first_seen)
            if waited >= self.allocations.snapshot.settings.keep_room_after:
                self._keep_for(workload, verdict)
        return verdict

    def _reclaim(self, workload: Workload) -> bool:
        if not self.allocations.snapshot.reclaim:
            return False
        # Work that makes way for an earlier newcomer is as good as gone, or too many are evicted.
        for holding in self._making_way:
            self.allocations.free(holding)
        making_way = find_victims(self.allocations, workload)
        if making_way is not None:
            self._hand_over(making_way, workload)
        # Until they have gone, both they and the newcomers count, so that nobody slips in.
        for holding in self._making_way:
            self.allocations.restore(holding)
        if making_way is None:
            return False
        victims = [holding.workload for holding in making_way if not holding.leaving]
        self.victims.update((victim.key, workload) for victim in victims)
        if victims or workload.reclaiming:
            self.reclaiming.add(workload.key)
        return True

    def _hand_over(self, making_way: list[Holding], workload: Workload) -> None:
        for holding in making_way:
            self.allocations.free(holding)
            del self.allocations.holdings[holding.workload.key]
        self.allocations.admit(workload)
        del self.allocations.holdings[workload.key]
        self._making_way += making_way

    def _keep_for(self, workload: Workload, verdict: Verdict) -> None:
        if isinstance(judge_room(self.allocations, workload).obstacle, OutOfService):
            return
        namespaces, amounts = (
            self.allocations.namespaces,
            self.allocations.namespace_demand(workload),
        )
        capped = any(namespaces.shortfalls(workload.namespace, amounts))
        namespaces.charge(workload.namespace, amounts)
        # Waiting for its own namespace's quota must not idle what other namespaces share.
        if capped:
            return
        self.allocations.ledger.keep(self.allocations.teams(workload), workload.demand)
        if verdict.outcome is Outcome.WAITS_FOR_CAPACITY:
            self.allocations.keep_room(workload)


def waiting(workloads: Iterable[Workload]) -> list[Workload]:
    """The line, front first. Room that was freed or held for a workload is its own."""
    return sorted(
        (workload for workload in workloads if workload.phase is Phase.WAITING),
        key=lambda workload: (not (workload.invited or workload.reclaiming), workload.rank),
    )


def walk(snapshot: Snapshot, now: float, workloads: Iterable[Workload] | None = None) -> Line:
    """The line after considering `workloads`: by default, all that wait."""
    line = Line(Allocations(snapshot, now), now)
    for workload in waiting(snapshot.workloads if workloads is None else workloads):
        line.consider(workload)
    return line
