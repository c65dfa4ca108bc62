"""One process's live view of the cluster: a cache for each kind, snapshots and what changed."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

from gpu_spawner.core.model.cluster import Node, Pod
from gpu_spawner.core.model.dra import Slice
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats import budget, dispatcher_state, node_pools, reservation, settings
from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS
from gpu_spawner.formats.appwrapper.wrapper import LATER_WRAPPERS, WRAPPERS, CreatedObject, Wrapper
from gpu_spawner.formats.k8s.dra_claims import CLAIM_TEMPLATES
from gpu_spawner.formats.k8s.dra_devices import with_withdrawn
from gpu_spawner.formats.k8s.lease import LEASES, Lease
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Json, Kind
from gpu_spawner.formats.snapshot import (
    KINDS,
    build_snapshot,
    queued_workload,
    settings_of,
    wrapper_kind,
)
from gpu_spawner.kube.cache import Cache, State
from gpu_spawner.kube.client import ApiError, Client

log = logging.getLogger(__name__)

R = TypeVar("R")

# Past this many changes, counting from nothing is as quick, and nothing more need be remembered.
_MOST_CHANGES = 20_000
_COUNTED: tuple[Kind[Any], ...] = (PODS, WRAPPERS, LATER_WRAPPERS, GATED_PODS)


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
        self._withdrawn: list[Slice] = []

    async def __aenter__(self) -> Self:
        self.watch(settings.SETTINGS, self.client.namespace)
        self.watch(dispatcher_state.LEARNED, self.client.namespace)
        self.watch(dispatcher_state.RECENT_USE, self.client.namespace)
        self.watch(reservation.RESERVATIONS, self.client.namespace)
        self.watch(budget.BUDGETS, self.client.namespace)
        self.watch(node_pools.AUTOSCALER_STATUS, "kube-system")
        self.watch(LEASES)
        for kind in KINDS:
            self.watch(kind)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def watch(self, kind: Kind[R], namespace: str = "") -> Cache[R]:
        """Return the cache of `kind`, which is started if this is the first time of asking."""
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

    def withdrawn(self) -> Collection[Slice]:
        return self._withdrawn

    @property
    def settings(self) -> Settings:
        return settings_of(self)

    @property
    def size(self) -> int:
        """How many objects it holds."""
        return sum(len(cache.records) for cache in self._caches.values())

    def trusts(self, lease: Lease) -> bool:
        """Return whether a Lease is where only an admin can write. Any tenant can make one."""
        return lease.namespace in (self.client.namespace, *self.settings.dispatcher_namespaces)

    def lease(self, namespace: str) -> Lease | None:
        """Return the Lease of the dispatcher that serves `namespace`, or of the last that did.

        Where no trusted Lease covers it, the one in `namespace` itself will do. Its writer can
        mislead nobody about any other, and an admin who names a hub's namespace is shown its own.
        """
        now = time.time()
        believed = (o for o in self.records(LEASES) if self.trusts(o) or o.namespace == namespace)
        serving = (one for one in believed if one.scope.serves(namespace))
        return max(serving, key=lambda o: (self.trusts(o), o.live(now), o.renewed), default=None)

    def dispatcher(self, namespace: str) -> Lease | None:
        """Return the Lease of the live dispatcher that serves `namespace`."""
        found = self.lease(namespace)
        return found if found and found.live(time.time()) else None

    def snapshot(self) -> Snapshot:
        """Return the snapshot, which is the same object until something changes."""
        if self._snapshot is None:
            self._snapshot = build_snapshot(self)
        return self._snapshot

    def counted(self, workload: Workload) -> Workload:
        """Return the workload with the GPUs that its pods claim in its requests and demand."""
        has_claims = workload.has_claims_to_count
        return self.snapshot().claims.counted(workload) if has_claims else workload

    @contextmanager
    def changes(self, matter: Callable[[Any], bool] = lambda _: True) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever a record that matters comes, goes or changes."""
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
        if new is None and isinstance(old, Slice | Node):
            slices = with_withdrawn(self._withdrawn, old) if isinstance(old, Slice) else None
            nodes = {node.name for node in self.records(NODES)}
            self._withdrawn = [one for one in slices or self._withdrawn if one.node in nodes]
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
        """Log an outage once for all the caches, which fail and recover together."""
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


async def ensure_claim_template(cluster: Cluster, namespace: str, template: Json) -> None:
    """Create a ResourceClaimTemplate that one of our pods names, unless it exists."""
    cache, name = cluster.watch(CLAIM_TEMPLATES), template["metadata"]["name"]
    if (key := f"{namespace}/{name}") not in cache.records:
        manifest = template | {"metadata": {"name": name, "namespace": namespace}}
        try:
            cache.assume(await cluster.client.create(CLAIM_TEMPLATES.resource, manifest))
        except ApiError as error:
            if error.status != 409:
                raise
            if made := await cluster.client.get(CLAIM_TEMPLATES.resource, namespace, name):
                cache.assume(made)
    # Anybody who may create templates could take the name, and so get more than was admitted.
    found = cache.records.get(key)
    if found and found.requests != CLAIM_TEMPLATES.from_json(template).requests:
        raise ApiError(409, f"ResourceClaimTemplate {key} asks for other devices. Delete it")


async def next_change(event: asyncio.Event, within: float | None = None) -> None:
    """Wait for an event from `Cluster.changes`, or for `within` seconds, and rearm it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(within):
            await event.wait()
    event.clear()


@dataclass(frozen=True, slots=True)
class Update:
    snapshot: Snapshot
    changes: Changes | None  # None when anything may have changed
    touched: Set[str]  # the workloads whose own object, pods or items have changed

    def applied_to(self, state: ClusterState | None) -> ClusterState:
        """Return the next state. `state` must be the result of the update before this one."""
        if state is None or self.changes is None:
            return ClusterState(self.snapshot)
        return state.after(self.snapshot, self.changes)


class ChangeTracker:
    """Collects what changes in the cluster, for whoever keeps a `ClusterState` up to date."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._wrappers = WRAPPERS
        self._start_again()
        self._complete = False
        cluster.subscribe(self._note)

    def take(self) -> Update:
        """Return the cluster now, and how it differs from the last time that this was called."""
        kind = wrapper_kind(self._cluster)
        complete, self._wrappers = self._complete and kind is self._wrappers, kind
        changes = Changes(self._pods, self._workloads) if complete else None
        update = Update(self._cluster.snapshot(), changes, self._touched)
        self._start_again()
        return update

    def _start_again(self) -> None:
        self._pods: dict[str, Pod | None] = {}
        self._workloads: dict[str, Workload | None] = {}
        self._touched: set[str] = set()
        self._complete = True

    def _note(self, kind: Kind[Any], old: Any, new: Any) -> None:
        record = old if new is None else new
        too_many = len(self._pods) + len(self._touched) > _MOST_CHANGES
        if too_many or (record is None and kind in _COUNTED):
            self._start_again()
            self._complete = False
        if isinstance(record, Pod):
            self._pods[record.key] = new
            self._touched.update(pod.owner for pod in (old, new) if pod and pod.member)
        elif isinstance(record, CreatedObject):
            self._touched.add(record.owner)
        elif isinstance(record, Wrapper) and kind in (self._wrappers, GATED_PODS):
            self._touched.add(record.workload.key)
            if (workload := queued_workload(new)) != queued_workload(old):
                self._workloads[record.workload.key] = workload
