"""Where MCAD differs from our dispatcher."""

import json

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.queue import Request, State, connect, worker
from tests.support import mcad
from tests.support.manifests import GPU, job, pod, settings, wrapper
from tests.support.upstream_crds import KUEUE, MCAD_1_40, MCAD_2023
from tests.support.waiting import until

under_2023 = pytest.mark.parametrize("installed", [(MCAD_2023, KUEUE)], ids=["mcad-2023"])


@under_2023
async def test_reasons_are_ours_and_an_eviction_ends_what_may_not_requeue(cluster):
    namespace = cluster.namespace
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*mcad.tree("default", {GPU: 4}))

    def request(manifest, **fields):
        name = manifest["metadata"]["name"]
        return Request(name=name, namespace=namespace, objects=[manifest], **fields)

    async with connect(cluster.kubeconfig) as queue:
        with mcad.McadPlayer(cluster, mcad.OF_2023, 1, GPU) as player:
            await queue.submit(request(pod("once", 1), requeue=False))
            await until(queue.follow("once", namespace), State.RUNNING)
            await queue.submit(request(job("batch", 1)))
            await until(
                queue.follow("batch", namespace), State.WAITING, reason="waits-for-capacity"
            )
            player.preempt("once")
            await until(queue.follow("once", namespace), State.FAILED, reason="evicted")

    [item] = cluster.get("AppWrapper", "batch")["spec"]["resources"]["GenericItems"]
    assert item["completionstatus"] == "Complete,Failed"
    labels = item["generictemplate"]["spec"]["template"]["metadata"]["labels"]
    assert labels == {"appwrapper.mcad.ibm.com": "batch"}


@under_2023
async def test_a_request_is_not_refused_for_what_its_namesake_asked(cluster, monkeypatch):
    monkeypatch.setattr(worker, "_LARGE", 0)
    cluster.add_node("gpu", gpus=1)
    namespace = cluster.namespace
    async with connect(cluster.kubeconfig) as queue:
        for gpus, reason in ((4, "never-fits"), (1, "")):
            await queue.submit(Request(name="a", namespace=namespace, objects=[pod("a", gpus)]))
            await until(queue.follow("a", namespace), State.WAITING, reason=reason)
            await queue.cancel("a", namespace)


@under_2023
def test_our_dispatcher_admits_nothing_under_a_foreign_crd(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    theirs = cluster.create(wrapper("theirs"))

    start_dispatcher().says("admission is left to its own controller")

    assert cluster.get("AppWrapper", "theirs") == theirs
    assert cluster.list("Pod") == []


# The CRD of 2023 has the API server drop every amount but those of CPU, memory and NVIDIA's GPUs.
@pytest.mark.parametrize("installed", [(MCAD_1_40, KUEUE)], ids=["mcad-1.40"])
def test_doctor_names_the_settings_that_are_ignored(cluster):
    cluster.create(settings(modelOrder="[T4]", fairShareHalfLife="7d", backend="mcad"))
    cluster.create_all(*mcad.tree("default", {GPU: 4, "gpu-model/T4": 1}, mcad.V1_40.subtrees))

    env = {"KUBECONFIG": str(cluster.kubeconfig)}
    rows = json.loads(CliRunner().invoke(main, ["doctor", "-o", "json"], env=env).stdout)

    order, fair, quota = [row["message"] for row in rows if " is ignored under " in row["message"]]
    assert order.startswith("The setting `modelOrder` is ignored under MCAD")
    assert fair.startswith("The setting `fairShareHalfLife` is ignored under MCAD")
    assert quota.startswith("The quota on gpu-model/T4 is ignored under MCAD")
