"""The fields that each of the dispatcher's moves sets in a status.

Each function returns the status after the move that it is named for. `transitions` chooses among
them. Conditions follow MCAD's names and order.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec

from gpu_spawner.core.fit.nodes import Exclusion
from gpu_spawner.core.fit.room import Spot
from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.model.cluster import Pod, Teams
from gpu_spawner.core.model.constraints import Selector
from gpu_spawner.core.model.dra import by_card
from gpu_spawner.core.model.gpus import model_on
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import AtMaxSize, Outcome, Verdict
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.quota.owner import TEAM_LABEL, Owner
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.core.scheduling.flavors.model_labels import ModelLabels
from gpu_spawner.core.scheduling.flavors.quota_by_model import named_model
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.formats.appwrapper.status import (
    COMPLETED,
    FAILED,
    OFFER_HELD,
    PENDING,
    RUNNING,
    SUBMITTER_AWAY,
    BudgetCut,
    Status,
    StoredSelector,
    Terms,
    Until,
    moment,
    write_selector,
)
from gpu_spawner.formats.appwrapper.wrapper import Wrapper
from gpu_spawner.formats.k8s.pod import write_teams
from gpu_spawner.formats.kind import MAX_INT

_FIRST_PAUSE = 5
_LONGEST_PAUSE = 10 * 60
_MCAD_REASONS = {
    Cause.COMPLETED: "PodsCompleted",
    Cause.USER_DELETED: "UserDeleted",
    Cause.ITEM_FAILED: "ItemFailed",
    Cause.ITEM_DELETED: "ItemDeleted",
    Cause.TIME_LIMIT: "DispatchDeadlineExceeded",
    Cause.UNSCHEDULABLE: "PodsFailedScheduling",
    Cause.TOO_FEW_PODS: "MinPodsNotRunning",
    Cause.NOT_CREATED: "ItemCreationFailure.",
    Cause.REJECTED: "ItemCreationFailure.",
    Cause.RECLAIMED: "QuotaReclaimed",
    Cause.PREEMPTED: "Preempted",
    Cause.RESERVED: "Reserved",
    Cause.MAINTENANCE: "Maintenance",
    Cause.OVER_BUDGET: "OverBudget",
    Cause.OUTGROWN: "ItemOutgrewAdmission",
}

# Each node is a term in every pod's affinity. Work that spans more fills them wherever it goes.
_MOST_STEERED_NODES = 32


def queued(
    wrapper: Wrapper, first_seen: float, owner: Owner, settings: Settings, now: float
) -> Status:
    """Set what every waiting wrapper has, whether or not it can start."""
    status, workload = wrapper.status, wrapper.workload
    if not status.conditions:
        status = status.with_condition("Init", now).but(user=workload.submitter.user)
        status = status.with_condition("Queueing", now, "AwaitingHeadOfLine")
        status = status.with_condition("HeadOfLine", now, "FrontOfQueue.")
    return status.but(
        state=PENDING,
        controllerfirsttimestamp=status.controllerfirsttimestamp or moment(first_seen),
        team=owner.quota_team or workload.submitter.labels.get(TEAM_LABEL, ""),
        totalgpu=settings.gpu_count(workload.request.demand),
    )


def blocked(
    status: Status, verdict: Verdict, now: float, *, reclaiming: bool, figures: bool
) -> Status:
    message = admins.explain(verdict) if figures else admins.summarise(verdict)
    notice = users.explain(verdict) if figures else users.summarise(verdict)
    if reclaiming:
        message, notice = f"{message} {admins.RECLAIMING}", f"{notice} {users.RECLAIMING}"
    status = _not_runnable(_without_offer(status), verdict, message, notice, now)
    return status.but(reclaiming=reclaiming, notbefore=None, offered_at=None, away=False)


def _not_runnable(
    status: Status, verdict: Verdict, message: str, notice: str, now: float
) -> Status:
    status = status.with_condition("Backoff", now, "AppWrapperNotRunnable.", message)
    return status.but(reason=verdict.reason, message=message, notice=notice)


def offered(status: Status, now: float) -> Status:
    return status.but(offered_at=status.offered_at or moment(now))


def _without_offer(status: Status) -> Status:
    return status.but(held_until=None, nodes=(), excluded_nodes=(), excluded_gpu_nodes=())


def unanswered(status: Status, now: float) -> Status:
    status = _without_offer(status).with_condition("Backoff", now, "SubmitterAway", admins.AWAY)
    return status.but(
        reason=SUBMITTER_AWAY,
        message=admins.AWAY,
        notice="",
        away=True,
        forfeited=status.forfeited or status.reclaiming,
        reclaiming=False,
    )


def held(status: Status, since: float, until: float, *, reclaiming: bool) -> Status:
    return status.but(
        reason=OFFER_HELD,
        message=admins.OFFER_HELD,
        notice="",
        offered_at=moment(since),
        held_until=moment(until),
        reclaiming=reclaiming,
        away=False,
    )


def missed(status: Status, now: float) -> Status:
    """Count a lapsed offer, and renew its id so that an answer that was never acted on is void."""
    return unanswered(status, now).but(offered_at=moment(now), missed=status.missed + 1)


def admitted(
    status: Status, wrapper: Wrapper, verdict: Verdict, teams: Teams, now: float
) -> Status:
    """Record the admission. It is written before any object, so a restart finds the charge."""
    released = verdict.outcome is not Outcome.STARTS_NOW
    items, terms = wrapper.workload.request.items, _terms(wrapper)
    if cut := verdict.cut_to_budget:
        budget = BudgetCut(cut.balance.budget.name, terms.time_limit)
        terms = msgspec.structs.replace(terms, time_limit=cut.fits, budget=budget)
    if (window := verdict.ends_before) and window.fits == verdict.time_given:
        until = Until(window.reservation.name, bool(window.reservation.node), terms.time_limit)
        terms = msgspec.structs.replace(terms, time_limit=min(window.fits, MAX_INT), until=until)
    return status.with_condition("Dispatched", now, "AppWrapperRunnable").but(
        state=RUNNING,
        canrun=True,
        reason=verdict.outcome.value if released else "",
        message=admins.explain(verdict) if released or window or cut else "",
        notice=users.explain(verdict) if released else "",
        teams=write_teams(teams),
        charged=dict(wrapper.workload.request.demand),
        terms=terms,
        systempriority=wrapper.workload.request.priority,
        generation=wrapper.meta.generation,
        objects=tuple(f"{item.api_version}/{item.key}" for item in items),
        admittedat=moment(now),
        released=released,
        notbefore=None,
        offered_at=None,
        held_until=None,
        away=False,
        reclaiming=False,
    )


def with_terms(wrapper: Wrapper) -> Status:
    """Hold work to its present spec if the first release, which recorded no terms, admitted it."""
    status = wrapper.status
    return status if status.terms or wrapper.fault else status.but(terms=_terms(wrapper))


def _terms(wrapper: Wrapper) -> Terms:
    return Terms.of(wrapper.workload, wrapper.max_requeues)


def counted(status: Status, pods: Sequence[Pod]) -> Status:
    phases = Counter(pod.phase for pod in pods)
    return status.but(
        pending=phases["Pending"],
        running=phases["Running"],
        succeeded=phases["Succeeded"],
        failed=phases["Failed"],
    )


def running(status: Status, pods: Sequence[Pod], finished: Sequence[str], now: float) -> Status:
    status = counted(status, pods).but(isdispatched=True, finisheditems=tuple(finished))
    if not status.placed and pods and all(pod.node for pod in pods):
        status = status.but(placed=True, reason="", notice="")
        is_cut = status.terms and (status.terms.until or status.terms.budget)
        status = status if is_cut else status.but(message="")
    if status.running and status.queuejobstate == "Dispatched":
        status = status.with_condition("Running", now, "PodsRunning")
    return status


def on_notice(status: Status, ending: Ending, now: float) -> Status:
    status = _explained(status, ending).but(evictat=moment(ending.at))
    reason = _MCAD_REASONS[ending.cause]
    return status.with_condition("PreemptCandidate", now, reason, status.message)


def _explained(status: Status, ending: Ending) -> Status:
    message, notice = admins.explain_ending(ending), users.explain_ending(ending)
    return status.but(reason=ending.cause.value, message=message, notice=notice)


def reprieved(status: Status, now: float) -> Status:
    conditions = tuple(found for found in status.conditions if found.type != "PreemptCandidate")
    status = status.but(conditions=conditions, reason="", message="", notice="", evictat=None)
    return status.with_condition("Running", now, "PodsRunning")


def ended(status: Status, wrapper: Wrapper, ending: Ending, now: float) -> Status:
    """End the run, and requeue it if it may. `objects` stays until they have been deleted."""
    status = _explained(status, ending).but(canrun=False, evictat=None)
    cause, reason, message = ending.cause, _MCAD_REASONS[ending.cause], status.message
    requeues = cause.requeues and not 0 < wrapper.max_requeues <= status.requeues
    # A pod that was never placed can be made again unnoticed. One that ran cannot.
    if not wrapper.workload.submitter.requeues and (status.placed or cause.makes_way):
        requeues = False
    if not requeues:
        state = COMPLETED if cause is Cause.COMPLETED else FAILED
        return status.with_condition(state, now, reason, message).but(state=state)
    pause = min(_FIRST_PAUSE << min(status.requeues, 10), _LONGEST_PAUSE)
    status = status.with_condition("PreemptCandidate", now, reason, message)
    return _back_in_line(status.with_condition("Backoff", now, "PreemptionTriggered", message)).but(
        requeues=status.requeues + 1,
        requeuedat=moment(now),
        notbefore=None if cause.makes_way else moment(now + pause),
        evicted=status.evicted or cause is Cause.RECLAIMED,
    )


def _back_in_line(status: Status) -> Status:
    """Clear the record of the last admission. A promotion lasts until the work has been placed."""
    controls = status.controls and status.controls.but(shortened=False, extended=False)
    return status.but(
        controls=None if status.placed else controls,
        state=PENDING,
        canrun=False,
        evictat=None,
        admittedat=None,
        startedat=None,
        charged={},
        terms=None,
        gpumodel="",
        nodes=(),
        model_affinity={},
        volumenodes={},
        excluded_nodes=(),
        excluded_gpu_nodes=(),
        teams="",
        placed=False,
        released=False,
        reclaiming=False,
        finisheditems=(),
    )


def first_at_max_size(status: Status, newest_node: str, fits_a_node: bool) -> Status:
    """Leave unscheduled work at the scheduler, to be first for the next GPU or machine."""
    notice = users.FIRST_AT_MAX_SIZE if fits_a_node else users.NO_MACHINE_OFFERED
    return status.but(max_size_node=newest_node, message=admins.FIRST_AT_MAX_SIZE, notice=notice)


def requeued_at_max_size(status: Status, newest_node: str, now: float) -> Status:
    """Put unscheduled work back in line, since its pool has stopped growing."""
    verdict = Verdict(Outcome.WAITS_FOR_CAPACITY, AtMaxSize())
    status = _back_in_line(status).but(max_size_node=newest_node)
    return _not_runnable(status, verdict, admins.explain(verdict), users.explain(verdict), now)


class Destinations:
    """Where a pass has sent each workload, as a status records it: model, nodes and affinity."""

    def __init__(self, line: Line) -> None:
        self._line, self._settings = line, line.state.snapshot.settings

    def offered_in(self, status: Status, workload: Workload) -> Status:
        """Add the nodes that the workload is offered, and those that it must keep off.

        The next pass takes an offer first, before it knows whom else the pods must keep clear of.
        So the nodes that are ruled out now stay so, for as long as the offer stands.
        """
        spots = self._line.allocation_of(workload.key).spots
        nodes = tuple(dict.fromkeys(spot.node for spot in spots))
        exclusion = self._line.flavors[workload.key].exclusion or Exclusion()
        excluded, for_gpus = (write_selector(one) if one else () for one in exclusion)
        if nodes and nodes == status.nodes:
            excluded = _both(status.excluded_nodes, excluded)
            for_gpus = _both(status.excluded_gpu_nodes, for_gpus)
        return status.but(nodes=nodes, excluded_nodes=excluded, excluded_gpu_nodes=for_gpus)

    def recorded_in(self, status: Status, workload: Workload) -> Status:
        """Add all that admission fixes. `workload` is held to any model that it is charged for."""
        allocation = self._line.allocation_of(workload.key)
        spots = [spot for spot in allocation.spots if self._settings.gpus(spot.requests)]
        nodes = tuple(dict.fromkeys(spot.node for spot in spots))
        gated_for = nodes if workload.exists else None
        model_affinity = {
            named_model(pods): write_selector(self._model_affinity(pods, gated_for))
            for pods in workload.request.pod_sets
            if pods.need and self._settings.gpus(pods.requests)
        }
        steered = self._settings.steers and len(nodes) <= _MOST_STEERED_NODES
        # Older releases of Karpenter add no node for a pod with a preference that names one.
        steered = steered and not allocation.roomless
        return self.offered_in(status, workload).but(
            gpumodel=self.model_at(spots),
            nodes=nodes if steered else (),
            model_affinity=model_affinity,
            volumenodes=self._line.state.volumes.nodes_of(workload),
        )

    def model_at(self, spots: Iterable[Spot]) -> str:
        nodes = self._line.state.room.nodes
        found = (
            model_on(labels, resource)
            for node, requests in spots
            if node in nodes
            for resource in self._settings.gpus(requests)
            for labels, count in by_card(nodes[node].labels, resource, requests)
            if count
        )
        return ",".join(sorted({model.id for model in found if model.name}))

    def _model_affinity(self, pods: PodSet, gated_for: tuple[str, ...] | None) -> Selector:
        resource = next(iter(self._settings.gpus(pods.requests)))
        selector = self._labels.selector_for(pods.need, resource)
        if gated_for is None:
            return selector
        # The API server lets a gated pod's terms be narrowed, but none be added. So it gets just
        # one of ours: that of the node where it is expected.
        nodes = [self._line.state.room.nodes[name] for name in gated_for]
        alone = [Selector((term,)) for term in selector.terms]
        return next((s for s in alone if all(s.matches(n.name, n.labels) for n in nodes)), alone[0])

    @cached_property
    def _labels(self) -> ModelLabels:
        return ModelLabels(self._line.state.snapshot)


def _both(one: StoredSelector, other: StoredSelector) -> StoredSelector:
    """Join two exclusions. Each has one term, all of whose requirements must hold."""
    requirements = tuple(dict.fromkeys(need for term in (*one, *other) for need in term))
    return (requirements,) if requirements else ()
