"""GPUSpawner beside KubeSpawner, each in a real hub: a start with no GPU, and the end of a wait."""

import asyncio
import time
from contextlib import ExitStack
from itertools import product
from statistics import fmean

from benchmarks.plane import new_cluster
from benchmarks.samples import Samples, percentile
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.stand_ins.kubelet import Kubelet
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.kube.cache import Cache
from gpu_spawner.kube.client import Client
from tests.support.cluster import Cluster
from tests.support.hub import HubDriver
from tests.support.waiting import eventually

_STARTS = 400
_WAITERS = 40
_WAIT = 30

# Both spawners get the same pod, and note the same two moments of each start. Without its service
# URL the stand-in kubelet runs no process for a pod, so the hub is never told to look for one.
_CONFIG = """
import asyncio
import time
from {module} import {spawner} as Base

class Timed(Base):
    async def run_pre_spawn_hook(self):
        self.began = time.time()
        if self.user.name.startswith("waiter"):
            self.extra_resource_limits = {{"nvidia.com/gpu": "1"}}
        await jupyterhub.utils.maybe_future(super().run_pre_spawn_hook())

    def get_env(self):
        env = super().get_env()
        del env["JUPYTERHUB_SERVICE_URL"]
        return env

    async def start(self):
        await super().start()
        with open("starts", "a") as starts:
            print(self.user.name, self.began, time.time(), file=starts)
        await asyncio.Future()

import jupyterhub.utils
c.JupyterHub.concurrent_spawn_limit = 0
c.JupyterHub.spawner_class = Timed
c.JupyterHub.tornado_settings.update({{"slow_spawn_timeout": 0}})
c.Spawner.start_timeout = 3600
"""
_SPAWNERS = {"GPUSpawner": "gpu_spawner.hub", "KubeSpawner": "kubespawner"}


def main() -> None:
    with ExitStack() as stack:
        cluster = stack.enter_context(new_cluster())
        plane = cluster.plane
        stack.enter_context(Kubelet(plane.api, plane.directory / "pods"))
        hubs = {}
        for spawner, module in _SPAWNERS.items():
            namespace = spawner.lower()
            cluster.ensure_namespace(namespace)
            config = _CONFIG.format(module=module, spawner=spawner)
            config += f"c.KubeSpawner.node_selector = {{'for': {namespace!r}}}\n"
            config += "c.JupyterHub.services = []" if spawner == "KubeSpawner" else ""
            hub = Hub(plane.directory / spawner, plane.kubeconfig, namespace, config=config)
            hubs[namespace] = HubDriver(stack.enter_context(hub))
            _add_node(cluster, namespace, 0)

        samples = Samples("The hub")
        ours, theirs = _light_starts(hubs)
        samples.add("GPUSpawner: a start with no GPU (ms)", *ours)
        samples.add("KubeSpawner: a start with no GPU (ms)", *theirs)
        samples.add("ours as a multiple, of the means", fmean(ours) / fmean(theirs), at_most=1.1)

        ours, theirs = asyncio.run(_noticing(cluster, hubs))
        samples.add("GPUSpawner: noticing the pod (ms)", *ours)
        samples.add("KubeSpawner: noticing the pod (ms)", *theirs)
        samples.add("GPUSpawner: p95", percentile(ours, 95), at_most=200)
        samples.add("KubeSpawner: p95", percentile(theirs, 95))
        share = percentile(ours, 95) / percentile(theirs, 95)
        samples.add("ours as a share of that", share, at_most=1 / 20)
        samples.show()


def _add_node(cluster: Cluster, namespace: str, index: int) -> None:
    slots = {"pods": str(2 * _STARTS)}
    cluster.add_node(f"{namespace}-{index}", gpus=1, labels={"for": namespace}, resources=slots)


def _starts(hub: HubDriver) -> dict[str, tuple[float, float]]:
    """When each user's start began and ended."""
    (log := hub.process.directory / "starts").touch()
    lines = map(str.split, log.read_text().splitlines())
    return {name: (float(began), float(ended)) for name, began, ended in lines}


def _light_starts(hubs: dict[str, HubDriver]) -> list[list[float]]:
    users = [f"light{index}" for index in range(_STARTS + 1)]
    for user, hub in product(users, hubs.values()):
        assert hub.start(user).ok
        eventually(lambda hub=hub, user=user: user in _starts(hub))
    # The first start of each also fills its caches.
    starts = ([_starts(hub)[user] for user in users[1:]] for hub in hubs.values())
    return [[(ended - began) * 1000 for began, ended in one] for one in starts]


async def _noticing(cluster: Cluster, hubs: dict[str, HubDriver]) -> list[list[float]]:
    running: dict[tuple[str, str], float] = {}

    def note(_: object, pod: Pod | None) -> None:
        if pod and pod.phase == "Running":
            running.setdefault((pod.namespace, pod.name), time.time())

    async with await Client.connect(cluster.kubeconfig) as client:
        watching = asyncio.create_task(Cache(client, PODS, note).run())
        await asyncio.to_thread(_keep_waiting, cluster, hubs)
        watching.cancel()
    return [
        [
            (ended - running[namespace, f"jupyter-{user}"]) * 1000
            for user, (began, ended) in _starts(hub).items()
            if ended - began > _WAIT
        ]
        for namespace, hub in hubs.items()
    ]


def _keep_waiting(cluster: Cluster, hubs: dict[str, HubDriver]) -> None:
    """One user takes each hub's only GPU. The rest wait, and then get theirs one by one."""
    for index, hub in product(range(_WAITERS + 1), hubs.values()):
        assert hub.start(f"waiter{index}").ok
    time.sleep(_WAIT)
    for index, namespace in product(range(1, _WAITERS + 1), hubs):
        _add_node(cluster, namespace, index)
        time.sleep(0.4)
    eventually(lambda: all(len(_starts(hub)) == _STARTS + _WAITERS + 2 for hub in hubs.values()))


if __name__ == "__main__":
    main()
