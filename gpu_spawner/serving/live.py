"""The policy over a live cluster."""

from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue import Queue
from gpu_spawner.serving.capacity_check import CapacityCheck
from gpu_spawner.serving.policy import KINDS, Policy


async def watch_serving(cluster: Cluster) -> None:
    for kind in KINDS:
        cluster.watch(kind)
    await cluster.answered()


def live_policy(queue: Queue) -> Policy:
    """Runtimes are always current. Capacity and quota are as of this call."""
    cluster = queue.cluster
    capacity = CapacityCheck(queue.forecast.line(cluster.client.namespace).allocations)
    return Policy(
        cluster, capacity, {cluster.client.namespace, *cluster.settings.dashboard_namespaces}
    )
