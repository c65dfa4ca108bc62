"""The interface of a back end, and the capabilities that one may declare."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, partial

from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.messages.places import Place
from gpu_spawner.core.model.verdict import Verdict, VolumeInUse
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.core.quota.tree import Forest
from gpu_spawner.core.scheduling.admission.judge import judge_room
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.core.scheduling.flavors.model_labels import ModelLabels
from gpu_spawner.core.scheduling.queries.availability import Availability, availability
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.timeline.estimates import Estimate
from gpu_spawner.formats.appwrapper.status import Extension
from gpu_spawner.formats.appwrapper.wrapper import (
    CONFIRMATION,
    FLEXIBLE,
    REQUEUE,
    WRAPPERS,
    Wrapper,
)
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.k8s.pod import SPARE_ANNOTATION
from gpu_spawner.formats.kind import Json, Meta, Resource, is_label_value
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.records import Progress, QueueError, Request, State, Usage
from gpu_spawner.queue.worker import Worker

NO_QUEUE = (
    "There is no queue that these credentials can use. To get one, run "
    "`gpu-spawner crds | kubectl apply -f -` and grant the permissions in docs/hub-admins.md."
)


Judge = Callable[[Workload], Verdict]
Prepare = Callable[[], Awaitable[None]]


class Capability(Enum):
    """Something that one back end can do and another cannot.

    Pages hide what a back end lacks, and `doctor` names the settings that are then ignored.
    `python -m tests.docs.back_ends` writes the table in docs/back-ends.md from these.
    """

    DISPATCHER = auto()  # our dispatcher admits the work, so our CRDs and its Lease are needed
    LOCAL_QUEUES = auto()  # teams are Kueue's LocalQueues, and not the leaves of a quota tree
    LINE = auto()  # `places` and `line` have those who wait
    ESTIMATES = auto()  # it sees to it that start estimates hold
    PRIORITY = auto()  # it orders work by `Request.priority`
    FAIR_SHARE = auto()
    MODEL_QUOTA = auto()
    ANY_SOURCE = auto()  # it chooses between a limit and a DRA claim as it admits work
    PLACEMENT = auto()
    BATCH_LIMITS = auto()  # it gives batch work a default time limit, and a longest one
    RESERVATIONS = auto()
    BUDGETS = auto()
    CONFIRMATION = auto()  # it admits work only once its submitter confirms, if that is asked for
    PASSES_OVER = auto()  # `set_away` keeps a place while others pass
    HELD_OFFERS = auto()  # `ask_to_hold` has it hold an offer while a person decides
    EXTEND = auto()  # `extend` adds to a time limit
    SPARE = auto()  # it runs spare work in room that nobody else wants
    CONTROLS = auto()  # an admin can promote, hold and extend work


@dataclass(frozen=True, slots=True)
class Submission:
    """A request that has been submitted, whatever object stands for it."""

    backend: "Backend"
    resource: Resource
    meta: Meta
    workload: Workload
    progress: Progress  # without its place in line, which costs more to work out
    wrapper: Wrapper | None = None  # None under Kueue, whose objects have no status of ours


@dataclass(frozen=True)
class Places:
    """The line, by workload key and front first."""

    by_key: Mapping[str, Place] = field(default_factory=dict)
    as_of: float | None = None  # set when the dispatcher that published it has gone quiet

    def of(self, workload: Workload) -> Place | None:
        place = self.by_key.get(workload.key)
        return place if place and place.uid == workload.uid else None

    @cached_property
    def order(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.by_key)}


class Backend:
    """What admits work in a namespace. This class itself stands for a site with no queue."""

    name = "none"
    title = "no queue"
    queues = False  # whether GPU work has to go through it
    capabilities: frozenset[Capability] = frozenset()
    refusal = ""  # why nothing can be submitted, whatever it asks for

    def __init__(self, cluster: Cluster, worker: Worker) -> None:
        self.cluster = cluster
        self.worker = worker

    # What it can do, and whether it is well.

    @property
    def usable(self) -> bool:
        """Whether this is a real queue, and not a placeholder for one that we cannot use."""
        return bool(self.capabilities)

    def can(self, capability: Capability) -> bool:
        return capability in self.capabilities

    def lacks(self, capability: Capability) -> bool:
        """Return whether this is a real queue without that capability."""
        return self.usable and not self.can(capability)

    @property
    def trouble(self) -> str:
        """Why our cache of its submissions cannot be trusted, or the empty string."""
        return ""

    def stalled(self, namespace: str) -> bool:
        """Return whether there is provably nothing to move the line."""
        return bool(self.fault(namespace))

    def fault(self, namespace: str) -> str:
        """Return, for admins, what is known to be wrong with the process that admits work."""
        return ""

    # Teams and quota.

    def teams(self, namespace: str) -> set[str]:
        return set()

    def team_fault(self, teams: Iterable[str]) -> str:
        """Return why it cannot be given work for one of these teams, or the empty string."""
        return ""

    def quota_nodes(self, namespace: str, teams: Iterable[str]) -> set[str]:
        """Return the names under which `usage` lists these teams' quotas."""
        return set(teams)

    def flavor_labels(self) -> frozenset[str]:
        """Return the node labels that it reads in a pod's selector, to choose a quota to charge."""
        return frozenset()

    async def usage(self, namespace: str) -> list[Usage]:
        return []

    # Predictions.

    def scope(self, namespace: str) -> DispatcherScope | None:
        """Return the rules by which work is admitted here, or None if the quota is not ours."""
        return None

    async def state(self, namespace: str) -> ClusterState:
        scope = self.scope(namespace)
        return await self.worker.shared(("state", scope), partial(self.worker.state, scope))

    async def places(self, namespace: str) -> Places:
        """Return the order, reasons and estimates of those who wait."""
        return Places()

    async def line(self, namespace: str, request: Workload | None = None) -> Line:
        """Return a pass over the work that is ahead of `request`, or else over all that waits.

        Ask it questions only through `worker.run`. Without `Capability.LINE`, nobody is ahead.
        """

        async def nobody_ahead() -> Line:
            return await self.worker.run(Line, await self.state(namespace), time.time(), ())

        return await self.worker.shared("nodes alone", nobody_ahead)

    async def availability(self, namespace: str, priority: int = 0) -> list[Availability]:
        """Return the GPU models, and how many of each are left for a new pod of this priority."""
        line = await self.line(namespace)
        counted = partial(self.worker.run, availability, line.allocations, priority)
        return await self.worker.shared(("availability", line, priority), counted)

    async def model_labels(self, namespace: str) -> ModelLabels:
        """Return the node labels by which a pod asks for each GPU model."""
        line, flavors = await self.line(namespace), self.flavor_labels()
        chosen = partial(self.worker.run, ModelLabels, line.state.snapshot, flavors)
        return await self.worker.shared(("model labels", line, flavors), chosen)

    def workload(self, request: Request) -> Workload:
        return WRAPPERS.from_json(wrap(request, self.cluster.snapshot().forest)).workload

    async def judge(self, workload: Workload) -> Verdict:
        """Return what would happen if the workload were submitted now."""
        line = await self.line(workload.namespace, workload)
        return await self.worker.run(self.judge_on(line), workload)

    async def judge_room(self, workload: Workload) -> Verdict:
        """Return what would happen to a pod that does not go through the queue."""
        line = await self.line(workload.namespace)
        return await self.worker.run(judge_room, line.allocations, workload)

    async def volume_in_use(self, workload: Workload) -> VolumeInUse | None:
        """Return the pod that must let go of a volume before the workload can start, if any."""
        state = await self.state(workload.namespace)
        return await self.worker.run(state.volume_in_use, workload)

    def judge_on(self, line: Line) -> Judge:
        """Return a function that reads no cache, and so may be called in another thread."""
        return partial(judge_room, line.allocations)

    def judge_pods_on(self, line: Line) -> Judge:
        """Return the same for pods that somebody else creates, such as a model server's."""
        return self.judge_on(line)

    async def place_for(self, request: Workload) -> tuple[int, Estimate | None]:
        """Return the request's position and estimate if it had to wait. It may have kept one."""
        line = await self.line(request.namespace, request)
        kept = (await self.places(request.namespace)).by_key.get(request.key)

        def place() -> tuple[int, Estimate | None]:
            shape = line.state.shape_of(request)
            position = line.positions.at_the_end(shape, request.request.spare)
            estimate = line.estimate_for(request) if self.can(Capability.ESTIMATES) else None
            return (kept and kept.position) or position, estimate

        return await self.worker.run(place)

    # Submitting work, and following it.

    async def submit(self, request: Request) -> None:
        raise QueueError(self.refusal or NO_QUEUE)

    async def create(self, resource: Resource, manifest: Json) -> tuple[Json, bool]:
        """Return the object of that name, and whether this call created it."""
        meta, client = manifest["metadata"], self.cluster.client
        while True:
            try:
                return await client.create(resource, manifest), True
            except ApiError as error:
                if error.status != 409:
                    raise
            if existing := await client.get(resource, meta["namespace"], meta["name"]):
                return existing, False

    def find(self, name: str, namespace: str) -> Submission | None:
        return None

    def submissions(self) -> Iterator[Submission]:
        yield from ()

    def eviction(self, name: str, namespace: str) -> Progress | None:
        """Return how a request ended, if this back end evicted it and deleted its object."""
        return None

    def concerns(self, record: object, name: str) -> bool:
        """Return whether a change to this record may change the named request's progress."""
        return False

    async def progress(self, submission: Submission) -> Progress:
        """Return the submission's progress, with its place in line."""
        return submission.progress

    def with_place(self, progress: Progress, place: Place) -> Progress:
        return replace(
            progress,
            position=place.position,
            starts_by=place.starts_by if self.can(Capability.ESTIMATES) else None,
            overtaken=place.overtaken,
            moved=place.moved,
            expected=place.expected,
        )

    async def confirm(self, submission: Submission, prepare: Prepare | None) -> None:
        """If admission waits for word from the submitter, await `prepare` and then give it."""

    async def set_away(self, submission: Submission) -> None:
        """Keep a waiter's place and let others pass, until it is submitted or followed again."""

    async def accept(self, submission: Submission, offer_id: str) -> None:
        """Accept one offer of admission. This needs `Capability.CONFIRMATION`."""
        raise NotImplementedError

    async def ask_to_hold(self, submission: Submission, seconds: int) -> bool:
        """Have each offer held for this long, and not taken. Return False if it is too late.

        Submitting it again ends this, and takes the offer that is being held. This needs
        `Capability.HELD_OFFERS`.
        """
        raise NotImplementedError

    async def extend(self, submission: Submission) -> Extension | None:
        """Ask for more time, and return the answer, or None if the workload ends first.

        This needs `Capability.EXTEND`.
        """
        raise NotImplementedError


def waiting_at(place: Place) -> Progress:
    return Progress(State.WAITING, place.reason, place.message, place.notice)


def ended(ending: Ending, message: str = "") -> Progress:
    state = State.COMPLETED if ending.cause is Cause.COMPLETED else State.FAILED
    message = message or admins.explain_ending(ending)
    return Progress(state, ending.cause.value, message, users.explain_ending(ending))


def already_started(name: str) -> QueueError:
    return QueueError(
        f"{name} has already started with other objects. Cancel it, or use another name."
    )


def wrap(request: Request, forest: Forest) -> Json:
    """Return the request as a v1beta1 AppWrapper."""
    labels, annotations = dict(request.labels), dict(request.annotations)
    if not is_label_value(request.team):
        annotations[TEAM_LABEL] = request.team
    elif request.team:
        trees = (tree.name for tree in forest.trees.values() if request.team in tree.leaves)
        labels |= dict.fromkeys((TEAM_LABEL, *trees), request.team)
    if not request.requeue:
        annotations[REQUEUE] = "false"
    if request.spare:
        annotations[SPARE_ANNOTATION] = "true"
    if request.flexible and request.time_limit:
        annotations[FLEXIBLE] = "true"
    if request.attended:
        annotations[CONFIRMATION] = ""
    items = [{"replicas": 1, "generictemplate": dict(manifest)} for manifest in request.objects]
    spec: Json = {"priority": request.priority, "resources": {"GenericItems": items}}
    if request.time_limit:
        spec["schedulingSpec"] = {"dispatchDuration": {"limit": request.time_limit}}
    return {
        "apiVersion": WRAPPERS.resource.api_version,
        "kind": WRAPPERS.resource.kind,
        "metadata": {
            "name": request.name,
            "namespace": request.namespace,
            "labels": labels,
            "annotations": annotations,
        },
        "spec": spec,
    }
