"""The built-in back end: reading what our dispatcher publishes, and answering its offers."""

import time
from contextlib import suppress
from dataclasses import replace

from gpu_spawner.core.messages.places import Place
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.formats.appwrapper.status import Extension
from gpu_spawner.formats.appwrapper.wrapper import AWAY, CONFIRMATION, EXTEND, HOLD, Wrapper
from gpu_spawner.formats.dispatcher_state import LINES
from gpu_spawner.formats.k8s.lease import LEASES, Condition, DispatcherScope
from gpu_spawner.formats.kind import Json, micro_time
from gpu_spawner.kube.client import ApiError, retry_on_conflict
from gpu_spawner.kube.cluster import Cluster, next_change
from gpu_spawner.queue.backends.base import Capability, Places, Prepare, Submission, waiting_at
from gpu_spawner.queue.backends.wrappers import Wrappers
from gpu_spawner.queue.records import Progress, State
from gpu_spawner.queue.worker import Worker

NO_DISPATCHER = Progress(
    State.WAITING,
    "no-dispatcher",
    "No dispatcher serves this namespace. Start `gpu-spawner dispatcher`, or if one is running, "
    "set GPU_SPAWNER_NAMESPACE to its namespace.",
    "The queue is not running, so your server will wait until it is. Tell your hub's admin.",
)
_FAULTS = {
    Condition.FAILING: "The dispatcher's passes keep failing",
    Condition.STUCK: "The dispatcher got stuck in a pass",
    Condition.CRASHING: "The dispatcher died before it had finished a pass",
}

_PUBLISHED_WITHIN = 5
# How long a dispatcher may take to lead again, once the API server answers.
_LEADS_WITHIN = 20
_REFUSALS = {outcome.value for outcome in Outcome if outcome.refused}


class Builtin(Wrappers):
    name = "builtin"
    title = "the built-in dispatcher"
    capabilities = frozenset(Capability) - {Capability.LOCAL_QUEUES}

    def __init__(self, cluster: Cluster, worker: Worker) -> None:
        super().__init__(cluster, worker)
        self._lines = cluster.watch(LINES)
        self._read: dict[str, Places] = {}  # by the dispatcher's namespace

    def scope(self, namespace: str) -> DispatcherScope:
        lease = self.cluster.dispatcher(namespace)
        # The next leader may add nodes, so a restart must not take a pool's GPUs off offer.
        return lease.scope if lease else DispatcherScope(scale_up=True)

    def stalled(self, namespace: str) -> bool:
        # While the API server is silent the Lease runs out, however well the dispatcher is.
        unheard = self.cluster.client.liveness.was_silent(_LEADS_WITHIN)
        lease = self.cluster.dispatcher(namespace)
        return not (unheard or self.cluster.trouble(LEASES) or (lease and not lease.health.faulty))

    def fault(self, namespace: str) -> str:
        lease = self.cluster.lease(namespace)
        if not (lease and lease.health.faulty):
            return ""
        since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(lease.health.since))
        now = (
            f"{lease.holder} holds the Lease"
            if lease.live(time.time())
            else "None is running now: if nothing restarts it, start `gpu-spawner dispatcher`"
        )
        return (
            f"{_FAULTS[lease.health.condition]}, and the line has not moved since {since}. "
            f"{now}. Read the dispatcher's log for the cause."
        )

    def published(self, namespace: str) -> Places | None:
        """Return the line that the namespace's dispatcher has published.

        There is none if no dispatcher has run, if it may not write the line or we may not read it,
        or if it has withdrawn the line because it cannot see the cluster.
        """
        lease = self.cluster.lease(namespace)
        if not (lease and self.cluster.trusts(lease)):
            return None
        line = self._lines.records.get(f"{lease.namespace}/{LINES.name}")
        # A dispatcher that stops cleanly takes its name off the Lease. After a fault the last line
        # will do, whoever wrote it: to predict it here would be to run the pass that failed.
        faulty = lease.health.faulty
        if not (line and (faulty or lease.holder in ("", line.holder))) or line.places is None:
            return None
        as_of = lease.health.since if faulty else None if lease.live(time.time()) else lease.renewed
        known = self._read.get(lease.namespace)
        if not (known and known.by_key is line.places and known.as_of == as_of):
            known = self._read[lease.namespace] = Places(line.places, as_of)
        return known

    async def places(self, namespace: str) -> Places:
        return self.published(namespace) or await super().places(namespace)

    def concerns(self, record: object, name: str) -> bool:
        # Another wrapper's change moves this one's place, but a published line says so itself.
        if isinstance(record, Wrapper) and self.published(record.meta.namespace):
            return record.meta.name == name
        return super().concerns(record, name)

    async def progress(self, submission: Submission) -> Progress:
        progress, workload = submission.progress, submission.workload
        if progress.state is not State.WAITING:
            return progress
        namespace = workload.namespace
        if self.stalled(namespace) and workload.phase is not Phase.HELD:
            return replace(NO_DISPATCHER, message=self.fault(namespace) or NO_DISPATCHER.message)
        # That status is from before its submitter came back, and is about to be replaced.
        if submission.wrapper and submission.wrapper.status.away:
            progress = Progress(State.WAITING)
        if not (place := (await self.places(namespace)).of(workload)):
            # New work's status can be a second ahead of the line. Tell it both in one message.
            new = time.time() < workload.queueing.first_seen + _PUBLISHED_WITHIN
            return Progress(State.WAITING) if new and progress.reason not in _REFUSALS else progress
        if workload.phase is Phase.HELD:
            return progress
        if _says_more(place, progress, workload):
            progress = waiting_at(place)
        # Others pass it until it has answered, so its number would be somebody else's too.
        away = workload.phase is Phase.AWAY
        return self.with_place(progress, replace(place, position=None) if away else place)

    async def confirm(self, submission: Submission, prepare: Prepare | None) -> None:
        wrapper = submission.wrapper
        waits = (
            submission.progress.state is State.WAITING and HOLD not in submission.meta.annotations
        )
        if waits and wrapper and wrapper.offer_id and not wrapper.answered:
            if prepare:
                await prepare()
            await self.accept(submission, wrapper.offer_id)

    async def accept(self, submission: Submission, offer_id: str) -> None:
        """Tell the dispatcher that we are here. If this fails, the next look tries again."""
        with suppress(ApiError):
            await self._annotate(submission, {CONFIRMATION: offer_id})

    async def set_away(self, submission: Submission) -> None:
        # Otherwise the dispatcher would hold GPUs for it, awaiting an answer that cannot come.
        if submission.meta.annotations.get(CONFIRMATION, AWAY) != AWAY:
            version = submission.meta.resource_version
            await self._annotate(submission, {CONFIRMATION: AWAY}, resourceVersion=version)

    async def ask_to_hold(self, submission: Submission, seconds: int) -> bool:
        meta = submission.meta

        @retry_on_conflict
        async def ask() -> bool:
            found = await self.cluster.client.get(submission.resource, meta.namespace, meta.name)
            if not (found and self.kind.from_json(found).workload.phase.in_line):
                return False
            # Naming the version makes this fail if the dispatcher has admitted it since.
            version = found["metadata"]["resourceVersion"]
            annotations = {HOLD: str(seconds), CONFIRMATION: ""}
            await self._annotate(submission, annotations, resourceVersion=version)
            return True

        return await ask()

    async def extend(self, submission: Submission) -> Extension | None:
        meta = submission.meta
        with self.cluster.changes(lambda record: self.concerns(record, meta.name)) as changed:
            # A second press while the first is unanswered is the same request.
            if (wrapper := self._running(submission)) and not wrapper.open_request:
                await self._annotate(submission, {EXTEND: micro_time(time.time())})
            while (wrapper := self._running(submission)) and wrapper.open_request:
                await next_change(changed, None)
        return wrapper.status.extension if wrapper else None

    def _running(self, submission: Submission) -> Wrapper | None:
        wrapper = self._cache.records.get(submission.meta.key)
        if wrapper is None or wrapper.meta.uid != submission.meta.uid:
            return None
        return wrapper if wrapper.workload.phase.admitted else None

    async def _annotate(self, submission: Submission, annotations: Json, **only_if: object) -> None:
        meta, client = submission.meta, self.cluster.client
        patch = {"metadata": {"uid": meta.uid, "annotations": annotations} | only_if}
        self._cache.assume(await client.patch(self.kind.resource, meta.namespace, meta.name, patch))


def _says_more(place: Place, status: Progress, workload: Workload) -> bool:
    """Return whether the line says more than the wrapper's status, which may have no figures."""
    # During back-off, the status says why the workload was requeued.
    if workload.queueing.not_before > time.time() or workload.phase.lets_others_pass:
        return False
    # The line may be a second old, and so be about the request as it was before an edit. A
    # refusal ends a start, so it is believed only once the status agrees.
    if place.reason in _REFUSALS or status.reason in _REFUSALS:
        return place.reason == status.reason
    return place.position is not None
