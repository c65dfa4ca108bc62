"""The policy over a live cluster, with capacity and quota from the queue client."""

from dataclasses import replace

from gpu_spawner.core.model.verdict import Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.formats.kserve.inference_service import SERVICES
from gpu_spawner.formats.kserve.llm_inference_service import LLM_SERVICES
from gpu_spawner.formats.kserve.serving_runtime import RUNTIMES
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue import Queue
from gpu_spawner.serving.capacity_check import CapacityCheck
from gpu_spawner.serving.policy import KINDS, Policy


async def watch_serving(cluster: Cluster) -> None:
    for kind in KINDS:
        cluster.watch(kind)
    await cluster.answered()


async def capacity_in(queue: Queue, namespace: str) -> CapacityCheck:
    """As of this call, by whichever back end admits that namespace's pods."""
    backend = queue.selection.for_pods(namespace)
    line, offers = await backend.line(namespace), await backend.offers(namespace)
    return CapacityCheck.offering(backend.judge_pods_on(line), line.state.snapshot, offers)


def live_policy(cluster: Cluster, capacity: CapacityCheck) -> Policy:
    """Its runtimes are always current."""
    trusted = {cluster.client.namespace, *cluster.settings.dashboard_namespaces}
    return Policy(cluster, capacity, trusted)


async def policy_for_all(queue: Queue) -> Policy:
    """One that can judge every model and runtime that the cluster has now."""
    cluster, own = queue.cluster, queue.cluster.client.namespace
    namespaces = {one.namespace for one in cluster.records(SERVICES)}
    namespaces |= {one.namespace for one in cluster.records(RUNTIMES)}
    namespaces |= {one.namespace for one in cluster.records(LLM_SERVICES)}
    checks = {namespace: await capacity_in(queue, namespace) for namespace in {own, *namespaces}}

    def judge(pods: Workload) -> Verdict:
        return checks.get(pods.namespace, checks[own]).judge(pods)

    return live_policy(cluster, replace(checks[own], judge=judge))
