"""AppWrappers of version v1beta1: what our dispatcher and an existing MCAD have in common."""

import time
from collections.abc import Iterator
from functools import partial

from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.resources import model_of
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.scheduling.queries.preview import NewRequest
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.formats.appwrapper.status import COMPLETED
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, Wrapper
from gpu_spawner.formats.dispatcher_state import PublishedLine
from gpu_spawner.formats.k8s.lease import Lease
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Json, Kind
from gpu_spawner.kube.client import retry_on_conflict
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.backends.base import (
    Backend,
    Judge,
    Places,
    Submission,
    already_started,
    wrap,
)
from gpu_spawner.queue.records import DELETED, Progress, QueueError, Request, State, Usage
from gpu_spawner.queue.worker import Worker


class Wrappers(Backend):
    queues = True

    def __init__(self, cluster: Cluster, worker: Worker, kind: Kind[Wrapper] = WRAPPERS) -> None:
        super().__init__(cluster, worker)
        self.kind = kind
        self._cache = cluster.watch(kind)

    @property
    def trouble(self) -> str:
        return self._cache.trouble if self.cluster.stale(self.kind) else ""

    def teams(self, namespace: str) -> set[str]:
        return set(self.cluster.snapshot().forest.teams)

    async def places(self, namespace: str) -> Places:
        """Predict the line, by running the dispatcher's pass in this process."""
        line = await self.line(namespace)

        async def predicted() -> Places:
            return Places(await self.worker.run(places_in, line))

        return await self.worker.shared(("places", line), predicted)

    async def line(self, namespace: str, request: Workload | None = None) -> Line:
        state, shared, run = await self.state(namespace), self.worker.shared, self.worker.run

        async def whole() -> Line:
            finished = partial(run, lambda: Line(state, time.time()).finish())
            return await shared(("line", state), finished)

        if request is None:
            return await whole()
        waiter = await run(state.waiter, request)

        async def up_to_request() -> Line:
            new = await run(NewRequest, request, state, time.time())
            ahead = await run(new.ahead)
            # Most requests have the whole line ahead of them, so they share one pass.
            if len(ahead) == len(state.served):
                return await whole()
            return await shared(("line", state, ahead), partial(run, new.line))

        return await shared(
            ("up to", state, request.key, waiter.owner, waiter.shape), up_to_request
        )

    def judge_on(self, line: Line) -> Judge:
        return line.judge

    def find(self, name: str, namespace: str) -> Submission | None:
        wrapper = self._cache.records.get(f"{namespace}/{name}")
        return self._submission(wrapper) if wrapper else None

    def submissions(self) -> Iterator[Submission]:
        return map(self._submission, list(self._cache.records.values()))

    def concerns(self, record: object, name: str) -> bool:
        if isinstance(record, Pod):
            return record.member is not None and record.member.workload == name
        # Another wrapper's change may move this one's place.
        return isinstance(record, Wrapper | Lease | PublishedLine)

    def _submission(self, wrapper: Wrapper) -> Submission:
        status, phase = wrapper.status, wrapper.workload.phase
        if phase is Phase.ENDED:
            state = State.COMPLETED if status.state == COMPLETED else State.FAILED
        elif phase.admitted:
            state = State.RUNNING if self._placed(wrapper) else State.ADMITTED
        else:
            state = State.WAITING
        progress = Progress(state, status.reason, status.message, status.notice)
        progress = DELETED if wrapper.meta.deletion_timestamp else progress
        workload = self.cluster.counted(wrapper.workload)
        return Submission(self, self.kind.resource, wrapper.meta, workload, progress, wrapper)

    def _placed(self, wrapper: Wrapper) -> bool:
        """Return whether its pods have nodes. We see a bare pod before the status reports it."""
        records, meta = self.cluster.watch(PODS).records, wrapper.meta
        items = wrapper.workload.request.items
        pods = [
            records.get(f"{meta.namespace}/{item.name}") for item in items if item.kind == "Pod"
        ]
        bound = [p for p in pods if p and p.node and p.member and p.member.uid in ("", meta.uid)]
        reported = wrapper.status.placed or wrapper.status.running > 0
        return reported or 0 < len(bound) == len(wrapper.workload.request.pod_sets)

    def manifest(self, request: Request) -> Json:
        wrapped = wrap(request, self.cluster.snapshot().forest)
        return wrapped | {"apiVersion": self.kind.resource.api_version}

    async def submit(self, request: Request) -> None:
        manifest = self.manifest(request)
        if fault := self.kind.from_json(manifest).fault:
            raise QueueError(f"{request.name}: {fault}")
        self._cache.assume(await self._create_or_update(manifest))

    @retry_on_conflict
    async def _create_or_update(self, manifest: Json) -> Json:
        found, created = await self.create(self.kind.resource, manifest)
        if created:
            return found
        existing = self.kind.from_json(found)
        if existing.workload.phase.in_line:
            meta = manifest["metadata"] | {"resourceVersion": existing.meta.resource_version}
            # The oldest CRD has no status subresource, so the status must be written back.
            update = found | manifest | {"metadata": meta}
            return await self.cluster.client.replace(self.kind.resource, update)
        if _objects(existing) != _objects(self.kind.from_json(manifest)):
            raise already_started(existing.meta.name)
        return found

    async def usage(self, namespace: str) -> list[Usage]:
        state = await self.state(namespace)
        if state.snapshot.quota_unseen:
            raise QueueError(f"Quota is unknown: {state.snapshot.quota_unseen}")
        used = state.ledger.used
        return [
            Usage(tree.name, node.name, r, used(node)[r], node.amounts[r], tree.limits(node))
            for tree in state.snapshot.forest.trees.values()
            for node in tree.nodes.values()
            for r in sorted(tree.counted_at(node))
            if state.snapshot.sets_model_affinity or not model_of(r)
        ]


def _objects(wrapper: Wrapper) -> list[Json]:
    """Return its objects as the API server stores them, with no empty parts of metadata."""
    return [
        one | {"metadata": {key: value for key, value in one["metadata"].items() if value}}
        for one in wrapper.objects()
    ]
