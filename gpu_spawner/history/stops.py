"""How a run comes to be stopped: when its user was warned, and what it makes way for.

All of it is read from what the cluster keeps, so a hub that was down at the time still learns it.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import owner_of
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.time_limits import warning_before
from gpu_spawner.formats.appwrapper.status import Condition, Status
from gpu_spawner.formats.jobs import JOB_LABEL
from gpu_spawner.formats.k8s.pod import HUB_USER
from gpu_spawner.formats.kind import seconds
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL, KueueWorkload
from gpu_spawner.history.observations import Stop
from gpu_spawner.history.schema import Actor, End, Preemptor

# The reasons of the condition PreemptCandidate, which outlasts the status's own reason.
_ENDINGS = {
    "QuotaReclaimed": End.RECLAIMED,
    "Preempted": End.EVICTED,
    "Reserved": End.RESERVED,
    "Maintenance": End.MAINTENANCE,
    "OverBudget": End.OVER_BUDGET,
}
_WINDOWS: dict[str, str] = {
    End.RESERVED: Preemptor.RESERVATION,
    End.MAINTENANCE: Preemptor.MAINTENANCE,
}
# How the dispatcher's messages, and Kueue's, refer to the object that a run makes way for.
_RESERVATION = re.compile(r"Reservation (\S+)\.$")
_WORK = re.compile(r"(?:AppWrapper|Pod) \S+/\S*[^\s.]|(?<=JobUID: )[\w-]+")
_SHORTEST_NOTICE = 0.1  # seconds. With less, the condition was written with the stop itself


class Stops:
    """Reads stops against one snapshot. `submitted` has the work that the snapshot may lack."""

    def __init__(
        self, snapshot: Snapshot, submitted: Iterable[Workload], kueue: Iterable[KueueWorkload]
    ) -> None:
        self._snapshot, self._submitted, self._kueue = snapshot, submitted, kueue

    def of_wrapper(self, ending: str, status: Status) -> Stop:
        """Return the stop that its present run is on notice of, or has come to."""
        if ending == End.TIME_LIMIT and status.controls and status.controls.shortened:
            return Stop(ending, stopped_by=Actor.ADMIN)
        if ending not in _ENDINGS.values():
            return Stop(ending)
        notice, stop = _latest(status, "PreemptCandidate"), self._described(ending, status.message)
        since, ended = _since(notice), when(status, "Failed") or seconds(status.evictat)
        is_of_this = _ENDINGS.get(notice.reason) == ending and since >= seconds(status.admittedat)
        return _warned(stop, since, ended) if is_of_this else stop

    def last_requeue(self, status: Status) -> Stop | None:
        """Return the stop that last sent it back to the line, if the status still tells."""
        notice, at = _latest(status, "PreemptCandidate"), seconds(status.requeuedat)
        since, ending = _since(notice), _ENDINGS.get(notice.reason)
        if not (ending and at) or since > at + _SHORTEST_NOTICE:
            return None
        stop = _warned(self._described(ending, notice.message), since, at)
        # After several, the last need not be the end of the run that we knew.
        return replace(stop, at=at if status.requeues == 1 else 0)

    def under_kueue(self, ending: str, queued: KueueWorkload) -> Stop:
        """Kueue gives no notice, and it names the preemptor by its uid."""
        if ending != End.RECLAIMED:
            return Stop(ending)
        return self._described(ending, queued.eviction_message)

    def _described(self, ending: str, message: str) -> Stop:
        if window := _WINDOWS.get(ending):
            named = _RESERVATION.search(message)
            return Stop(ending, made_way_for=window, made_way_for_name=named[1] if named else "")
        named = _WORK.search(message)
        if named and (preemptor := self._workloads.get(named[0])):
            return making_way(Stop(ending), preemptor, self._snapshot)
        if not (named or ending == End.RECLAIMED):
            return Stop(ending)
        queue = next((one.queue for one in self._kueue if named and one.owner_uid == named[0]), "")
        return Stop(ending, made_way_for=Preemptor.WORK, made_way_for_name=queue)

    @cached_property
    def _workloads(self) -> dict[str, Workload]:
        workloads = (*self._snapshot.workloads, *self._submitted)
        return {key: one for one in workloads for key in (one.title, one.uid)}


def making_way(stop: Stop, preemptor: Workload, snapshot: Snapshot) -> Stop:
    """Return the stop with the kind of work that it is for and its team, and never its user."""
    labels = preemptor.submitter.labels
    if JOB_LABEL in labels:
        kind = Preemptor.JOB
    elif HUB_USER in labels:
        kind = Preemptor.NOTEBOOK
    else:
        kind = Preemptor.MODEL if preemptor.exists else Preemptor.WRAPPER
    return replace(stop, made_way_for=kind, made_way_for_name=team_of(preemptor, snapshot))


def team_of(workload: Workload, snapshot: Snapshot) -> str:
    queue = workload.submitter.labels.get(QUEUE_LABEL)
    return queue or owner_of(workload, snapshot.forest, snapshot.settings).team


def limit_warning_due(server: Workload, team: str, settings: Settings) -> float:
    """Return when the hub begins to warn of a server's time limit, or 0 if it has none."""
    limit, admission = server.request.time_limit, server.admission
    if not (limit and admission.admitted_at):
        return 0
    usual = min(limit, settings.time_limit_for(team) or limit)
    return admission.admitted_at + limit - warning_before(usual, admission.shortened)


def _warned(stop: Stop, since: float, ended: float) -> Stop:
    return replace(stop, warned=since) if 0 < since < ended - _SHORTEST_NOTICE else stop


def when(status: Status, condition: str) -> float:
    """Return when a wrapper last came to be in this condition, or 0."""
    return _since(_latest(status, condition))


def _latest(status: Status, type_: str) -> Condition:
    """MCAD keeps a condition for each time, and our dispatcher only the last."""
    alike = (one for one in status.conditions if one.type == type_)
    return max(alike, key=_since, default=Condition(type_, ""))


def _since(condition: Condition) -> float:
    try:
        return seconds(datetime.fromisoformat(condition.last_transition_micro_time))
    except (ValueError, OverflowError):
        return 0
