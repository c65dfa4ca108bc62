"""Who holds the GPUs and who waits for them. The hub's page and `status` both show this."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from gpu_spawner.core.messages import admins, controls
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.gpu_model import model_on
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.teams import leaves_of, teams_of
from gpu_spawner.core.scheduling.allocations import Allocations
from gpu_spawner.core.scheduling.offers import offers
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.core.scheduling.state import ClusterState
from gpu_spawner.formats.appwrapper.status import HELD, SUBMITTER_AWAY, TURN_HELD
from gpu_spawner.formats.kueue.submitted import QUEUE_LABEL
from gpu_spawner.queue.backends.base import Backend, Places, Ticket
from gpu_spawner.queue.client import Queue
from gpu_spawner.queue.progress import Progress, QueueError, State, Usage
from gpu_spawner.queue.reservations import Booking, bookings
from gpu_spawner.queue.work_models import WorkModels

SERVER = "hub.jupyter.org/servername"


@dataclass(frozen=True, slots=True)
class Model:
    model: str
    title: str
    total: int
    free: int
    can_grow: bool


@dataclass(frozen=True, slots=True)
class GpuNode:
    name: str
    model: str
    title: str
    total: int
    used: int
    in_service: bool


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


@dataclass(frozen=True, slots=True)
class Overview:
    backend: str
    problem: str  # why some of this is missing or out of date
    models: list[Model]
    nodes: list[GpuNode]
    quotas: list[Usage]
    holders: list[Holder]
    line: list[Waiter]
    line_as_of: float | None = None  # set when the line's dispatcher has gone quiet
    reservations: list[Booking] = field(default_factory=list)


class _Waiting(NamedTuple):
    workload: Workload
    ticket: Ticket | None  # a gated pod has none
    progress: Progress
    order: float


async def overview(queue: Queue, namespace: str) -> Overview:
    """All who ask between one change and the next share one."""
    backend = await queue.selection.choose(namespace)
    stalled = backend.stalled(namespace)
    key = "overview", backend, backend.scope(namespace), stalled and namespace
    return await queue.forecast.shared(key, partial(_overview, queue, backend, namespace))


async def _overview(queue: Queue, backend: Backend, namespace: str) -> Overview:
    tickets, state = queue.tickets(), await backend.state(namespace)
    unseen, as_of = state.snapshot.capacity_unseen, (await backend.places(namespace)).as_of
    problem = unseen and f"Capacity is unknown: {unseen}"
    if backend.stalled(namespace):
        problem = problem or (
            f"No dispatcher serves namespace {namespace}, so nothing is admitted. If one is "
            f"running, set GPU_SPAWNER_NAMESPACE to its namespace."
        )
    try:
        quotas = await backend.usage(namespace)
    except QueueError as error:
        quotas, problem = [], problem or str(error)
    waiting, reserved = await _waiting(backend, state, tickets), bookings(queue)

    def assembled() -> Overview:
        found = () if unseen else offers(Allocations(state, time.time()))
        return Overview(
            backend=backend.name,
            problem=problem,
            models=[Model(o.model.id, o.model.title, o.total, o.free, o.grows) for o in found],
            nodes=sorted(() if unseen else _nodes(state.snapshot), key=lambda node: node.name),
            quotas=quotas,
            holders=sorted(_holders(state, tickets), key=lambda h: (not h.queued, h.since or 0)),
            line=_line(state, waiting),
            line_as_of=as_of,
            reservations=reserved,
        )

    return await queue.forecast.run(assembled)


def _nodes(snapshot: Snapshot) -> Iterator[GpuNode]:
    used: Counter[tuple[str, str]] = Counter()
    for pod in _with_gpus(snapshot):
        for resource, count in snapshot.settings.gpus(pod.requests).items():
            used[pod.node, resource] += count
    for node in snapshot.nodes:
        at_best = node.in_service()
        for resource, total in snapshot.settings.gpus(at_best.allocatable).items():
            model, in_use = model_on(node.labels, resource), used[node.name, resource]
            yield GpuNode(node.name, model.id, model.title, total, in_use, at_best is node)


def _with_gpus(snapshot: Snapshot) -> list[Pod]:
    gpus = snapshot.settings.gpus
    return [pod for pod in snapshot.pods if pod.node and not pod.finished and gpus(pod.requests)]


def _all_work(
    state: ClusterState, tickets: list[Ticket], phase: Phase
) -> Iterator[tuple[Workload, Ticket | None]]:
    gated = ((workload, None) for workload in state.snapshot.workloads if workload.exists)
    for workload, ticket in (*((ticket.workload, ticket) for ticket in tickets), *gated):
        if workload.phase is phase:
            yield workload, ticket


def _described(state: ClusterState, workload: Workload, ticket: Ticket | None) -> dict[str, Any]:
    return {
        "namespace": workload.namespace,
        "name": workload.object_name,
        "gpus": state.snapshot.settings.gpu_count(workload.demand),
        "user": ticket.workload.user if ticket else "",
        "server": ticket.meta.annotation(SERVER) if ticket else "",
        "team": workload.labels.get(QUEUE_LABEL)
        or leaves_of(teams_of(workload, state.snapshot.forest, state.snapshot.settings)),
    }


def _holders(state: ClusterState, tickets: list[Ticket]) -> Iterator[Holder]:
    snapshot, models = state.snapshot, WorkModels(state)
    unclaimed = {(pod.namespace, pod.name): pod for pod in _with_gpus(snapshot)}
    for workload, ticket in _all_work(state, tickets, Phase.ADMITTED):
        # Under Kueue a notebook pod has no AppWrapper, so match it by the workload's name.
        names = [workload.name, *(pod.name for pod in state.pods_of(workload))]
        pods = [unclaimed.pop((workload.namespace, name), None) for name in names]
        since, limit = workload.admitted_at or None, workload.time_limit
        yield Holder(
            **_described(state, workload, ticket),
            since=since,
            nodes=sorted({pod.node for pod in pods if pod}),
            pods=sorted(pod.name for pod in pods if pod),
            models=models.held_by(filter(None, pods)),
            ends_at=since + limit if since and limit and not workload.seeks_room else None,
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


async def _waiting(backend: Backend, state: ClusterState, tickets: list[Ticket]) -> list[_Waiting]:
    found: list[_Waiting] = []
    lines: dict[tuple[Backend, str], Places] = {}
    for workload, ticket in _all_work(state, tickets, Phase.WAITING):
        owner = ticket.backend if ticket else backend
        if ticket and not owner.shows_line:
            found.append(_Waiting(workload, ticket, await owner.progress(ticket), math.inf))
            continue
        if (places := lines.get((owner, workload.namespace))) is None:
            places = lines[owner, workload.namespace] = await owner.places(workload.namespace)
        progress = ticket.progress if ticket else Progress(State.WAITING)
        if (place := places.of(workload)) and progress.reason != TURN_HELD:
            starts_by = place.starts_by if owner.estimates else None
            progress = Progress(
                State.WAITING,
                place.reason,
                place.message,
                place.notice,
                place.position,
                starts_by,
                expected=owner.only_expects,
            )
        found.append(_Waiting(workload, ticket, progress, places.order.get(workload.key, math.inf)))
    return found


def _line(state: ClusterState, waiting: list[_Waiting]) -> list[Waiter]:
    models = WorkModels(state)
    return [
        Waiter(
            **_described(state, workload, ticket),
            since=workload.created,
            position=progress.position,
            reason=reason,
            message=message,
            promoted=bool(workload.promoted),
            notice="" if workload.away else progress.notice,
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
    if workload.paused:
        return HELD, controls.HELD
    return (SUBMITTER_AWAY, admins.ABSENT) if workload.away else (progress.reason, progress.message)
