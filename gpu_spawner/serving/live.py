"""The policy over a live cluster."""

from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue import Queue
from gpu_spawner.serving.outlook import Outlook
from gpu_spawner.serving.policy import KINDS, Policy


async def watch_serving(cluster: Cluster) -> None:
    for kind in KINDS:
        cluster.watch(kind)
    await cluster.answered()


def live_policy(queue: Queue) -> Policy:
    """Runtimes are always current. Capacity and quota are as of this call."""
    cluster = queue.cluster
    outlook = Outlook(queue.forecast.line(cluster.client.namespace).standing)
    return Policy(
        cluster, outlook, {cluster.client.namespace, *cluster.settings.dashboard_namespaces}
    )
