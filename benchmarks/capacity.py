"""What the cache and the spawn page's verdicts cost on a large cluster."""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.large_cluster import MODELS, NAMESPACE, NODE_COUNT, PODS_PER_NODE, large_cluster
from benchmarks.samples import Samples
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Request, Workload
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.judge import judge
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.demo.stand_ins.nodes import GPU
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import convert
from gpu_spawner.kube.client import Client
from gpu_spawner.kube.cluster import ChangeTracker, Cluster

_READS = 5
_PAGES = 100


def main() -> None:
    print("\nCreating 1,000 nodes and 10,000 pods", flush=True)
    with large_cluster() as kubeconfig:
        _first_reads(kubeconfig).show()
        asyncio.run(_pages(kubeconfig)).show()


def _first_reads(kubeconfig: Path) -> Samples:
    samples = Samples("The first read of 1,000 nodes and 10,000 pods")
    for _ in range(_READS):
        ours, theirs = _first_read("cache", kubeconfig), _first_read("models", kubeconfig)
        samples.add("our cache: CPU (s)", ours["cpu"])
        samples.add("model classes: CPU (s)", theirs["cpu"])
        samples.add("ours as a share of that", ours["cpu"] / theirs["cpu"], at_most=1 / 20)
        samples.add("our cache: memory (MB)", ours["memory"], at_most=25)
        samples.add("model classes: memory (MB)", theirs["memory"])
        samples.add("our cache: longest stall (ms)", ours["stall"], at_most=100)
        samples.add("model classes: longest stall (ms)", theirs["stall"])
    return samples


def _first_read(reader: str, kubeconfig: Path) -> dict[str, float]:
    """In a new process, which has no freed memory to reuse."""
    command = [sys.executable, "-m", "benchmarks.first_read", reader, str(kubeconfig)]
    cost: dict[str, float] = json.loads(subprocess.check_output(command))
    assert cost["pods"] == NODE_COUNT * PODS_PER_NODE
    return cost


async def _pages(kubeconfig: Path) -> Samples:
    samples, choices = Samples("A spawn page's verdicts on that cluster"), _choices()
    expected = {Outcome.WAITS_FOR_CAPACITY: 6, Outcome.NEVER_FITS: 1, Outcome.STARTS_NOW: 2}
    async with await Client.connect(kubeconfig) as client, Cluster(client) as cluster:
        await cluster.answered()
        feed = ChangeTracker(cluster)
        state = feed.take().applied_to(None)
        for _ in range(_PAGES):
            await _change_a_node(cluster)
            began = time.perf_counter()
            state = feed.take().applied_to(state)
            allocations = Allocations(state)
            outcomes = _page(allocations, choices)
            first = time.perf_counter()
            _page(allocations, choices)
            second = time.perf_counter()
            assert outcomes == expected, outcomes
            samples.add("just after a change (ms)", (first - began) * 1000, at_most=50)
            samples.add("with nothing changed (ms)", (second - first) * 1000, at_most=50)
    return samples


def _page(allocations: Allocations, choices: list[Workload]) -> Counter[Outcome]:
    availability(allocations)
    return Counter(judge(allocations, choice).outcome for choice in choices)


def _choices() -> list[Workload]:
    """A choice that waits, then alternatives. Most do not fit, which is the slow answer."""
    t4, l4, a100 = (name for name, _, _ in MODELS)
    asked = [(4, a100), (2, a100), (1, a100), (4, l4), (1, l4), (4, t4), (2, t4), (1, t4), (0, "")]
    choices = []
    for gpus, model in asked:
        spec = {
            "containers": [{"resources": {"limits": {"cpu": 4, "memory": "16Gi", GPU: gpus}}}],
            "nodeSelector": {f"{GPU}.product": model} if gpus else {},
            "tolerations": [{"key": GPU, "operator": "Exists"}] if gpus else [],
        }
        pod_set = convert(spec, PodSpec).pod_set()
        choices.append(Workload(NAMESPACE, "notebook", Request((pod_set,), pod_set.requests)))
    return choices


async def _change_a_node(cluster: Cluster) -> None:
    name = cluster.snapshot().nodes[0].name
    patch = {"metadata": {"labels": {"changed": str(time.time_ns())}}}
    with cluster.changes() as changed:
        await cluster.client.patch(NODES.resource, "", name, patch)
        await changed.wait()


if __name__ == "__main__":
    main()
