"""The dispatcher's state machine: the next status of each workload, given one pass.

This module chooses the move, `statuses` fills in its fields, and `writer` stores it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import msgspec

from gpu_spawner.core.fit.room import Spot
from gpu_spawner.core.messages.controls import explain_extension
from gpu_spawner.core.model.cluster import Membership, Pod
from gpu_spawner.core.model.resources import Resources, model_of, total
from gpu_spawner.core.model.verdict import Outcome, Verdict
from gpu_spawner.core.model.workload import SWITCH_WITHIN, TRANSITIONS, Phase, Workload
from gpu_spawner.core.scheduling.admission.judge import hopes_for_unseen_pool
from gpu_spawner.core.scheduling.admission.unscheduled import max_size_shown_at
from gpu_spawner.core.scheduling.endings import Cause, Ending, ItemState, next_ending
from gpu_spawner.core.scheduling.queries.extension import (
    STEP,
    extended,
    extension,
    window_in_the_way,
)
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import Allocation
from gpu_spawner.core.scheduling.time_limits import HANDOVER, WARNING
from gpu_spawner.dispatch import statuses
from gpu_spawner.dispatch.assumed import Arrivals
from gpu_spawner.dispatch.reservations import NO_STOPS, Stops
from gpu_spawner.dispatch.statuses import Destinations
from gpu_spawner.formats.appwrapper.gated_pod import GatedPod
from gpu_spawner.formats.appwrapper.status import (
    PENDING,
    RUNNING,
    SPARE_LEAVING,
    Extension,
    Status,
    Until,
    moment,
)
from gpu_spawner.formats.appwrapper.wrapper import HOLD, Wrapper, phase_of
from gpu_spawner.formats.k8s.pod import write_teams
from gpu_spawner.formats.kind import MAX_INT, seconds
from gpu_spawner.threads import in_thread

# How long room is held for a wrapper while its submitter is asked whether it is still there.
_ANSWER_WITHIN = 5
# How many of those that wait for each reason have the figures in their status.
WITH_FIGURES = 20
# Work that a budget cut short looks for more hours just before its user would be warned.
_RUNS_ON_WITHIN = WARNING + 60


class Transitions:
    """The status that each workload should have after one pass. It writes nothing.

    `scale_ups` says, by pod uid, whether an autoscaler is adding a node for that pod. It is None
    if that cannot be read. `due` is when a status will change even if the cluster does not.
    """

    def __init__(
        self,
        line: Line,
        notice: float,
        arrivals: Arrivals,
        scale_ups: Mapping[str, bool] | None,
        stops: Stops = NO_STOPS,
    ) -> None:
        self.line, self._state, self._now = line, line.state, line.now
        self._notice, self._arrivals, self._scale_ups = notice, arrivals, scale_ups
        self._stops, self.due = stops
        self._destinations = Destinations(line)
        self._has_room = {workload.key for workload in line.admitted}
        self._ungated: defaultdict[str, Resources] = defaultdict(Resources)  # by wrapper

    def waiting(self, wrapper: Wrapper) -> Status:
        """Return the next status of a workload that is in line."""
        return _checked(wrapper, self._waiting(wrapper))

    def admitted(
        self, wrapper: Wrapper, items: Mapping[str, ItemState], rejected: Sequence[Pod] = ()
    ) -> Status:
        """Return the next status of an admitted workload. Kubelets refused `rejected`."""
        return _checked(wrapper, self._admitted(wrapper, items, rejected))

    def gated(self, pod: GatedPod) -> Status:
        """Return the next status of a pod that waits, or has waited, behind our gate."""
        if pod.workload.phase is Phase.ENDED:
            return pod.status
        if pod.parent:
            return self._under_wrapper(pod, pod.parent)
        in_line = pod.workload.phase.in_line
        return _slim(self.waiting(pod) if in_line else self.admitted(pod, {}), pod)

    def _passed(self, deadline: float) -> bool:
        """Return whether the deadline has come. If it has not, ask to be woken for it."""
        if deadline > self._now:
            self.due = min(self.due, deadline)
        return deadline <= self._now

    # Work that is in line

    def _waiting(self, wrapper: Wrapper) -> Status:
        line, workload, now = self.line, wrapper.workload, self._now
        if (verdict := line.verdicts.get(key := workload.key)) is None:
            return wrapper.status
        settings, first_seen = self._state.snapshot.settings, self._arrivals.of(workload)
        status = statuses.queued(wrapper, first_seen, self._state.owner_of(workload), settings, now)
        if workload.phase is Phase.HELD:
            return status
        if key in self._has_room or verdict.outcome is Outcome.WAITS_FOR_CAPACITY:
            newest = line.allocations.max_sizes.reached(line.flavors[key].pod_sets)
            status = status.but(max_size_node=newest)
        if key in self._has_room:
            return self._offer_or_admit(wrapper, status, verdict)
        self._passed(first_seen + settings.keep_room_after)
        by_hand, preempts = workload.submitter.offer_hold, key in line.preempting
        # After a missed offer, it is back at the front once other work has taken the room.
        is_back = by_hand and not (key in line.passing or self._somebody_is_deciding)
        if workload.phase.lets_others_pass and not is_back:
            return statuses.offered(statuses.unanswered(status, now), now)
        # A gated pod's tenant could forge its nodes, so they are never read back.
        if key in line.clearing and not workload.exists:
            status = self._destinations.offered_in(status, workload)
        if by_hand and preempts:
            return self._hold_offer(wrapper, status, preempts=True)
        if self._is_switching(wrapper) and not preempts:
            return status
        # During back-off, keep the status that says why the workload was requeued.
        if not self._passed(workload.queueing.not_before) or verdict.admits:
            return status
        return self._blocked(wrapper, status, verdict, preempts)

    def _blocked(
        self, wrapper: Wrapper, status: Status, verdict: Verdict, preempts: bool
    ) -> Status:
        """Say why it waits. Evict nobody, and add no node, for a submitter who may have gone."""
        workload, submitter = wrapper.workload, wrapper.workload.submitter
        adds_nodes = verdict.outcome is Outcome.NEEDS_SCALE_UP
        costly = adds_nodes or (preempts and workload.phase is not Phase.PREEMPTING)
        asks = costly and submitter.needs_confirmation and not submitter.offer_hold
        is_clearing = workload.key in self.line.clearing
        figures = is_clearing or workload.key in self._in_front
        confirmed = not asks or wrapper.answered
        blocked = statuses.blocked(
            status, verdict, self._now, reclaiming=preempts and confirmed, figures=figures
        )
        if is_clearing:
            # It has a reason of its own, or a hub would take this moment's wait for a long one.
            # Its offer stands: a submitter who missed a second one could evict work for ever.
            blocked = blocked.but(
                reason=SPARE_LEAVING,
                offered_at=status.offered_at,
                held_until=status.held_until,
                nodes=status.nodes,
                excluded_nodes=status.excluded_nodes,
                excluded_gpu_nodes=status.excluded_gpu_nodes,
            )
        if not confirmed:
            return self._offer(blocked.but(offered_at=status.offered_at))
        return blocked.but(offered_at=status.offered_at) if asks and adds_nodes else blocked

    def _offer_or_admit(self, wrapper: Wrapper, status: Status, verdict: Verdict) -> Status:
        workload = wrapper.workload
        confirmed = wrapper.answered and HOLD not in wrapper.meta.annotations
        if workload.submitter.needs_confirmation and not confirmed:
            status = self._destinations.offered_in(status, workload)
            by_hand = workload.submitter.offer_hold
            return self._hold_offer(wrapper, status) if by_hand else self._offer(status)
        workload = self.line.flavors[workload.key].applied_to(workload, self._state.snapshot)
        status = self._destinations.recorded_in(status, workload)
        wrapper, teams = replace(wrapper, workload=workload), self._state.owner_of(workload).leaves
        return statuses.admitted(status, wrapper, verdict, teams, self._now)

    def _offer(self, status: Status) -> Status:
        """Ask a submitter that is a program to confirm, and give up on it after a few seconds."""
        usual = (seconds(status.offered_at) or self._now) + _ANSWER_WITHIN
        if self._passed(max(usual, seconds(status.held_until))):
            return statuses.unanswered(status, self._now)
        return statuses.offered(status, self._now)

    def _hold_offer(self, wrapper: Wrapper, status: Status, preempts: bool = False) -> Status:
        """Keep the room while a person decides. One who answers late gets a new offer.

        Where the room must first be cleared, that begins only once they have accepted.
        """
        since = seconds(status.offered_at) if status.held_until else self._now
        accepted = bool(status.held_until and wrapper.answered)
        until = since + wrapper.workload.submitter.offer_hold + (SWITCH_WITHIN if accepted else 0)
        if self._passed(until):
            return statuses.missed(status, self._now)
        reclaiming = status.reclaiming or (preempts and accepted)
        return statuses.held(status, since, until, reclaiming=reclaiming)

    def _is_switching(self, wrapper: Wrapper) -> bool:
        """Return whether a user has stopped a server for this offer. No brief fault may end it."""
        usual = seconds(wrapper.status.offered_at) + wrapper.workload.submitter.offer_hold
        until = seconds(wrapper.status.held_until)
        return until > usual + 1 and not self._passed(until)

    @cached_property
    def _somebody_is_deciding(self) -> bool:
        """Two people who both miss their offers must not pass the room back and forth."""
        line = self.line
        preemptors = (one.workload for one in line.held_up if one.workload.key in line.preempting)
        return any(workload.submitter.offer_hold for workload in (*line.admitted, *preemptors))

    @cached_property
    def _in_front(self) -> set[str]:
        """The workloads whose statuses have figures. Figures change whenever anybody leaves, so
        keeping them current for the whole line would cost a write for everyone who waits."""
        seen: Counter[Outcome] = Counter()
        front = set()
        for key, verdict in self.line.verdicts.items():
            seen[verdict.outcome] += 1
            if seen[verdict.outcome] <= WITH_FIGURES:
                front.add(key)
        return front

    # Work that has been admitted

    def _admitted(
        self, wrapper: Wrapper, items: Mapping[str, ItemState], rejected: Sequence[Pod]
    ) -> Status:
        state, workload, now = self._state, wrapper.workload, self._now
        settings, pods = state.snapshot.settings, state.pods_of(workload)
        succeeded = [key for key, item in items.items() if item is ItemState.SUCCEEDED]
        status = statuses.running(statuses.with_terms(wrapper), pods, succeeded, now)
        if status.placed and not wrapper.status.placed:
            spots = (Spot(pod.node, pod.requests) for pod in pods)
            status = status.but(gpumodel=self._destinations.model_at(spots))
        line, admitted_at = self.line, workload.admission.admitted_at
        contested = not status.placed and line.unmanaged_pods.contests(state.shape_of(workload))
        if workload.phase is Phase.UNSCHEDULED and any(pod.node for pod in pods):
            status = status.but(startedat=moment(now))
            workload = workload.with_admission(admitted_at=now)
        elif workload.phase is Phase.UNSCHEDULED and pods:
            status, stays = self._unscheduled(workload, status, pods)
            if not status.canrun:
                return status
            workload = workload.with_request(time_limit=None)
            workload = workload.with_admission(admitted_at=seconds(status.admittedat))
            if stays:
                contested, workload = True, workload.with_request(min_available=0)
        elif workload.hides_pods and self._passed(admitted_at + settings.unschedulable_timeout):
            status = status.but(placed=True)
        status, workload = self._with_current_end(status, workload)
        ending = next_ending(workload, [*pods, *rejected], items, settings, contested)
        if cut := status.terms and status.terms.budget:
            self._passed((workload.ends_at or 0) - _RUNS_ON_WITHIN)
        if not (ending and self._passed(ending.at)):
            return self._making_way(wrapper, status)
        until = status.terms and not workload.admission.shortened and status.terms.until
        if ending.cause is Cause.TIME_LIMIT and until:
            cause = Cause.MAINTENANCE if until.maintenance else Cause.RESERVED
            ending = Ending(cause, ending.at, until.reservation)
        elif ending.cause is Cause.TIME_LIMIT and cut:
            ending = Ending(Cause.OVER_BUDGET, ending.at, cut.name)
        failed = [key for key, item in items.items() if item is ItemState.FAILED]
        return statuses.ended(status.but(finisheditems=(*succeeded, *failed)), wrapper, ending, now)

    def _making_way(self, wrapper: Wrapper, status: Status) -> Status:
        """Warn or evict work whose room is needed, and take the warning back if it is not."""
        workload, now = wrapper.workload, self._now
        warned_of, full = workload.admission.evict_at, now + self._notice
        stop, preemptor = self._stop_for(workload.key), self.line.victims.get(workload.key)
        # Evict only once the preemptor's status says that the room is for it. Otherwise older work
        # would take what is freed.
        is_sure = not preemptor or preemptor.phase is Phase.PREEMPTING
        if workload.request.spare:
            # Its pods' grace period is all the notice that it gets.
            due = self.line.spare.endings.get(workload.key)
            if preemptor and is_sure:
                due = Ending(Cause.PREEMPTED, now, f"{preemptor.title} needs what it holds")
            return statuses.ended(status, wrapper, due, now) if due else status
        if preemptor and (is_sure or not preemptor.submitter.needs_confirmation):
            # A pod's tenant could write a later time, and a reservation may have set one.
            at = min(warned_of or full, full) if workload.exists or stop else warned_of or full
            ending = Ending(Cause.RECLAIMED, at, preemptor.title)
        elif stop:
            # Work gets its whole notice, even from a reservation that was made at the last minute.
            ending, is_sure = replace(stop, at=max(stop.at, min(warned_of or full, full))), True
        elif preemptor and warned_of and not self._passed(warned_of):
            # It may be needed in a moment, and would then be warned a second time.
            return status
        else:
            return statuses.reprieved(status, now) if status.evictat else status
        if self._passed(ending.at) and is_sure:
            return statuses.ended(status, wrapper, ending, now)
        return statuses.on_notice(status, ending, now)

    def _stop_for(self, key: str) -> Ending | None:
        """Return the first end that a reservation or a budget sets, once it is time to warn."""
        stop, overrun = self._stops.get(key), self.line.allocations.budgets.overrun(key)
        if not (overrun and self._passed(overrun.at - max(self._notice, WARNING))):
            return stop
        return stop if stop and stop.at <= overrun.at else overrun

    def _with_current_end(self, status: Status, workload: Workload) -> tuple[Status, Workload]:
        """Let work that was to end before a window run on, if that is cancelled or put off."""
        state, terms = self._state, status.terms
        if not (terms and terms.until) or state.snapshot.outage or workload.admission.shortened:
            return status, workload
        began = workload.admission.admitted_at
        named = (one for one in state.snapshot.reservations if one.name == terms.until.reservation)
        if any(any(one.windows(began, began + terms.time_limit + 2 * HANDOVER)) for one in named):
            return status, workload
        limit, until = terms.until.asked and max(terms.until.asked, terms.time_limit), None
        more = (limit or math.inf) - terms.time_limit
        if (paid := self.line.allocations.budgets.more_time(workload.key)) < more:
            more = min(math.floor(paid), MAX_INT - terms.time_limit)
            limit = terms.time_limit + more
        if conflict := window_in_the_way(state, self._now, workload.key, more):
            reservation = conflict.occurrence.reservation
            limit = min(max(terms.time_limit, int(conflict.start - HANDOVER - began)), MAX_INT)
            until = Until(reservation.name, bool(reservation.node), terms.until.asked)
        terms = msgspec.structs.replace(terms, time_limit=limit, until=until)
        return status.but(terms=terms, message=""), workload.with_request(time_limit=limit or None)

    def _unscheduled(
        self, workload: Workload, status: Status, pods: Sequence[Pod]
    ) -> tuple[Status, bool]:
        """Return the status of work whose pods have no node, and whether they may wait for ever."""
        line, state, max_sizes = self.line, self._state, self.line.allocations.max_sizes
        snapshot, pod_sets = state.snapshot, state.shape_of(workload).pod_sets
        if snapshot.outage or snapshot.pools_outage:
            return status, True
        if status.reason != Outcome.UNKNOWN or not hopes_for_unseen_pool(snapshot, pod_sets):
            return status, False
        allocation = line.allocations.by_key.get(workload.key)
        has_room, newest = not (allocation and allocation.roomless), max_sizes.reached(pod_sets)
        if status.max_size_node and (has_room or not newest):
            # It has room at last, or its pool is growing again. The usual timeouts start from here.
            return status.but(max_size_node="", admittedat=moment(self._now)), False
        if has_room:
            return status, False
        fits_a_node = state.vacant.room.place(pod_sets) is not None
        if not newest:
            admitted_at = workload.admission.admitted_at
            at = max_size_shown_at(pods, self._scale_ups, snapshot.settings, admitted_at)
            if at is None or not self._passed(at):
                return status, False
            # A pool at zero whose first machine is on its way has not stopped.
            if not fits_a_node and self._node_is_coming(max_sizes.at_scheduler(pod_sets)):
                return status, False
            return status.but(max_size_node=max_sizes.newest_node(pod_sets)), True
        is_first = max_sizes.at_scheduler(pod_sets)[0].key == workload.key
        if is_first and workload.key not in line.to_requeue:
            # With no node that could ever hold it, there is no room to wait for, so it times out.
            return statuses.first_at_max_size(status, newest, fits_a_node), fits_a_node
        # A gate cannot be put back, so a model server's pod stays wherever it is in the line.
        if workload.exists:
            return status, True
        return statuses.requeued_at_max_size(status, newest, self._now), True

    def _node_is_coming(self, workloads: Iterable[Workload]) -> bool:
        scale_ups = self._scale_ups or {}
        return any(scale_ups.get(pod.uid) for one in workloads for pod in self._state.pods_of(one))

    # Gated pods that belong to a wrapper

    def _under_wrapper(self, pod: GatedPod, parent: Membership) -> Status:
        key = f"{pod.meta.namespace}/{parent.workload}"
        allocation = self.line.allocations.by_key.get(key) or self.line.spare.allocation_of(key)
        if allocation and self._is_admitted_for(pod.workload, parent, allocation):
            self._ungated[key] += pod.workload.request.demand
            # Its own teams annotation may be forged, and would count if it outlived the wrapper.
            return Status(state=RUNNING, canrun=True, teams=write_teams(allocation.owner.leaves))
        message = f"Its label names AppWrapper {key}, which has no GPUs left for it."
        return Status(state=PENDING, message=message)

    def _is_admitted_for(self, pod: Workload, parent: Membership, allocation: Allocation) -> bool:
        """Return whether the wrapper has GPUs left for this pod. A label alone proves nothing."""
        wrapper = allocation.workload
        # Pods that another controller makes for a wrapper have its label, but not its uid.
        if allocation.leaving or parent.uid not in ("", wrapper.uid) or pod.request.uncounted:
            return False
        used = total(one.requests for one in self._state.pods_of(wrapper) if not one.finished)
        used += self._ungated[wrapper.key] + pod.request.demand
        return not self._state.snapshot.settings.gpus(used - wrapper.request.demand)


def _checked(wrapper: Wrapper, status: Status) -> Status:
    """Return `status`, or raise if it makes a move that `TRANSITIONS` does not allow."""
    before, after = wrapper.workload.phase, phase_of(wrapper.meta, status)
    # Its submitter can write what decides its phase in line, and must not escape eviction by that.
    if before.admitted and after.in_line:
        after = Phase.WAITING
    if after is not before and after not in TRANSITIONS[before]:
        raise ValueError(f"A workload may not go from {before.name} to {after.name}.")
    return status


def _slim(status: Status, pod: GatedPod) -> Status:
    """Drop what the pod's own status already says, so that its changes cause no write."""
    counts = dict.fromkeys(("pending", "running", "succeeded", "failed", "generation"), 0)
    by_model = {name: count for name, count in status.charged.items() if model_of(name)}
    return status.but(
        conditions=(),
        queuejobstate="",
        isdispatched=False,
        charged=status.charged if pod.workload.request.pod_sets[0].device_claims else by_model,
        terms=None,
        user=None,
        notice="",
        **counts,
    )


async def answer_extensions(line: Line, wrappers: Iterable[Wrapper]) -> dict[str, Wrapper]:
    """Return the wrappers that ask for more time, by key, with the answers in their statuses."""
    snapshot = line.state.snapshot
    asking = [one for one in wrappers if _asks(one) or _may_run_on(line, one)]
    # Who would be made later cannot be told during an outage, so the requests stay open.
    if not asking or snapshot.outage or snapshot.quota_unseen:
        return {}
    return await in_thread(_answer_each, line, asking)


def _asks(wrapper: Wrapper) -> bool:
    # A gated pod's status is its tenant's to write, so it could not hold a grant.
    workload = wrapper.workload
    return workload.phase.admitted and not workload.exists and bool(wrapper.open_request)


def _may_run_on(line: Line, wrapper: Wrapper) -> bool:
    """Return whether work that a budget cut short is near its end, and there are hours again."""
    terms, workload = wrapper.status.terms, wrapper.workload
    if not (terms and terms.budget and workload.ends_at) or terms.until or workload.exists:
        return False
    is_near = workload.ends_at - _RUNS_ON_WITHIN <= line.now
    return is_near and line.allocations.budgets.more_time(workload.key) >= HANDOVER


def _answer_each(line: Line, asking: list[Wrapper]) -> dict[str, Wrapper]:
    """Answer them in order, so that each sees the time that those before it were given."""
    answers = {}
    for wrapper in asking:
        if (terms := wrapper.status.terms) is None:
            continue
        key, status, cut = wrapper.workload.key, wrapper.status, terms.budget
        in_full = (cut and cut.asked) or MAX_INT
        most = MAX_INT if wrapper.open_request else in_full
        found = extension(line, key, min(STEP, most - terms.time_limit))
        limit = terms.time_limit + found.added
        terms = msgspec.structs.replace(
            terms, time_limit=limit, budget=cut if limit < in_full else None
        )
        if wrapper.open_request:
            answer = Extension(wrapper.open_request, found.added, explain_extension(found))
            status = status.but(extension=answer)
        answers[key] = replace(
            wrapper,
            workload=wrapper.workload.with_request(time_limit=limit or None),
            status=status.but(terms=terms, message="" if cut and found.added else status.message),
        )
        if found.added and wrapper is not asking[-1]:
            line = extended(line, key, found.added)
    return answers
