"""The back end for Kueue, with its AppWrapper controller or without. We are only its front end."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

import msgspec

from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.model.verdict import Outcome, Verdict, VolumeInUse
from gpu_spawner.core.model.workload import Phase, Submitter, Workload
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.core.scheduling.endings import Cause
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.formats.appwrapper import pod_templates
from gpu_spawner.formats.appwrapper.status import SUBMITTER_AWAY
from gpu_spawner.formats.appwrapper.wrapper import REQUEUE
from gpu_spawner.formats.k8s.lease import Lease
from gpu_spawner.formats.kind import Json, Kind, bounded
from gpu_spawner.formats.kueue.configuration import (
    CLUSTER_QUEUES,
    COHORTS,
    FLAVORS,
    KUEUE_CONFIGS,
    KUEUE_LEASES,
    KUEUE_NAMESPACE,
    LOCAL_QUEUES,
    KueueConfig,
    LocalQueue,
)
from gpu_spawner.formats.kueue.workload import (
    ADMISSION_GATE,
    KUEUE_PODS,
    KUEUE_WRAPPERS,
    QUEUE_LABEL,
    REQUEST_LABEL,
    TIME_LIMIT_LABEL,
    WORKLOADS,
    WRAPPER_SETTING,
    KueueWorkload,
    Submitted,
    away_patch,
)
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster, next_change
from gpu_spawner.queue.backends.base import (
    Backend,
    Capability,
    Judge,
    Prepare,
    Submission,
    already_started,
)
from gpu_spawner.queue.backends.builtin import NO_DISPATCHER
from gpu_spawner.queue.backends.kueue_quota import KueueQuota, local_queue
from gpu_spawner.queue.backends.kueue_workloads import KueueIndex, progress_of
from gpu_spawner.queue.records import Progress, QueueError, Request, State, Usage
from gpu_spawner.queue.worker import Worker

log = logging.getLogger(__name__)

# What we submit cannot be edited once it is queued, and the API server fills it in with defaults.
# So this annotation tells whether a request has changed.
DIGEST = "gpu-spawner/digest"
# For the image to be pulled, once the machine has come.
_PULL_ALLOWANCE = 15 * 60
_TRY_AGAIN = 1
_AFTER_A_REFUSAL = 300
# Kueue exits if it cannot renew its Lease, and this allows for its restart after an outage.
_LEADS_WITHIN = 60
_AWAY = Progress(State.WAITING, SUBMITTER_AWAY, admins.AWAY, users.JOINING)
_DECIDING = Progress(State.WAITING, "", "Kueue has not admitted it yet.", users.QUEUE_DECIDING)
_QUOTA: tuple[Kind[Any], ...] = (LOCAL_QUEUES, CLUSTER_QUEUES, COHORTS, FLAVORS)


class Kueue(Backend):
    name = "kueue"
    queues = True
    capabilities = frozenset({Capability.LOCAL_QUEUES, Capability.PASSES_OVER})

    def __init__(self, cluster: Cluster, worker: Worker, kind: Kind[Submitted]) -> None:
        super().__init__(cluster, worker)
        self.kind = kind
        self.title = (
            "Kueue, with AppWrappers" if kind is KUEUE_WRAPPERS else "Kueue, with labelled pods"
        )
        self._cache = cluster.watch(kind)
        for other in (*_QUOTA, KUEUE_LEASES, KUEUE_CONFIGS):
            cluster.watch(other)
        self._index = KueueIndex(cluster)
        self._may_deactivate_at = 0.0

    @property
    def trouble(self) -> str:
        # Without the pods, a wrapper that is running would seem to have lost its own.
        kinds: tuple[Kind[Any], ...] = (self.kind, WORKLOADS, KUEUE_PODS)
        return next(map(self.cluster.trouble, filter(self.cluster.stale, kinds)), "")

    @property
    def lease(self) -> Lease | None:
        """Kueue's Lease. Any tenant can make one of that name, so elsewhere it must be alone."""
        found = {one.namespace: one for one in self.cluster.records(KUEUE_LEASES)}
        return next(iter(found.values())) if len(found) == 1 else found.get(KUEUE_NAMESPACE)

    @property
    def config(self) -> KueueConfig | None:
        home = lease.namespace if (lease := self.lease) else KUEUE_NAMESPACE
        return self.cluster.watch(KUEUE_CONFIGS).records.get(f"{home}/{KUEUE_CONFIGS.name}")

    def fault(self, namespace: str) -> str:
        lease = self.lease
        unheard = self.cluster.client.liveness.was_silent(_LEADS_WITHIN)
        if not lease or lease.live(time.time()) or unheard or self.cluster.trouble(KUEUE_LEASES):
            return ""
        return (
            f"Kueue is not running: nothing holds its Lease, so nothing is admitted. Look at "
            f"`kubectl -n {lease.namespace} get pods`."
        )

    def flavor_labels(self) -> frozenset[str]:
        return frozenset(key for flavor in self.cluster.records(FLAVORS) for key in flavor.labels)

    def teams(self, namespace: str) -> set[str]:
        return {
            one.name for one in self.cluster.records(LOCAL_QUEUES) if one.namespace == namespace
        }

    def quota_nodes(self, namespace: str, teams: Iterable[str]) -> set[str]:
        """Return the ClusterQueues that these teams' work is charged to."""
        teams = ("" if team == DEFAULT_TEAM else team for team in teams)
        names = {local_queue(self.cluster.settings, namespace, team) for team in teams}
        return {
            one.cluster_queue
            for one in self.cluster.records(LOCAL_QUEUES)
            if one.namespace == namespace and one.name in names
        }

    def _manifest(self, request: Request) -> Json:
        settings = self.cluster.settings
        queue = local_queue(settings, request.namespace, request.team)
        if self.kind is KUEUE_PODS:
            manifest = as_pod(request, queue)
        else:
            manifest = as_wrapper(request, queue, settings.machine_timeout + _PULL_ALLOWANCE)
        pod_templates.protect_gpu_pods(manifest, settings)
        return manifest

    def _local_queue(self, workload: Workload) -> LocalQueue | None:
        key = f"{workload.namespace}/{workload.submitter.labels.get(QUEUE_LABEL)}"
        return self.cluster.watch(LOCAL_QUEUES).records.get(key)

    def workload(self, request: Request) -> Workload:
        return self.kind.from_json(self._manifest(request)).workload

    async def volume_in_use(self, workload: Workload) -> VolumeInUse | None:
        """A flavor may add the toleration for the volume's node, or a label that rules it out."""
        added = [one for flavor in self.cluster.records(FLAVORS) for one in flavor.tolerations]
        pod_sets = tuple(
            replace(
                p, placement=replace(p.placement, tolerations=(*p.placement.tolerations, *added))
            )
            for p in workload.request.pod_sets
        )
        obstacle = await super().volume_in_use(workload.with_request(pod_sets=pod_sets))
        found = obstacle or (await self.judge(workload)).obstacle
        return found if isinstance(found, VolumeInUse) else None

    def judge_on(self, line: Line) -> Judge:
        # Without Kueue's configuration, only its own refusals prove that it counts a resource.
        config = self.config
        must_cover = config.must_cover if config else self._index.uncovered().__contains__
        return partial(KueueQuota.of(self.cluster, must_cover).judge, line.allocations)

    def judge_pods_on(self, line: Line) -> Judge:
        judge, settings = self.judge_on(line), self.cluster.settings

        def in_its_namespaces_queue(pods: Workload) -> Verdict:
            labels = {QUEUE_LABEL: local_queue(settings, pods.namespace)}
            verdict = judge(replace(pods, submitter=Submitter(labels=labels)))
            # A queue that is stopped, or is about to be created, is no fault of the model's. Its
            # pods wait for that queue.
            unready = verdict.outcome is Outcome.INVALID
            return replace(verdict, outcome=Outcome.WAITS_FOR_QUOTA) if unready else verdict

        return in_its_namespaces_queue

    def find(self, name: str, namespace: str) -> Submission | None:
        if self.kind is KUEUE_WRAPPERS:
            found = self._cache.records.get(f"{namespace}/{name}")
        else:
            found = next(filter(_is_ours, self._index.pods(namespace, name)), None)
        return self._submission(found) if found else None

    def eviction(self, name: str, namespace: str) -> Progress | None:
        return self._index.eviction(namespace, name)

    def submissions(self) -> Iterator[Submission]:
        return map(self._submission, filter(_is_ours, list(self._cache.records.values())))

    def concerns(self, record: object, name: str) -> bool:
        return isinstance(record, KueueWorkload | LocalQueue) or (
            isinstance(record, Submitted) and record.workload.name == name
        )

    def _submission(self, found: Submitted) -> Submission:
        queued = self._index.workload_of(found.meta.uid)
        pods = None if self.cluster.trouble(KUEUE_PODS) else self._index.pods_of(found)
        progress = progress_of(found, queued, pods, self._index.had_pods(found.meta.uid))
        in_line = Phase.AWAY if queued and queued.away else Phase.WAITING
        phase = in_line if progress.state is State.WAITING else Phase.STARTING
        workload = replace(
            found.workload.with_admission(admitted_at=queued.admitted_at if queued else 0),
            phase=Phase.ENDED if progress.state.final else phase,
        )
        return Submission(self, self.kind.resource, found.meta, workload, progress)

    async def progress(self, submission: Submission) -> Progress:
        if submission.progress.reason == Cause.ITEM_DELETED:
            # Kueue records an eviction before it deletes the pod, but we may hear of the pod first.
            meta = submission.meta
            await self._index.catch_up(meta.uid)
            submission = self.find(submission.workload.name, meta.namespace) or submission
        match submission.progress.state:
            case State.WAITING:
                return await self._waiting(submission)
            case State.ADMITTED:
                return await self._seeking_a_node(submission)
        return submission.progress

    async def _waiting(self, submission: Submission) -> Progress:
        if fault := self.fault(submission.meta.namespace):
            return replace(NO_DISPATCHER, message=fault)
        if submission.workload.phase is Phase.AWAY:
            return _AWAY
        ours = await self.judge(submission.workload)
        queued = self._index.workload_of(submission.meta.uid)
        # Kueue calls a stopped queue "inactive", and does not say how to start it.
        if ours.outcome is Outcome.INVALID:
            return _as_progress(State.WAITING, ours)
        if not queued or queued.reserved:
            return _DECIDING
        if not queued.outcome:
            return await self._unexplained(queued, ours)
        local = self._local_queue(submission.workload)
        # Kueue turns work away from a queue that it has yet to look at, and then thinks again.
        if queued.outcome is Outcome.INVALID and local and not local.has_status:
            return _DECIDING
        notice = (
            users.explain(ours)
            if ours.outcome is queued.outcome
            else users.as_kueue_says(queued.outcome, queued.message)
        )
        position = None if queued.outcome.refused else await self._index.position(queued)
        return Progress(State.WAITING, queued.outcome.value, queued.message, notice, position)

    async def _unexplained(self, queued: KueueWorkload, ours: Verdict) -> Progress:
        # Kueue gives a reason only to the first of like Workloads, or of a StrictFIFO queue.
        if ours.outcome is Outcome.OVER_QUOTA:
            return _as_progress(State.WAITING, ours)
        position = await self._index.position(queued)
        if ours.outcome is Outcome.WAITS_FOR_QUOTA:
            return replace(_as_progress(State.WAITING, ours), position=position)
        return _DECIDING if position == 1 else replace(_DECIDING, position=position)

    async def set_away(self, submission: Submission) -> None:
        """Deactivate its Workload, which Kueue then passes over."""
        queued = self._index.workload_of(submission.meta.uid)
        if not queued or queued.reserved or queued.away:
            return
        try:
            if time.monotonic() >= self._may_deactivate_at:
                await self._set_presence(queued, away=True)
        except ApiError as error:
            if error.status != 403:
                raise
            self._may_deactivate_at = time.monotonic() + _AFTER_A_REFUSAL
            log.warning("A place is kept only until Kueue admits it. %s", error.advice)

    async def confirm(self, submission: Submission, prepare: Prepare | None) -> None:
        """Reactivate its Workload. If that fails it stays away, and the next look tries again."""
        if prepare and submission.workload.phase is Phase.AWAY:
            # Kueue may admit it at once, and will not ask first.
            await prepare()
            if queued := self._index.workload_of(submission.meta.uid):
                with suppress(ApiError):
                    await self._set_presence(queued, away=False)

    async def _set_presence(self, queued: KueueWorkload, away: bool) -> None:
        client, namespace, name = self.cluster.client, queued.namespace, queued.name
        for found in await client.select(WORKLOADS.resource, namespace, f"metadata.name={name}"):
            # To deactivate a Workload that Kueue has just admitted would evict it.
            if not (away and WORKLOADS.from_json(found).reserved):
                patch = away_patch(away)
                patch["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"]
                patched = await client.patch(WORKLOADS.resource, namespace, name, patch)
                self.cluster.watch(WORKLOADS).assume(patched)

    async def _seeking_a_node(self, submission: Submission) -> Progress:
        # Kueue will admit a pod that no node can hold, so the nodes are ours to judge.
        pods = self._index.pods(submission.meta.namespace, submission.workload.name)
        stuck = next((one for one in pods if one.pod and one.pod.unschedulable), None)
        verdict = await self.judge_room(stuck.workload) if stuck else None
        if verdict is None or verdict.outcome is Outcome.STARTS_NOW:
            return submission.progress
        return _as_progress(State.ADMITTED, verdict)

    async def submit(self, request: Request) -> None:
        manifest = self._manifest(request)
        with self.cluster.changes(lambda record: self.concerns(record, request.name)) as changed:
            while not await self._put(manifest):
                await next_change(changed, _TRY_AGAIN)

    async def _put(self, manifest: Json) -> bool:
        """Create the object. Return False while an earlier one of that name has yet to go."""
        found, _ = await self.create(self.kind.resource, manifest)
        submission = self._submission(self.kind.from_json(found))
        meta, resource = submission.meta, submission.resource
        if meta.deletion_timestamp:
            return False
        if meta.annotation(DIGEST) == manifest["metadata"]["annotations"][DIGEST]:
            self._cache.assume(found)
            return True
        if not meta.annotation(DIGEST):
            raise QueueError(
                f"{resource.kind} {meta.key} exists and is not ours. Use another name."
            )
        if not submission.workload.phase.in_line:
            raise already_started(submission.workload.name)
        # It cannot be edited, so other objects mean a new place in line.
        await self.cluster.client.delete(resource, meta.namespace, meta.name, meta.uid)
        return False

    async def usage(self, namespace: str) -> list[Usage]:
        if trouble := self.cluster.trouble(CLUSTER_QUEUES):
            raise QueueError(f"Quota is unknown: {trouble}")
        found = []
        for queue in self.cluster.records(CLUSTER_QUEUES):
            for (flavor, resource), share in queue.shares.items():
                used = queue.used.get((flavor, resource), 0)
                hard = not queue.parent or share.borrowing_limit == 0
                found.append(Usage(flavor, queue.name, resource, used, share.nominal, hard))
        return found


def _is_ours(found: Submitted) -> bool:
    # A wrapper's pod has our label too, but only what we submitted has the digest.
    return DIGEST in found.meta.annotations


def _as_progress(state: State, verdict: Verdict) -> Progress:
    return Progress(state, verdict.outcome.value, admins.explain(verdict), users.explain(verdict))


def as_wrapper(request: Request, queue: str, warm_up: float) -> Json:
    """Return the request as a v1beta2 AppWrapper."""
    objects = [deepcopy(dict(manifest)) for manifest in request.objects]
    for manifest in objects:
        pod_templates.mark(manifest, {REQUEST_LABEL: request.name}, {})
    meta: Json = _metadata(request, queue) | {"name": request.name}
    meta["annotations"] |= {
        # A retry makes a new pod, at an address that nobody knows.
        f"{WRAPPER_SETTING}retryLimit": "0",
        f"{WRAPPER_SETTING}warmupGracePeriodDuration": f"{int(warm_up)}s",
    }
    return {
        "apiVersion": KUEUE_WRAPPERS.resource.api_version,
        "kind": KUEUE_WRAPPERS.resource.kind,
        "metadata": meta,
        # Kueue's webhook would set this. If it is down, the wrapper must not start unqueued.
        "spec": {"suspend": True, "components": [{"template": manifest} for manifest in objects]},
    }


def as_pod(request: Request, queue: str) -> Json:
    """Return the request's one pod, labelled for the queue."""
    if [manifest.get("kind") for manifest in request.objects] != ["Pod"]:
        raise QueueError(
            f"{request.name}: with Kueue alone, a request must be one Pod. Install the AppWrapper "
            f"controller, or put the label {QUEUE_LABEL} on the objects yourself."
        )
    pod, ours = deepcopy(dict(request.objects[0])), _metadata(request, queue)
    meta = pod.setdefault("metadata", {})
    meta |= {field: (meta.get(field) or {}) | ours[field] for field in ("labels", "annotations")}
    meta["namespace"] = request.namespace
    # Kueue's webhook would add this. Where it skips the namespace, the pod must not start unqueued.
    spec, gate = pod.setdefault("spec", {}), {"name": ADMISSION_GATE}
    spec["schedulingGates"] = [*(g for g in spec.get("schedulingGates") or () if g != gate), gate]
    return pod


def _metadata(request: Request, queue: str) -> Json:
    labels = {**request.labels, REQUEST_LABEL: request.name, QUEUE_LABEL: queue}
    if request.time_limit:
        labels[TIME_LIMIT_LABEL] = str(bounded(request.time_limit, f"{request.name}: time_limit"))
    digest = sha256(msgspec.json.encode([labels, request.objects], order="sorted")).hexdigest()
    annotations = {**request.annotations, DIGEST: digest, REQUEUE: str(request.requeue).lower()}
    return {"namespace": request.namespace, "labels": labels, "annotations": annotations}
