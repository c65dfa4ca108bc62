import asyncio
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gpu_spawner.core.messages.places import Place
from gpu_spawner.formats.dispatcher_state import LINES, line_manifest
from gpu_spawner.formats.k8s.lease import DispatcherScope, Lease
from gpu_spawner.queue import Outcome, QueueError, Request, State, connect, worker
from gpu_spawner.queue.overview import overview
from tests.support.dispatcher import finish, reaches
from tests.support.manifests import GPU, pod, quota
from tests.support.waiting import soon, until


def request(cluster, name, gpus=1, **fields):
    return Request(name=name, namespace=cluster.namespace, objects=[pod(name, gpus)], **fields)


async def test_preview_submit_follow_cancel_and_usage(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=4)
    cluster.create_all(*quota(2, {"a": 1, "b": 1}))
    # It borrows, so only its priority puts it first.
    first = request(cluster, "first", 2, team="a", priority=1)
    second = request(cluster, "second", team="b")

    async with connect(cluster.kubeconfig) as queue:
        assert (await queue.preview(first)).outcome is Outcome.STARTS_NOW
        assert (await queue.preview(replace(first, team="c"))).outcome is Outcome.INVALID
        assert cluster.list("AppWrapper") == []

        for one in (first, first, second):
            await queue.submit(one)
        updates = queue.follow("second", cluster.namespace)
        await until(updates, State.WAITING, reason="no-dispatcher")
        start_dispatcher()
        await until(updates, State.WAITING, reason="waits-for-quota", position=1)

        await until(queue.follow("first", cluster.namespace), State.RUNNING)
        await queue.submit(first)
        with pytest.raises(QueueError, match="already started with other objects"):
            await queue.submit(request(cluster, "first", 1))
        usage = {(u.node, u.resource): (u.used, u.borrowed) for u in await queue.usage()}
        assert usage == {("root", GPU): (2, 0), ("a", GPU): (2, 1), ("b", GPU): (0, 0)}

        await queue.cancel("first", cluster.namespace)
        await until(updates, State.RUNNING)
        await queue.cancel("second", cluster.namespace)
        await until(updates, State.CANCELLED)


async def test_on_a_large_cluster_a_change_does_not_have_every_follower_walk_the_line(
    cluster, monkeypatch
):
    cluster.create(pod("other"))
    async with connect(cluster.kubeconfig) as queue:
        backend = await queue.selection.choose(cluster.namespace)

        async def waiting():
            return len((await backend.places(cluster.namespace)).by_key)

        monkeypatch.setattr(worker, "_SHARED_WHEN_LARGE", 3600)
        await queue.submit(request(cluster, "a"))
        assert await waiting() == 1

        monkeypatch.setattr(worker, "_LARGE", 1)
        await queue.submit(request(cluster, "b"))
        assert await waiting() == 1

        queue.worker.drop_stale_results()
        assert await waiting() == 2


async def test_a_line_is_believed_only_if_the_leader_wrote_it(cluster):
    cluster.add_node("gpu", gpus=1)
    namespace = cluster.namespace
    cluster.create(Lease(namespace, "leader", time.time(), 3600, DispatcherScope()).manifest())
    async with connect(cluster.kubeconfig) as queue:
        await queue.submit(request(cluster, "work"))
        place = Place(queue.find("work", namespace).meta.uid, "waits-for-quota", "", "", 7)
        line = line_manifest(namespace, "the leader before", {f"{namespace}/work": place})
        cluster.create({"apiVersion": "v1", "kind": "ConfigMap"} | line)
        await soon(lambda: queue.cluster.records(LINES))
        assert (await overview(queue, namespace)).line[0].position != 7

        cluster.patch("ConfigMap", LINES.name, {"data": {"holder": "leader"}})

        await until(queue.follow("work", namespace), State.WAITING, position=7)


async def test_attended_work_keeps_its_place_while_nobody_follows(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    start_dispatcher()
    async with connect(cluster.kubeconfig) as queue:
        await queue.submit(request(cluster, "away", attended=True))
        await queue.submit(request(cluster, "passes"))
        await queue.submit(request(cluster, "behind"))
        await until(queue.follow("passes", cluster.namespace), State.RUNNING)
        assert cluster.get("Pod", "away") is None

        updates = queue.follow("away", cluster.namespace)
        await until(updates, State.WAITING, reason="waits-for-capacity", position=1)
        await queue.cancel("passes", cluster.namespace)
        await until(updates, State.RUNNING)


async def test_the_documented_example_runs(cluster, start_dispatcher):
    page = Path(__file__).parents[2] / "docs/queue-client.md"
    example = re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1]
    cluster.add_node("gpu", gpus=1)
    start_dispatcher().says("Dispatching")
    script = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", example.replace('"default"', repr(cluster.namespace))),
        env={"KUBECONFIG": cluster.kubeconfig},
        stdout=asyncio.subprocess.PIPE,
    )

    finish(cluster, "train")

    reaches(cluster, "train", state="Completed")
    output, _ = await script.communicate()
    assert output.decode().splitlines()[-1].startswith("completed")
