"""What every back end must do. docs/back-ends.md says how to run it on a real controller.

It counts CPU, so that such a cluster needs no GPUs.
"""

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from gpu_spawner.queue import Outcome, QueueError, Request, State, connect, controls
from tests.support import kueue, mcad
from tests.support.cluster import RealCluster
from tests.support.manifests import GPU
from tests.support.upstream_crds import APPWRAPPER, KUEUE, MCAD_1_40, MCAD_2023, OURS
from tests.support.waiting import soon, until

REAL = os.environ.get("GPU_SPAWNER_TEST_KUBECONFIG")
TEAM, QUOTA = "vision", "200m"
RELEASES = {"mcad-2023": mcad.OF_2023, "mcad-1.40": mcad.V1_40}
# Each back end's CRDs, and the kind that stands for a request.
BACK_ENDS = {
    "builtin": ((OURS, KUEUE, APPWRAPPER), "AppWrapper.mcad.ibm.com"),
    "kueue-wrapped": ((OURS, KUEUE, APPWRAPPER), kueue.WRAPPER),
    "kueue-pods": ((OURS, KUEUE), "Pod"),
    "mcad-2023": ((MCAD_2023, KUEUE), mcad.OF_2023.wrapper),
    "mcad-1.40": ((MCAD_1_40, KUEUE), mcad.V1_40.wrapper),
}


@pytest.fixture(params=BACK_ENDS)
def back_end(request):
    return request.param


@pytest.fixture
def installed(back_end):
    return BACK_ENDS[back_end][0]


@pytest.fixture
def site(back_end, request):
    """A cluster where one team has 200m of CPU, and something admits its work."""
    with ExitStack() as stack:
        if REAL:
            cluster = stack.enter_context(RealCluster(Path(REAL)))
        else:
            cluster = request.getfixturevalue("cluster")
            cluster.add_node("node")
        cluster.create_all(*quota_objects(cluster, back_end))
        if back_end == "builtin" and not REAL:
            request.getfixturevalue("start_dispatcher")()
        elif not REAL:
            stack.enter_context(player(cluster, back_end, request.getfixturevalue("states")))
        yield cluster


def quota_objects(cluster, back_end):
    if back_end.startswith("kueue"):
        return kueue.queues(cluster, TEAM, QUOTA, "cpu")
    if back_end == "builtin":
        return mcad.tree(TEAM, {"cpu": QUOTA})
    tree = mcad.tree(TEAM, {"cpu": QUOTA}, RELEASES[back_end].subtrees)
    # MCAD reads its trees only from there.
    return [one | {"metadata": one["metadata"] | {"namespace": "kube-system"}} for one in tree]


def player(cluster, back_end, states):
    if back_end in RELEASES:
        return mcad.McadPlayer(cluster, RELEASES[back_end], QUOTA, "cpu")
    return kueue.KueuePlayer(cluster, states, BACK_ENDS[back_end][1], QUOTA, "cpu", ignores=[GPU])


def work(cluster, name, cpu):
    resources = {"limits": {"cpu": cpu}}
    container = {"name": "main", "image": "registry.k8s.io/pause:3.10", "resources": resources}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}
    pod["spec"] = {"containers": [container]}
    return Request(name=name, namespace=cluster.namespace, objects=[pod], team=TEAM)


@pytest.mark.parametrize("back_end", ["kueue-wrapped", "kueue-pods", "mcad-1.40"])
async def test_another_back_end_is_given_gpu_pods_that_are_not_to_be_evicted(cluster, back_end):
    cluster.create_all(*quota_objects(cluster, back_end))
    request = work(cluster, "gpu", "100m")
    request.objects[0]["spec"]["containers"][0]["resources"]["limits"][GPU] = "1"
    async with connect(cluster.kubeconfig) as queue:
        await queue.submit(request)
    submitted = json.dumps(cluster.get(BACK_ENDS[back_end][1], "gpu"))
    assert '"karpenter.sh/do-not-disrupt": "true"' in submitted
    assert "annotations" not in request.objects[0]["metadata"]


@pytest.mark.parametrize("back_end", ["kueue-wrapped", "mcad-1.40"])
async def test_another_back_end_is_given_no_spare_work(cluster, back_end):
    cluster.create_all(*quota_objects(cluster, back_end))
    request = replace(work(cluster, "job", "100m"), spare=True)
    async with connect(cluster.kubeconfig) as queue:
        for call in (queue.preview, queue.submit):
            with pytest.raises(QueueError, match="runs no spare work"):
                await call(request)
    assert cluster.list(BACK_ENDS[back_end][1]) == []


async def test_preview_submit_follow_cancel_and_usage(site, back_end):
    namespace, kind = site.namespace, BACK_ENDS[back_end][1]
    first, second = work(site, "first", "200m"), work(site, "second", "100m")

    def submitted():
        return {one["metadata"]["name"]: one["metadata"]["uid"] for one in site.list(kind)}

    async with connect(site.kubeconfig) as queue:

        async def previews(request, outcome):
            return (await queue.preview(request)).outcome is outcome

        async def uses(millicores):
            ours = [one for one in await queue.usage(namespace) if one.node in (TEAM, namespace)]
            return [(one.resource, one.used, one.quota) for one in ours] == [
                ("cpu", millicores, 200)
            ]

        assert back_end.startswith((await queue.selection.choose(namespace)).name)
        assert await previews(first, Outcome.STARTS_NOW)
        assert await previews(work(site, "large", "300m"), Outcome.OVER_QUOTA)
        assert await previews(replace(first, team="nobody"), Outcome.INVALID)
        assert await uses(0)
        assert submitted() == {}

        await queue.submit(first)
        running = queue.follow("first", namespace)
        await until(running, State.RUNNING)
        await soon(lambda: uses(200))
        assert await previews(second, Outcome.WAITS_FOR_QUOTA)

        await queue.submit(second)
        waiting = queue.follow("second", namespace)
        progress = await until(waiting, State.WAITING, reason="waits-for-quota", position=1)
        assert "is using 0.2 of its 0.2 CPUs" in progress.notice

        if back_end != "builtin":
            submission = queue.find("second", namespace)
            assert controls.offered(submission) == []
            with pytest.raises(QueueError, match="only the built-in dispatcher can promote"):
                await controls.apply(submission, controls.Control.PROMOTE, "an admin")

        before = submitted()
        await queue.submit(first)
        await queue.submit(second)
        assert submitted() == before
        assert before.keys() == {"first", "second"}
        with pytest.raises(QueueError, match="already started with other objects"):
            await queue.submit(work(site, "first", "100m"))

        await queue.submit(work(site, "second", "150m"))
        await queue.cancel("first", namespace)
        await until(running, State.CANCELLED)
        # The garbage collector takes up to 30 s to notice a kind that has just been installed.
        site.delete("Pod", "first")
        await until(queue.follow("second", namespace), State.RUNNING)
        await soon(lambda: uses(150))

        for _ in range(2):
            await queue.cancel("second", namespace)
        await until(queue.follow("second", namespace), State.CANCELLED)
        await soon(lambda: submitted() == {})
