"""One pass down the line: who starts, who waits and why, and who must make way."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from gpu_spawner.core.model.verdict import Outcome, OutOfService, RoomShortfall, Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.allocations import Allocations
from gpu_spawner.core.scheduling.judge import (
    judge,
    judge_room,
    quota_allows,
    way_to_run,
    way_without_room,
)
from gpu_spawner.core.scheduling.position import Positions
from gpu_spawner.core.scheduling.preemption import Preemption
from gpu_spawner.core.scheduling.shape import Shape
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.core.scheduling.start_estimates import StartEstimates
from gpu_spawner.core.scheduling.state import ClusterState, Waiter
from gpu_spawner.core.scheduling.unmanaged_pods import UnmanagedPods


class Line:
    """Each workload is considered in turn, and sees what those before it were given.

    `decide` goes only as far as anybody could still be given something, which settles `admitted`,
    `victims` and the nodes to add. `finish` goes on to the end, to say why the others wait.
    """

    def __init__(
        self, state: ClusterState, now: float, waiters: Sequence[Waiter] | None = None
    ) -> None:
        self.state, self.now = state, now
        self.allocations = Allocations(state, now)
        self.unmanaged_pods = UnmanagedPods(self.allocations)
        self.estimates = StartEstimates(self.allocations, now)
        self.verdicts: dict[str, Verdict] = {}
        self.considered: list[Workload] = []
        self.admitted: list[Workload] = []
        self.held_up: list[Workload] = []
        self.victims: dict[str, Workload] = {}  # the newcomer that each makes way for
        self.reclaiming: set[str] = set()
        self._grants = 0  # how many have been given a start, new nodes or others' room
        self._preemption = Preemption(self.allocations)
        self._waiters = state.served if waiters is None else waiters

    def decide(self) -> Self:
        last = {shape: index for index, (_, shape) in enumerate(self._waiters)}
        hopeful = list(last)
        for index in range(len(self.considered), len(self._waiters)):
            workload = self._waiters[index].workload
            # What is left only shrinks as the pass goes on, so a blocked shape stays blocked.
            while hopeful and (last[hopeful[-1]] < index or self._is_blocked(hopeful[-1])):
                hopeful.pop()
            if not (hopeful or workload.invited or workload.reclaiming):
                break
            grants = self._grants
            self.consider(workload)
            # The exception is preemption, where one team's gain can give another team a claim.
            if self.state.snapshot.reclaim and self._grants > grants:
                hopeful = list(last)
        return self

    def finish(self) -> Self:
        for workload, _ in self._waiters[len(self.considered) :]:
            self.consider(workload)
        return self

    def _is_blocked(self, shape: Shape) -> bool:
        """Whether such work can be given nothing more in this pass: no start, node or victim."""
        allocations = self.allocations
        if self._preemption.could_help(shape):
            return False
        if not quota_allows(allocations, shape):
            return True
        way = way_to_run(allocations, shape.pod_sets)
        if way and way.outcome is Outcome.STARTS_NOW and self.estimates.would_break(shape):
            way = way_without_room(allocations, shape.pod_sets)
        return not (way or self.unmanaged_pods.may_ungate(shape))

    @cached_property
    def positions(self) -> Positions:
        return Positions(self.state, self.finish().held_up)

    def judge(self, workload: Workload) -> Verdict:
        """The verdict on work behind all that has been considered. It takes nothing."""
        verdict = judge(self.allocations, workload)
        starts = verdict.outcome is Outcome.STARTS_NOW
        if starts and self.estimates.would_break(self.state.shape_of(workload)):
            resource = workload.demand.scarcest_first()[0]
            kept = RoomShortfall(resource, workload.demand[resource], 0, "", kept=True)
            return Verdict(Outcome.WAITS_FOR_CAPACITY, kept)
        return verdict

    def starts_by(self, newcomer: Workload) -> float | None:
        shape = self.state.shape_of(newcomer)
        return None if self.unmanaged_pods.contests(shape) else self.estimates.at_the_end(shape)

    def consider(self, workload: Workload) -> None:
        verdict = self.verdicts[workload.key] = self.judge(workload)
        shape, outcome = self.state.shape_of(workload), verdict.outcome
        self.considered.append(workload)
        # A workload that still has pods from its last run must see them go first.
        leaving = workload.key in self.allocations.holdings
        ready = not (workload.absent or leaving or workload.not_before > self.now)
        if ready and (verdict.admits or self.unmanaged_pods.must_ungate(shape, verdict)):
            self.allocations.admit(workload)
            self.estimates.admit(shape)
            self.admitted.append(workload)
            if workload.admitted_at:
                self._preemption.start_again()
            self._grants += 1
            return
        if outcome.refused:
            return
        blocked = ready and outcome.waits
        self.estimates.wait(workload, shape, blocked and not self.unmanaged_pods.contests(shape))
        if ready and outcome is Outcome.NEEDS_SCALE_UP:
            self.allocations.await_nodes(workload, shape)
            self._grants += 1
            return
        self.held_up.append(workload)
        if blocked and not self._preempt_for(workload, shape):
            waited = self.now - max(workload.created, workload.first_seen)
            if waited >= self.state.snapshot.settings.keep_room_after:
                self._keep_for(workload, shape, verdict)

    def _preempt_for(self, workload: Workload, shape: Shape) -> bool:
        making_way = self._preemption.make_way_for(workload, shape)
        if making_way is None:
            return False
        victims = [holding.workload for holding in making_way if not holding.leaving]
        self.victims.update((victim.key, workload) for victim in victims)
        if victims or workload.reclaiming:
            self.reclaiming.add(workload.key)
        self._grants += 1
        return True

    def _keep_for(self, workload: Workload, shape: Shape, verdict: Verdict) -> None:
        """Set quota and room aside, so that smaller work cannot pass it for ever."""
        allocations, for_room = self.allocations, verdict.outcome is Outcome.WAITS_FOR_CAPACITY
        room = verdict if for_room else judge_room(allocations, workload)
        if isinstance(room.obstacle, OutOfService):
            return
        capped = any(allocations.namespaces.shortfalls(shape.namespace, shape.namespace_demand))
        allocations.namespaces.charge(shape.namespace, shape.namespace_demand)
        # Work that waits for its own namespace's quota must not idle what other namespaces share.
        if capped:
            return
        allocations.ledger.keep(shape.teams, shape.demand)
        if for_room:
            allocations.keep_room(shape)


def walk(snapshot: Snapshot, now: float) -> Line:
    """A whole pass, from nothing."""
    return Line(ClusterState(snapshot), now).finish()
