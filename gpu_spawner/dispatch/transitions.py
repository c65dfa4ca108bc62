"""The next status of each wrapper, given one pass down the line."""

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
from gpu_spawner.core.scheduling.time_limits import HANDOVER
from gpu_spawner.dispatch import statuses
from gpu_spawner.dispatch.assumed import Arrivals
from gpu_spawner.dispatch.reservations import NO_STOPS, Stops
from gpu_spawner.dispatch.statuses import Destinations
from gpu_spawner.formats.appwrapper.gated_pod import GatedPod
from gpu_spawner.formats.appwrapper.status import PENDING, RUNNING, Extension, Status, Until, moment
from gpu_spawner.formats.appwrapper.wrapper import HOLD, Wrapper, phase_of
from gpu_spawner.formats.k8s.pod import write_teams
from gpu_spawner.formats.kind import MAX_INT, seconds
from gpu_spawner.threads import in_thread

# WAS The next status of each wrapper, given one pass down the line.
# How long room is held for a wrapper while its submitter is asked whether it is still there.
ANSWER_WITHIN = 5
# How many of those that wait for each reason have the figures in their status.
WITH_FIGURES = 20


class Transitions:
    """`offered` is what autoscalers have said of each pod, or None if that cannot be read."""

    def __init__(
        self,
        line: Line,
        notice: float,
        arrivals: Arrivals,
        offered: Mapping[str, bool] | None,
        stops: Stops = NO_STOPS,
    ) -> None:
        self._offered, self._ceilings = offered, line.allocations.max_sizes
        self.line = line
        # `due` is when something changes even if the cluster does not.
        self._stops, self.due = stops
        self._notice, self._arrivals = notice, arrivals
        self._destinations = Destinations(line)
        self._admitted = {workload.key for workload in line.admitted}

    def pods_of(self, workload: Workload) -> Sequence[Pod]:
        return self.line.state.pods_of(workload)

    @cached_property
    def _in_front(self) -> set[str]:
        """Those whose statuses have figures. Figures change whenever anybody leaves, so keeping
        them current for the whole line would cost a write for everyone who waits."""
        seen: Counter[Outcome] = Counter()
        front = set()
        for key, verdict in self.line.verdicts.items():
            seen[verdict.outcome] += 1
            if seen[verdict.outcome] <= WITH_FIGURES:
                front.add(key)
        return front

    @cached_property
    def _somebody_is_deciding(self) -> bool:
        """Two people who both miss their turns must not pass the room back and forth."""
        line = self.line
        given = (
            *line.admitted,
            *(one.workload for one in line.held_up if one.workload.key in line.preempting),
        )
        return any(workload.submitter.offer_hold for workload in given)

    def waiting(self, wrapper: Wrapper) -> Status:
        return _checked(wrapper, self._waiting(wrapper))

    def admitted(
        self, wrapper: Wrapper, items: Mapping[str, ItemState], rejected: Sequence[Pod] = ()
    ) -> Status:
        return _checked(wrapper, self._admitted_next(wrapper, items, rejected))

    def _waiting(self, wrapper: Wrapper) -> Status:
        line, workload, now = self.line, wrapper.workload, self.line.now
        if (verdict := line.verdicts.get(key := workload.key)) is None:
            return wrapper.status
        settings, first_seen = line.state.snapshot.settings, self._arrivals.of(workload)
        status = statuses.queued(wrapper, first_seen, line.state.owner_of(workload), settings, now)
        if workload.phase is Phase.HELD:
            return status
        if key in self._admitted or verdict.outcome is Outcome.WAITS_FOR_CAPACITY:
            status = status.but(max_size_node=self._ceilings.reached(line.flavors[key].pod_sets))
        if key in self._admitted:
            return self._given_room(wrapper, status, verdict)
        self._passed(first_seen + settings.keep_room_after)
        turn, attended = workload.submitter.offer_hold, workload.submitter.needs_confirmation
        # After a missed turn, it is back at the front once other work has taken the room.
        back = turn and not (key in line.passing or self._somebody_is_deciding)
        if workload.phase.lets_others_pass and not back:
            return statuses.unanswered(status, now).but(offered_at=status.offered_at or moment(now))
        if turn and key in line.preempting:
            return self._hold(wrapper, status, preempts=True)
        if self._is_switching(wrapper) and key not in line.preempting:
            return status
        # During back-off, keep the status that says why the workload was requeued.
        if not self._passed(workload.queueing.not_before) or verdict.admits:
            return status
        # Nobody is evicted, and no node is bought, for a submitter who may have gone.
        preempts, buys = key in line.preempting, verdict.outcome is Outcome.NEEDS_SCALE_UP
        asks = (
            attended
            and not turn
            and (buys or (preempts and workload.phase is not Phase.PREEMPTING))
        )
        figures, confirmed = key in self._in_front, not asks or wrapper.answered
        blocked = statuses.blocked(
            status, verdict, now, reclaiming=preempts and confirmed, figures=figures
        )
        if not confirmed:
            return self._invite(blocked.but(offered_at=status.offered_at))
        return blocked.but(offered_at=status.offered_at) if asks and buys else blocked

    def _given_room(self, wrapper: Wrapper, status: Status, verdict: Verdict) -> Status:
        line, workload = self.line, wrapper.workload
        confirmed = wrapper.answered and HOLD not in wrapper.meta.annotations
        if workload.submitter.needs_confirmation and not confirmed:
            status = self._destinations.offered_in(status, workload)
            return (
                self._hold(wrapper, status)
                if workload.submitter.offer_hold
                else self._invite(status)
            )
        workload = line.flavors[workload.key].applied_to(workload, line.state.snapshot)
        status = self._destinations.recorded_in(status, workload)
        teams = line.state.owner_of(workload).leaves
        return statuses.admitted(
            status, replace(wrapper, workload=workload), verdict, teams, line.now
        )

    def _invite(self, status: Status) -> Status:
        now = self.line.now
        usual = (seconds(status.offered_at) or now) + ANSWER_WITHIN
        if self._passed(max(usual, seconds(status.held_until))):
            return statuses.unanswered(status, now)
        return statuses.invited(status, now)

    def _hold(self, wrapper: Wrapper, status: Status, preempts: bool = False) -> Status:
        """Keep its room while a person decides. One who answers late gets a turn of its own.

        Where the room must first be cleared, that begins only once they have taken the turn.
        """
        now = self.line.now
        since = seconds(status.offered_at) if status.held_until else now
        taken = bool(status.held_until and wrapper.answered)
        until = since + wrapper.workload.submitter.offer_hold + (SWITCH_WITHIN if taken else 0)
        if self._passed(until):
            return statuses.missed(status, now)
        return statuses.held(
            status, since, until, reclaiming=status.reclaiming or (preempts and taken)
        )

    def _is_switching(self, wrapper: Wrapper) -> bool:
        """Whether its user has stopped a server for this turn. No brief fault may end it then."""
        status = wrapper.status
        usual = seconds(status.offered_at) + wrapper.workload.submitter.offer_hold
        return seconds(status.held_until) > usual + 1 and not self._passed(
            seconds(status.held_until)
        )

    def _admitted_next(
        self, wrapper: Wrapper, items: Mapping[str, ItemState], rejected: Sequence[Pod]
    ) -> Status:
        line, workload, now = self.line, wrapper.workload, self.line.now
        snapshot, pods = line.state.snapshot, self.pods_of(workload)
        succeeded = [key for key, state in items.items() if state is ItemState.SUCCEEDED]
        status = statuses.running(statuses.with_terms(wrapper), pods, succeeded, now)
        if status.placed and not wrapper.status.placed:
            spots = (Spot(pod.node, pod.requests) for pod in pods)
            status = status.but(gpumodel=self._destinations.model_at(spots))
        contested = not status.placed and line.unmanaged_pods.contests(
            line.state.shape_of(workload)
        )
        if workload.phase is Phase.UNSCHEDULED and any(pod.node for pod in pods):
            status, workload = (
                status.but(startedat=moment(now)),
                workload.with_admission(admitted_at=now),
            )
        elif workload.phase is Phase.UNSCHEDULED and pods:
            status, stays = self._at_scheduler(workload, status, pods)
            if not status.canrun:
                return status
            workload = workload.with_request(time_limit=None)
            workload = workload.with_admission(admitted_at=seconds(status.admittedat))
            if stays:
                contested, workload = True, workload.with_request(min_available=0)
        elif workload.hides_pods and self._passed(
            workload.admission.admitted_at + snapshot.settings.unschedulable_timeout
        ):
            status = status.but(placed=True)
        status, workload = self._with_current_end(status, workload)
        ending = next_ending(workload, [*pods, *rejected], items, snapshot.settings, contested)
        if ending and self._passed(ending.at):
            until = status.terms and not workload.admission.shortened and status.terms.until
            if ending.cause is Cause.TIME_LIMIT and until:
                cause = Cause.MAINTENANCE if until.maintenance else Cause.RESERVED
                ending = Ending(cause, ending.at, until.reservation)
            failed = [key for key, state in items.items() if state is ItemState.FAILED]
            return statuses.ended(
                status.but(finisheditems=(*succeeded, *failed)), wrapper, ending, now
            )
        return self._making_way(wrapper, status)

    def _making_way(self, wrapper: Wrapper, status: Status) -> Status:
        """Give it notice, evict it or spare it."""
        workload, now = wrapper.workload, self.line.now
        warned_of, full = workload.admission.evict_at, now + self._notice
        stop, preemptor = self._stops.get(workload.key), self.line.victims.get(workload.key)
        # Evict only once the preemptor's status says that the room is for it. Otherwise older work
        # would take what is freed.
        is_sure = not preemptor or preemptor.phase is Phase.PREEMPTING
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

    def _with_current_end(self, status: Status, workload: Workload) -> tuple[Status, Workload]:
        """Work that was to end before a window runs on if that is cancelled or put off."""
        state, terms = self.line.state, status.terms
        if not (terms and terms.until) or state.snapshot.outage or workload.admission.shortened:
            return status, workload
        began = workload.admission.admitted_at
        named = (one for one in state.snapshot.reservations if one.name == terms.until.reservation)
        if any(any(one.windows(began, began + terms.time_limit + 2 * HANDOVER)) for one in named):
            return status, workload
        limit, until = terms.until.asked and max(terms.until.asked, terms.time_limit), None
        more = (limit or math.inf) - terms.time_limit
        if conflict := window_in_the_way(state, self.line.now, workload.key, more):
            reservation = conflict.occurrence.reservation
            limit = min(max(terms.time_limit, int(conflict.start - HANDOVER - began)), MAX_INT)
            until = Until(reservation.name, bool(reservation.node), terms.until.asked)
        longer = workload.with_request(time_limit=limit or None)
        return statuses.with_end(status, terms, limit, until), longer

    def _at_scheduler(
        self, workload: Workload, status: Status, pods: Sequence[Pod]
    ) -> tuple[Status, bool]:
        """The status of work whose pods have no node, and whether they may wait without limit."""
        line, ceilings, now = self.line, self._ceilings, self.line.now
        snapshot, pod_sets = line.state.snapshot, line.state.shape_of(workload).pod_sets
        if snapshot.outage or snapshot.pools_outage:
            return status, True
        if status.reason != Outcome.UNKNOWN or not hopes_for_unseen_pool(snapshot, pod_sets):
            return status, False
        allocation = line.allocations.by_key.get(workload.key)
        has_room, ceiling = not (allocation and allocation.roomless), ceilings.reached(pod_sets)
        if has_room or (status.max_size_node and not ceiling):
            # Its turn has come, or its pool is growing again. The usual timeouts start from here.
            return status.but(
                max_size_node="", admittedat=moment(now)
            ) if status.max_size_node else status, False
        some_node_could = line.state.vacant.room.place(pod_sets) is not None
        if not ceiling:
            at = max_size_shown_at(
                pods, self._offered, snapshot.settings, workload.admission.admitted_at
            )
            if at is None or not self._passed(at):
                return status, False
            # A pool at zero whose first machine is on its way has not stopped.
            if not some_node_could and self._machine_is_offered(ceilings.at_scheduler(pod_sets)):
                return status, False
            return status.but(max_size_node=ceilings.newest_node(pod_sets)), True
        if (
            ceilings.at_scheduler(pod_sets)[0].key == workload.key
            and workload.key not in line.to_requeue
        ):
            # With no node that could ever hold it, there is no turn to wait for, so it times out.
            record = statuses.at_ceiling if some_node_could else statuses.unoffered
            return record(status, ceiling), some_node_could
        # A gate cannot be put back, so a model server's pod stays wherever it is in the line.
        return status if workload.exists else statuses.recalled(status, ceiling, now), True

    def _machine_is_offered(self, workloads: Iterable[Workload]) -> bool:
        offered = self._offered or {}
        return any(offered.get(pod.uid) for one in workloads for pod in self.pods_of(one))

    def _passed(self, deadline: float) -> bool:
        if deadline > self.line.now:
            self.due = min(self.due, deadline)
        return deadline <= self.line.now


def _checked(wrapper: Wrapper, status: Status) -> Status:
    before, after = wrapper.workload.phase, phase_of(wrapper.meta, status)
    # Its submitter can write what decides its phase in line, and must not escape eviction by that.
    if before.admitted and after.in_line:
        after = Phase.WAITING
    if after is not before and after not in TRANSITIONS[before]:
        raise ValueError(f"A workload may not go from {before.name} to {after.name}.")
    return status


# WAS The next status of each pod that waits, or has waited, behind our scheduling gate.
class Gates:
    def __init__(self, steps: Transitions) -> None:
        self._steps = steps
        self._lifted: defaultdict[str, Resources] = defaultdict(Resources)

    def next(self, pod: GatedPod) -> Status:
        if pod.workload.phase is Phase.ENDED:
            return pod.status
        if pod.parent:
            return self._under_wrapper(pod, pod.parent)
        if pod.workload.phase.in_line:
            return _slim(self._steps.waiting(pod), pod)
        return _slim(self._steps.admitted(pod, {}), pod)

    def _under_wrapper(self, pod: GatedPod, parent: Membership) -> Status:
        key = f"{pod.meta.namespace}/{parent.workload}"
        allocation = self._steps.line.allocations.by_key.get(key)
        # Pods that another controller makes for a wrapper have its label, but not its uid.
        admitted = (
            allocation and not allocation.leaving and parent.uid in ("", allocation.workload.uid)
        )
        if allocation and admitted and self._covered(pod, allocation):
            # Its own teams annotation may be forged, and would count if it outlived the wrapper.
            return Status(state=RUNNING, canrun=True, teams=write_teams(allocation.owner.leaves))
        return Status(
            state=PENDING,
            message=f"Its label names AppWrapper {key}, which holds no spare GPUs for it.",
        )

    def _covered(self, pod: GatedPod, allocation: Allocation) -> bool:
        """Whether its wrapper was admitted for this pod too. A label alone proves nothing."""
        allocations, key = self._steps.line.allocations, allocation.workload.key
        others = self._steps.pods_of(allocation.workload)
        after = total(other.requests for other in others if not other.finished)
        after += self._lifted[key] + pod.workload.request.demand
        if pod.workload.request.uncounted or allocations.snapshot.settings.gpus(
            after - allocation.workload.request.demand
        ):
            return False
        self._lifted[key] += pod.workload.request.demand
        return True


def _slim(status: Status, pod: GatedPod) -> Status:
    """Without what the pod's own status already says, so that its changes cause no write."""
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


# WAS Answering running wrappers that ask for more time.
async def answer_extensions(line: Line, wrappers: Iterable[Wrapper]) -> dict[str, Wrapper]:
    """Those that ask, by workload key, as they will be once their answers are written."""
    snapshot, asking = line.state.snapshot, list(filter(_asks, wrappers))
    # Who would be made later cannot be told during an outage, so the requests stay open.
    if not asking or snapshot.outage or snapshot.quota_unseen:
        return {}
    return await in_thread(_answer_in_turn, line, asking)


def _asks(wrapper: Wrapper) -> bool:
    # A gated pod's status is its tenant's to write, so it could not hold a grant.
    workload = wrapper.workload
    return workload.phase.admitted and not workload.exists and bool(wrapper.open_request)


def _answer_in_turn(line: Line, asking: list[Wrapper]) -> dict[str, Wrapper]:
    """Each sees the time that those before it were given."""
    answers = {}
    for wrapper in asking:
        if (terms := wrapper.status.terms) is None:
            continue
        key = wrapper.workload.key
        found = extension(line, key, min(STEP, MAX_INT - terms.time_limit))
        terms = msgspec.structs.replace(terms, time_limit=terms.time_limit + found.added)
        answer = Extension(wrapper.open_request, found.added, explain_extension(found))
        answers[key] = replace(
            wrapper,
            workload=wrapper.workload.with_request(time_limit=terms.time_limit or None),
            status=wrapper.status.but(terms=terms, extension=answer),
        )
        if found.added and wrapper is not asking[-1]:
            line = extended(line, key, found.added)
    return answers
