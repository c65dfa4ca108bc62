"""What every back end does. On its own, this is the absence of one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpu_spawner.core.model.verdict import Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.judge import judge_room
from gpu_spawner.core.scheduling.line import Line
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.kind import Json, Meta, Resource
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.forecast import Forecast
from gpu_spawner.queue.manifest import wrap
from gpu_spawner.queue.progress import Progress, QueueError, Usage
from gpu_spawner.queue.request import Request

NO_QUEUE = (
    "There is no queue that these credentials can use. To get one, run "
    "`gpu-spawner crds | kubectl apply -f -` and grant the permissions in docs/hub-admins.md."
)


@dataclass(frozen=True, slots=True)
class Ticket:
    """A request that has been submitted, whatever object stands for it."""

    backend: "Backend"
    resource: Resource
    meta: Meta
    workload: Workload
    progress: Progress  # without its place in line, which costs more to work out


class Backend:
    name = "none"
    title = "no queue"
    queues = False
    shows_line = False  # whether `line` has those who wait in it
    estimates = False  # whether whoever admits keeps the promises that `line` makes

    def __init__(self, cluster: Cluster, forecast: Forecast) -> None:
        self.cluster = cluster
        self.forecast = forecast

    @property
    def trouble(self) -> str:
        """Why what we know of its tickets cannot be trusted."""
        return ""

    def teams(self, namespace: str) -> set[str]:
        return set()

    def line(self, namespace: str, newcomer: Workload | None = None) -> Line:
        """The line as far as we can work it out. Here, only the nodes."""
        return self.forecast.nodes_alone()

    def in_line(self, line: Line, workload: Workload, progress: Progress) -> Progress:
        """`progress`, with what `line` says of this workload's place."""
        return replace(
            progress,
            position=line.positions.by_key.get(workload.key),
            starts_by=line.estimates.starts_by.get(workload.key) if self.estimates else None,
            overtaken=line.positions.overtaken(workload),
        )

    def stalled(self, namespace: str) -> bool:
        """Whether there is provably nothing to move the line."""
        return False

    def workload(self, request: Request) -> Workload:
        return WRAPPERS.from_json(wrap(request, self.cluster.snapshot().forest)).workload

    def judge(self, workload: Workload) -> Verdict:
        return judge_room(self.line(workload.namespace).allocations, workload)

    def find(self, name: str, namespace: str) -> Ticket | None:
        return None

    def tickets(self) -> Iterator[Ticket]:
        yield from ()

    def concerns(self, record: object, name: str) -> bool:
        """Whether a change to this record may change the progress of the request of this name."""
        return False

    async def submit(self, request: Request) -> None:
        raise QueueError(NO_QUEUE)

    async def progress(self, ticket: Ticket) -> Progress:
        return ticket.progress

    def usage(self, namespace: str) -> list[Usage]:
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
    """A probe got no answer. That picks nothing, and is no way round the queue."""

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


def already_started(name: str) -> QueueError:
    return QueueError(
        f"{name} has already started with other objects. Cancel it, or use another name."
    )
