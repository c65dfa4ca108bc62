"""Who holds the GPUs and who waits for them. The hub's page and `status` both show this."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from gpu_spawner.core.messages import admins, controls
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.gpus import model_on
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.owner import owner_of
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.status import HELD, OFFER_HELD, SUBMITTER_AWAY
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL
from gpu_spawner.queue.backends.base import Backend, Capability, Places, Submission
from gpu_spawner.queue.client import Queue
from gpu_spawner.queue.records import Progress, QueueError, State, Usage
from gpu_spawner.queue.reservations import ReservationSummary, summaries


# WAS Which GPU models each piece of work has, or could have.
class WorkModels:
    """Models are given by id."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._gpus = state.snapshot.settings.gpus
        self._labels = {node.name: node.labels for node in state.snapshot.nodes}
        self._suited_to = cache(self._suiting)

    def held_by(self, pods: Iterable[Pod]) -> dict[str, int]:
        held: Counter[str] = Counter()
        for pod in pods:
            for resource, count in self._gpus(pod.requests).items():
                held[model_on(self._labels.get(pod.node, {}), resource).id] += count
        return dict(held)

    def suited_to(self, workload: Workload) -> list[str]:
        """Those of the nodes in service that could hold it."""
        return self._suited_to(self._state.shape_of(workload))

    def _suiting(self, shape: Shape) -> list[str]:
        found = {
            model_on(self._labels[node], resource).id
            for pods in shape.pod_sets
            for resource in self._gpus(pods.requests)
            for node in self._state.vacant.able_nodes((pods,))
        }
        return sorted(found)


# WAS Each piece of work that holds GPUs or waits for them, as an overview lists it.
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
    submission: Submission | None  # a gated pod has none
    progress: Progress
    order: float


def pods_with_gpus(snapshot: Snapshot) -> list[Pod]:
    gpus = snapshot.settings.gpus
    return [pod for pod in snapshot.pods if pod.node and not pod.finished and gpus(pod.requests)]


def _all_work(
    state: ClusterState, submissions: list[Submission], *, admitted: bool
) -> Iterator[tuple[Workload, Submission | None]]:
    gated = ((workload, None) for workload in state.snapshot.workloads if workload.exists)
    for workload, submission in (
        *((submission.workload, submission) for submission in submissions),
        *gated,
    ):
        if workload.phase.admitted if admitted else workload.phase.in_line:
            yield workload, submission


def _described(
    state: ClusterState, workload: Workload, submission: Submission | None
) -> dict[str, Any]:
    return {
        "namespace": workload.namespace,
        "name": workload.object_name,
        "gpus": state.snapshot.settings.gpu_count(workload.request.demand),
        "user": submission.workload.submitter.user if submission else "",
        "server": submission.meta.annotation(SERVER) if submission else "",
        "team": team_of(workload, state.snapshot),
    }


def team_of(workload: Workload, snapshot: Snapshot) -> str:
    owner = owner_of(workload, snapshot.forest, snapshot.settings)
    return workload.submitter.labels.get(QUEUE_LABEL) or owner.quota_team


def holders_in(state: ClusterState, submissions: list[Submission]) -> Iterator[Holder]:
    snapshot, models = state.snapshot, WorkModels(state)
    unclaimed = {(pod.namespace, pod.name): pod for pod in pods_with_gpus(snapshot)}
    for workload, submission in _all_work(state, submissions, admitted=True):
        # Under Kueue a notebook pod has no AppWrapper, so match it by the workload's name.
        names = [workload.name, *(pod.name for pod in state.pods_of(workload))]
        pods = [unclaimed.pop((workload.namespace, name), None) for name in names]
        yield Holder(
            **_described(state, workload, submission),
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
    backend: Backend, state: ClusterState, submissions: list[Submission]
) -> list[_Waiting]:
    found: list[_Waiting] = []
    lines: dict[tuple[Backend, str], Places] = {}
    for workload, submission in _all_work(state, submissions, admitted=False):
        owner = submission.backend if submission else backend
        if submission and not owner.can(Capability.LINE):
            found.append(_Waiting(workload, submission, await owner.progress(submission), math.inf))
            continue
        if (places := lines.get((owner, workload.namespace))) is None:
            places = lines[owner, workload.namespace] = await owner.places(workload.namespace)
        progress = submission.progress if submission else Progress(State.WAITING)
        if (place := places.of(workload)) and progress.reason != OFFER_HELD:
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
        found.append(
            _Waiting(workload, submission, progress, places.order.get(workload.key, math.inf))
        )
    return found


def waiters_in(state: ClusterState, waiting: list[_Waiting]) -> list[Waiter]:
    models = WorkModels(state)
    return [
        Waiter(
            **_described(state, workload, submission),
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
        for workload, submission, progress, _ in sorted(
            waiting, key=lambda w: (w.order, w.workload.rank)
        )
        for reason, message in [_why(workload, progress)]
    ]


def _why(workload: Workload, progress: Progress) -> tuple[str, str]:
    if workload.phase is Phase.HELD:
        return HELD, controls.HELD
    return (
        (SUBMITTER_AWAY, admins.AWAY)
        if workload.phase is Phase.AWAY
        else (progress.reason, progress.message)
    )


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
    reservations: list[ReservationSummary] = field(default_factory=list)


async def overview(queue: Queue, namespace: str) -> Overview:
    """All who ask between one change and the next share one."""
    backend = await queue.selection.choose(namespace)
    stalled = backend.stalled(namespace)
    key = "overview", backend, backend.scope(namespace), stalled and namespace
    return await queue.worker.shared(key, partial(_overview, queue, backend, namespace))


async def _overview(queue: Queue, backend: Backend, namespace: str) -> Overview:
    submissions, state = queue.submissions(), await backend.state(namespace)
    unseen, as_of = state.snapshot.capacity_unseen, (await backend.places(namespace)).as_of
    problem = backend.refusal or (unseen and f"Capacity is unknown: {unseen}")
    if backend.stalled(namespace):
        problem = (
            problem
            or backend.fault(namespace)
            or (
                f"No dispatcher serves namespace {namespace}, so nothing is admitted. If one is "
                f"running, set GPU_SPAWNER_NAMESPACE to its namespace."
            )
        )
    try:
        quotas = await backend.usage(namespace)
    except QueueError as error:
        quotas, problem = [], problem or str(error)
    waiting, reserved = await progress_of_waiters(backend, state, submissions), summaries(queue)

    def assembled() -> Overview:
        found = () if unseen else availability(Allocations(state, time.time()))
        return Overview(
            backend=backend.name,
            problem=problem,
            models=[Model(o.model.id, o.model.title, o.total, o.free, o.grows) for o in found],
            nodes=sorted(() if unseen else _nodes(state.snapshot), key=lambda node: node.name),
            quotas=quotas,
            holders=sorted(
                holders_in(state, submissions), key=lambda h: (not h.queued, h.since or 0)
            ),
            line=waiters_in(state, waiting),
            line_as_of=as_of,
            reservations=reserved,
        )

    return await queue.worker.run(assembled)


def _nodes(snapshot: Snapshot) -> Iterator[GpuNode]:
    used: Counter[tuple[str, str]] = Counter()
    for pod in pods_with_gpus(snapshot):
        for resource, count in snapshot.settings.gpus(pod.requests).items():
            used[pod.node, resource] += count
    for node in snapshot.nodes:
        at_best = node.in_service()
        for resource, total in snapshot.settings.gpus(at_best.allocatable).items():
            model, in_use = model_on(node.labels, resource), used[node.name, resource]
            yield GpuNode(node.name, model.id, model.title, total, in_use, at_best is node)
