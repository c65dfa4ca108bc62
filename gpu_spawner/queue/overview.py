"""Who holds the GPUs and who waits for them. The hub's page and `status` both show this."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from gpu_spawner.core.messages import admins, controls
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.dra import by_card, cards_on
from gpu_spawner.core.model.gpus import model_on
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.owner import owner_of
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.status import HELD, OFFER_HELD, SUBMITTER_AWAY
from gpu_spawner.formats.jobs import job_id_in
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL
from gpu_spawner.queue.backends.base import Backend, Capability, Places, Submission, waiting_at
from gpu_spawner.queue.budgets import BudgetSummary
from gpu_spawner.queue.budgets import summaries as budget_summaries
from gpu_spawner.queue.client import Queue
from gpu_spawner.queue.records import Progress, QueueError, State, Usage
from gpu_spawner.queue.reservations import ReservationSummary, summaries

SERVER = "hub.jupyter.org/servername"


@dataclass(frozen=True, slots=True, kw_only=True)
class Work:
    """One row of the overview. The field names here and below are the keys of its JSON."""

    namespace: str
    name: str
    gpus: int
    user: str = ""
    server: str = ""
    job: int | None = None  # its id, if it is one of the user's background jobs
    team: str = ""
    since: float | None = None
    queued: bool = True  # false for a pod from outside the queue
    spare: bool = False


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
    budgets: list[BudgetSummary] = field(default_factory=list)


_Queued = tuple[Workload, Submission | None]  # a gated pod has no submission


class _Waiting(NamedTuple):
    workload: Workload
    submission: Submission | None
    progress: Progress
    order: float = math.inf  # its index in its back end's line


async def overview(queue: Queue, namespace: str) -> Overview:
    """Return the overview, which all who ask between one change and the next share."""
    backend = await queue.selection.choose(namespace)
    key = "overview", backend, backend.scope(namespace), backend.stalled(namespace) and namespace
    return await queue.worker.shared(key, partial(_overview, queue, backend, namespace))


async def _overview(queue: Queue, backend: Backend, namespace: str) -> Overview:
    submissions, state = queue.submissions(), await backend.state(namespace)
    work: list[_Queued] = [(one.workload, one) for one in submissions]
    work += ((gated, None) for gated in state.snapshot.workloads if gated.exists)
    unseen, as_of = state.snapshot.capacity_unseen, (await backend.places(namespace)).as_of
    problem = backend.refusal or (unseen and f"Capacity is unknown: {unseen}")
    if not problem and backend.stalled(namespace):
        problem = backend.fault(namespace) or (
            f"No dispatcher serves namespace {namespace}, so nothing is admitted. If one is "
            f"running, set GPU_SPAWNER_NAMESPACE to its namespace."
        )
    try:
        quotas = await backend.usage(namespace)
    except QueueError as error:
        quotas, problem = [], problem or str(error)
    waiting, reservations = await _waiting(backend, work), summaries(queue)
    keeps_budgets = backend.can(Capability.BUDGETS)

    def assembled() -> Overview:
        gpus = GpusOfWork(state)
        waiting.sort(key=lambda one: (one.order, one.workload.rank))
        found = () if unseen else availability(Allocations(state, time.time()))
        return Overview(
            backend=backend.name,
            problem=problem,
            models=[Model(o.model.id, o.model.title, o.total, o.free, o.grows) for o in found],
            nodes=sorted(() if unseen else _nodes(state.snapshot), key=lambda node: node.name),
            quotas=quotas,
            holders=sorted(_holders(gpus, work), key=lambda h: (not h.queued, h.since or 0)),
            line=[_waiter(gpus, one) for one in waiting],
            line_as_of=as_of,
            reservations=reservations,
            budgets=budget_summaries(state, time.time()) if keeps_budgets else [],
        )

    return await queue.worker.run(assembled)


class GpusOfWork:
    """Which GPUs each workload has, or could have. Models are given by id."""

    def __init__(self, state: ClusterState) -> None:
        self._state, self.snapshot = state, state.snapshot
        self._gpus = state.snapshot.settings.gpus
        self._labels = {node.name: node.labels for node in state.snapshot.nodes}
        self._suited_to = cache(self._suiting)
        # The GPU pods that `take_pods` has not given to a workload.
        self.other_pods = {(pod.namespace, pod.name): pod for pod in _gpu_pods(state.snapshot)}

    def take_pods(self, workload: Workload) -> list[Pod]:
        """Return the workload's GPU pods, and remove them from `other_pods`."""
        # Under Kueue a notebook pod has no AppWrapper, so match it by the workload's name.
        names = [workload.name, *(pod.name for pod in self._state.pods_of(workload))]
        found = (self.other_pods.pop((workload.namespace, name), None) for name in names)
        return list(filter(None, found))

    def held_by(self, pods: Iterable[Pod]) -> dict[str, int]:
        held: Counter[str] = Counter()
        for pod in pods:
            on_node = self._labels.get(pod.node, {})
            for resource in self._gpus(pod.requests):
                for labels, count in by_card(on_node, resource, pod.requests):
                    held[model_on(labels, resource).id] += count
        return dict(+held)

    def suited_to(self, workload: Workload) -> list[str]:
        """Return the models on the nodes in service that could hold the workload."""
        return self._suited_to(self._state.shape_of(workload))

    def _suiting(self, shape: Shape) -> list[str]:
        found = {
            model_on(labels, resource).id
            for pods in shape.pod_sets
            for resource in self._gpus(pods.requests)
            for node in self._state.vacant.able_nodes((pods,))
            for labels in cards_on(self._labels[node], resource).values()
        }
        return sorted(found)


def team_of(workload: Workload, snapshot: Snapshot) -> str:
    owner = owner_of(workload, snapshot.forest, snapshot.settings)
    return workload.submitter.labels.get(QUEUE_LABEL) or owner.quota_team


def _gpu_pods(snapshot: Snapshot) -> list[Pod]:
    gpus = snapshot.settings.gpus
    return [pod for pod in snapshot.pods if pod.node and not pod.finished and gpus(pod.requests)]


def _nodes(snapshot: Snapshot) -> Iterator[GpuNode]:
    used: dict[str, Resources] = {}
    for pod in _gpu_pods(snapshot):
        used[pod.node] = used.get(pod.node, NOTHING) + pod.requests
    for node in snapshot.nodes:
        at_best = node.in_service()
        for resource in snapshot.settings.gpus(at_best.allocatable):
            totals = by_card(node.labels, resource, at_best.allocatable)
            uses = by_card(node.labels, resource, used.get(node.name, NOTHING))
            for (labels, total), (_, in_use) in zip(totals, uses, strict=True):
                model = model_on(labels, resource)
                yield GpuNode(node.name, model.id, model.title, total, in_use, at_best is node)


def _work_fields(
    snapshot: Snapshot, workload: Workload, found: Submission | None
) -> dict[str, Any]:
    return {
        "namespace": workload.namespace,
        "name": workload.object_name,
        "gpus": snapshot.settings.gpu_count(workload.request.demand),
        "user": workload.submitter.user if found else "",
        "server": found.meta.annotation(SERVER) if found else "",
        "job": job_id_in(workload.submitter.labels),
        "team": team_of(workload, snapshot),
        "spare": workload.request.spare,
    }


def _holders(gpus: GpusOfWork, work: list[_Queued]) -> Iterator[Holder]:
    for workload, submission in work:
        if workload.phase.admitted:
            pods = gpus.take_pods(workload)
            yield Holder(
                **_work_fields(gpus.snapshot, workload, submission),
                since=workload.admission.admitted_at or None,
                nodes=sorted({pod.node for pod in pods}),
                pods=sorted(pod.name for pod in pods),
                models=gpus.held_by(pods),
                ends_at=workload.ends_at,
            )
    for pod in gpus.other_pods.values():
        yield Holder(
            namespace=pod.namespace,
            name=pod.name,
            gpus=gpus.snapshot.settings.gpu_count(pod.requests),
            nodes=[pod.node],
            pods=[pod.name],
            models=gpus.held_by([pod]),
            queued=bool(pod.member),
            spare=bool(pod.member and pod.member.spare),
        )


async def _waiting(default: Backend, work: list[_Queued]) -> list[_Waiting]:
    found: list[_Waiting] = []
    lines: dict[tuple[Backend, str], Places] = {}
    for workload, submission in work:
        if not workload.phase.in_line:
            continue
        backend = submission.backend if submission else default
        if submission and not backend.can(Capability.LINE):
            found.append(_Waiting(workload, submission, await backend.progress(submission)))
            continue
        if (places := lines.get((backend, workload.namespace))) is None:
            places = lines[backend, workload.namespace] = await backend.places(workload.namespace)
        progress = submission.progress if submission else Progress(State.WAITING)
        if (place := places.of(workload)) and progress.reason != OFFER_HELD:
            progress = backend.with_place(waiting_at(place), place)
        order = places.order.get(workload.key, math.inf)
        found.append(_Waiting(workload, submission, progress, order))
    return found


def _waiter(gpus: GpusOfWork, waiting: _Waiting) -> Waiter:
    workload, submission, progress, _ = waiting
    if workload.phase is Phase.HELD:
        progress = replace(progress, reason=HELD, message=controls.HELD)
    elif workload.phase is Phase.AWAY:
        progress = replace(progress, reason=SUBMITTER_AWAY, message=admins.AWAY, notice="")
    return Waiter(
        **_work_fields(gpus.snapshot, workload, submission),
        since=workload.queueing.created,
        position=progress.position,
        reason=progress.reason,
        message=progress.message,
        notice=progress.notice,
        models=gpus.suited_to(workload),
        starts_by=progress.starts_by,
        expected=progress.expected,
        promoted=bool(workload.queueing.promoted),
    )
