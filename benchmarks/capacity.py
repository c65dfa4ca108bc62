"""What the cache and the spawn page's verdicts cost on a large cluster.

docs/performance.md has the method and the figures.
"""

import argparse
import asyncio
import multiprocessing
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.large_cluster import MODELS, NAMESPACE, PODS_PER_NODE, large_cluster
from benchmarks.samples import Samples, show
from gpu_spawner.core.gpus import offers
from gpu_spawner.core.judge import judge
from gpu_spawner.core.standing import Standing
from gpu_spawner.core.verdict import Outcome
from gpu_spawner.core.workload import Workload
from gpu_spawner.demo.nodes import GPU
from gpu_spawner.formats.kind import convert
from gpu_spawner.formats.node import NODES
from gpu_spawner.formats.pod_spec import PodSpec
from gpu_spawner.kube.client import Client
from gpu_spawner.kube.cluster import Cluster

_PROCESSES = 5
_PAGES = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000, help="how many (default: 1000)")
    node_count = parser.parse_args().nodes
    print(f"Creating {node_count} nodes and {node_count * PODS_PER_NODE} pods", flush=True)
    with large_cluster(node_count) as plane:
        report(plane.kubeconfig, node_count)


def report(kubeconfig: Path, node_count: int) -> None:
    samples: Samples = defaultdict(list)
    # Each first read gets a new process, which has no freed memory to reuse.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for _ in range(_PROCESSES):
            for name, values in pool.submit(_in_process, kubeconfig, node_count).result().items():
                samples[name] += values
    show(samples)


def _in_process(kubeconfig: Path, node_count: int) -> Samples:
    return asyncio.run(_measure(kubeconfig, node_count))


async def _measure(kubeconfig: Path, node_count: int) -> Samples:
    samples: Samples = defaultdict(list)
    resident = psutil.Process().memory_info
    async with await Client.connect(kubeconfig) as client:
        before = resident().rss
        async with Cluster(client) as cluster:
            with _cpu_time(samples["first read (CPU ms)"]):
                stall = await _longest_stall(asyncio.create_task(cluster.answered()))
            samples["longest event-loop stall (CPU ms)"].append(stall * 1000)
            samples["memory added by the cache (MB)"].append((resident().rss - before) / 1e6)
            assert len(cluster.snapshot().pods) == node_count * PODS_PER_NODE
            await _measure_pages(cluster, samples)
            samples["memory added, with verdicts (MB)"].append((resident().rss - before) / 1e6)
    return samples


async def _measure_pages(cluster: Cluster, samples: Samples) -> None:
    choices = _choices()
    for _ in range(_PAGES):
        await _change_a_node(cluster)
        with _cpu_time(samples["verdicts just after a change (CPU ms)"]):
            standing = Standing(cluster.snapshot())
            outcomes = _page(standing, choices)
        with _cpu_time(samples["verdicts with nothing changed (CPU ms)"]):
            _page(standing, choices)
        assert outcomes == {
            Outcome.WAITS_FOR_CAPACITY: 6,
            Outcome.NEVER_FITS: 1,
            Outcome.STARTS_NOW: 2,
        }, outcomes


def _page(standing: Standing, choices: list[Workload]) -> Counter[Outcome]:
    offers(standing)
    return Counter(judge(standing, choice).outcome for choice in choices)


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
        choices.append(Workload(NAMESPACE, "notebook", (pod_set,), pod_set.requests))
    return choices


async def _change_a_node(cluster: Cluster) -> None:
    name = cluster.snapshot().nodes[0].name
    patch = {"metadata": {"labels": {"changed": str(time.time_ns())}}}
    with cluster.changes() as changed:
        await cluster.client.patch(NODES.resource, "", name, patch)
        await changed.wait()


async def _longest_stall(task: asyncio.Task[None]) -> float:
    """The most CPU time that passed between two turns of a 1 ms timer, until `task` is done."""
    longest = 0.0
    while not task.done():
        start = time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.process_time() - start)
    return longest


@contextmanager
def _cpu_time(milliseconds: list[float]) -> Iterator[None]:
    start = time.process_time()
    yield
    milliseconds.append((time.process_time() - start) * 1000)


if __name__ == "__main__":
    main()
