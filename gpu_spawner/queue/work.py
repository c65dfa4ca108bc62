"""Each piece of work that holds GPUs or waits for them, as an overview lists it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_spawner.core.messages import admins, controls
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.phase import Phase
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import owner_of
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.core.scheduling.state import ClusterState
from gpu_spawner.formats.appwrapper.status import HELD, SUBMITTER_AWAY, TURN_HELD
from gpu_spawner.formats.kueue.submitted import QUEUE_LABEL
from gpu_spawner.queue.backends.base import Backend, Capability, Places, Ticket
from gpu_spawner.queue.progress import Progress, State
from gpu_spawner.queue.work_models import WorkModels

SERVER = "hub.jupyter.org/servername"


@dataclass(frozen=True, slots=True, kw_only=True)
class Work:
    namespace: str
    name: str
    gpus: int
    user: str = ""
    server: str = ""
    team: str = ""
    since: float | None = None
    queued: bool = True  # false for a pod from outside the queue


@dataclass(frozen=True, slots=True, kw_only=True)
class Holder(Work):
    nodes: list[str]
    pods: list[str]  # those that have GPUs
    models: dict[str, int]  # how many GPUs of each those pods have
    ends_at: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Waiter(Work):
    position: int | None
    reason: str
    message: str
    notice: str  # the same in plain words, with nobody else's name in it
    models: list[str]  # those that it could start on
    starts_by: float | None
    expected: bool = False  # `starts_by` is no bound
    promoted: bool = False


class _Waiting(NamedTuple):
    workload: Workload
    ticket: Ticket | None  # a gated pod has none
    progress: Progress
    order: float


def pods_with_gpus(snapshot: Snapshot) -> list[Pod]:
    gpus = snapshot.settings.gpus
    return [pod for pod in snapshot.pods if pod.node and not pod.finished and gpus(pod.requests)]


def _all_work(
    state: ClusterState, tickets: list[Ticket], *, admitted: bool
) -> Iterator[tuple[Workload, Ticket | None]]:
    gated = ((workload, None) for workload in state.snapshot.workloads if workload.exists)
    for workload, ticket in (*((ticket.workload, ticket) for ticket in tickets), *gated):
        if workload.phase.admitted if admitted else workload.phase.in_line:
            yield workload, ticket


def _described(state: ClusterState, workload: Workload, ticket: Ticket | None) -> dict[str, Any]:
    return {
        "namespace": workload.namespace,
        "name": workload.object_name,
        "gpus": state.snapshot.settings.gpu_count(workload.request.demand),
        "user": ticket.workload.submitter.user if ticket else "",
        "server": ticket.meta.annotation(SERVER) if ticket else "",
        "team": team_of(workload, state.snapshot),
    }


def team_of(workload: Workload, snapshot: Snapshot) -> str:
    owner = owner_of(workload, snapshot.forest, snapshot.settings)
    return workload.submitter.labels.get(QUEUE_LABEL) or owner.quota_team


def holders_in(state: ClusterState, tickets: list[Ticket]) -> Iterator[Holder]:
    snapshot, models = state.snapshot, WorkModels(state)
    unclaimed = {(pod.namespace, pod.name): pod for pod in pods_with_gpus(snapshot)}
    for workload, ticket in _all_work(state, tickets, admitted=True):
        # Under Kueue a notebook pod has no AppWrapper, so match it by the workload's name.
        names = [workload.name, *(pod.name for pod in state.pods_of(workload))]
        pods = [unclaimed.pop((workload.namespace, name), None) for name in names]
        yield Holder(
            **_described(state, workload, ticket),
            since=workload.admission.admitted_at or None,
            nodes=sorted({pod.node for pod in pods if pod}),
            pods=sorted(pod.name for pod in pods if pod),
            models=models.held_by(filter(None, pods)),
            ends_at=workload.ends_at,
        )
    for pod in unclaimed.values():
        yield Holder(
            namespace=pod.namespace,
            name=pod.name,
            gpus=snapshot.settings.gpu_count(pod.requests),
            nodes=[pod.node],
            pods=[pod.name],
            models=models.held_by([pod]),
            queued=bool(pod.member),
        )


async def progress_of_waiters(
    backend: Backend, state: ClusterState, tickets: list[Ticket]
) -> list[_Waiting]:
    found: list[_Waiting] = []
    lines: dict[tuple[Backend, str], Places] = {}
    for workload, ticket in _all_work(state, tickets, admitted=False):
        owner = ticket.backend if ticket else backend
        if ticket and not owner.can(Capability.LINE):
            found.append(_Waiting(workload, ticket, await owner.progress(ticket), math.inf))
            continue
        if (places := lines.get((owner, workload.namespace))) is None:
            places = lines[owner, workload.namespace] = await owner.places(workload.namespace)
        progress = ticket.progress if ticket else Progress(State.WAITING)
        if (place := places.of(workload)) and progress.reason != TURN_HELD:
            starts_by = place.starts_by if owner.can(Capability.ESTIMATES) else None
            progress = Progress(
                State.WAITING,
                place.reason,
                place.message,
                place.notice,
                place.position,
                starts_by,
                expected=place.expected,
            )
        found.append(_Waiting(workload, ticket, progress, places.order.get(workload.key, math.inf)))
    return found


def waiters_in(state: ClusterState, waiting: list[_Waiting]) -> list[Waiter]:
    models = WorkModels(state)
    return [
        Waiter(
            **_described(state, workload, ticket),
            since=workload.queueing.created,
            position=progress.position,
            reason=reason,
            message=message,
            promoted=bool(workload.queueing.promoted),
            notice="" if workload.phase is Phase.AWAY else progress.notice,
            models=models.suited_to(workload),
            starts_by=progress.starts_by,
            expected=progress.expected,
        )
        for workload, ticket, progress, _ in sorted(
            waiting, key=lambda w: (w.order, w.workload.rank)
        )
        for reason, message in [_why(workload, progress)]
    ]


def _why(workload: Workload, progress: Progress) -> tuple[str, str]:
    if workload.phase is Phase.HELD:
        return HELD, controls.HELD
    return (
        (SUBMITTER_AWAY, admins.ABSENT)
        if workload.phase is Phase.AWAY
        else (progress.reason, progress.message)
    )
