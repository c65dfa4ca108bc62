"""Which GPUs a server got. Only its node can say, since a request may allow several models."""

from gpu_spawner.core.messages import gpu_choice
from gpu_spawner.core.model.gpu_model import model_on
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.kube.cluster import Cluster


def describe(spawner: SpawnerBase, workload: Workload, cluster: Cluster) -> str:
    """Nothing if the pod has no node yet, or if that node does not name its model."""
    pod = cluster.watch(PODS).records.get(f"{spawner.namespace}/{spawner.pod_name}")
    # The snapshot's nodes, unlike the cache's, show the devices of a DRA driver.
    node = next((n for n in cluster.snapshot().nodes if pod and n.name == pod.node), None)
    gpus = cluster.settings.gpus(workload.demand)
    models = {model_on(node.labels, name): count for name, count in gpus.items()} if node else {}
    return " ".join(gpu_choice.given(count, model) for model, count in models.items() if model.name)
