"""What `gpu-spawner doctor` finds wrong with the pools."""

from collections.abc import Iterator
from contextlib import suppress

from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.pools.machine import FAMILIES, MACHINE_OF_NODE
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster

_INSTEAD = "Run cluster-autoscaler, and declare the pools in the setting `pools`."


def of_other_clusters(snapshot: Snapshot) -> Iterator[str]:
    """A management cluster holds the pools of every cluster that it manages."""
    for pool in () if snapshot.capacity_unseen else snapshot.pools:
        if pool.ours and not pool.nodes and any(machine.node for machine in pool.machines):
            yield (
                f"{pool.key}: its Machines' nodes are not in this cluster. Resizing another "
                f"cluster's pool is not supported. Remove its annotation gpu-spawner/max-replicas."
            )


async def managed_elsewhere(cluster: Cluster) -> str:
    """Why Cluster API's pools cannot be resized from here, if that is so."""
    kinds = [family.machines for family in FAMILIES]
    if cluster.snapshot().pools or any(cluster.records(k) or cluster.trouble(k) for k in kinds):
        return ""
    # The check of access reports nodes that cannot be read.
    with suppress(ApiError):
        for node in await cluster.client.select(NODES.resource):
            if MACHINE_OF_NODE in node["metadata"].get("annotations", {}):
                return (
                    f"Cluster API made node {node['metadata']['name']}, but its Machines are in a "
                    f"separate management cluster, which --scale-up does not support. {_INSTEAD}"
                )
    return ""
