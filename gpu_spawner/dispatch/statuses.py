"""How a wrapper's status moves. Conditions follow MCAD's names and order."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec

from gpu_spawner.core.fit.nodes import Exclusion
from gpu_spawner.core.fit.room import Spot
from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.model.cluster import Pod, Teams
from gpu_spawner.core.model.constraints import Selector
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
    Cause.ITEM_FAILED: "ItemFailed",
    Cause.ITEM_DELETED: "ItemDeleted",
    Cause.TIME_LIMIT: "DispatchDeadlineExceeded",
    Cause.UNSCHEDULABLE: "PodsFailedScheduling",
    Cause.TOO_FEW_PODS: "MinPodsNotRunning",
    Cause.NOT_CREATED: "ItemCreationFailure.",
    Cause.REJECTED: "ItemCreationFailure.",
    Cause.RECLAIMED: "QuotaReclaimed",
    Cause.RESERVED: "Reserved",
    Cause.MAINTENANCE: "Maintenance",
    Cause.OUTGROWN: "ItemOutgrewAdmission",
}


def queued(
    wrapper: Wrapper, first_seen: float, owner: Owner, settings: Settings, now: float
) -> Status:
    """What every waiting wrapper has, whether or not it can start."""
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
    status = _without_offer(status)
    return status.with_condition("Backoff", now, "AppWrapperNotRunnable.", message).but(
        reason=verdict.outcome.value,
        message=message,
        notice=notice,
        reclaiming=reclaiming,
        notbefore=None,
        offered_at=None,
        away=False,
    )


def invited(status: Status, now: float) -> Status:
    return status.but(offered_at=status.offered_at or moment(now))


def _without_offer(status: Status) -> Status:
    return status.but(held_until=None, nodes=(), excluded_nodes=(), excluded_gpu_nodes=())


def unanswered(status: Status, now: float) -> Status:
    return (
        _without_offer(status)
        .with_condition("Backoff", now, "SubmitterAway", admins.AWAY)
        .but(
            reason=SUBMITTER_AWAY,
            message=admins.AWAY,
            notice="",
            away=True,
            forfeited=status.forfeited or status.reclaiming,
            reclaiming=False,
        )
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
    """The invitation is a new one, so that an answer that was never acted on no longer counts."""
    return unanswered(status, now).but(offered_at=moment(now), missed=status.missed + 1)


def admitted(
    status: Status, wrapper: Wrapper, verdict: Verdict, teams: Teams, now: float
) -> Status:
    """The record of admission. It is written before any object, so a restart finds the charge."""
    released = verdict.outcome is not Outcome.STARTS_NOW
    items, terms = wrapper.workload.request.items, _terms(wrapper)
    if window := verdict.ends_before:
        until = Until(window.reservation.name, bool(window.reservation.node), terms.time_limit)
        terms = msgspec.structs.replace(terms, time_limit=min(window.fits, MAX_INT), until=until)
    return status.with_condition("Dispatched", now, "AppWrapperRunnable").but(
        state=RUNNING,
        canrun=True,
        reason=verdict.outcome.value if released else "",
        message=admins.explain(verdict) if released or window else "",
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
    """The first release recorded no terms. Work that it admitted is held to its present spec."""
    status = wrapper.status
    return status if status.terms or wrapper.fault else status.but(terms=_terms(wrapper))


def _terms(wrapper: Wrapper) -> Terms:
    return Terms.of(wrapper.workload, wrapper.max_requeues)


def with_end(status: Status, terms: Terms, time_limit: int, until: Until | None) -> Status:
    return status.but(
        terms=msgspec.structs.replace(terms, time_limit=time_limit, until=until), message=""
    )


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
        status = status if status.terms and status.terms.until else status.but(message="")
    if status.running and status.queuejobstate == "Dispatched":
        status = status.with_condition("Running", now, "PodsRunning")
    return status


def on_notice(status: Status, ending: Ending, now: float) -> Status:
    message = admins.explain_ending(ending)
    return status.with_condition("PreemptCandidate", now, _MCAD_REASONS[ending.cause], message).but(
        reason=ending.cause.value,
        message=message,
        notice=users.explain_ending(ending),
        evictat=moment(ending.at),
    )


def reprieved(status: Status, now: float) -> Status:
    conditions = tuple(found for found in status.conditions if found.type != "PreemptCandidate")
    status = status.but(conditions=conditions, reason="", message="", notice="", evictat=None)
    return status.with_condition("Running", now, "PodsRunning")


def ended(status: Status, wrapper: Wrapper, ending: Ending, now: float) -> Status:
    """It gives up its admission. `objects` stays until they have been deleted."""
    cause, message = ending.cause, admins.explain_ending(ending)
    reason = _MCAD_REASONS[cause]
    requeues = cause.requeues and not 0 < wrapper.max_requeues <= status.requeues
    # A pod that was never placed can be made again unnoticed. One that ran cannot.
    if not wrapper.workload.submitter.requeues and (status.placed or cause.makes_way):
        requeues = False
    status = status.but(
        canrun=False,
        reason=cause.value,
        message=message,
        notice=users.explain_ending(ending),
        evictat=None,
    )
    if not requeues:
        state = COMPLETED if cause is Cause.COMPLETED else FAILED
        return status.with_condition(state, now, reason, message).but(state=state)
    pause = min(_FIRST_PAUSE << min(status.requeues, 10), _LONGEST_PAUSE)
    status = status.with_condition("PreemptCandidate", now, reason, message)
    return back_in_line(status.with_condition("Backoff", now, "PreemptionTriggered", message)).but(
        requeues=status.requeues + 1,
        requeuedat=moment(now),
        notbefore=None if cause.makes_way else moment(now + pause),
        evicted=status.evicted or cause is Cause.RECLAIMED,
    )


def back_in_line(status: Status) -> Status:
    """Without the record of its last admission. A promotion lasts until it has had its turn."""
    controls = status.controls and status.controls.but(shortened=False)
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
        excluded_nodes=(),
        excluded_gpu_nodes=(),
        teams="",
        placed=False,
        released=False,
        reclaiming=False,
        finisheditems=(),
    )


# WAS What autoscalers have said about our pending pods, and the statuses that follow from it.
_AT_CEILING = Verdict(Outcome.WAITS_FOR_CAPACITY, AtMaxSize())


def at_ceiling(status: Status, ceiling: str) -> Status:
    """It stays at the scheduler, to be first for the next GPU or machine."""
    return status.but(
        max_size_node=ceiling, message=admins.FIRST_AT_MAX_SIZE, notice=users.FIRST_AT_MAX_SIZE
    )


def unoffered(status: Status, ceiling: str) -> Status:
    """No node could hold it, and no machine has been offered for it or its like."""
    return at_ceiling(status, ceiling).but(notice=users.NO_MACHINE_OFFERED)


def recalled(status: Status, ceiling: str, now: float) -> Status:
    message = admins.explain(_AT_CEILING)
    return (
        back_in_line(status)
        .with_condition("Backoff", now, "AppWrapperNotRunnable.", message)
        .but(
            reason=_AT_CEILING.outcome.value,
            message=message,
            notice=users.explain(_AT_CEILING),
            max_size_node=ceiling,
        )
    )


# WAS Where admitted work is to go, as its status records it: the model, the nodes and the pins.
# Each is a term in every pod's affinity. Work that spans more nodes fills them wherever it goes.
_MOST_STEERED_NODES = 32


class Destinations:
    def __init__(self, line: Line) -> None:
        self._line, self._settings = line, line.state.snapshot.settings

    def offered_in(self, status: Status, workload: Workload) -> Status:
        """The next pass takes an offer first, before it knows whom else the pods must keep clear
        of. So the nodes that are ruled out now stay so, for as long as the offer stands."""
        spots = self._line.allocations.by_key[workload.key].spots
        nodes = tuple(dict.fromkeys(spot.node for spot in spots))
        exclusion = self._line.flavors[workload.key].exclusion or Exclusion()
        fences = [write_selector(one) if one else () for one in exclusion]
        if nodes and nodes == status.nodes:
            fences = list(map(_both, (status.excluded_nodes, status.excluded_gpu_nodes), fences))
        return status.but(nodes=nodes, excluded_nodes=fences[0], excluded_gpu_nodes=fences[1])

    def recorded_in(self, status: Status, workload: Workload) -> Status:
        """`workload` is as this pass admitted it, held to any model that it is charged for."""
        allocation = self._line.allocations.by_key[workload.key]
        spots = [spot for spot in allocation.spots if self._settings.gpus(spot.requests)]
        nodes = tuple(dict.fromkeys(spot.node for spot in spots))
        model_affinity = {
            named_model(pods): write_selector(self._pin(pods, nodes if workload.exists else None))
            for pods in workload.request.pod_sets
            if pods.need and self._settings.gpus(pods.requests)
        }
        steered = self._settings.steers and len(nodes) <= _MOST_STEERED_NODES
        return self.offered_in(status, workload).but(
            gpumodel=self.model_at(spots),
            nodes=nodes if steered else (),
            model_affinity=model_affinity,
        )

    def model_at(self, spots: Iterable[Spot]) -> str:
        nodes = self._line.state.room.nodes
        found = (
            model_on(nodes[node].labels, resource)
            for node, requests in spots
            if node in nodes
            for resource in self._settings.gpus(requests)
        )
        return ",".join(sorted({model.id for model in found if model.name}))

    def _pin(self, pods: PodSet, gated_for: tuple[str, ...] | None) -> Selector:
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
    """An exclusion has one term, all of whose requirements must hold."""
    requirements = tuple(dict.fromkeys(need for term in (*one, *other) for need in term))
    return (requirements,) if requirements else ()
