"""AppWrappers of version v1beta1: what our dispatcher and an existing MCAD have in common."""

from collections.abc import Iterator

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.verdict import Verdict
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.scheduling.line import Line
from gpu_spawner.formats.appwrapper.status import COMPLETED
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, Wrapper
from gpu_spawner.formats.k8s.lease import Lease
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Json, Kind
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.backends.base import Backend, Ticket, already_started
from gpu_spawner.queue.forecast import Forecast
from gpu_spawner.queue.manifest import wrap
from gpu_spawner.queue.progress import DELETED, Progress, QueueError, State, Usage
from gpu_spawner.queue.request import Request


class Wrappers(Backend):
    queues = shows_line = True

    def __init__(
        self, cluster: Cluster, forecast: Forecast, kind: Kind[Wrapper] = WRAPPERS
    ) -> None:
        super().__init__(cluster, forecast)
        self.kind = kind
        self._cache = cluster.watch(kind)

    @property
    def trouble(self) -> str:
        return self._cache.trouble if self.cluster.stale(self.kind) else ""

    def teams(self, namespace: str) -> set[str]:
        return self.cluster.snapshot().forest.teams

    def line(self, namespace: str, newcomer: Workload | None = None) -> Line:
        if newcomer is None:
            return self.forecast.line(namespace)
        return self.forecast.line(namespace, newcomer.priority, without=newcomer.key)

    def judge(self, workload: Workload) -> Verdict:
        return self.line(workload.namespace, workload).judge(workload)

    def find(self, name: str, namespace: str) -> Ticket | None:
        wrapper = self._cache.records.get(f"{namespace}/{name}")
        return self._ticket(wrapper) if wrapper else None

    def tickets(self) -> Iterator[Ticket]:
        return map(self._ticket, list(self._cache.records.values()))

    def concerns(self, record: object, name: str) -> bool:
        if isinstance(record, Pod):
            return record.member is not None and record.member.workload == name
        return isinstance(record, Wrapper | Lease)

    def _ticket(self, wrapper: Wrapper) -> Ticket:
        status, phase = wrapper.status, wrapper.workload.phase
        if phase is Phase.ENDED:
            state = State.COMPLETED if status.state == COMPLETED else State.FAILED
        elif phase is Phase.ADMITTED:
            state = State.RUNNING if self._placed(wrapper) else State.ADMITTED
        else:
            state = State.WAITING
        progress = Progress(state, status.reason, status.message, status.notice)
        progress = DELETED if wrapper.meta.deletion_timestamp else progress
        return Ticket(self, self.kind.resource, wrapper.meta, wrapper.workload, progress)

    def _placed(self, wrapper: Wrapper) -> bool:
        """A bare pod is seen in our own cache sooner than a controller reports on it."""
        records, meta = self.cluster.watch(PODS).records, wrapper.meta
        items = wrapper.workload.items
        pods = [
            records.get(f"{meta.namespace}/{item.name}") for item in items if item.kind == "Pod"
        ]
        bound = [p for p in pods if p and p.node and p.member and p.member.uid in ("", meta.uid)]
        reported = wrapper.status.placed or wrapper.status.running > 0
        return reported or 0 < len(bound) == len(wrapper.workload.pod_sets)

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
            if not created and self.kind.from_json(found).workload.phase is Phase.WAITING:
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

    def usage(self, namespace: str) -> list[Usage]:
        allocations = self.line(namespace).held
        if allocations.snapshot.quota_unseen:
            raise QueueError(f"Quota is unknown: {allocations.snapshot.quota_unseen}")
        used = allocations.ledger.used
        return [
            Usage(tree.name, node.name, r, used(node)[r], node.amounts[r], tree.limits(node))
            for tree in allocations.snapshot.forest.trees.values()
            for node in tree.nodes.values()
            for r in sorted(tree.resources)
        ]


def _objects(wrapper: Wrapper) -> list[Json]:
    """As the API server stores them, which is without the empty parts of their metadata."""
    return [
        one | {"metadata": {key: value for key, value in one["metadata"].items() if value}}
        for one in wrapper.objects()
    ]
