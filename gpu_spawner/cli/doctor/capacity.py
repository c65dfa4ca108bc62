"""Whether there are GPUs, and pools that can add more."""

from collections.abc import Iterator
from contextlib import suppress

from gpu_spawner.cli.doctor.site import FAILED, OK, WARNING, Finding, Result, Site
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.node_pools import MACHINE_APIS, MACHINE_OF_NODE
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue import Queue

_INSTEAD = "Run cluster-autoscaler, and declare the pools in the setting `pools`."


async def check(site: Site) -> list[Finding]:
    pools = await _pools(site.queue)
    return [("gpu-nodes", _gpu_nodes(site.state)), *(("pools", result) for result in pools)]


def _gpu_nodes(state: ClusterState) -> Result:
    snapshot = state.snapshot
    if snapshot.capacity_unseen:
        return FAILED, "Nodes or pods cannot be read. See the check of access."
    if found := availability(Allocations(state)):
        return OK, ", ".join(f"{offer.total} {offer.model.title}" for offer in found) + "."
    if snapshot.may_grow_unseen or snapshot.dra_resources:
        return (
            WARNING,
            "No node has GPUs now. If a pool can add some, declare it in the setting `pools`.",
        )
    return FAILED, (
        "No node advertises GPUs. Install the vendor's device plugin, or add the resource's name "
        "to the setting `gpuResources`."
    )


async def _pools(queue: Queue) -> list[Result]:
    snapshot = queue.cluster.snapshot()
    found = [(FAILED, pool.fault) for pool in snapshot.pools if pool.fault]
    found += [(WARNING, message) for message in _of_other_clusters(snapshot)]
    if message := await _managed_elsewhere(queue.cluster):
        found.append((WARNING, message))
    if snapshot.pools and not found:
        return [(OK, f"Pools: {', '.join(pool.name for pool in snapshot.pools)}.")]
    return found


def _of_other_clusters(snapshot: Snapshot) -> Iterator[str]:
    """A management cluster holds the pools of every cluster that it manages."""
    for pool in () if snapshot.capacity_unseen else snapshot.pools:
        if pool.ours and not pool.nodes and any(machine.node for machine in pool.machines):
            yield (
                f"{pool.key}: its Machines' nodes are not in this cluster. Resizing another "
                f"cluster's pool is not supported. Remove its annotation gpu-spawner/max-replicas."
            )


async def _managed_elsewhere(cluster: Cluster) -> str:
    """Why Cluster API's pools cannot be resized from here, if that is so."""
    kinds = [family.machines for family in MACHINE_APIS]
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
