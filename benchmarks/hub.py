"""GPUSpawner beside KubeSpawner, each in a real hub: a start with no GPU, and the end of a wait.

docs/performance.md has the method and the figures.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from benchmarks.samples import Samples, show
from gpu_spawner.core.cluster import Pod
from gpu_spawner.demo import nodes
from gpu_spawner.demo.control_plane import ControlPlane
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.kubelet import Kubelet
from gpu_spawner.formats import crds
from gpu_spawner.formats.pod import PODS
from gpu_spawner.kube.cache import Cache
from gpu_spawner.kube.client import Client

_STARTS = 30
_WAITERS = 20
_WAIT = 30

# Both spawners get the same pod, and note the same two moments of each start.
_CONFIG = """
import time
from {module} import {spawner} as Base

class Timed(Base):
    async def run_pre_spawn_hook(self):
        self.began = time.time()
        if self.user.name.startswith("waiter"):
            self.extra_resource_limits = {{"nvidia.com/gpu": "1"}}
        await jupyterhub.utils.maybe_future(super().run_pre_spawn_hook())

    async def start(self):
        url = await super().start()
        with open("starts", "a") as starts:
            print(self.user.name, self.began, time.time(), file=starts)
        return url

import jupyterhub.utils
c.JupyterHub.spawner_class = Timed
c.JupyterHub.tornado_settings.update({{"slow_spawn_timeout": 0}})
c.Spawner.cmd = {command!r}
c.Spawner.start_timeout = c.Spawner.http_timeout = 600
"""
_SPAWNERS = {"GPUSpawner": "gpu_spawner.hub", "KubeSpawner": "kubespawner"}


def main() -> None:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plane = stack.enter_context(ControlPlane(directory / "cluster", crds.manifests()))
        stack.enter_context(Kubelet(plane.api, directory / "pods"))
        hubs = {}
        for spawner, module in _SPAWNERS.items():
            namespace = spawner.lower()
            plane.api.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
            command = [sys.executable, "-S", "-c", "import signal; signal.pause()"]
            config = _CONFIG.format(module=module, spawner=spawner, command=command)
            config += f"c.KubeSpawner.node_selector = {{'for': {namespace!r}}}\n"
            config += "c.JupyterHub.services = []" if spawner == "KubeSpawner" else ""
            hubs[spawner] = stack.enter_context(
                Hub(directory / spawner, plane.kubeconfig, namespace, config=config)
            )
        show(asyncio.run(_measure(plane, hubs)))


def _starts(hub: Hub) -> dict[str, tuple[float, float]]:
    lines = (
        (hub.directory / "starts").read_text().splitlines()
        if (hub.directory / "starts").exists()
        else []
    )
    return {name: (float(began), float(ended)) for name, began, ended in map(str.split, lines)}


async def _until(true: Callable[[], bool]) -> None:
    while not true():  # noqa: ASYNC110
        await asyncio.sleep(0.05)


async def _measure(plane: ControlPlane, hubs: dict[str, Hub]) -> Samples:
    samples: Samples = defaultdict(list)
    running: dict[tuple[str, str], float] = {}

    def note(_: object, pod: Pod | None) -> None:
        if pod and pod.phase == "Running":
            running.setdefault((pod.namespace, pod.name), time.time())

    def add_node(spawner: str, index: int) -> None:
        name = spawner.lower()
        nodes.add(plane.api, nodes.manifest(f"{name}-{index}", gpus=1, labels={"for": name}))

    async with await Client.connect(plane.kubeconfig) as client, aiohttp.ClientSession() as http:
        watching = asyncio.create_task(Cache(client, PODS, note).run())

        async def start(hub: Hub, user: str) -> None:
            for path in (f"users/{user}", f"users/{user}/server"):
                headers = {"Authorization": f"token {hub.token}"}
                async with http.post(
                    f"{hub.url}/hub/api/{path}", headers=headers, raise_for_status=True
                ):
                    pass

        for spawner in hubs:
            add_node(spawner, 0)
        for index in range(_STARTS + 1):
            for spawner, hub in hubs.items():
                user = f"light{index}"
                await start(hub, user)
                await _until(lambda hub=hub, user=user: user in _starts(hub))
                began, ended = _starts(hub)[user]
                # The first start of each also fills its caches.
                samples[f"{spawner}: a start with no GPU (ms)"] += [(ended - began) * 1000][
                    : index > 0
                ]

        for index in range(_WAITERS + 1):
            for hub in hubs.values():
                await start(hub, f"waiter{index}")
        await asyncio.sleep(_WAIT)
        for index in range(1, _WAITERS + 1):
            for spawner in hubs:
                add_node(spawner, index)
                await asyncio.sleep(0.4)
        for spawner, hub in hubs.items():
            await _until(lambda hub=hub: len(_starts(hub)) == _STARTS + _WAITERS + 2)
            delays = [
                (ended - running[spawner.lower(), f"jupyter-{user}"]) * 1000
                for user, (began, ended) in _starts(hub).items()
                if ended - began > _WAIT
            ]
            samples[f"{spawner}: noticing the pod (ms)"] = delays
            samples[f"{spawner}: the same, p95"] = [
                statistics.quantiles(delays, n=20, method="inclusive")[-1]
            ]
        watching.cancel()
    return samples


if __name__ == "__main__":
    main()
