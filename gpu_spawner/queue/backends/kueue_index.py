"""Looking up Kueue's Workloads and our pods, without a scan or a request for each question."""

import asyncio

import msgspec

from gpu_spawner.formats.kueue_work import (
    KUEUE_PODS,
    WORKLOADS,
    Admission,
    Submitted,
    pending_path,
    read_positions,
)
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster


class KueueIndex:
    def __init__(self, cluster: Cluster) -> None:
        self._client = cluster.client
        self._workloads, self._pod_cache = cluster.watch(WORKLOADS), cluster.watch(KUEUE_PODS)
        self._built = (-1, -1)
        self._by_owner: dict[str, Admission] = {}
        self._pods: dict[tuple[str, str], list[Submitted]] = {}
        self._places: dict[tuple[str, str], tuple[int, asyncio.Task[dict[str, int]]]] = {}

    def admission(self, owner_uid: str) -> Admission | None:
        self._build()
        return self._by_owner.get(owner_uid)

    def pods(self, namespace: str, request: str) -> list[Submitted]:
        self._build()
        return self._pods.get((namespace, request), [])

    def _build(self) -> None:
        if self._built != (now := (self._workloads.changes, self._pod_cache.changes)):
            self._built, self._pods = now, {}
            self._by_owner = {one.owner_uid: one for one in self._workloads.records.values()}
            for pod in self._pod_cache.records.values():
                self._pods.setdefault((pod.meta.namespace, pod.workload.name), []).append(pod)

    async def position(self, admission: Admission) -> int | None:
        """All who wait in a queue share one request, made only when some Workload has changed."""
        queue, changes = (admission.namespace, admission.queue), self._workloads.changes
        if self._places.get(queue, (None,))[0] != changes:
            self._places[queue] = changes, asyncio.create_task(self._ask(*queue))
        return (await asyncio.shield(self._places[queue][1])).get(admission.name)

    async def _ask(self, namespace: str, queue: str) -> dict[str, int]:
        """Where the visibility API is not served, the order within this LocalQueue stands in."""
        pending = [
            one
            for one in self._workloads.records.values()
            if (one.namespace, one.queue) == (namespace, queue)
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
