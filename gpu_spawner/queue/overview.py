"""Who holds the GPUs and who waits for them. The hub's page and `status` both show this."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core.fit.devices import model_on
from gpu_spawner.core.messages import admins
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.teams import leaves_of
from gpu_spawner.core.scheduling.allocations import Allocations
from gpu_spawner.core.scheduling.offers import offers
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.status import SUBMITTER_AWAY
from gpu_spawner.formats.kueue.submitted import QUEUE_LABEL
from gpu_spawner.queue.backends.base import Backend, Ticket
from gpu_spawner.queue.client import Queue
from gpu_spawner.queue.progress import Progress, QueueError, State, Usage

USER = "hub.jupyter.org/username"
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
    ends_at: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Waiter(Work):
    position: int | None
    reason: str
    message: str
    starts_by: float | None


@dataclass(frozen=True, slots=True)
class Overview:
    backend: str
    problem: str  # why some of this is missing or out of date
    models: list[Model]
    nodes: list[GpuNode]
    quotas: list[Usage]
    holders: list[Holder]
    line: list[Waiter]


async def overview(queue: Queue, namespace: str) -> Overview:
    backend = await queue.selection.choose(namespace)
    allocations = backend.line(namespace).held
    snapshot, tickets = allocations.snapshot, queue.tickets()
    problem = snapshot.capacity_unseen and f"Capacity is unknown: {snapshot.capacity_unseen}"
    if backend.stalled(namespace):
        problem = problem or f"No dispatcher serves namespace {namespace}, so nothing is admitted."
    try:
        quotas = backend.usage(namespace)
    except QueueError as error:
        quotas, problem = [], problem or str(error)
    return Overview(
        backend=backend.name,
        problem=problem,
        models=[
            Model(o.model.id, o.model.title, o.total, o.free, o.grows)
            for o in (offers(allocations) if not snapshot.capacity_unseen else ())
        ],
        nodes=sorted(
            () if snapshot.capacity_unseen else _nodes(snapshot), key=lambda node: node.name
        ),
        quotas=quotas,
        holders=sorted(
            _holders(allocations, tickets), key=lambda one: (not one.queued, one.since or 0)
        ),
        line=await _line(backend, allocations, tickets),
    )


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
    allocations: Allocations, tickets: list[Ticket], phase: Phase
) -> Iterator[tuple[Workload, Ticket | None]]:
    gated = ((workload, None) for workload in allocations.snapshot.workloads if workload.exists)
    for workload, ticket in (*((ticket.workload, ticket) for ticket in tickets), *gated):
        if workload.phase is phase:
            yield workload, ticket


def _described(
    allocations: Allocations, workload: Workload, ticket: Ticket | None
) -> dict[str, Any]:
    return {
        "namespace": workload.namespace,
        "name": workload.object_name,
        "gpus": allocations.snapshot.settings.gpu_count(workload.demand),
        "user": ticket.meta.annotation(USER) if ticket else "",
        "server": ticket.meta.annotation(SERVER) if ticket else "",
        "team": workload.labels.get(QUEUE_LABEL) or leaves_of(allocations.teams(workload)),
    }


def _holders(allocations: Allocations, tickets: list[Ticket]) -> Iterator[Holder]:
    snapshot = allocations.snapshot
    unclaimed = {(pod.namespace, pod.name): pod for pod in _with_gpus(snapshot)}
    for workload, ticket in _all_work(allocations, tickets, Phase.ADMITTED):
        # Kueue's pods are no wrapper's of ours, but a notebook's has its request's name.
        names = [workload.name, *(pod.name for pod in snapshot.pods_of(workload))]
        pods = [unclaimed.pop((workload.namespace, name), None) for name in names]
        since, limit = workload.admitted_at or None, workload.time_limit
        yield Holder(
            **_described(allocations, workload, ticket),
            since=since,
            nodes=sorted({pod.node for pod in pods if pod}),
            ends_at=since + limit if since and limit else None,
        )
    for pod in unclaimed.values():
        yield Holder(
            namespace=pod.namespace,
            name=pod.name,
            gpus=snapshot.settings.gpu_count(pod.requests),
            nodes=[pod.node],
            queued=bool(pod.member),
        )


async def _line(backend: Backend, allocations: Allocations, tickets: list[Ticket]) -> list[Waiter]:
    waiters = []
    in_order = sorted(_all_work(allocations, tickets, Phase.WAITING), key=lambda pair: pair[0].rank)
    for workload, ticket in in_order:
        if ticket and not ticket.backend.shows_line:
            progress = await ticket.backend.progress(ticket)
        else:
            progress = _place_in_line(ticket.backend if ticket else backend, workload)
        waiters.append(
            Waiter(
                **_described(allocations, workload, ticket),
                since=workload.created,
                position=progress.position,
                reason=progress.reason,
                message=progress.message,
                starts_by=progress.starts_by,
            )
        )
    return waiters


def _place_in_line(backend: Backend, workload: Workload) -> Progress:
    """Asking for a ticket's progress would answer for its submitter, so the line is read itself."""
    line = backend.line(workload.namespace)
    reason = message = ""
    if workload.absent:
        reason, message = SUBMITTER_AWAY, admins.ABSENT
    elif verdict := line.verdicts.get(workload.key):
        reason, message = verdict.outcome.value, admins.explain(verdict)
    return backend.in_line(line, workload, Progress(State.WAITING, reason, message))
