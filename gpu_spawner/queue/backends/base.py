"""What every back end does. On its own, this is the absence of one."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial

from gpu_spawner.core.messages.places import Place
from gpu_spawner.core.model.verdict import Fault, Outcome, Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.core.quota.tree import Forest
from gpu_spawner.core.scheduling.admission.judge import judge_room
from gpu_spawner.core.scheduling.flavors.model_labels import ModelLabels
from gpu_spawner.core.scheduling.queries.availability import Availability, availability
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.timeline.estimates import Estimate
from gpu_spawner.formats.appwrapper.status import Extension
from gpu_spawner.formats.appwrapper.wrapper import CONFIRMATION, REQUEUE, WRAPPERS, Wrapper
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.kind import Json, Meta, Resource, is_label_value
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.kube.credentials import pod_namespace
from gpu_spawner.queue.records import Progress, QueueError, Request, Usage
from gpu_spawner.queue.worker import Worker

NO_QUEUE = (
    "There is no queue that these credentials can use. To get one, run "
    "`gpu-spawner crds | kubectl apply -f -` and grant the permissions in docs/hub-admins.md."
)

Judge = Callable[[Workload], Verdict]


class Capability(Enum):
    """Something that one back end can do and another cannot."""

    LINE = auto()  # `places` and `line` have those who wait
    ESTIMATES = auto()  # it sees to it that start estimates hold
    PRIORITY = auto()  # it orders work by `Request.priority`
    CONFIRMATION = auto()  # it admits work only once its submitter confirms, if that is asked for
    PASSES_OVER = auto()  # `set_away` keeps a place while others pass
    HELD_OFFERS = auto()  # `ask_to_hold` has it hold an offer while a person decides
    EXTEND = auto()  # `extend` adds to a time limit
    CONTROLS = auto()  # an admin can promote, hold and extend work
    RESERVATIONS = auto()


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
    name = "none"
    title = "no queue"
    queues = False
    capabilities: frozenset[Capability] = frozenset()
    refusal = ""  # why nothing can be submitted, whatever it asks for

    def __init__(self, cluster: Cluster, worker: Worker) -> None:
        self.cluster = cluster
        self.worker = worker

    def can(self, capability: Capability) -> bool:
        return capability in self.capabilities

    @property
    def trouble(self) -> str:
        """Why what we know of its submissions cannot be trusted."""
        return ""

    def teams(self, namespace: str) -> set[str]:
        return set()

    def quota_nodes(self, namespace: str, teams: Iterable[str]) -> set[str]:
        """Return the names under which `usage` lists these teams' quotas."""
        return set(teams)

    def scope(self, namespace: str) -> DispatcherScope | None:
        """What whoever admits work in this namespace may do. None where the quota is not ours."""
        return None

    async def state(self, namespace: str) -> ClusterState:
        scope = self.scope(namespace)
        return await self.worker.shared(("state", scope), partial(self.worker.state, scope))

    async def places(self, namespace: str) -> Places:
        """The order, reasons and estimates of those who wait."""
        return Places()

    async def line(self, namespace: str, request: Workload | None = None) -> Line:
        """For a preview: what is left once those ahead of a newcomer have had their turn.

        Ask it questions only through `worker.run`. Here nobody is ahead.
        """

        async def nobody_ahead() -> Line:
            return await self.worker.run(Line, await self.state(namespace), time.time(), ())

        return await self.worker.shared("nodes alone", nobody_ahead)

    async def availability(self, namespace: str, priority: int = 0) -> list[Availability]:
        """The GPU models, and how many of each are left for a newcomer's pod of this priority."""
        line = await self.line(namespace)
        counted = partial(self.worker.run, availability, line.allocations, priority)
        return await self.worker.shared(("offers", line, priority), counted)

    async def model_labels(self, namespace: str) -> ModelLabels:
        """How a pod asks for each of those models."""
        line, flavors = await self.line(namespace), self.flavor_labels()
        chosen = partial(self.worker.run, ModelLabels, line.state.snapshot, flavors)
        return await self.worker.shared(("model labels", line, flavors), chosen)

    def flavor_labels(self) -> frozenset[str]:
        """The node labels that it reads in a pod's selector, to choose which quota to charge."""
        return frozenset()

    def stalled(self, namespace: str) -> bool:
        """Whether there is provably nothing to move the line."""
        return False

    def fault(self, namespace: str) -> str:
        """For admins: what has gone wrong in whatever moves the line, if it has said so."""
        return ""

    def workload(self, request: Request) -> Workload:
        return WRAPPERS.from_json(wrap(request, self.cluster.snapshot().forest)).workload

    async def judge(self, workload: Workload) -> Verdict:
        """What would happen if it were submitted now."""
        line = await self.line(workload.namespace, workload)
        return await self.worker.run(self.judge_on(line), workload)

    async def place_for(self, request: Workload) -> tuple[int, Estimate | None]:
        """Its position if it had to wait, which may be one that it has kept, and its estimate."""
        line = await self.line(request.namespace, request)
        kept = (await self.places(request.namespace)).by_key.get(request.key)

        def place() -> tuple[int, Estimate | None]:
            position = line.positions.at_the_end(line.state.shape_of(request))
            estimate = line.estimate_for(request) if self.can(Capability.ESTIMATES) else None
            return (kept and kept.position) or position, estimate

        return await self.worker.run(place)

    async def judge_room(self, workload: Workload) -> Verdict:
        """The same for a pod that goes round the queue."""
        line = await self.line(workload.namespace)
        return await self.worker.run(judge_room, line.allocations, workload)

    def judge_on(self, line: Line) -> Judge:
        """A function that reads no cache, and so may be called in another thread."""
        return partial(judge_room, line.allocations)

    def judge_pods_on(self, line: Line) -> Judge:
        """The same for pods that somebody else creates, such as a model server's."""
        return self.judge_on(line)

    def find(self, name: str, namespace: str) -> Submission | None:
        return None

    def submissions(self) -> Iterator[Submission]:
        yield from ()

    def concerns(self, record: object, name: str) -> bool:
        """Whether a change to this record may change the progress of the request of this name."""
        return False

    async def submit(self, request: Request) -> None:
        raise QueueError(NO_QUEUE)

    async def progress(self, submission: Submission) -> Progress:
        return submission.progress

    async def set_away(self, submission: Submission) -> None:
        """Keep a waiter's place and let others pass, until it is submitted or followed again."""

    async def accept(self, submission: Submission, offer_id: str) -> None:
        """Confirm that the submitter still wants it. It needs `Capability.CONFIRMATION`."""
        raise NotImplementedError

    async def ask_to_hold(self, submission: Submission, seconds: int) -> bool:
        """It needs `Capability.HELD_OFFERS`."""
        raise NotImplementedError

    async def extend(self, submission: Submission) -> Extension | None:
        """It needs `Capability.EXTEND`."""
        raise NotImplementedError

    async def usage(self, namespace: str) -> list[Usage]:
        return []

    async def create(self, resource: Resource, manifest: Json) -> tuple[Json, bool]:
        """The object of that name, and whether this call created it."""
        meta, client = manifest["metadata"], self.cluster.client
        while True:
            try:
                return await client.create(resource, manifest), True
            except ApiError as error:
                if error.status != 409:
                    raise
            if existing := await client.get(resource, meta["namespace"], meta["name"]):
                return existing, False


class Undecided(Backend):
    """The API server has not said which back ends it has. Work waits, rather than go unqueued."""

    name = "undecided"
    queues = True

    async def submit(self, request: Request) -> None:
        raise ApiError(0, "the API server did not say which queue it has")


class Unavailable(Undecided):
    """The settings name a back end that cannot be used. That is no way round the queue either."""

    async def submit(self, request: Request) -> None:
        named = self.cluster.settings.backend
        raise QueueError(
            f'The back end "{named}" is not installed, or these credentials may not use it.'
        )


class Unpermitted(Undecided):
    """A queue is installed, and our account may not use it. Nor is that a way round it."""

    def __init__(self, cluster: Cluster, worker: Worker, user: str, namespace: str) -> None:
        super().__init__(cluster, worker)
        prefix, _, account = user.rpartition(":")
        entry = f"serviceAccount: {account}" if "serviceaccount" in prefix else f"user: {user}"
        fix = (
            f"If it is a hub's, give `{entry}` in that hub's entry of `hubs` in the gpu-spawner "
            f"chart."
        )
        # In a hub's pod, a command's default is the queue's namespace, where no hub needs rights.
        if namespace == cluster.client.namespace and pod_namespace() not in ("", namespace):
            fix = f"That is the queue's own. For this pod's, give `--namespace {pod_namespace()}`."
        self.refusal = (
            f"The account {user} may not use the GPU queue in namespace {namespace}. {fix}"
        )

    def judge_on(self, line: Line) -> Judge:
        return lambda _: Verdict(Outcome.INVALID, Fault(self.refusal))

    async def submit(self, request: Request) -> None:
        raise QueueError(self.refusal)


def already_started(name: str) -> QueueError:
    return QueueError(
        f"{name} has already started with other objects. Cancel it, or use another name."
    )


# WAS A request as an AppWrapper.
def wrap(request: Request, forest: Forest) -> Json:
    labels, annotations = dict(request.labels), dict(request.annotations)
    if not is_label_value(request.team):
        annotations[TEAM_LABEL] = request.team
    elif request.team:
        trees = (tree.name for tree in forest.trees.values() if request.team in tree.leaves)
        labels |= dict.fromkeys((TEAM_LABEL, *trees), request.team)
    if not request.requeue:
        annotations[REQUEUE] = "false"
    if request.attended:
        annotations[CONFIRMATION] = ""
    spec: Json = {
        "priority": request.priority,
        "resources": {"GenericItems": [_item(manifest) for manifest in request.objects]},
    }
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


def _item(manifest: Mapping[str, object]) -> Json:
    return {"replicas": 1, "generictemplate": dict(manifest)}
