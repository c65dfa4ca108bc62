"""Resizing pools: more nodes for work that waits for them, and fewer once they are idle.

`core.scaling` decides each change, and this module makes it. For pools that others resize, it
keeps what was learned of their nodes, and the label that Karpenter needs.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from gpu_spawner.core.fit.nodes import OUR_HOSTNAME
from gpu_spawner.core.model.cluster import Learned, Node, Pool
from gpu_spawner.core.scaling import resizing
from gpu_spawner.core.scaling.resizing import Resize
from gpu_spawner.core.scheduling.reservations.make_room import ReservedPools
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.dispatch import metrics
from gpu_spawner.dispatch.problems import announce
from gpu_spawner.formats import dispatcher_state
from gpu_spawner.formats.k8s.node import NODES, leaving_patch
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.node_pools import (
    AUTOSCALER_STATUS,
    KARPENTER_POOLS,
    MACHINE_APIS,
    MachineApi,
    PoolObject,
    hostnames_to_copy,
    resize_patch,
)
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster

log = logging.getLogger(__name__)

_RETRY = 5
_RETRY_REFUSED = 60


class Scaler:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._client = cluster, cluster.client
        self._refused_templates: dict[str, Learned] | None = None
        self._label_again_at = 0.0
        # A restart starts these timers again, which only keeps a node for longer.
        self._idle_since: dict[str, float] = {}

    async def resize(self, line: Line, provisioning: Iterable[str]) -> float:
        """Make at most one change to each pool, and return when to look again."""
        snapshot = line.allocations.snapshot
        stale = self._cluster.stale
        if snapshot.capacity_unseen or any(
            stale(f.pools) or stale(f.machines) for f in MACHINE_APIS
        ):
            return math.inf
        wanted = sum((line.allocations.new_nodes[key] for key in provisioning), Counter[str]())
        reserved = ReservedPools(line.state, line.now)
        wanted |= reserved.wanted
        pools = [pool for pool in snapshot.pools if pool.ours and not pool.fault]
        in_use = line.allocations.nodes_in_use()
        self._idle_since = {
            node.name: self._idle_since.get(node.name, line.now)
            for pool in pools
            for node in pool.nodes
            if node.name not in in_use and node.name not in reserved.kept
        }
        due = [math.inf, reserved.due]
        for pool in pools:
            metrics.start_counting(pool.name)
            try:
                await self._resize_one(pool, wanted[pool.key], in_use, line)
            except ApiError as error:
                if error.status != 409:
                    log.warning("Cannot resize %s: %s", pool.key, error.advice)
                due.append(line.now + _RETRY)
            asked = (at + snapshot.settings.machine_timeout for at in pool.additions.asked)
            due += [*asked, pool.additions.paused_until]
        due += (since + snapshot.settings.idle_node_timeout for since in self._idle_since.values())
        return min(at for at in due if at > line.now)

    async def _resize_one(self, pool: Pool, wanted: int, in_use: set[str], line: Line) -> None:
        settings, now = line.allocations.snapshot.settings, line.now
        idle = {
            n for n, since in self._idle_since.items() if since + settings.idle_node_timeout <= now
        }
        idle |= {node.name for node in pool.nodes if node.leaving and node.name in self._idle_since}
        if resize := resizing.withdraw(pool, in_use, now, settings.machine_timeout):
            await self._withdraw(pool, resize, settings.machine_timeout)
        elif wanted:
            # Its controller would see no change, and keep the node that we have closed.
            if not pool.shrinking:
                trial = pool.key in line.allocations.growth.on_trial
                await self._write(pool, resizing.grow(pool, wanted, now, trial))
        elif resize := resizing.give_back(pool, idle):
            if await self._empty([node for node in pool.nodes if node.name in resize.remove]):
                await self._write(pool, resize)
        else:
            await self._settle(pool)

    async def _withdraw(self, pool: Pool, resize: Resize, patience: float) -> None:
        api, found = self._object(pool)
        await self._write(pool, resize)
        message = (
            f"A node did not come within {patience:g} s, so the size is now "
            f"{resize.additions.replicas} and the pool will not grow for as long again. Check its "
            f"Machines and the cloud's own quota."
        )
        resource = api.pools.resource
        await announce(self._client, resource, found.meta.key, "ScaleUpFailed", message)

    async def _settle(self, pool: Pool) -> None:
        """Undo a give-back that a pod or an admin cut short, and record who has come and gone."""
        await self._mark(pool, ())
        for node in pool.nodes:
            if node.leaving:
                await self._cordon(node.name, False)
        additions = resizing.current_additions(pool)
        # An admin's new size alone is not recorded: a pool that we never grew is never written to.
        if additions != replace(pool.additions, replicas=pool.size):
            await self._write(pool, Resize(additions))

    async def _empty(self, nodes: Iterable[Node]) -> bool:
        """Cordon the nodes, and return whether the API server itself finds no pod on them."""
        for node in nodes:
            if not node.leaving:
                await self._cordon(node.name, True)
            found = await self._client.select(PODS.resource, fields=f"spec.nodeName={node.name}")
            if any(not (pod.resident or pod.finished) for pod in map(PODS.from_json, found)):
                return False
        return True

    async def _cordon(self, name: str, closed: bool) -> None:
        written = await self._client.patch(NODES.resource, "", name, leaving_patch(closed))
        self._cluster.watch(NODES).assume(written)

    async def _mark(self, pool: Pool, remove: Collection[str]) -> None:
        """Mark exactly these to go. A mark left by a failed write could cost a busy node."""
        for machine in pool.machines:
            if (marked := machine.known_as in remove) != machine.marked:
                api, _ = self._object(pool)
                kind, patch = api.machines, api.mark_patch(marked)
                new = await self._client.patch(
                    kind.resource, machine.namespace, machine.name, patch
                )
                self._cluster.watch(kind).assume(new)

    async def _write(self, pool: Pool, resize: Resize) -> None:
        await self._mark(pool, resize.remove)
        api, found = self._object(pool)
        meta, patch = found.meta, resize_patch(found.meta, resize.additions)
        written = await self._client.patch(api.pools.resource, meta.namespace, meta.name, patch)
        self._cluster.watch(api.pools).assume(written)
        metrics.SCALE_UPS.labels(pool.name).inc(max(0, resize.additions.replicas - pool.size))
        paused = resize.additions.paused_until > pool.additions.paused_until
        metrics.SCALE_UP_FAILURES.labels(pool.name).inc(paused)
        if resize.additions.replicas != pool.size:
            log.info("%s goes from %d to %d nodes", pool.key, pool.size, resize.additions.replicas)

    def _object(self, pool: Pool) -> tuple[MachineApi, PoolObject]:
        """Return the pool's object, or raise if it has changed since it was judged."""
        for api in MACHINE_APIS:
            for found in self._cluster.records(api.pools):
                judged = found.pool and (found.pool.key, found.pool.size, found.pool.additions)
                if judged == (pool.key, pool.size, pool.additions):
                    return api, found
        raise ApiError(409, f"{pool.key} has changed")

    async def label_nodes(self) -> None:
        """Keep each node's copy of its hostname label. One that lacks it is named as usual."""
        cluster, signs = self._cluster, (KARPENTER_POOLS, AUTOSCALER_STATUS)
        is_stale = cluster.stale(NODES) or any(map(cluster.stale, signs))
        if is_stale or time.time() < self._label_again_at:
            return
        karpenter, other = (bool(cluster.records(kind)) for kind in signs)
        for name, value in list(hostnames_to_copy(cluster.records(NODES), karpenter, other)):
            patch = {"metadata": {"labels": {OUR_HOSTNAME: value}}}
            try:
                written = await self._client.patch(NODES.resource, "", name, patch)
                cluster.watch(NODES).assume(written)
            except ApiError as error:
                if error.status != 404:
                    log.warning("Cannot label node %s for Karpenter: %s", name, error.advice)
                    pause = _RETRY if error.transient else _RETRY_REFUSED
                    self._label_again_at = time.time() + pause
                    return

    async def save_node_templates(self, snapshot: Snapshot) -> None:
        """Store what was learned about each pool's nodes, for when the pool is at zero."""
        cluster, client, kind = self._cluster, self._client, dispatcher_state.LEARNED
        stored = next(iter(cluster.records(kind)), {})
        known = stored | {pool.key: pool.learned for pool in snapshot.pools if pool.learned}
        if known in (stored, self._refused_templates) or cluster.trouble(kind):
            return
        manifest = dispatcher_state.learned_manifest(client.namespace, known)
        try:
            cluster.watch(kind).assume(await config_map.write(client, manifest))
        except ApiError as error:
            log.warning("Cannot remember the pools' nodes: %s", error.advice)
            self._refused_templates = None if error.transient else known
