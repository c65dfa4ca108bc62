"""What the serving webhook does to a GPU pod where our dispatcher does not admit it."""

import asyncio
from dataclasses import replace

import pytest

from gpu_spawner.queue import Outcome, connect
from gpu_spawner.serving.policy import capacity_in
from tests.support import kueue, webhook
from tests.support.kueue import QUEUE_LABEL
from tests.support.manifests import pod, quota, settings
from tests.support.records import workload
from tests.support.upstream_crds import KUEUE, MCAD_2023
from tests.support.waiting import eventually


@pytest.mark.parametrize("installed", [(MCAD_2023, KUEUE)], ids=["mcad-and-kueue"])
def test_a_pod_gets_its_teams_label_under_kueue_and_nothing_under_mcad(cluster, tmp_path):
    models = webhook.models_namespace(cluster)
    cluster.add_node("gpu", gpus=4)
    # The support code knows that the webhook is in place by a refusal that only our gate gives.
    cluster.create(settings(backend="builtin", namespaces=f"{models}: {{teams: [vision]}}"))
    with webhook.installed(cluster, tmp_path) as (_, tenant, _):

        def stored(manifest):
            return tenant.try_apply(manifest, "--dry-run=server").stdout

        cluster.patch("ConfigMap", "gpu-spawner", {"data": {"backend": "auto"}})
        eventually(
            lambda: (
                "nvidia.com/gpu" in (found := stored(pod("a", 1))) and "gpu-spawner/" not in found
            )
        )
        assert QUEUE_LABEL not in stored(pod("a", 1))

        local = kueue.local_queue("vision", "any")
        local["metadata"]["namespace"] = models
        cluster.create(local)
        eventually(lambda: QUEUE_LABEL in stored(pod("a", 1)))
        assert QUEUE_LABEL not in stored(pod("cpu"))

        chooser = pod("chooser", 1)
        chooser["metadata"]["labels"] = {QUEUE_LABEL: "speech"}
        found, _ = tenant.apply(chooser)
        assert found["metadata"]["labels"] == {QUEUE_LABEL: "vision"}
        assert "schedulingGates" not in found["spec"]

        def relabel(labels, *args):
            return tenant.patch("pod", "chooser", {"metadata": {"labels": labels}}, *args).stderr

        for edit in ([{QUEUE_LABEL: "speech"}], [{QUEUE_LABEL: None}, "--subresource=status"]):
            assert "follows from the namespace's team" in relabel(*edit)
        assert relabel({"colour": "blue"}) == ""


def test_a_model_is_judged_by_kueues_quota_and_not_by_ours(cluster):
    cluster.add_node("gpu", gpus=8)
    cluster.create_all(*quota(1, {"default": 1}), *kueue.queues(cluster, "default", 2))

    async def outcomes():
        async with connect(cluster.kubeconfig) as queue:
            check = await capacity_in(queue, cluster.namespace)
        asked = (workload(gpus=gpus) for gpus in (2, 3))
        return [check.judge(replace(one, namespace=cluster.namespace)).outcome for one in asked]

    assert asyncio.run(outcomes()) == [Outcome.STARTS_NOW, Outcome.OVER_QUOTA]
