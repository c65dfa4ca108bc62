"""The queue client: preview, submit, follow, cancel and usage."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from gpu_spawner.core.cluster import Pod
from gpu_spawner.core.judge import judge
from gpu_spawner.core.standing import Standing
from gpu_spawner.core.verdict import Verdict
from gpu_spawner.core.workload import Phase, Workload
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.lease import DURATION, LEASES, Lease
from gpu_spawner.formats.pod import PODS
from gpu_spawner.formats.wrapper import ATTENDED, WRAPPERS, Wrapper
from gpu_spawner.formats.wrapper_status import COMPLETED
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster, next_change
from gpu_spawner.kube.credentials import NoCluster
from gpu_spawner.queue.forecast import Forecast
from gpu_spawner.queue.manifest import wrap
from gpu_spawner.queue.progress import Progress, QueueError, State, Usage
from gpu_spawner.queue.request import Request

NO_QUEUE = (
    "AppWrappers cannot be read, so there is no queue. To get one, run "
    "`gpu-spawner crds | kubectl apply -f -` and grant the permissions in docs/hub-admins.md."
)
NO_DISPATCHER = Progress(
    State.WAITING,
    "no-dispatcher",
    "No dispatcher serves this namespace. Start `gpu-spawner dispatcher`.",
    "The queue is not running, so your server will wait until it is. Tell your hub's admin.",
)
_UNSEEN = "The cluster is not answering. You keep your place."


@asynccontextmanager
async def connect(kubeconfig: str | os.PathLike[str] | None = None) -> AsyncIterator["Queue"]:
    """A queue client, with in-cluster credentials or else those of a kubeconfig."""
    with _plainly():
        client = await Client.connect(kubeconfig)
    async with client, Cluster(client) as cluster:
        await cluster.answered()
        yield Queue(cluster)


class Queue:
    """Get one from `connect`."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.forecast = Forecast(cluster)
        self._client = cluster.client
        self._wrappers = cluster.watch(WRAPPERS)

    async def preview(self, request: Request) -> Verdict:
        """What would happen if it were submitted now. Nothing is created."""
        return self.judge(self.workload(request))

    def workload(self, request: Request) -> Workload:
        return WRAPPERS.from_json(wrap(request, self.cluster.snapshot().forest)).workload

    def judge(self, workload: Workload) -> Verdict:
        line = self.forecast.line(workload.namespace, workload.priority, without=workload.key)
        return judge(line.standing, workload)

    def stalled(self, namespace: str) -> bool:
        """Whether there is a queue, and provably nothing to move it."""
        seen = self.forecast.has_queue and not self.cluster.trouble(LEASES)
        return seen and not self.cluster.dispatcher(namespace)

    def find(self, name: str, namespace: str) -> Wrapper | None:
        return self._wrappers.records.get(f"{namespace}/{name}")

    async def submit(self, request: Request) -> None:
        """Join the line. Doing so again keeps the place, and updates it if it still waits."""
        if not self.forecast.has_queue:
            raise QueueError(NO_QUEUE)
        manifest = wrap(request, self.cluster.snapshot().forest)
        if fault := WRAPPERS.from_json(manifest).fault:
            raise QueueError(f"{request.name}: {fault}")
        with _plainly():
            while True:
                try:
                    return self._wrappers.assume(await self._create_or_update(manifest))
                except ApiError as error:
                    if error.status != 409:
                        raise

    async def _create_or_update(self, manifest: Json) -> Json:
        meta = manifest["metadata"]
        try:
            return await self._client.create(WRAPPERS.resource, manifest)
        except ApiError as error:
            if error.status != 409:
                raise
            existing = await self._client.get(WRAPPERS.resource, meta["namespace"], meta["name"])
            if existing is None:
                raise
        if WRAPPERS.from_json(existing).workload.phase is Phase.WAITING:
            version = {"resourceVersion": existing["metadata"]["resourceVersion"]}
            return await self._client.replace(
                WRAPPERS.resource, manifest | {"metadata": meta | version}
            )
        if existing["spec"] != manifest["spec"]:
            raise QueueError(
                f"{meta['name']} has already started with other objects. "
                f"Cancel it, or use another name."
            )
        return existing

    async def follow(self, name: str, namespace: str) -> AsyncGenerator[Progress, None]:
        """Its progress now and at each change, until it has ended."""

        def matters(record: object) -> bool:
            if isinstance(record, Pod):
                return record.member is not None and record.member.workload == name
            return isinstance(record, Wrapper | Lease)

        first = self.find(name, namespace)
        last = None
        with self.cluster.changes(matters) as changed:
            while True:
                wrapper = self.find(name, namespace)
                first = first or wrapper
                if wrapper and first and wrapper.meta.uid != first.meta.uid:
                    wrapper = None
                answered = not wrapper or await self._answer(wrapper)
                if (progress := self._progress(wrapper)) != last:
                    yield (last := progress)
                if progress.state.final:
                    return
                # A dispatcher that dies makes no change to be woken by: its Lease just runs out.
                await next_change(changed, DURATION / 3 if answered else 1)

    async def _answer(self, wrapper: Wrapper) -> bool:
        """Tell the dispatcher that we are here, if it has asked."""
        if not wrapper.invitation or wrapper.answered:
            return True
        patch = {
            "metadata": {"uid": wrapper.meta.uid, "annotations": {ATTENDED: wrapper.invitation}}
        }
        with suppress(ApiError):
            meta = wrapper.meta
            self._wrappers.assume(
                await self._client.patch(WRAPPERS.resource, meta.namespace, meta.name, patch)
            )
            return True
        return False

    def _progress(self, wrapper: Wrapper | None) -> Progress:
        if trouble := self._wrappers.trouble:
            return Progress(State.WAITING, "unknown", trouble, _UNSEEN)
        if wrapper is None or wrapper.meta.deletion_timestamp:
            return Progress(
                State.CANCELLED, "deleted", "It was deleted.", "It was removed from the queue."
            )
        workload, status = wrapper.workload, wrapper.status
        words = status.reason, status.message, status.notice
        if workload.phase is Phase.ENDED:
            return Progress(State.COMPLETED if status.state == COMPLETED else State.FAILED, *words)
        if workload.phase is Phase.ADMITTED:
            return Progress(State.RUNNING if self._placed(wrapper) else State.ADMITTED, *words)
        if self.stalled(workload.namespace):
            return NO_DISPATCHER
        positions = self.forecast.line(workload.namespace).positions
        return Progress(State.WAITING, *words, positions.by_key.get(workload.key))

    def _placed(self, wrapper: Wrapper) -> bool:
        """A bare pod is seen in our own cache sooner than the dispatcher reports on it."""
        records = self.cluster.watch(PODS).records
        items = wrapper.workload.items
        pods = [records.get(f"{wrapper.meta.namespace}/{i.name}") for i in items if i.kind == "Pod"]
        bound = [p for p in pods if p and p.node and p.member and p.member.uid == wrapper.meta.uid]
        return wrapper.status.placed or 0 < len(bound) == len(wrapper.workload.pod_sets)

    async def cancel(self, name: str, namespace: str) -> None:
        """Leave the line, or stop. Its objects are deleted with it."""
        with _plainly(), self.cluster.changes(lambda found: isinstance(found, Wrapper)) as changed:
            known = self.find(name, namespace)
            await self._client.delete(WRAPPERS.resource, namespace, name)
            # So that whatever the caller asks next no longer counts it.
            while known and not self._wrappers.trouble:
                now = self.find(name, namespace)
                if not now or now.meta.uid != known.meta.uid or now.meta.deletion_timestamp:
                    break
                await next_change(changed)

    async def usage(self) -> list[Usage]:
        """Every resource at every quota node."""
        snapshot = self.cluster.snapshot()
        if snapshot.quota_unseen:
            raise QueueError(f"Quota is unknown: {snapshot.quota_unseen}")
        ledger = Standing(snapshot).ledger
        return [
            Usage(tree.name, node.name, r, ledger.used(node)[r], node.amounts[r], tree.limits(node))
            for tree in snapshot.forest.trees.values()
            for node in tree.nodes.values()
            for r in sorted(tree.resources)
        ]


@contextmanager
def _plainly() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise QueueError(error.advice) from error
    except NoCluster as error:
        raise QueueError(str(error)) from error
