"""The queue client: preview, submit, follow, cancel and usage."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from gpu_spawner.core.model.verdict import Verdict
from gpu_spawner.formats.kind import FormatError
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster, next_change
from gpu_spawner.kube.credentials import Kubeconfig, NoCluster
from gpu_spawner.queue.backends.base import Backend, Capability, Prepare, Submission
from gpu_spawner.queue.backends.selection import Selection
from gpu_spawner.queue.records import DELETED, Progress, QueueError, Request, State, Usage
from gpu_spawner.queue.worker import Worker

_UNSEEN = "The cluster is not answering. You keep your place."
_SILENT = "the API server is not answering."
# A dispatcher that dies makes no change to be woken by: its Lease just runs out.
_LOOK_AGAIN = 2


@asynccontextmanager
async def connect(kubeconfig: Kubeconfig = None) -> AsyncIterator["Queue"]:
    """Open a queue client, with in-cluster credentials or else those of a kubeconfig."""
    with _as_queue_error():
        client = await Client.connect(kubeconfig)
    async with client, Cluster(client) as cluster:
        queue = Queue(cluster)
        await cluster.answered()
        with _as_queue_error():
            await queue.selection.refresh()
        yield queue


class Queue:
    """The client of whichever back end serves each namespace. Get one from `connect`."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.worker = Worker(cluster)
        self.selection = Selection(cluster, self.worker)

    async def preview(self, request: Request) -> Verdict:
        """Return what would happen if the request were submitted now. Nothing is created."""
        backend = await self._backend_for(request)
        with _as_queue_error():
            self.worker.drop_stale_results()
            return await backend.judge(self.cluster.counted(backend.workload(request)))

    async def submit(self, request: Request) -> None:
        """Join the line. Doing so again keeps the place, and updates it if it still waits."""
        backend = await self._backend_for(request)
        # One of this name may be left from before a switch of back end. Two back ends must never
        # each run the same request.
        earlier = self.find(request.name, request.namespace)
        if earlier and earlier.backend is not backend:
            if backend.usable and earlier.progress.state is State.WAITING:
                await self.cancel(request.name, request.namespace)
            else:
                backend = earlier.backend
        with _as_queue_error():
            await backend.submit(request)

    async def _backend_for(self, request: Request) -> Backend:
        backend = await self.selection.choose(request.namespace)
        if request.spare and backend.lacks(Capability.SPARE):
            raise QueueError(
                f"{request.name} has spare=True, but {backend.title} runs no spare work. Leave "
                f"that out, or use the built-in dispatcher."
            )
        return backend

    async def follow(
        self, name: str, namespace: str, prepare: Prepare | None = None
    ) -> AsyncGenerator[Progress, None]:
        """Yield the request's progress now and at each change, until it has ended.

        When an `attended` request is offered admission, `prepare` is awaited before it accepts.
        """
        first = self.find(name, namespace)
        if first is None:
            if self.trouble:
                raise QueueError(f"{name} cannot be looked up: {self.trouble}")
            yield self.eviction(name, namespace) or DELETED
            return
        backend, last = first.backend, None
        with self.cluster.changes(lambda record: backend.concerns(record, name)) as changed:
            while True:
                answering = await self.cluster.client.liveness.answering()
                submission = backend.find(name, namespace)
                if trouble := backend.trouble or ("" if answering else _SILENT):
                    progress = Progress(State.WAITING, "unknown", trouble, _UNSEEN)
                elif submission and submission.meta.uid == first.meta.uid:
                    await backend.confirm(submission, prepare)
                    progress = await backend.progress(backend.find(name, namespace) or submission)
                else:
                    progress = self.eviction(name, namespace) or DELETED
                if progress != last:
                    yield (last := progress)
                if progress.state.final:
                    return
                await next_change(changed, _LOOK_AGAIN)

    async def cancel(self, name: str, namespace: str) -> None:
        """Leave the line, or stop, under whichever back end has it. Its objects go with it."""
        if self.trouble:
            raise QueueError(f"{name} cannot be cancelled: {self.trouble}")
        if not (submission := self.find(name, namespace)):
            return
        backend, meta = submission.backend, submission.meta
        with (
            _as_queue_error(),
            self.cluster.changes(lambda found: backend.concerns(found, name)) as changed,
        ):
            await self.cluster.client.delete(submission.resource, namespace, meta.name, meta.uid)
            # So that whatever the caller asks next no longer counts it.
            while (now := backend.find(name, namespace)) and not backend.trouble:
                gone = now.meta.uid != meta.uid or now.meta.deletion_timestamp
                if gone or not await self.cluster.client.liveness.answering():
                    break
                await next_change(changed, _LOOK_AGAIN)

    async def usage(self, namespace: str = "") -> list[Usage]:
        """Return the use of every resource at every quota node of this namespace's back end."""
        namespace = namespace or self.cluster.client.namespace
        backend = await self.selection.choose(namespace)
        self.worker.drop_stale_results()
        return await backend.usage(namespace)

    def find(self, name: str, namespace: str) -> Submission | None:
        found = (backend.find(name, namespace) for backend in self.selection.all)
        return next(filter(None, found), None)

    def eviction(self, name: str, namespace: str) -> Progress | None:
        """Return how a request ended, if its back end evicted it and deleted its object."""
        found = (backend.eviction(name, namespace) for backend in self.selection.all)
        return next(filter(None, found), None)

    def submissions(self) -> list[Submission]:
        return [one for backend in self.selection.all for one in backend.submissions()]

    @property
    def trouble(self) -> str:
        """Why `find` and `submissions` cannot be trusted."""
        silence = _SILENT if self.cluster.client.liveness.silent else ""
        return next(filter(None, (backend.trouble for backend in self.selection.all)), silence)


@contextmanager
def _as_queue_error() -> Iterator[None]:
    """Turn the errors of the layers below into the one that callers are promised."""
    try:
        yield
    except ApiError as error:
        raise QueueError(error.advice) from error
    except (NoCluster, FormatError) as error:
        raise QueueError(str(error)) from error
