"""One first read of a cluster, by our cache or by the client's model classes.

`python -m benchmarks.first_read READER KUBECONFIG` prints what it cost, as JSON.
"""

import asyncio
import json
import sys
import time
from collections.abc import Coroutine
from typing import Any

import psutil
from kubernetes_asyncio import client, config

from gpu_spawner.kube.client import Client
from gpu_spawner.kube.cluster import Cluster


async def with_the_cache(kubeconfig: str) -> dict[str, float]:
    async with await Client.connect(kubeconfig) as api, Cluster(api) as cluster:
        cost, _ = await _cost_of(cluster.answered())
        return cost | {"pods": len(cluster.snapshot().pods)}


async def with_model_classes(kubeconfig: str) -> dict[str, float]:
    await config.load_kube_config(kubeconfig)
    async with client.ApiClient() as api:
        core = client.CoreV1Api(api)

        async def read() -> tuple[Any, Any]:
            return await core.list_node(), await core.list_pod_for_all_namespaces()

        cost, (_, pods) = await _cost_of(read())
        return cost | {"pods": len(pods.items)}


async def _cost_of(work: Coroutine[Any, Any, Any]) -> tuple[dict[str, float], Any]:
    """A stall is the time between two turns of a 5 ms timer. A quicker one costs CPU itself."""
    memory = psutil.Process().memory_info
    resident, began, stall = memory().rss, time.process_time(), 0.0
    task = asyncio.create_task(work)
    while not task.done():
        turn = time.perf_counter()
        await asyncio.sleep(0.005)
        stall = max(stall, time.perf_counter() - turn)
    cpu, added = time.process_time() - began, memory().rss - resident
    return {"cpu": cpu, "memory": added / 1e6, "stall": stall * 1000}, task.result()


if __name__ == "__main__":
    reader = {"cache": with_the_cache, "models": with_model_classes}[sys.argv[1]]
    print(json.dumps(asyncio.run(reader(sys.argv[2]))))
