"""How work under Kueue stands, from what we submitted, its Workload and its pods."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.formats.appwrapper.wrapper import REQUEUE
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.kueue.workload import (
    KUEUE_PODS,
    WORKLOADS,
    KueueWorkload,
    Submitted,
    pending_path,
    read_positions,
)
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.backends.base import ended
from gpu_spawner.queue.records import DELETED, Progress, State

# A place also moves with the Workloads of namespaces that we may not watch.
_FRESH_FOR = 10
_EVICTIONS_KEPT_FOR = 600


class KueueIndex:
    """Looks up Workloads and our pods, without a scan or a request for each question."""

    def __init__(self, cluster: Cluster) -> None:
        self._client = cluster.client
        self._workloads, self._pod_cache = cluster.watch(WORKLOADS), cluster.watch(KUEUE_PODS)
        self._built = (-1, -1)
        self._by_owner: dict[str, KueueWorkload] = {}
        self._pods: dict[tuple[str, str], list[Submitted]] = {}
        self._had_pods: set[str] = set()
        self._places: dict[tuple[str, str], tuple[object, asyncio.Task[dict[str, int]]]] = {}
        self._uncovered: frozenset[str] = frozenset()
        self._evictions: dict[tuple[str, str], tuple[float, Progress]] = {}
        cluster.subscribe(self._note_eviction)

    def eviction(self, namespace: str, request: str) -> Progress | None:
        """Return how the last pod of this request ended, if Kueue has lately evicted it."""
        until, evicted = self._evictions.get((namespace, request), (0, None))
        return evicted if time.monotonic() < until else None

    def _note_eviction(self, kind: Kind[Any], old: Any, new: Any) -> None:
        # Kueue deletes a plain pod that it evicts, and the Workload with the cause goes too.
        if kind is not KUEUE_PODS or not (pod := new or old):
            return
        key, now = (pod.meta.namespace, pod.workload.name), time.monotonic()
        self._evictions.pop(key, None)
        if new is None and (evicted := final_eviction(pod, self.workload_of(pod.meta.uid))):
            self._evictions = {k: kept for k, kept in self._evictions.items() if now < kept[0]}
            self._evictions[key] = now + _EVICTIONS_KEPT_FOR, evicted

    def uncovered(self) -> frozenset[str]:
        """Return the resources that Kueue is refusing work for, as no ClusterQueue covers them."""
        self._build()
        return self._uncovered

    def workload_of(self, owner_uid: str) -> KueueWorkload | None:
        self._build()
        return self._by_owner.get(owner_uid)

    def pods(self, namespace: str, request: str) -> list[Submitted]:
        self._build()
        return self._pods.get((namespace, request), [])

    def pods_of(self, owner: Submitted) -> list[Pod]:
        """Return its pods, without any that are left from an earlier wrapper of that name."""
        named = self.pods(owner.meta.namespace, owner.workload.name)
        return [one.pod for one in named if one.pod and _wrapper_of(one) in ("", owner.meta.uid)]

    def had_pods(self, wrapper_uid: str) -> bool:
        """Return whether we have seen the wrapper with a pod since it was last admitted."""
        self._build()
        return wrapper_uid in self._had_pods

    async def catch_up(self, owner_uid: str) -> None:
        """Read its Workload from the API server, in case the watch is behind."""
        if known := self.workload_of(owner_uid):
            name = f"metadata.name={known.name}"
            with suppress(ApiError):
                for found in await self._client.select(WORKLOADS.resource, known.namespace, name):
                    self._workloads.assume(found)

    def _build(self) -> None:
        if self._built != (now := (self._workloads.changes, self._pod_cache.changes)):
            self._built, self._pods = now, {}
            self._by_owner = {one.owner_uid: one for one in self._workloads.records.values()}
            self._uncovered = frozenset(r for one in self._by_owner.values() for r in one.uncovered)
            for pod in self._pod_cache.records.values():
                self._pods.setdefault((pod.meta.namespace, pod.workload.name), []).append(pod)
                self._had_pods.add(_wrapper_of(pod))
            self._had_pods &= {
                uid for uid, one in self._by_owner.items() if one.admitted_at and not one.evicted
            }

    async def position(self, queued: KueueWorkload) -> int | None:
        """Return its position in its queue. All who wait there share one API request."""
        queue = queued.namespace, queued.queue
        moment = self._workloads.changes, time.monotonic() // _FRESH_FOR
        if self._places.get(queue, (None,))[0] != moment:
            self._places[queue] = moment, asyncio.create_task(self._ask(*queue))
        return (await asyncio.shield(self._places[queue][1])).get(queued.name)

    async def _ask(self, namespace: str, queue: str) -> dict[str, int]:
        """Return positions from the visibility API, or else the order within this LocalQueue."""
        pending = [
            one
            for one in self._workloads.records.values()
            if (one.namespace, one.queue) == (namespace, queue)
            and one.active
            and not (one.reserved or one.finished or (one.outcome and one.outcome.refused))
        ]
        pending.sort(key=lambda one: one.rank)
        ours = {one.name: place for place, one in enumerate(pending, 1)}
        try:
            return ours | read_positions(
                await self._client.read("GET", pending_path(namespace, queue))
            )
        except (ApiError, msgspec.DecodeError):
            return ours


def _wrapper_of(pod: Submitted) -> str:
    return next((one.uid for one in pod.meta.owner_references if one.kind == "AppWrapper"), "")


def progress_of(
    found: Submitted, queued: KueueWorkload | None, pods: Sequence[Pod] | None, had_pods: bool
) -> Progress:
    """Return its progress, with no reason for a wait. `pods` is None if they may not be read."""
    if evicted := final_eviction(found, queued):
        return evicted
    if found.meta.deletion_timestamp:
        return DELETED
    if found.phase == "Succeeded":
        return _ended(Ending(Cause.COMPLETED))
    if found.phase == "Failed":
        return _ended(Ending(Cause.ITEM_FAILED, detail=found.detail or found.meta.name))
    # Its Workload reads Admitted until its pods have gone, and their going is not its end.
    if queued and queued.evicted:
        return Progress(State.WAITING)
    live = [pod for pod in pods or () if not pod.terminating]
    if (live and all(pod.node for pod in live)) or (pods is None and found.pods_ran):
        return Progress(State.RUNNING)
    if not (queued and queued.admitted_at):
        return Progress(State.WAITING)
    # The wrapper goes on reading Running for a minute after its pod has been deleted.
    bare = all(pod_set.item == "Pod" for pod_set in found.workload.request.pod_sets)
    if bare and not live and (pods or found.pods_ran or had_pods):
        return _ended(Ending(Cause.ITEM_DELETED, detail="Its pod"))
    return Progress(State.ADMITTED)


def final_eviction(found: Submitted, queued: KueueWorkload | None) -> Progress | None:
    """Return the eviction that has ended it, if any. Kueue runs an active wrapper again."""
    if queued and queued.eviction:
        once = found.pod or found.meta.annotation(REQUEUE) == "false" or not queued.active
        if once:
            return _ended(Ending(queued.eviction, detail=queued.eviction_message))
    return _ended(found.eviction) if found.eviction else None


def _ended(ending: Ending) -> Progress:
    # For a preemption, admins get Kueue's own message.
    return ended(ending, ending.detail if ending.cause is Cause.RECLAIMED else "")
