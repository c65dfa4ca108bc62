"""How long the dispatcher takes, beside Kubernetes doing the same with no queue."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.plane import dispatching, new_cluster
from benchmarks.samples import Samples
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Json, Resource
from gpu_spawner.kube.cache import Cache
from gpu_spawner.kube.client import Client

_BURST = 200
_BURSTS = 5
_HANDOVERS = 20
_SCARCE = "example.com/scarce"


def main() -> None:
    with new_cluster() as cluster, dispatching(cluster):
        for index in range(4):
            cluster.add_node(f"node-{index}", gpus=64, resources={} if index else {_SCARCE: "1"})
        asyncio.run(_measure(cluster.kubeconfig)).show()


class _Bench:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._changed = asyncio.Event()
        self.pods = Cache(client, PODS, lambda *_: self._changed.set())

    async def until(self, true: Callable[[], bool]) -> None:
        while not true():
            await self._changed.wait()
            self._changed.clear()

    def exists(self, name: str) -> bool:
        return f"default/{name}" in self.pods.records

    async def burst(self, resource: Resource, manifests: list[Json]) -> float:
        start = time.perf_counter()
        for manifest in manifests:
            await self.client.create(resource, manifest)
        await self.until(lambda: len(self.pods.records) == len(manifests))
        elapsed = time.perf_counter() - start
        await self.until(lambda: all(pod.node for pod in self.pods.records.values()))
        await self.clear()
        return elapsed * 1000

    async def clear(self) -> None:
        for resource in (WRAPPERS.resource, PODS.resource):
            await self.client.read("DELETE", resource.path("default"))
        await self.until(lambda: not self.pods.records)
        # The garbage collector is still working through what was deleted.
        await asyncio.sleep(2)

    async def after_deleting(
        self, resource: Resource, name: str, done: Callable[[], bool]
    ) -> float:
        await asyncio.sleep(0.5)
        start = time.perf_counter()
        await self.client.delete(resource, "default", name)
        await self.until(done)
        return (time.perf_counter() - start) * 1000

    async def collect(self) -> float:
        owner = await self.client.create(CONFIG_MAPS, {"metadata": _meta("owner")})
        pod = _pod("owned", nodes.GPU)
        reference = CONFIG_MAPS.owner_reference("owner", owner["metadata"]["uid"])
        pod["metadata"]["ownerReferences"] = [reference]
        await self.client.create(PODS.resource, pod)
        return await self.after_deleting(CONFIG_MAPS, "owner", lambda: not self.exists("owned"))

    async def hand_over(self, turn: int) -> float:
        holder, heir = f"turn-{turn}", f"turn-{turn + 1}"
        await self.client.create(WRAPPERS.resource, _wrapper(_pod(heir, _SCARCE)))
        return await self.after_deleting(WRAPPERS.resource, holder, lambda: self.exists(heir))


async def _measure(kubeconfig: Path) -> Samples:
    samples = Samples("The dispatcher")

    def record(name: str, floor_name: str, ours: float, floor: float, target: float) -> None:
        samples.add(f"{name} (ms)", ours)
        samples.add(f"{floor_name} (ms)", floor)
        samples.add(f"{name}, as a multiple", ours / floor, at_most=target)

    async with await Client.connect(kubeconfig) as client:
        bench = _Bench(client)
        watching = asyncio.create_task(bench.pods.run())
        await client.create(WRAPPERS.resource, _wrapper(_pod("turn-0", _SCARCE)))
        await bench.until(lambda: bench.exists("turn-0"))
        for turn in range(_HANDOVERS):
            floor, ours = await bench.collect(), await bench.hand_over(turn)
            record("holder deleted to next pod", "owned pod collected", ours, floor, 3)
        await bench.clear()
        for _ in range(_BURSTS):
            pods = [_pod(f"burst-{index}", nodes.GPU) for index in range(_BURST)]
            floor = await bench.burst(PODS.resource, pods)
            ours = await bench.burst(WRAPPERS.resource, [_wrapper(pod) for pod in pods])
            record(f"{_BURST} wrappers become pods", "the same pods directly", ours, floor, 4)
        watching.cancel()
    return samples


def _meta(name: str) -> Json:
    return {"name": name, "namespace": "default"}


def _pod(name: str, resource: str) -> Json:
    container = {"name": "main", "image": "busybox", "resources": {"limits": {resource: 1}}}
    # With no grace period a pod goes at once, so no kubelet's speed is part of the figure.
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": _meta(name), "spec": spec}


def _wrapper(pod: Json) -> Json:
    return {
        "apiVersion": WRAPPERS.resource.api_version,
        "kind": "AppWrapper",
        "metadata": pod["metadata"],
        "spec": {"resources": {"GenericItems": [{"generictemplate": pod}]}},
    }


if __name__ == "__main__":
    main()
