"""Writing wrappers' statuses: those that move work first, and the rest when there is time."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from heapq import nsmallest
from operator import attrgetter
from typing import Any

from tenacity import RetryCallState, retry, retry_if_exception, wait_fixed

from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS, GatedPod
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, Wrapper
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Json, Kind
from gpu_spawner.kube.client import ApiError, is_transient, retry_through_outage
from gpu_spawner.kube.cluster import Cluster

log = logging.getLogger(__name__)

_AT_ONCE = 16
_ROUTINE_BATCH = 32
_QUIET = 0.2  # routine writes wait for a lull of this length
_OVERDUE = 2  # or until they have waited this long
_RETRY = 1
_ATTEMPTS = 3
_LEFT_ALONE = 5

# A change to one of these moves work, so it is written at once.
_MOVING = attrgetter(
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

Change = tuple[Wrapper, Status]


def _server_keeps_failing(state: RetryCallState) -> bool:
    error = state.outcome and state.outcome.exception()
    return state.attempt_number >= _ATTEMPTS and isinstance(error, ApiError) and error.status >= 500


class StatusWriter:
    """A queue of statuses to write. `written` gets a wrapper before and after each success."""

    def __init__(self, cluster: Cluster, written: Callable[[Wrapper, Wrapper], None]) -> None:
        self._client, self._cluster, self._written = cluster.client, cluster, written
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._urgent: list[Change] = []
        self._routine: dict[str, Change] = {}  # by uid
        self._last_urgent = self._last_routine = 0.0
        self._refused: dict[str, float] = {}  # until when each is left alone

    def want(self, wrapper: Wrapper, status: Status) -> None:
        """Queue this status, in place of whatever was still to be written for the wrapper."""
        uid = wrapper.meta.uid
        self._routine.pop(uid, None)
        if status == wrapper.status or uid in self._refused:
            return
        if _MOVING(status) != _MOVING(wrapper.status):
            self._urgent.append((wrapper, status))
        else:
            self._routine[uid] = wrapper, status

    @property
    def due(self) -> float:
        """When `flush` next has something to write."""
        lull = min(self._last_urgent + _QUIET, self._last_routine + _OVERDUE)
        return lull if self._routine else math.inf

    @property
    def retry_at(self) -> float:
        """When a wrapper whose write was refused may be tried again."""
        return min(self._refused.values(), default=math.inf)

    def retry_refused(self) -> None:
        """End the pauses that have run out. Statuses for all wrappers must follow."""
        now = time.time()
        self._refused = {uid: until for uid, until in self._refused.items() if until > now}

    async def flush(self) -> None:
        """Write all that moves work, and a batch of the rest if that is due."""
        now = time.time()
        batch, self._urgent = self._urgent, []
        if batch:
            self._last_urgent = now
        if not self._routine or self.due <= now:
            self._last_routine = now
            for wrapper, _ in nsmallest(_ROUTINE_BATCH, self._routine.values(), key=_routine_order):
                batch.append(self._routine.pop(wrapper.meta.uid))
        async with asyncio.TaskGroup() as tasks:
            for wrapper, status in batch:
                tasks.create_task(self._write(wrapper, status))

    async def _write(self, wrapper: Wrapper, status: Status) -> None:
        """Write one status, and leave the cache knowing whether that worked."""
        meta = wrapper.meta
        kind: Kind[Any] = GATED_PODS if isinstance(wrapper, GatedPod) else WRAPPERS
        cache = self._cluster.watch(kind)
        async with self._slots:
            try:
                cache.assume(await self._send(wrapper, status))
            except ApiError as error:
                self._leave_alone(wrapper, error)
                if error.status == 409 or error.transient:
                    await self._read_again(wrapper, kind)
                return
        new = cache.records.get(meta.key)
        if new and new.meta.uid == meta.uid:
            self._written(wrapper, new)

    async def _read_again(self, wrapper: Wrapper, kind: Kind[Any]) -> None:
        """An attempt may have worked though its answer was lost, and the next pass must know."""
        get, meta = retry_through_outage(self._client.get), wrapper.meta
        try:
            if current := await get(kind.resource, meta.namespace, meta.name):
                self._cluster.watch(kind).assume(current)
        except ApiError as error:
            self._leave_alone(wrapper, error)

    def _leave_alone(self, wrapper: Wrapper, error: ApiError) -> None:
        """Pause a wrapper's writes after any error but a conflict, which the next pass settles."""
        if error.status != 409:
            self._refused[wrapper.meta.uid] = time.time() + _LEFT_ALONE
        if error.status not in (404, 409) and not error.transient:
            log.warning("%s: %s", wrapper.workload.title, error.message)

    @retry(
        retry=retry_if_exception(is_transient),
        wait=wait_fixed(_RETRY),
        stop=_server_keeps_failing,
        reraise=True,
    )
    async def _send(self, wrapper: Wrapper, status: Status) -> Json:
        """Write against the version that was judged, so that it fails if there is a newer one."""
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


def _routine_order(change: Change) -> tuple[bool, object]:
    """Sort wrappers with no status at all first, since somebody is waiting to hear of those."""
    wrapper, _ = change
    return bool(wrapper.status.state), wrapper.workload.rank
