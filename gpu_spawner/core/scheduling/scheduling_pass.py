"""One pass down the line: who starts, who waits and why, and who must make way.

The dispatcher's decisions, the published line, previews and replay are all this one loop.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from gpu_spawner.core.model.verdict import Fault, Outcome, Reserved, SpareLeaving, Verdict
from gpu_spawner.core.model.workload import SWITCH_WITHIN, Phase, Workload
from gpu_spawner.core.quota.owner import RecentUse
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.judge import (
    Start,
    held_back,
    may_start,
    start_for,
    why_not,
)
from gpu_spawner.core.scheduling.admission.unscheduled import UnmanagedPods
from gpu_spawner.core.scheduling.flavors.quota_by_model import without_model_affinity
from gpu_spawner.core.scheduling.flavors.sources import may_claim, without_claim
from gpu_spawner.core.scheduling.order.fair_share import use_at
from gpu_spawner.core.scheduling.order.order import Order, Passed, Positions, passed_by_use
from gpu_spawner.core.scheduling.preemption.reclaim import Preemption, Reclaim
from gpu_spawner.core.scheduling.preemption.spare import SpareWork
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape, Waiter, by_rank
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.time_limits import HANDOVER, SHUTDOWN, TIME_TO_DECIDE, end_of
from gpu_spawner.core.scheduling.timeline.estimates import Estimate, Estimates
from gpu_spawner.core.scheduling.timeline.timeline import Slot


def whole_pass(snapshot: Snapshot, now: float) -> "Line":
    """Return a finished pass over this snapshot, with no earlier state to build on."""
    return Line(ClusterState(snapshot), now).finish()


class Line:
    """One pass. Each workload is tried in turn against what those before it have left.

    Call one of two methods. `decide` goes only as far as anybody could still be given something,
    which settles `admitted`, `victims` and the nodes to add. `finish` makes the same decisions, and
    goes on to the end to say why the others wait and when they will start.
    """

    def __init__(
        self, state: ClusterState, now: float, waiters: Sequence[Waiter] | None = None
    ) -> None:
        self.state, self.now = state, now
        self.waiters = state.served if waiters is None else waiters
        self.allocations = allocations = Allocations(state, now)
        may_wait = allocations.may_wait_at_scheduler
        self.unmanaged_pods = UnmanagedPods(state, allocations.by_key, may_wait)
        self.considered: list[Waiter] = []
        self.verdicts: dict[str, Verdict] = {}
        self.flavors: dict[str, Shape] = {}  # the flavor that each workload was judged in
        self.admitted: list[Workload] = []
        self.held_up: list[Waiter] = []  # those that go on waiting, in order
        self.victims: dict[str, Workload] = {}  # the preemptor that each makes way for
        self.preempting: set[str] = set()  # those whose victims have yet to leave
        self.clearing: set[str] = set()  # those of them that wait for spare work alone
        self.passing: set[str] = set()  # those that let others pass, and could have had room
        self.to_requeue: set[str] = set()  # unscheduled, and in the way or with room elsewhere
        self.errors: dict[str, Exception] = {}  # bugs of ours that a workload has tripped
        self.spare = SpareWork(allocations)
        self._spare_held_up: list[Waiter] = []
        self._estimates = Estimates(allocations.timeline)
        self._after_victims: dict[str, Estimate] = {}  # for preemptors, once notice has been given
        self._windows, self._budgets = allocations.timeline.windows, allocations.budgets
        self._reclaim = Reclaim(allocations)
        self._lookahead = Lookahead(allocations, self._reclaim, self.unmanaged_pods)
        self._held_back: Workload | None = None  # the last that a budget has held back
        self._explains = True  # whether those that wait get a verdict too
        self._plan_for_unscheduled()

    @cached_property
    def recent_use(self) -> RecentUse:
        return use_at(self.now, self.state.snapshot, self.state.running)

    @cached_property
    def order(self) -> Order:
        snapshot = self.state.snapshot
        reserved = self._windows.reserved_for(self.waiters) if snapshot.reserving_teams else []
        provided = filter(self._has_its_nodes, self.waiters) if snapshot.growable else ()
        use = self.recent_use if snapshot.half_life else None
        is_held = self._is_over_budget if self._budgets.exist else None
        return Order(self.state, self.waiters, [*reserved, *provided], use, is_held)

    def decide(self) -> Self:
        self._explains, skipped = False, set[Shape]()
        for waiter in self.order if self._lookahead.begin(self.waiters) else ():
            shape = waiter.shape
            if shape not in skipped and self._can_get_nothing(shape):
                skipped.add(shape)
            has_taken = shape not in skipped and self.consider(waiter)
            if shape in skipped:
                self._keep_volumes(waiter)
            if self._lookahead.is_stale:
                skipped.clear()
            if not self._lookahead.after_turn(shape, has_taken):
                break
        return self._give_out_the_rest()

    def finish(self, before: Workload | None = None) -> Self:
        """Go through the whole line, or stop just ahead of the workload `before`."""
        # Where looking ahead can keep work out, this must do as `decide` does.
        looks_ahead = bool(self.state.snapshot.reserving_teams)
        if looks_ahead:
            self._lookahead.begin(self.waiters)
        for waiter in self.order:
            if waiter.workload is before:
                return self
            has_taken = self.consider(waiter)
            if looks_ahead:
                self._lookahead.after_turn(waiter.shape, has_taken)
        return self._give_out_the_rest()

    def _give_out_the_rest(self) -> Self:
        """Try spare work in the room that the whole line has left."""
        if self.spare.exists:
            # `decide` may have stopped short of work with no GPU, which keeps volumes from it.
            if not (self._explains or all(shape.gpus for shape in self.state.shapes)):
                for waiter in self.waiters:
                    self._keep_volumes(waiter)
            self.spare.make_way_for_the_rest()
            for waiter in sorted(self.state.spare_waiting.values(), key=by_rank):
                if self._explains or waiter.shape not in self.spare.blocked:
                    self.consider(waiter)
        return self

    def allocation_of(self, key: str) -> Allocation:
        """Return what an admitted workload holds, or what this pass has given to one."""
        return self.spare.allocation_of(key) or self.allocations.by_key[key]

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        return self._estimates.by_key | self._after_victims

    @cached_property
    def positions(self) -> Positions:
        waiting = [one for one in self.held_up if one.workload.key not in self.clearing]
        return Positions(self.state, waiting, self._spare_held_up)

    @cached_property
    def passed(self) -> dict[str, Passed]:
        """For each waiting workload that fair share has put later work ahead of, the reason."""
        ordered = (one for one in self.considered if not one.workload.request.spare)
        found = passed_by_use(self.order, ordered) if self.state.snapshot.half_life else ()
        return {key: why for key, why in found if self.verdicts[key].outcome.waits}

    @property
    def due(self) -> float:
        """When time alone next changes the result.

        An estimate passes, a window opens or closes, a budget renews, or a shorter time limit that
        has been suggested would no longer end in time.
        """
        obstacles = (one.obstacle for one in self.verdicts.values())
        gaps = (one for one in obstacles if isinstance(one, Reserved) and one.start and one.fits)
        lapses = ((one.start or 0) - one.fits - SHUTDOWN - TIME_TO_DECIDE + 1 for one in gaps)
        starts = (estimate.at for estimate in self.estimates.values())
        edges = self.state.calendar.next_edge(self.now), self._budgets.due, self.spare.due
        moments = (*edges, *starts, *lapses)
        return min((at for at in moments if at > self.now), default=math.inf)

    def judge(self, workload: Workload) -> Verdict:
        """Return the verdict on a workload behind all those considered so far. Take nothing."""
        waiter = self.allocations.in_turn(self.state.waiter(workload))
        if workload.request.spare:
            return self.spare.judge(workload, waiter.shape)[1]
        shape, uncut, held = self._budgets.choice(waiter)
        if held:
            return held_back(self.allocations, waiter, held)
        if not (start := self._start_for(shape, (), uncut)):
            return self._why_not(workload, shape)[1]
        return replace(start.verdict, cut_to_budget=self._budgets.shortfall(waiter, start.shape))

    def estimate_for(self, request: Workload) -> Estimate | None:
        """Return the estimate for a request behind all those considered so far."""
        if request.request.spare:
            return None
        waiter = self.state.waiter(request)
        shape, _, held = self._budgets.choice(waiter)
        return None if held else self._estimates.at_the_end(shape, self._is_predictable(waiter))

    def consider(self, waiter: Waiter) -> bool:
        """Try one workload, and return whether that has left less for those behind."""
        self.considered.append(waiter)
        try:
            self._keep_volumes(waiter)
            waiter, is_spare = self.allocations.in_turn(waiter), waiter.workload.request.spare
            return self._consider_spare(waiter) if is_spare else self._consider(waiter)
        except Exception as error:
            # One workload that trips a bug of ours must not stop the line.
            self.errors[waiter.workload.key] = error
            fault = Fault(f"It could not be judged ({error!r}). Report this as a bug.")
            self.verdicts[waiter.workload.key] = Verdict(Outcome.INVALID, fault)
            return True

    def _consider(self, waiter: Waiter) -> bool:
        workload, (shape, uncut, held) = waiter.workload, self._budgets.choice(waiter)
        if held:
            self._hold_back(waiter, held)
            return False
        waiter = waiter if shape is waiter.shape else waiter._replace(shape=shape)
        ready, offered_nodes = self._is_ready(workload), workload.admission.nodes
        start = self._start_for(shape, offered_nodes, uncut) if ready or self._explains else None
        if start and start.plan and not self.allocations.growth.allows(start.plan, workload):
            start = None
        preemption = self._reclaim.search(shape) if ready and not start else None
        ungated = (
            None if start or preemption or not ready else self.unmanaged_pods.may_ungate(shape)
        )
        if start:
            self.flavors[workload.key], self.verdicts[workload.key] = start.shape, start.verdict
        elif self._explains or preemption or ungated:
            self.flavors[workload.key], self.verdicts[workload.key] = self._why_not(workload, shape)
        if not ready:
            self._pass_over(waiter, bool(start and start.verdict.admits))
            return False
        if start and start.verdict.admits:
            self._admit(waiter, start)
        elif start and start.plan:
            self.allocations.await_nodes(workload, start.shape, start.plan, start.slot.end)
        elif preemption:
            self._preempt(waiter, preemption)
        elif ungated:
            self.flavors[workload.key] = ungated
            self.unmanaged_pods.note_ungated(ungated)
            self._admit(waiter, Start(ungated, self.verdicts[workload.key], Slot(0, math.inf, ())))
        else:
            return self._wait(waiter)
        flavor = preemption.start.shape if preemption else self.flavors[workload.key]
        if cut := self._budgets.take(waiter, flavor):
            self.verdicts[workload.key] = replace(self.verdicts[workload.key], cut_to_budget=cut)
        return True

    def _hold_back(self, waiter: Waiter, verdict: Verdict) -> None:
        """Record work that waits for a budget. It has no place in line, and takes nothing."""
        key, shape = waiter.workload.key, waiter.shape
        self._held_back = waiter.workload
        if self._explains:
            self.flavors[key] = shape
            self.verdicts[key] = held_back(self.allocations, waiter, verdict)
            if self._could_start(shape):
                self._estimates.pass_over(key, shape)

    def _is_over_budget(self, waiter: Waiter) -> bool:
        """Return whether the workload whose turn has just passed waits for a budget."""
        if self.considered and self.considered[-1] is waiter:
            return self._held_back is waiter.workload
        return bool(self._budgets.choice(self.allocations.in_turn(waiter)).held)

    def _consider_spare(self, waiter: Waiter) -> bool:
        workload, key = waiter.workload, waiter.workload.key
        self.flavors[key], self.verdicts[key], start = self.spare.judge(workload, waiter.shape)
        if start and self._is_ready(workload):
            self.spare.admit(workload, start)
            self.admitted.append(workload)
        elif not (workload.phase is Phase.HELD or self.verdicts[key].outcome.refused):
            self._spare_held_up.append(waiter)
        return False

    def _keep_volumes(self, waiter: Waiter) -> None:
        workload, shape = waiter.workload, waiter.shape
        if (
            self.state.volumes.is_wanted_by(workload)
            and not workload.request.spare
            and self._has_waited_long(workload)
            and self._is_ready(workload)
            and self._could_start(shape.unattached or shape)
            and not self._budgets.choice(waiter).held
        ):
            self.allocations.keep_volumes(waiter)

    def _is_ready(self, workload: Workload) -> bool:
        # A workload that still has pods from its last run must see them go first.
        has_pods = workload.key in self.state.allocations or workload.key in self.state.spare
        paused = has_pods or workload.queueing.not_before > self.now
        return not (paused or workload.phase.lets_others_pass)

    def _start_for(
        self, shape: Shape, prefer: Sequence[str], rather: Shape | None = None
    ) -> Start | None:
        if rather and (start := self._start_for(rather, prefer)):
            return start
        if shape in self._lookahead.blocked:
            return None
        start = start_for(self.allocations, shape, prefer)
        if not start:
            self._lookahead.blocked.add(shape)
        return start

    def _can_get_nothing(self, shape: Shape) -> bool:
        """Return whether the shape can be given neither room, nor a slot, nor kept nodes."""
        estimates = self._estimates
        can_keep_no_more = self.allocations.can_keep_no_more(shape) and not estimates.may_get_slot(
            shape
        )
        return (can_keep_no_more or estimates.is_full) and not self._lookahead.may_be_granted(shape)

    def _why_not(self, workload: Workload, shape: Shape) -> tuple[Shape, Verdict]:
        flavor, verdict = why_not(self.allocations, workload, shape)
        # Teammates ahead of it may use up the guarantee.
        used_up = verdict.lent and self.order.would_borrow(flavor)
        return flavor, replace(verdict, lent=False) if used_up else verdict

    def _admit(self, waiter: Waiter, start: Start) -> None:
        """Give a workload its room. It is admitted as soon as no spare work is left there."""
        workload = waiter.workload
        (shape, verdict, slot, _), in_the_way = self.spare.make_way(workload, waiter.shape, start)
        self.flavors[workload.key], self.verdicts[workload.key], end = shape, verdict, slot.end
        if workload.has_held_offer and not slot.cut_by:
            latest = workload.admission.offered_at + workload.submitter.offer_hold + SWITCH_WITHIN
            end = end_of(max(self.now, latest), shape.time_limit)
        if verdict.outcome is not Outcome.STARTS_NOW:
            self.allocations.admit(workload, shape, (), math.inf)
            self.allocations.max_sizes.note_ungated(workload, shape.pod_sets)
            self._plan_unscheduled(workload, shape)
        else:
            self.allocations.admit(workload, shape, slot.spots, end)
            if workload.submitter.offer_hold or in_the_way:
                self.allocations.timeline.capacity.keep(slot.spots)
        if in_the_way:
            self._evict(waiter, in_the_way)
            self.preempting.add(workload.key)
            self.clearing.add(workload.key)
            self.verdicts[workload.key] = Verdict(Outcome.WAITS_FOR_CAPACITY, SpareLeaving())
            self._after_victims[workload.key] = Estimate(self.now + SHUTDOWN, expected=True)
        else:
            self.admitted.append(workload)
        # One team's gain can give another team the right to preempt.
        self._lookahead.is_stale |= self.state.snapshot.reclaim
        if workload.admission.admitted_at:
            self._reclaim.start_again()

    def _preempt(self, waiter: Waiter, preemption: Preemption) -> None:
        workload = waiter.workload
        self._reclaim.grant(workload, preemption)
        self._lookahead.blocked.clear()
        self._lookahead.is_stale = True
        victims = *self.spare.make_way_after(workload, preemption), *preemption.victims
        self._evict(waiter, victims)
        if workload.phase.holds_room or not all(one.leaving for one in victims):
            self.preempting.add(workload.key)
        notices = (one.workload.admission.evict_at or math.inf for one in preemption.victims)
        if (gone := max(notices, default=math.inf)) < math.inf:
            self._after_victims[workload.key] = Estimate(gone + HANDOVER, expected=True)

    def _evict(self, preemptor: Waiter, victims: Sequence[Allocation]) -> None:
        for one in victims:
            # Several may need the same victim gone, and one who is still deciding must not keep it.
            earlier = self.victims.get(one.workload.key)
            if not (one.leaving or (earlier and earlier.phase is Phase.PREEMPTING)):
                self.victims[one.workload.key] = preemptor.workload
        self.held_up.append(preemptor)

    def _wait(self, waiter: Waiter) -> bool:
        """Give a workload a slot or keep room for it, and return whether that took anything."""
        workload, shape, allocations = waiter.workload, waiter.shape, self.allocations
        if self._explains and not self.verdicts[workload.key].outcome.refused:
            self.held_up.append(waiter)
        if not self._could_start(shape):
            if shape.unattached and self._could_start(shape.unattached):
                self._estimates.pass_over(workload.key, shape.unattached)
            return False
        if self._explains and self.verdicts[workload.key].outcome is Outcome.WAITS_FOR_CAPACITY:
            flavor, guaranteed = self.flavors[workload.key], not self.order.would_borrow(shape)
            self.to_requeue.update(allocations.max_sizes.outranked_by(workload, flavor, guaranteed))
        is_final = self._explains and self._is_predictable(waiter)
        if self._estimates.plan(workload.key, shape, is_final):
            return True
        keeps_room = self._has_waited_long(workload) and not self._estimates.is_full
        return keeps_room and allocations.keep_for(shape)

    def _pass_over(self, waiter: Waiter, has_room: bool) -> None:
        """Record a workload that cannot be admitted just now, and takes nothing meanwhile."""
        workload, shape = waiter.workload, waiter.shape
        # Only an admin can bring back what is on hold, so it has no number and is in no estimate.
        if workload.phase is Phase.HELD:
            return
        if self._explains and not self.verdicts[workload.key].outcome.refused:
            self.held_up.append(waiter)
            if has_room or (workload.phase is Phase.MISSED_OFFER and self._reclaim.search(shape)):
                self.passing.add(workload.key)
        if self._could_start(shape):
            back_at = math.inf if workload.phase.lets_others_pass else workload.queueing.not_before
            self._estimates.pass_over(workload.key, shape, back_at)

    def _plan_for_unscheduled(self) -> None:
        """Set capacity aside for admitted work whose pods are still Pending."""
        allocations, timeline = self.allocations, self.allocations.timeline
        for workload in self.state.at_scheduler:
            shape, allocation = self.state.shape_of(workload), allocations.by_key[workload.key]
            # Its time limit has not begun, so the longer it waits there the more windows it meets.
            with allocations.without([allocation]):
                is_clear = timeline.is_clear(shape)
                would_start = allocation.roomless and self._has_other_source(workload)
            if would_start or not is_clear:
                self.to_requeue.add(workload.key)
                continue
            is_owed = allocation.roomless and not self._plan_unscheduled(workload, shape)
            if is_owed and self._has_waited_long(workload) and not self._windows.owes_gpus:
                allocations.keep_room(shape)

    def _has_other_source(self, admitted: Workload) -> bool:
        """Return whether work that waits at the scheduler would start now from back in line."""
        workload = replace(without_claim(admitted), phase=Phase.WAITING)
        if not may_claim(workload, self.state.snapshot):
            return False
        start = start_for(self.allocations, self.state.shape_of(without_model_affinity(workload)))
        return bool(start and start.verdict.outcome is Outcome.STARTS_NOW)

    def _plan_unscheduled(self, workload: Workload, shape: Shape) -> bool:
        """Give a slot to admitted work that has no room, and return whether there was one.

        It is charged already, and gives its quota back only once it has run.
        """
        allocations = self.allocations
        allocation = allocations.by_key[workload.key]
        if not (allocation.roomless and self._estimates.has_slots_left):
            return False
        allocations.free(allocation)
        slot = self._estimates.plan(workload.key, shape, place_is_final=False)
        if slot:
            allocation = allocations.by_key[workload.key] = replace(allocation, end=slot.start)
        allocations.restore(allocation)
        return bool(slot)

    def _has_its_nodes(self, waiter: Waiter) -> bool:
        """Return whether a pool has grown for the workload.

        It then goes early in the order, or work ahead could leave those nodes idle.
        """
        if waiter.workload.phase is not Phase.PROVISIONING:
            return False
        added = sorted(self.state.feasible.pool_nodes)
        spots, left_over = self.state.room.fill(waiter.shape.pod_sets, first=added)
        return not left_over and any(spot.node in added for spot in spots)

    def _could_start(self, shape: Shape) -> bool:
        """Return whether the shape would start once enough other work had left."""
        snapshot = self.state.snapshot
        if snapshot.outage or snapshot.quota_unseen or not self.state.feasible.could_start(shape):
            return False
        capped = self.allocations.namespace_shortfalls(shape)
        return not any(short.asked > short.limit for short in capped)

    def _is_predictable(self, waiter: Waiter) -> bool:
        """Return whether it is sure to keep its place, and no pod could take its room unqueued."""
        snapshot, shape = self.state.snapshot, waiter.shape
        autoscaled = snapshot.may_grow_unseen or not all(pool.ours for pool in snapshot.growable)
        in_pools = not self.state.feasible.nodes(shape).isdisjoint(self.state.feasible.pool_nodes)
        outsiders = autoscaled or in_pools or shape.namespace or self.unmanaged_pods.contests(shape)
        may_be_moved = self.state.volumes.is_shared(waiter.workload)
        # Other work may spend its hours first.
        unsure = outsiders or may_be_moved or self._budgets.bind(waiter)
        return not unsure and self.order.is_final(waiter)

    def _has_waited_long(self, workload: Workload) -> bool:
        queueing, patience = workload.queueing, self.state.snapshot.settings.keep_room_after
        waited = self.now - max(queueing.created, queueing.first_seen)
        return bool(queueing.promoted) or workload.phase.holds_room or waited >= patience


class Lookahead:
    """Tells a pass when nobody further down the line could still be given anything.

    That is judged by shape, of which there are few, so a decision seldom visits much of a long
    line.
    """

    def __init__(self, allocations: Allocations, reclaim: Reclaim, pods: UnmanagedPods) -> None:
        self._allocations, self._state = allocations, allocations.state
        self._reclaim, self._unmanaged_pods = reclaim, pods
        self.blocked: set[Shape] = set()  # those that have been found to have no start
        self.is_stale = False  # set it after a turn that may have given later work a new chance
        self._left: dict[Shape, int] = {}  # how many of each have not had their turn
        self._candidates: list[Shape] = []  # those that may yet be given something

    def begin(self, waiters: Sequence[Waiter]) -> bool:
        """Start a pass, and return whether any of these workloads may be given something.

        Work that a reservation keeps out at any point stays out for the rest of the pass. It could
        come to look harmless, because of room that is only offered or promised to others.
        """
        state = self._state
        # The order of `state.shapes` depends on history, which must not decide who is kept out.
        is_counted = waiters is state.waiting and not state.snapshot.reserving_teams
        self._left = dict(state.shapes if is_counted else Counter([one.shape for one in waiters]))
        self._candidates = self._filtered(self._left)
        if state.snapshot.reserving_teams:
            self._candidates = list(filter(self.may_be_granted, self._candidates))
        return self._any_left()

    def after_turn(self, shape: Shape, has_taken: bool) -> bool:
        """Count one workload of this shape as tried, and return whether the pass should go on."""
        self._left[shape] -= 1
        if self.is_stale:
            self.is_stale, self._candidates = False, self._filtered(self._left)
        is_as_before = self._candidates and not has_taken and shape is not self._candidates[-1]
        return bool(is_as_before) or self._any_left()

    def may_be_granted(self, shape: Shape) -> bool:
        """Return False if the shape surely cannot start, preempt or have a pool grow."""
        try:
            if shape not in self.blocked and may_start(self._allocations, shape):
                return True
            self.blocked.add(shape)
            return self._reclaim.could_help(shape) or bool(self._unmanaged_pods.may_ungate(shape))
        except Exception:
            return True  # so that its turn meets the bug, and reports it

    def _any_left(self) -> bool:
        """Drop shapes from the end, until the last is one that may yet be given something."""
        shapes, is_filtered = self._candidates, False
        while shapes and not (self._left[shapes[-1]] and self.may_be_granted(shapes[-1])):
            shapes.pop()
            if not is_filtered:  # what has stopped one has often stopped most
                shapes[:], is_filtered = self._filtered(shapes), True
        return bool(shapes)

    def _filtered(self, shapes: Collection[Shape]) -> list[Shape]:
        """Return the shapes that are worth a closer look. On a full cluster most have no room."""
        without_room = self._state.room_filter.without_room(self._allocations.room, shapes)
        self.blocked.update(without_room)
        by_other_means = self._state.snapshot.reclaim or self._state.unmanaged_pending
        return [shape for shape in shapes if by_other_means or shape not in without_room]
