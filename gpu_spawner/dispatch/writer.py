"""Writing wrappers' statuses: those that move work first, and the rest when there is time."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from heapq import nsmallest
from itertools import count
from typing import Any

from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS, GatedPod
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, Wrapper
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Json, Kind
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster

log = logging.getLogger(__name__)

_AT_ONCE = 16
_ROUTINE_BATCH = 32
_QUIET = 0.2  # routine writes wait for a lull of this length
_OVERDUE = 2  # or until they have waited this long
_RETRY = 1
_ATTEMPTS = 3
_LEFT_ALONE = 5

Change = tuple[Wrapper, Status]


class StatusWriter:
    """`written` gets a wrapper as it was and as it is, after each write that succeeds."""

    def __init__(self, cluster: Cluster, written: Callable[[Wrapper, Wrapper], None]) -> None:
        self._client, self._cluster, self._written = cluster.client, cluster, written
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._urgent: list[Change] = []
        self._routine: dict[str, Change] = {}  # by uid
        self._last_urgent = self._last_routine = 0.0
        self._refused: dict[str, float] = {}  # until when each is left alone

    def want(self, wrapper: Wrapper, status: Status) -> None:
        """This replaces whatever was still to be written for it."""
        uid = wrapper.meta.uid
        self._routine.pop(uid, None)
        if status == wrapper.status or uid in self._refused:
            return
        if _urgent(wrapper, status):
            self._urgent.append((wrapper, status))
        else:
            self._routine[uid] = wrapper, status

    @property
    def due(self) -> float:
        """When `flush` next has something to write."""
        turn = min(self._last_urgent + _QUIET, self._last_routine + _OVERDUE)
        return turn if self._routine else math.inf

    @property
    def retry_at(self) -> float:
        """When a wrapper whose write was refused may be tried again."""
        return min(self._refused.values(), default=math.inf)

    def forgive(self) -> None:
        """Let those whose time has come be tried again. A pass over them all must follow."""
        now = time.time()
        self._refused = {uid: until for uid, until in self._refused.items() if until > now}

    async def flush(self) -> None:
        """Write all that moves work, and some of the rest if it is their turn."""
        now = time.time()
        batch, self._urgent = self._urgent, []
        if batch:
            self._last_urgent = now
        if not self._routine or self.due <= now:
            self._last_routine = now
            for wrapper, _ in nsmallest(_ROUTINE_BATCH, self._routine.values(), key=_turn):
                batch.append(self._routine.pop(wrapper.meta.uid))
        async with asyncio.TaskGroup() as tasks:
            for wrapper, status in batch:
                tasks.create_task(self._write(wrapper, status))

    async def _write(self, wrapper: Wrapper, status: Status) -> None:
        """The next pass must know whether this was written, so try until the answer is clear."""
        meta = wrapper.meta
        kind: Kind[Any] = GATED_PODS if isinstance(wrapper, GatedPod) else WRAPPERS
        cache, resource = self._cluster.watch(kind), kind.resource
        give_up = False
        async with self._slots:
            for attempt in count(1):
                try:
                    if give_up:
                        if current := await self._client.get(resource, meta.namespace, meta.name):
                            cache.assume(current)
                        return
                    cache.assume(await self._send(wrapper, status))
                    break
                except ApiError as error:
                    if error.status == 409:
                        give_up = True
                    elif error.status >= 500 and attempt >= _ATTEMPTS and not give_up:
                        give_up = True
                        self._refused[meta.uid] = time.time() + _LEFT_ALONE
                    elif error.transient:
                        await asyncio.sleep(_RETRY)
                    else:
                        if error.status != 404:
                            log.warning("%s: %s", wrapper.workload.title, error.message)
                        self._refused[meta.uid] = time.time() + _LEFT_ALONE
                        return
        new = cache.records.get(meta.key)
        if new and new.meta.uid == meta.uid:
            self._written(wrapper, new)

    async def _send(self, wrapper: Wrapper, status: Status) -> Json:
        """Each write names the version that was judged, and fails if there is a newer one."""
        meta = wrapper.meta
        if not isinstance(wrapper, GatedPod):
            return await self._client.replace_status(WRAPPERS.resource, wrapper.with_status(status))
        if wrapper.status.canrun and not status.canrun:
            # A gate cannot be put back. The pod's controller makes a new one, which queues.
            log.info("Deleting %s. %s", wrapper.workload.title, status.message)
            await self._client.delete(PODS.resource, meta.namespace, meta.name, meta.uid)
            raise ApiError(409, "it is being deleted")
        spec: Json = {}
        # The cache keeps only what decisions read, and a list in a patch replaces the whole list.
        if wrapper.lifts_gate(status) and (status.nodes or status.model_affinity):
            found = await self._client.get(PODS.resource, meta.namespace, meta.name)
            spec = found["spec"] if found else {}
        patch = wrapper.patch(status, spec)
        pod = await self._client.patch(PODS.resource, meta.namespace, meta.name, patch)
        self._cluster.watch(PODS).assume(pod)
        return pod


def _turn(change: Change) -> tuple[bool, object]:
    """A wrapper with no status at all has somebody waiting to hear, so those go first, in order."""
    wrapper, _ = change
    return bool(wrapper.status.state), wrapper.workload.rank


def _urgent(wrapper: Wrapper, new: Status) -> bool:
    old = wrapper.status
    return any(
        getattr(old, field) != getattr(new, field)
        for field in (
            "canrun",
            "offered_at",
            "held_until",
            "away",
            "evictat",
            "reclaiming",
            "objects",
            "startedat",
            "extension",
        )
    )
