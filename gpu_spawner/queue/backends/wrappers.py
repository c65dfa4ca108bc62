"""AppWrappers of version v1beta1, admitted by our dispatcher or by an existing MCAD."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from gpu_spawner.core.cluster import Pod
from gpu_spawner.core.line import Line
from gpu_spawner.core.sentences import admins, users
from gpu_spawner.core.verdict import Verdict
from gpu_spawner.core.workload import Phase, Workload
from gpu_spawner.formats.kind import Json, Kind
from gpu_spawner.formats.lease import LEASES, Lease
from gpu_spawner.formats.pod import PODS
from gpu_spawner.formats.wrapper import ATTENDED, WRAPPERS, Wrapper
from gpu_spawner.formats.wrapper_status import COMPLETED
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.backends.base import Backend, Ticket, already_started
from gpu_spawner.queue.forecast import Forecast
from gpu_spawner.queue.manifest import wrap
from gpu_spawner.queue.progress import DELETED, Progress, QueueError, State, Usage
from gpu_spawner.queue.request import Request

NO_DISPATCHER = Progress(
    State.WAITING,
    "no-dispatcher",
    "No dispatcher serves this namespace. Start `gpu-spawner dispatcher`.",
    "The queue is not running, so your server will wait until it is. Tell your hub's admin.",
)


class _Wrappers(Backend):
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
            elif not created and self.kind.from_json(found).objects() != wanted.objects():
                raise already_started(request.name)
            return self._cache.assume(found)

    def _in_line(self, ticket: Ticket, progress: Progress) -> Progress:
        line = self.line(ticket.meta.namespace)
        return replace(
            progress,
            position=line.positions.by_key.get(ticket.workload.key),
            overtaken=line.positions.overtaken(ticket.workload),
        )

    def usage(self, namespace: str) -> list[Usage]:
        standing = self.forecast.holdings()
        if standing.snapshot.quota_unseen:
            raise QueueError(f"Quota is unknown: {standing.snapshot.quota_unseen}")
        used = standing.ledger.used
        return [
            Usage(tree.name, node.name, r, used(node)[r], node.amounts[r], tree.limits(node))
            for tree in standing.snapshot.forest.trees.values()
            for node in tree.nodes.values()
            for r in sorted(tree.resources)
        ]


class Builtin(_Wrappers):
    name = "builtin"
    title = "the built-in dispatcher"

    def stalled(self, namespace: str) -> bool:
        return not (self.cluster.trouble(LEASES) or self.cluster.dispatcher(namespace))

    async def progress(self, ticket: Ticket) -> Progress:
        if ticket.progress.state is not State.WAITING:
            return ticket.progress
        wrapper, namespace = self._cache.records[ticket.meta.key], ticket.meta.namespace
        if wrapper.invitation and not wrapper.answered:
            await self._answer(wrapper)
        if self.stalled(namespace):
            return NO_DISPATCHER
        # That status is from before its submitter came back, and is about to be replaced.
        progress = Progress(State.WAITING) if wrapper.status.absent else ticket.progress
        starts_by = self.line(namespace).promises.starts_by.get(ticket.workload.key)
        return replace(self._in_line(ticket, progress), starts_by=starts_by)

    async def _answer(self, wrapper: Wrapper) -> None:
        """Tell the dispatcher that we are here. If this fails, the next look tries again."""
        meta = wrapper.meta
        patch = {"metadata": {"uid": meta.uid, "annotations": {ATTENDED: wrapper.invitation}}}
        with suppress(ApiError):
            client = self.cluster.client
            self._cache.assume(
                await client.patch(self.kind.resource, meta.namespace, meta.name, patch)
            )


class Mcad(_Wrappers):
    name = "mcad"
    title = "MCAD"

    def manifest(self, request: Request) -> Json:
        manifest = super().manifest(replace(request, attended=False))
        for item in manifest["spec"]["resources"]["GenericItems"]:
            # Without this, MCAD holds a finished Job's quota until the wrapper is deleted.
            if item["generictemplate"].get("kind") == "Job":
                item["completionstatus"] = "Complete,Failed"
        return manifest

    def line(self, namespace: str, newcomer: Workload | None = None) -> Line:
        priority, without = (newcomer.priority, newcomer.key) if newcomer else (None, "")
        return self.forecast.line(namespace, priority, without, dispatched=False)

    async def progress(self, ticket: Ticket) -> Progress:
        """MCAD's messages mix quota up with room, so the reason is our own verdict."""
        progress = ticket.progress
        if progress.state is not State.WAITING:
            return (
                replace(progress, notice=users.ENDED_BY_QUEUE)
                if progress.state is State.FAILED
                else progress
            )
        verdict = self.line(ticket.meta.namespace).verdicts.get(ticket.workload.key)
        if verdict is None or verdict.admits:
            return Progress(
                State.WAITING, "", "MCAD has not admitted it yet.", users.QUEUE_DECIDING
            )
        words = verdict.outcome.value, admins.explain(verdict), users.explain(verdict)
        return self._in_line(ticket, Progress(State.WAITING, *words))
