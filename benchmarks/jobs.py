"""Background jobs: from `gpu run` to the pod, and what an array of 1,000 costs another user."""

import asyncio
import json
import random
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from itertools import count
from statistics import fmean, median

import aiohttp

from benchmarks.plane import new_cluster
from benchmarks.samples import Samples
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.stand_ins.kubelet import Kubelet
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Json
from gpu_spawner.kube.cache import Cache
from gpu_spawner.kube.client import Client
from tests.support.cluster import Cluster
from tests.support.hub import HubDriver, hub_config
from tests.support.jobs import JOBS_ON
from tests.support.terminal import Terminal

_RUNS = 11
_ARRAYS = 4
_STARTS = 7  # for each array, in each of three conditions
_ARRAY_GPUS = 4
_SETTLE = 0.2

# Without its service URL the stand-in kubelet runs no process for a pod. So only ada's server has
# one, and the hub is never told to look for the others.
_CONFIG = """
import asyncio
from gpu_spawner import GPUSpawner

class Spawner(GPUSpawner):
    def get_env(self):
        env = super().get_env()
        if self.copy or self.user.name != "ada":
            del env["JUPYTERHUB_SERVICE_URL"]
        return env

    async def start(self):
        address = await super().start()
        return address if self.user.name == "ada" else await asyncio.Future()

c.JupyterHub.spawner_class = Spawner
c.GPUSpawner.gpu_choice = True
c.JupyterHub.concurrent_spawn_limit = 0
c.JupyterHub.tornado_settings.update({"slow_spawn_timeout": 0})
c.Spawner.start_timeout = 3600
"""
# The least that a Python program can do to ask the hub anything.
_ONE_REQUEST = """
import http.client, os
_, _, address, path = os.environ["JUPYTERHUB_API_URL"].split("/", 3)
hub = http.client.HTTPConnection(address)
headers = {"Authorization": "token " + os.environ["JUPYTERHUB_API_TOKEN"]}
hub.request("GET", f"/{path}/user", None, headers)
assert hub.getresponse().status == 200
"""


def main() -> None:
    with ExitStack() as stack:
        cluster = stack.enter_context(new_cluster())
        plane = cluster.plane
        stack.enter_context(Kubelet(plane.api, plane.directory / "pods"))
        for model, gpus in {"Plenty": 200, "Scarce": _ARRAY_GPUS}.items():
            labels, slots = {"nvidia.com/gpu.product": model}, {"pods": "500"}
            cluster.add_node(model.lower(), gpus=gpus, labels=labels, resources=slots)
        config = hub_config(JOBS_ON + _CONFIG, lab=False)
        process = Hub(plane.directory / "hub", plane.kubeconfig, cluster.namespace, config=config)
        hub = HubDriver(stack.enter_context(process))
        hub.start("ada", {"gpu": 0})
        asyncio.run(_measure(cluster, hub, Terminal.of(hub, "ada")))


async def _measure(cluster: Cluster, hub: HubDriver, shell: Terminal) -> None:
    async with (
        await Client.connect(cluster.kubeconfig) as client,
        aiohttp.ClientSession(raise_for_status=True) as session,
        asyncio.TaskGroup() as tasks,
    ):
        bench = _Bench(client, session, hub, shell)
        watches = [tasks.create_task(cache.run()) for cache in (bench.pods, bench.wrappers)]
        (await _to_the_pod(bench, cluster)).show()
        (await _arrays(bench)).show()
        for watch in watches:
            watch.cancel()


class _Bench:
    def __init__(
        self, client: Client, session: aiohttp.ClientSession, hub: HubDriver, shell: Terminal
    ) -> None:
        self.client, self.hub, self.shell, self._session = client, hub, shell, session
        self._changed = asyncio.Event()
        self._appeared: dict[str, float] = {}
        self.pods = Cache(client, PODS, lambda _, pod: pod and self._note(f"pod {pod.name}"))
        self.wrappers = Cache(
            client, WRAPPERS, lambda _, one: one and self._note(f"wrapper {one.meta.name}")
        )
        self.job_ids, self._students = count(1), count(1)

    def _note(self, name: str) -> None:
        self._appeared.setdefault(name, time.perf_counter())
        self._changed.set()

    async def seen(self, prefix: str) -> float:
        """Return when a watch first saw such an object."""
        async with asyncio.timeout(60):
            while not (at := [at for one, at in self._appeared.items() if one.startswith(prefix)]):
                await self._changed.wait()
                self._changed.clear()
        return at[0]

    async def timed(self, work: Callable[[], Awaitable[object]], *until: str) -> list[float]:
        """Return the milliseconds until each of these objects is seen, and until `work` ends."""
        await asyncio.sleep(_SETTLE)
        start = time.perf_counter()
        await work()
        done = time.perf_counter()
        return [(at - start) * 1000 for at in [*[await self.seen(one) for one in until], done]]

    async def program(self, *command: object) -> None:
        options = {"cwd": self.shell.home, "env": self.shell.env, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(*map(str, command), **options)
        await process.communicate()
        assert not process.returncode, command

    async def api(self, method: str, path: str, body: Json | None = None, token: str = "") -> Json:
        env = self.shell.env
        headers = {"Authorization": f"token {token or env['JUPYTERHUB_API_TOKEN']}"}
        url = env["JUPYTERHUB_API_URL"] + path
        async with self._session.request(method, url, json=body, headers=headers) as response:
            return json.loads(await response.read() or "{}")

    async def jobs(self, method: str, query: str = "", body: Json | None = None) -> Json:
        return await self.api(method, f"/gpus/users/ada/jobs{query}", body)

    async def another_users_start(self) -> float:
        user, token = f"student{next(self._students):03}", self.hub.process.token
        await self.api("POST", f"/users/{user}", token=token)
        options = {"gpu": 1, "gpu_model": "Plenty"}
        to_the_pod, _ = await self.timed(
            lambda: self.api("POST", f"/users/{user}/server", options, token), f"pod jupyter-{user}"
        )
        return to_the_pod


async def _to_the_pod(bench: _Bench, cluster: Cluster) -> Samples:
    async def job(submit: Callable[[], Awaitable[object]]) -> list[float]:
        name = f"job-ada-{next(bench.job_ids)}-"
        return await bench.timed(submit, f"wrapper {name}", f"pod {name}")

    async def bare_pod(name: str) -> float:
        limits = {"nvidia.com/gpu": 1}
        spec = {
            "containers": [{"name": "main", "image": "busybox", "resources": {"limits": limits}}],
            "nodeSelector": {"nvidia.com/gpu.product": "Plenty"},
        }
        pod = {"metadata": {"name": name, "namespace": cluster.namespace}, "spec": spec}
        times = await bench.timed(lambda: bench.client.create(PODS.resource, pod), f"pod {name}")
        return times[0]

    samples, body = Samples("From gpu run to the pod"), {"command": ["true"], "gpu_model": "Plenty"}
    for run in range(_RUNS + 1):
        _, ours, _ = await job(
            lambda: bench.program(bench.shell.gpu, "run", "--model", "Plenty", "true")
        )
        wrapper, posted, _ = await job(lambda: bench.jobs("POST", body=body))
        pod = await bare_pod(f"bare-{run:03}")
        [program] = await bench.timed(lambda: bench.program(sys.executable, "-c", _ONE_REQUEST))
        [request] = await bench.timed(lambda: bench.api("GET", "/user"))
        if run:  # the first also fills the hub's caches
            samples.add("gpu run, from its launch (ms)", ours)
            samples.add("a bare pod (ms)", pod)
            samples.add("one hub request, from a program's launch (ms)", program)
            samples.add(
                "ours as a multiple of 2 pods + that request", ours / (2 * pod + program), at_most=1
            )
            samples.add("the POST alone, to the pod (ms)", posted)
            samples.add("of which until its wrapper exists (ms)", wrapper)
            samples.add("one hub request, on an open connection (ms)", request)
            samples.add(
                "the POST as a multiple of 2 pods + that request",
                posted / (2 * pod + request),
                at_most=1,
            )
    return samples


async def _arrays(bench: _Bench) -> Samples:
    async def turn_over(first: int) -> None:
        """End a running job each second or so, at moments that have nothing to do with starts."""
        pauses = random.Random(first)
        for id_ in count(first):
            await asyncio.sleep(pauses.uniform(0.5, 1.5))
            await bench.jobs("DELETE", f"?ids={id_}")

    async def starts() -> list[float]:
        return [await bench.another_users_start() for _ in range(_STARTS)]

    samples, alone, waiting, moving = Samples("An array of 1,000"), [], [], []
    command = (bench.shell.gpu, "run", "--model", "Scarce", "--array", "1-1000", "true")
    await bench.another_users_start()
    first = next(bench.job_ids)
    for turn in range(_ARRAYS):
        # The order alternates, since each start leaves the hub with one more server.
        alone += await starts() if turn % 2 == 0 else []
        [accepted] = await bench.timed(lambda: bench.program(*command))
        samples.add("accepted, from gpu run's launch to its exit (ms)", accepted, at_most=2000)
        waiting += await starts()
        ending = asyncio.create_task(turn_over(first))
        moving += await starts()
        ending.cancel()
        await bench.jobs("DELETE", f"?ids={first}-{first + 999}")
        await asyncio.sleep(1)
        first += 1000
        alone += await starts() if turn % 2 else []
    samples.add("another user's start, with no array (ms)", *alone)
    for name, times in {"the array waits": waiting, "a job ends each second": moving}.items():
        samples.add(f"the same, while {name} (ms)", *times)
        for kind, average in {"medians": median, "means": fmean}.items():
            multiple = average(times) / average(alone)
            samples.add(f"while {name}: multiple of the {kind}", multiple, at_most=1.1)
    return samples


if __name__ == "__main__":
    main()
