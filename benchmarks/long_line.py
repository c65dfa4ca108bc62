"""A long line on a real control plane: handover, writes, the GPU page, and event-loop stalls."""

import asyncio
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from statistics import median

import psutil
import requests

from benchmarks import stalls
from benchmarks.large_cluster import for_each
from benchmarks.plane import new_cluster
from benchmarks.samples import Samples
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.kube.cache import Cache
from gpu_spawner.kube.client import Client
from tests.support.cluster import Cluster, requests_served
from tests.support.dispatcher import SHARED
from tests.support.manifests import pod, subtree, wrapper
from tests.support.waiting import soon

_NODES = 500
_HANDOVERS = 11
_USERS = 80
_ROUNDS = 3
_REFRESH = 5
_SETTLED = 7  # longer than the dispatcher ever rests between full passes
_HUB_CONFIG = """
import asyncio, pathlib, runpy
recorder = runpy.run_path({stalls!r})
recorder["record"](asyncio.get_running_loop(), pathlib.Path("stalls"))
gpu_spawner.hub.configure(c, dispatcher=False)
c.JupyterHub.pid_file = "pid"
"""


class _Line:
    """One-GPU wrappers on one-GPU nodes. Pods have no grace period, so no kubelet is needed."""

    def __init__(self, cluster: Cluster, client: Client) -> None:
        self.cluster, self._client = cluster, client
        self._created = asyncio.Event()
        self._serial, self._node_serial = count(), count()
        self.pods = Cache(client, PODS, lambda old, new: new and not old and self._created.set())
        self.wrappers = Cache(client, WRAPPERS, lambda *_: None)

    async def grow(self, more_nodes: int, more_wrappers: int) -> None:
        await for_each(more_nodes, self._add_node)
        await for_each(more_wrappers, self._submit)
        await self.settled()

    async def _add_node(self, _: int) -> None:
        manifest = nodes.manifest(name := f"node-{next(self._node_serial)}", gpus=1)
        await self._client.create(NODES.resource, manifest)
        await self._client.patch(NODES.resource, "", name, {"spec": {"taints": None}})

    async def _submit(self, _: int) -> None:
        name = f"work-{next(self._serial)}"
        limit = {"dispatchDuration": {"limit": 28800}}
        manifest = wrapper(
            name, pod(name, 1, terminationGracePeriodSeconds=0), schedulingSpec=limit
        )
        manifest["metadata"]["namespace"] = self.cluster.namespace
        await self._client.create(WRAPPERS.resource, manifest)

    async def settled(self) -> None:
        """Until everyone has a status, and nothing has changed for a while."""
        seen = None
        while seen != (seen := (self.pods.changes, self.wrappers.changes)):  # noqa: ASYNC110
            await asyncio.sleep(_SETTLED)
        await soon(lambda: all(one.status.state for one in self.wrappers.records.values()), 300)

    async def hand_over(self) -> float:
        """The ms from deleting a holder until the next pod exists. Another then joins the line."""
        holder = next(iter(self.pods.records.values()))
        self._created.clear()
        began = time.perf_counter()
        await self._client.delete(WRAPPERS.resource, holder.namespace, holder.name)
        await self._created.wait()
        elapsed = time.perf_counter() - began
        await self._submit(0)
        return elapsed * 1000

    async def handovers(self) -> list[float]:
        times = []
        for _ in range(_HANDOVERS):
            times.append(await self.hand_over())
            await asyncio.sleep(1)
        return times

    async def writes_when_quota_changes(self, gpus: int) -> float:
        before = self._writes()
        spec = subtree("root", {"default": gpus})["spec"]
        self.cluster.patch("QuotaSubtree", "root", {"spec": spec})
        await self.settled()
        return self._writes() - before

    async def writes_when_a_holder_leaves(self) -> float:
        before = self._writes()
        await self.hand_over()
        await self.settled()
        return self._writes() - before

    def _writes(self) -> float:
        """Of statuses and of the published line."""
        kinds = ("appwrappers", "configmaps")
        return requests_served(
            self.cluster, lambda r: r["verb"] == "PUT" and r["resource"] in kinds
        )


async def _measure(cluster: Cluster, dispatcher_stalls: Path) -> None:
    async with await Client.connect(cluster.kubeconfig) as client:
        line = _Line(cluster, client)
        watches = [asyncio.create_task(cache.run()) for cache in (line.pods, line.wrappers)]
        samples = Samples("A long line")
        await line.grow(1, 2)
        floor = await line.handovers()
        await line.grow(_NODES - 1, _NODES + 998)
        began, ours = time.time(), await line.handovers()
        samples.add("handover on one node (ms)", *floor)
        samples.add("on 500 nodes, with 1,000 waiting (ms)", *ours)
        samples.add("as a multiple, of the medians", median(ours) / median(floor), at_most=3)
        samples.add(
            "the dispatcher's longest stall (ms)",
            stalls.longest(dispatcher_stalls, began),
            at_most=50,
        )

        cluster.create(subtree("root", {"default": _NODES}))
        for waiting, more in (("1,000", 0), ("1,500", 500)):
            await line.grow(0, more)
            for lowered in (_NODES - 1, _NODES):
                writes = await line.writes_when_quota_changes(lowered)
                samples.add(f"writes when a quota changes, {waiting} waiting", writes)
            writes = await line.writes_when_a_holder_leaves()
            samples.add(f"writes when a holder leaves, {waiting} waiting", writes)
        samples.show()
        (await _gpu_page(line)).show()
        for watch in watches:
            watch.cancel()


async def _gpu_page(line: _Line) -> Samples:
    samples, cluster = Samples(f"{_USERS} users on the GPU page, with 1,500 waiting"), line.cluster
    directory = cluster.plane.directory / "hub"
    config = _HUB_CONFIG.format(stalls=stalls.__file__)
    with Hub(directory, cluster.kubeconfig, cluster.namespace, config=config) as hub:
        (floor, _), (ours, began) = await _views(hub, line, "home"), await _views(hub, line, "gpus")
    samples.add("CPU for a view of the hub's own home page (ms)", *floor)
    samples.add("CPU for a view of the GPU page (ms)", *ours)
    samples.add("as a multiple, of the medians", median(ours) / median(floor))
    samples.add("the longest stall (ms)", stalls.longest(directory / "stalls", began), at_most=50)
    return samples


async def _views(hub: Hub, line: _Line, path: str) -> tuple[list[float], float]:
    """Each user refreshes as the page does, and one holder leaves in each round."""
    with ExitStack() as stack:
        sessions = [stack.enter_context(_logged_in(hub, f"user{n}")) for n in range(_USERS)]
        process = psutil.Process(int((hub.directory / "pid").read_text()))
        costs, began = [], time.time()
        for _ in range(_ROUNDS):
            await line.hand_over()
            used = sum(process.cpu_times()[:2])
            for session in sessions:
                page = await asyncio.to_thread(session.get, f"{hub.url}/hub/{path}")
                assert page.ok
                assert path != "gpus" or f"of {_NODES} free" in page.text
                await asyncio.sleep(max(0, _REFRESH / _USERS - page.elapsed.total_seconds()))
            costs.append((sum(process.cpu_times()[:2]) - used) * 1000 / _USERS)
    return costs, began


@contextmanager
def _logged_in(hub: Hub, user: str) -> Iterator[requests.Session]:
    with requests.Session() as session:
        session.trust_env = False
        url = f"{hub.url}/hub/login?next=/hub/gpus"
        [token] = re.findall(r'name="_xsrf"\s+value="([^"]+)"', session.get(url).text)
        session.post(url, {"_xsrf": token, "username": user, "password": hub.password})
        yield session


def main() -> None:
    with new_cluster() as cluster:
        log = cluster.plane.directory / "dispatcher-stalls"
        command = [sys.executable, "-m", "benchmarks.stalls", log, "dispatcher"]
        env = os.environ | SHARED | {"KUBECONFIG": str(cluster.kubeconfig)}
        with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as dispatcher:
            try:
                asyncio.run(_measure(cluster, log))
            finally:
                dispatcher.kill()


if __name__ == "__main__":
    main()
