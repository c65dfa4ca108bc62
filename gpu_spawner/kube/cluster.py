"""One process's live view of the cluster: a cache for each kind, and snapshots of them all."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.formats import recent_use, reservation, settings
from gpu_spawner.formats.k8s.lease import LEASES, Lease
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.pools import autoscaler, node_templates
from gpu_spawner.formats.snapshot import KINDS, build_snapshot, settings_of
from gpu_spawner.kube.cache import Cache, State
from gpu_spawner.kube.client import Client

log = logging.getLogger(__name__)

R = TypeVar("R")


class Cluster:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.version = 0  # goes up with each change that anything reads
        self._subscribers: list[Callable[[Kind[Any], Any, Any], None]] = []
        self._caches: dict[Kind[Any], Cache[Any]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._listeners: dict[asyncio.Event, Callable[[Any], bool]] = {}
        self._snapshot: Snapshot | None = None
        self._in_outage = False

    async def __aenter__(self) -> Self:
        self.watch(settings.SETTINGS, self.client.namespace)
        self.watch(node_templates.LEARNED, self.client.namespace)
        self.watch(recent_use.RECENT_USE, self.client.namespace)
        self.watch(reservation.RESERVATIONS, self.client.namespace)
        self.watch(autoscaler.AUTOSCALER_STATUS, "kube-system")
        self.watch(LEASES)
        for kind in KINDS:
            self.watch(kind)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def watch(self, kind: Kind[R], namespace: str = "") -> Cache[R]:
        """The cache of `kind`, which is started if this is the first time of asking."""
        if kind not in self._caches:
            cache = self._caches[kind] = Cache(
                self.client, kind, partial(self._changed, kind), namespace
            )
            self._tasks.append(asyncio.create_task(cache.run()))
        return self._caches[kind]

    async def answered(self, within: float | None = None) -> None:
        """Wait until each kind has been read, or found unreadable."""
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                for cache in list(self._caches.values()):
                    await cache.answered.wait()

    def records(self, kind: Kind[R]) -> Collection[R]:
        return self._caches[kind].records.values()

    def trouble(self, kind: Kind[R]) -> str:
        return self._caches[kind].trouble

    def stale(self, kind: Kind[R]) -> bool:
        return self._caches[kind].state in (State.SYNCING, State.STALE)

    def absent(self, kind: Kind[R]) -> bool:
        return self._caches[kind].state is State.ABSENT

    @property
    def settings(self) -> Settings:
        return settings_of(self)

    @property
    def size(self) -> int:
        """How many objects it holds."""
        return sum(len(cache.records) for cache in self._caches.values())

    def trusts(self, lease: Lease) -> bool:
        """Whether it is where only an admin can write. Any tenant can make a Lease of their own."""
        return lease.namespace in (self.client.namespace, *self.settings.dispatcher_namespaces)

    def lease(self, namespace: str) -> Lease | None:
        """That of the dispatcher which serves `namespace`, or else of the last one that did.

        Where no trusted Lease covers it, the one in `namespace` itself will do. Its writer can
        mislead nobody about any other, and an admin who names a hub's namespace is shown its own.
        """
        now = time.time()
        believed = (o for o in self.records(LEASES) if self.trusts(o) or o.namespace == namespace)
        serving = (one for one in believed if one.scope.serves(namespace))
        return max(serving, key=lambda o: (self.trusts(o), o.live(now), o.renewed), default=None)

    def dispatcher(self, namespace: str) -> Lease | None:
        """The Lease of the live dispatcher that serves `namespace`."""
        found = self.lease(namespace)
        return found if found and found.live(time.time()) else None

    def snapshot(self) -> Snapshot:
        """The same object until something changes."""
        if self._snapshot is None:
            self._snapshot = build_snapshot(self)
        return self._snapshot

    def counted(self, workload: Workload) -> Workload:
        """With the GPUs that its pods claim among their requests, and in its demand."""
        has_claims = workload.has_claims_to_count
        return self.snapshot().claims.counted(workload) if has_claims else workload

    @contextmanager
    def changes(self, matter: Callable[[Any], bool] = lambda _: True) -> Iterator[asyncio.Event]:
        """An event that is set whenever a record that matters comes, goes or changes."""
        event = asyncio.Event()
        self._listeners[event] = matter
        try:
            yield event
        finally:
            del self._listeners[event]

    def subscribe(self, note: Callable[[Kind[Any], Any, Any], None]) -> None:
        """Call `note` with the kind and a cache's old and new record, from now on."""
        self._subscribers.append(note)

    def _changed(self, kind: Kind[Any], old: object, new: object) -> None:
        if _makes_no_difference(old, new):
            return
        self.version += 1
        if kind in KINDS:
            self._snapshot = None
        for note in self._subscribers:
            note(kind, old, new)
        if old is new:
            self._log_outage()
        record = old if new is None else new
        for event, matters in self._listeners.items():
            if not event.is_set() and (record is None or matters(record)):
                event.set()

    def _log_outage(self) -> None:
        """Once for all the caches, which fail and recover together."""
        stale = [cache for cache in self._caches.values() if cache.state is State.STALE]
        if stale and not self._in_outage:
            log.warning("Capacity and quota are unknown for now: %s", stale[0].trouble)
        elif self._in_outage and not stale:
            log.info("The cluster can be read again.")
        self._in_outage = bool(stale)


def _makes_no_difference(old: object, new: object) -> bool:
    if isinstance(old, Lease) and isinstance(new, Lease):
        renewed = replace(old, renewed=new.renewed, version=new.version) == new
        return renewed and old.live(time.time())
    return isinstance(old, Pod) and isinstance(new, Pod) and old.counts_as(new)


async def next_change(event: asyncio.Event, within: float | None = None) -> None:
    """Wait for an event from `Cluster.changes`, or for `within` seconds, and rearm it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(within):
            await event.wait()
    event.clear()
