"""Keeping what was learned about each pool's nodes, for when the pool is at zero."""

import logging

from gpu_spawner.core.pool import Learned
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.formats import learned
from gpu_spawner.formats.config_map import CONFIG_MAPS
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster

log = logging.getLogger(__name__)


class PoolMemory:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._refused: dict[str, Learned] | None = None

    async def keep(self, snapshot: Snapshot) -> None:
        cluster, client = self._cluster, self._cluster.client
        stored = next(iter(cluster.records(learned.LEARNED)), {})
        known = stored | {pool.key: pool.learned for pool in snapshot.pools if pool.learned}
        if known in (stored, self._refused) or cluster.trouble(learned.LEARNED):
            return
        manifest = learned.manifest(client.namespace, known)
        try:
            exists = await client.get(CONFIG_MAPS, client.namespace, learned.NAME)
            write = client.replace if exists else client.create
            cluster.watch(learned.LEARNED).assume(await write(CONFIG_MAPS, manifest))
        except ApiError as error:
            log.warning("Cannot remember the pools' nodes: %s", error.advice)
            self._refused = None if error.transient else known
