"""AppWrappers of version v1beta1: what our dispatcher and an existing MCAD have in common."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gpu_spawner.core.messages.places import Place, places_in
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
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.backends.base import (
    Backend,
    Capability,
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

    def published(self, namespace: str) -> Places | None:
        return None

    async def places(self, namespace: str) -> Places:
        """As published. Where nobody publishes them, they are worked out here."""
        if published := self.published(namespace):
            return published
        line = await self.line(namespace)

        async def worked_out() -> Places:
            return Places(await self.worker.run(places_in, line))

        return await self.worker.shared(("places", line), worked_out)

    async def line(self, namespace: str, request: Workload | None = None) -> Line:
        state, shared, run = await self.state(namespace), self.worker.shared, self.worker.run

        def whole() -> Line:
            return Line(state, time.time()).finish()

        if request is None:
            return await shared(("line", state), partial(run, whole))
        waiter = await run(state.waiter, request)

        async def joined() -> Line:
            joining = await run(NewRequest, request, state, time.time())
            ahead = await run(joining.ahead)
            # Most requests have the whole line ahead of them, so they share one pass.
            if len(ahead) == len(state.served):
                return await shared(("line", state), partial(run, whole))
            return await shared(("line", state, ahead), partial(run, joining.line))

        return await shared(("joined", state, request.key, waiter.owner, waiter.shape), joined)

    def judge_on(self, line: Line) -> Judge:
        return line.judge

    def in_line(self, progress: Progress, place: Place) -> Progress:
        return replace(
            progress,
            position=place.position,
            starts_by=place.starts_by if self.can(Capability.ESTIMATES) else None,
            overtaken=place.overtaken,
            moved=place.moved,
            expected=place.expected,
        )

    def find(self, name: str, namespace: str) -> Submission | None:
        wrapper = self._cache.records.get(f"{namespace}/{name}")
        return self._submission(wrapper) if wrapper else None

    def submissions(self) -> Iterator[Submission]:
        return map(self._submission, list(self._cache.records.values()))

    def concerns(self, record: object, name: str) -> bool:
        if isinstance(record, Pod):
            return record.member is not None and record.member.workload == name
        if isinstance(record, Wrapper):
            # Another's change moves this one's place, but a published line brings that news itself.
            return record.meta.name == name or not self.published(record.meta.namespace)
        return isinstance(record, Lease | PublishedLine)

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
        """A bare pod is seen in our own cache sooner than a controller reports on it."""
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
        manifest, resource = self.manifest(request), self.kind.resource
        wanted = self.kind.from_json(manifest)
        if wanted.fault:
            raise QueueError(f"{request.name}: {wanted.fault}")
        while True:
            found, created = await self.create(resource, manifest)
            if not created and self.kind.from_json(found).workload.phase.in_line:
                version = {"resourceVersion": found["metadata"]["resourceVersion"]}
                # The oldest CRD has no status subresource, so the status must be written back.
                update = found | manifest | {"metadata": manifest["metadata"] | version}
                try:
                    found = await self.cluster.client.replace(resource, update)
                except ApiError as error:
                    if error.status != 409:
                        raise
                    continue
            elif not created and _objects(self.kind.from_json(found)) != _objects(wanted):
                raise already_started(request.name)
            return self._cache.assume(found)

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
    """As the API server stores them, which is without the empty parts of their metadata."""
    return [
        one | {"metadata": {key: value for key, value in one["metadata"].items() if value}}
        for one in wrapper.objects()
    ]
