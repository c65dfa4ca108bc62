"""Keeping what was learned about each pool's nodes, for when the pool is at zero."""

import logging

from gpu_spawner.core.model.pool import Learned
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.formats.pools import node_templates
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster

log = logging.getLogger(__name__)


class NodeTemplateStore:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._refused: dict[str, Learned] | None = None

    async def keep(self, snapshot: Snapshot) -> None:
        cluster, client = self._cluster, self._cluster.client
        stored = next(iter(cluster.records(node_templates.LEARNED)), {})
        known = stored | {pool.key: pool.learned for pool in snapshot.pools if pool.learned}
        if known in (stored, self._refused) or cluster.trouble(node_templates.LEARNED):
            return
        manifest = node_templates.manifest(client.namespace, known)
        try:
            cluster.watch(node_templates.LEARNED).assume(await config_map.write(client, manifest))
        except ApiError as error:
            log.warning("Cannot remember the pools' nodes: %s", error.advice)
            self._refused = None if error.transient else known
