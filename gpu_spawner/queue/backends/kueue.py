"""Kueue, with the AppWrapper controller or without it. Kueue admits; we are its front end."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpu_spawner.core.cohorts import Cohorts, judge_in
from gpu_spawner.core.judge import judge_room
from gpu_spawner.core.lifecycle import Cause, Ending
from gpu_spawner.core.sentences import admins, users
from gpu_spawner.core.verdict import Blind, Fault, Outcome, Unseen, Verdict
from gpu_spawner.core.workload import Phase, Workload
from gpu_spawner.formats.kind import Json, Kind
from gpu_spawner.formats.kueue_quota import CLUSTER_QUEUES, COHORTS, FLAVORS, LOCAL_QUEUES
from gpu_spawner.formats.kueue_work import (
    KUEUE_PODS,
    KUEUE_WRAPPERS,
    QUEUE_LABEL,
    WORKLOADS,
    Admission,
    Submitted,
)
from gpu_spawner.formats.wrapper import REQUEUE
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.backends.base import Backend, Ticket, already_started
from gpu_spawner.queue.backends.kueue_index import KueueIndex
from gpu_spawner.queue.backends.kueue_manifest import DIGEST, as_pod, as_wrapper
from gpu_spawner.queue.forecast import Forecast
from gpu_spawner.queue.progress import DELETED, Progress, QueueError, State, Usage
from gpu_spawner.queue.request import Request

# For the image to be pulled, once the machine has come.
_PULL_ALLOWANCE = 15 * 60
_GONE_EVERY = 0.1
_QUOTA: tuple[Kind[Any], ...] = (LOCAL_QUEUES, CLUSTER_QUEUES, COHORTS, FLAVORS)


class Kueue(Backend):
    name = "kueue"
    queues = True

    def __init__(self, cluster: Cluster, forecast: Forecast, kind: Kind[Submitted]) -> None:
        super().__init__(cluster, forecast)
        self.kind = kind
        self.title = (
            "Kueue, with AppWrappers" if kind is KUEUE_WRAPPERS else "Kueue, with labelled pods"
        )
        self._cache = cluster.watch(kind)
        for other in _QUOTA:
            cluster.watch(other)
        self._index = KueueIndex(cluster)
        self._had_pods: set[str] = set()

    @property
    def trouble(self) -> str:
        stale = self.cluster.stale(self.kind) or self.cluster.stale(WORKLOADS)
        return self._cache.trouble or self.cluster.trouble(WORKLOADS) if stale else ""

    def teams(self, namespace: str) -> set[str]:
        return {
            one.name for one in self.cluster.records(LOCAL_QUEUES) if one.namespace == namespace
        }

    def _manifest(self, request: Request) -> Json:
        if self.kind is KUEUE_PODS:
            return as_pod(request)
        return as_wrapper(request, self.cluster.settings.machine_timeout + _PULL_ALLOWANCE)

    def workload(self, request: Request) -> Workload:
        return self.kind.from_json(self._manifest(request)).workload

    def judge(self, workload: Workload) -> Verdict:
        cluster, standing = self.cluster, self.line(workload.namespace).standing
        name = workload.labels[QUEUE_LABEL]
        local = cluster.watch(LOCAL_QUEUES).records.get(f"{workload.namespace}/{name}")
        if local is None and not cluster.trouble(LOCAL_QUEUES):
            others = ", ".join(sorted(self.teams(workload.namespace))) or "none yet"
            missing = f"LocalQueue {workload.namespace}/{name} does not exist"
            text = f"{missing}. Create it, or use one of: {others}."
            return Verdict(Outcome.INVALID, Fault(text))
        queue = cluster.watch(CLUSTER_QUEUES).records.get(local.cluster_queue if local else "")
        if stopped := (local and local.stopped) or (queue and queue.stopped):
            return Verdict(Outcome.INVALID, Fault(stopped))
        if queue is None or cluster.trouble(COHORTS) or cluster.trouble(FLAVORS):
            # A flavor may add tolerations that we cannot see, so not even the nodes prove anything.
            return Verdict(Outcome.UNKNOWN, Unseen(Blind.CAPACITY, "Kueue's quota cannot be read."))
        cohorts = Cohorts(cluster.records(CLUSTER_QUEUES), cluster.records(COHORTS))
        return judge_in(queue, cohorts, cluster.watch(FLAVORS).records, standing, workload)

    def find(self, name: str, namespace: str) -> Ticket | None:
        if self.kind is KUEUE_WRAPPERS:
            found = self._cache.records.get(f"{namespace}/{name}")
        else:
            found = next(filter(_queued_itself, self._index.pods(namespace, name)), None)
        return self._ticket(found) if found else None

    def tickets(self) -> Iterator[Ticket]:
        return map(self._ticket, filter(_queued_itself, list(self._cache.records.values())))

    def concerns(self, record: object, name: str) -> bool:
        return isinstance(record, Admission) or (
            isinstance(record, Submitted) and record.workload.name == name
        )

    def _ticket(self, found: Submitted) -> Ticket:
        admission = self._index.admission(found.meta.uid)
        progress = self._state(found, admission)
        phase = Phase.WAITING if progress.state is State.WAITING else Phase.ADMITTED
        workload = replace(
            found.workload,
            phase=Phase.ENDED if progress.state.final else phase,
            admitted_at=admission.admitted_at if admission else 0,
        )
        return Ticket(self, self.kind.resource, found.meta, workload, progress)

    def _state(self, found: Submitted, admission: Admission | None) -> Progress:
        meta, workload = found.meta, found.workload
        if admission and admission.eviction and (meta.annotation(REQUEUE) == "false" or found.pod):
            return _ended(Ending(admission.eviction, detail=admission.eviction_message))
        if meta.deletion_timestamp:
            return DELETED
        if found.phase == "Succeeded":
            return _ended(Ending(Cause.COMPLETED))
        if found.phase == "Failed":
            return _ended(Ending(Cause.ITEM_FAILED, detail=found.detail or meta.name))
        pods = [
            p.pod
            for p in self._index.pods(meta.namespace, workload.name)
            if p.pod and _within(p, found)
        ]
        live = [pod for pod in pods if not pod.terminating]
        if live and all(pod.node for pod in live):
            self._had_pods.add(meta.uid)
            return Progress(State.RUNNING)
        if not (admission and admission.admitted_at):
            self._had_pods.discard(meta.uid)
            return Progress(State.WAITING)
        # The wrapper goes on reading Running for a minute after its pod has been deleted.
        bare = all(pod_set.item == "Pod" for pod_set in workload.pod_sets)
        if bare and not live and (pods or found.pods_ran or meta.uid in self._had_pods):
            return _ended(Ending(Cause.ITEM_DELETED, detail="Its pod"))
        return Progress(State.ADMITTED)

    async def progress(self, ticket: Ticket) -> Progress:
        if ticket.progress.state is State.ADMITTED:
            return self._seeking_a_node(ticket)
        admission = self._index.admission(ticket.meta.uid)
        if ticket.progress.state is not State.WAITING:
            return ticket.progress
        if not (admission and admission.outcome):
            return Progress(
                State.WAITING, "", "Kueue has not admitted it yet.", users.QUEUE_DECIDING
            )
        ours = self.judge(ticket.workload)
        notice = (
            users.explain(ours)
            if ours.outcome is admission.outcome
            else users.as_kueue_says(admission.outcome, admission.message)
        )
        position = None if admission.outcome.refused else await self._index.position(admission)
        return Progress(State.WAITING, admission.outcome.value, admission.message, notice, position)

    def _seeking_a_node(self, ticket: Ticket) -> Progress:
        """Kueue will admit a pod that no node can hold, so the nodes are ours to judge."""
        pods = self._index.pods(ticket.meta.namespace, ticket.workload.name)
        stuck = next((one for one in pods if one.pod and one.pod.unschedulable), None)
        verdict = judge_room(self.line("").standing, stuck.workload) if stuck else None
        if verdict is None or verdict.outcome is Outcome.STARTS_NOW:
            return ticket.progress
        return Progress(
            State.ADMITTED, verdict.outcome.value, admins.explain(verdict), users.explain(verdict)
        )

    async def submit(self, request: Request) -> None:
        manifest, resource, client = (
            self._manifest(request),
            self.kind.resource,
            self.cluster.client,
        )
        while True:
            found, _ = await self.create(resource, manifest)
            ticket = self._ticket(self.kind.from_json(found))
            meta = ticket.meta
            if (
                meta.annotation(DIGEST) == manifest["metadata"]["annotations"][DIGEST]
                and not meta.deletion_timestamp
            ):
                return self._cache.assume(found)
            if not meta.annotation(DIGEST):
                raise QueueError(
                    f"{resource.kind} {meta.key} exists and is not ours. Use another name."
                )
            if ticket.workload.phase is not Phase.WAITING and not meta.deletion_timestamp:
                raise already_started(request.name)
            # It cannot be edited, so other objects mean a new place in line.
            await client.delete(resource, meta.namespace, meta.name, meta.uid)
            await asyncio.sleep(_GONE_EVERY)

    def usage(self, namespace: str) -> list[Usage]:
        if trouble := self.cluster.trouble(CLUSTER_QUEUES):
            raise QueueError(f"Quota is unknown: {trouble}")
        return [
            Usage(
                slot[0],
                queue.name,
                slot[1],
                queue.used.get(slot, 0),
                share.nominal,
                not queue.parent or share.borrowing_limit == 0,
            )
            for queue in self.cluster.records(CLUSTER_QUEUES)
            for slot, share in queue.shares.items()
        ]


def _queued_itself(found: Submitted) -> bool:
    """A wrapper's pod has our label too, but only what we submitted has the digest."""
    return DIGEST in found.meta.annotations


def _within(pod: Submitted, owner: Submitted) -> bool:
    """Not a pod that is left from an earlier wrapper of the same name."""
    wrappers = [one.uid for one in pod.meta.owner_references if one.kind == "AppWrapper"]
    return pod is owner or wrappers in ([], [owner.meta.uid])


def _ended(ending: Ending) -> Progress:
    state = State.COMPLETED if ending.cause is Cause.COMPLETED else State.FAILED
    message = ending.detail if ending.cause is Cause.RECLAIMED else admins.explain_ending(ending)
    return Progress(state, ending.cause.value, message, users.explain_ending(ending))
