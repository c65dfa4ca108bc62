"""Resizing pools: more nodes for work that waits for them, and fewer once they are idle."""

import logging
import math
from collections import Counter
from collections.abc import Iterable

from gpu_spawner.core import resizing
from gpu_spawner.core.line import Line
from gpu_spawner.core.pool import Pool
from gpu_spawner.core.resizing import Resize
from gpu_spawner.dispatch.problems import announce
from gpu_spawner.formats.node import LEAVING, NODES
from gpu_spawner.formats.pod import PODS
from gpu_spawner.formats.pool import FAMILIES, Family, PoolObject, resize_patch
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster

log = logging.getLogger(__name__)

_RETRY = 5


class Scaler:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._client = cluster.client
        # A restart starts these timers again, which only keeps a node for longer.
        self._idle_since: dict[str, float] = {}

    async def act(self, line: Line, buyers: Iterable[str]) -> float:
        """Make at most one change to each pool. The result is when to look again."""
        snapshot = line.standing.snapshot
        stale = self._cluster.stale
        if snapshot.capacity_unseen or any(stale(f.pools) or stale(f.machines) for f in FAMILIES):
            return math.inf
        wanted = sum((line.standing.new_nodes[key] for key in buyers), Counter[str]())
        pools = [pool for pool in snapshot.pools if pool.ours and not pool.fault]
        in_use = line.standing.nodes_in_use()
        self._idle_since = {
            node.name: self._idle_since.get(node.name, line.now)
            for pool in pools
            for node in pool.nodes
            if node.name not in in_use
        }
        due = [math.inf]
        for pool in pools:
            try:
                await self._resize(pool, wanted[pool.key], in_use, line)
            except ApiError as error:
                if error.status != 409:
                    log.warning("Cannot resize %s: %s", pool.key, error.advice)
                due.append(line.now + _RETRY)
            asked = (at + snapshot.settings.machine_timeout for at in pool.additions.asked)
            due += [*asked, pool.additions.paused_until]
        due += (since + snapshot.settings.idle_node_timeout for since in self._idle_since.values())
        return min(at for at in due if at > line.now)

    async def _resize(self, pool: Pool, wanted: int, in_use: set[str], line: Line) -> None:
        settings, now = line.standing.snapshot.settings, line.now
        idle = {
            n for n, since in self._idle_since.items() if since + settings.idle_node_timeout <= now
        }
        idle |= {node.name for node in pool.nodes if node.leaving} - in_use
        if resize := resizing.withdraw(pool, in_use, now, settings.machine_timeout):
            await self._write(pool, resize)
            await self._announce(
                pool,
                "ScaleUpFailed",
                f"No node came within {settings.machine_timeout:g} s, so the size is back to "
                f"{resize.additions.replicas} and the pool is not used for as long again. Check "
                f"its Machines and the cloud's own quota.",
            )
        elif wanted:
            await self._write(pool, resizing.grow(pool, wanted, now))
        elif resize := resizing.give_back(pool, idle):
            if await self._empty(resize.remove):
                await self._write(pool, resize)
        else:
            # A pod got in first, or the node has since become the admin's own.
            for node in pool.nodes:
                if node.leaving:
                    await self._cordon(node.name, False)
            standing = resizing.standing_additions(pool)
            if standing.asked != pool.additions.asked or standing.added != pool.additions.added:
                await self._write(pool, Resize(standing))

    async def _empty(self, names: Iterable[str]) -> bool:
        """Close the nodes, then ask the API server itself whether a pod got in first."""
        for name in names:
            await self._cordon(name, True)
            found = await self._client.select(PODS.resource, fields=f"spec.nodeName={name}")
            if any(not (pod.resident or pod.finished) for pod in map(PODS.from_json, found)):
                return False
        return True

    async def _cordon(self, name: str, closed: bool) -> None:
        patch = {
            "metadata": {"annotations": {LEAVING: "true" if closed else None}},
            "spec": {"unschedulable": closed},
        }
        self._cluster.watch(NODES).assume(await self._client.patch(NODES.resource, "", name, patch))

    async def _write(self, pool: Pool, resize: Resize) -> None:
        family, found = self._object(pool)
        marks = {"metadata": {"annotations": dict.fromkeys(family.delete_marks, "true")}}
        for machine in pool.machines:
            if (machine.node or machine.name) in resize.remove:
                await self._client.patch(
                    family.machines.resource, machine.namespace, machine.name, marks
                )
        meta, patch = found.meta, resize_patch(found.meta, resize.additions)
        written = await self._client.patch(family.pools.resource, meta.namespace, meta.name, patch)
        self._cluster.watch(family.pools).assume(written)
        if resize.additions.replicas != pool.size:
            log.info("%s goes from %d to %d nodes", pool.key, pool.size, resize.additions.replicas)

    async def _announce(self, pool: Pool, reason: str, message: str) -> None:
        family, found = self._object(pool)
        await announce(self._client, family.pools.resource, found.meta.key, reason, message)

    def _object(self, pool: Pool) -> tuple[Family, PoolObject]:
        """The pool as it was judged. If it has changed since, so may the decision."""
        for family in FAMILIES:
            for found in self._cluster.records(family.pools):
                judged = found.pool and (found.pool.key, found.pool.size, found.pool.additions)
                if judged == (pool.key, pool.size, pool.additions):
                    return family, found
        raise ApiError(409, f"{pool.key} has changed")
