"""Notebooks, batch work and model servers on DRA nodes, beside a device plugin's, in one quota."""

import pytest

from gpu_spawner.demo.api import ApiError
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from tests.deploy.helm import STOCK_RULES
from tests.support.claims import choice, claiming, template
from tests.support.dispatcher import reaches
from tests.support.manifests import GPU, GPU_TAINT, model, pod, quota, settings, wrapper
from tests.support.serving import EXAMPLES, load
from tests.support.waiting import eventually
from tests.support.webhook import installed, models_namespace, why_waiting


def with_claim(name, source):
    made = pod(name)
    return made | {"spec": claiming(made["spec"], source)}


def test_a_notebook_and_a_job_claim_gpus(cluster, start_either_hub):
    cluster.add_node("plugin", gpus=1, labels=model("Tesla-T4"))
    cluster.add_node("dra", taints=[GPU_TAINT])
    cluster.create_all(
        DEVICE_CLASS, slice_manifest("dra", 4), *quota(3, {"default": 3}), settings(timeLimit="1h")
    )
    hub = start_either_hub()

    hub.start("ada", {"gpu": 2, "gpu_model": "NVIDIA-L4"})
    hub.wait_until_ready("ada")
    assert cluster.get("Pod", "jupyter-ada")["spec"]["nodeName"] == "dra"
    [claim] = cluster.list("ResourceClaim")
    assert len(claim["status"]["allocation"]["devices"]["results"]) == 2
    found = reaches(cluster, "jupyter-ada", state="Running")
    assert (found["charged"][GPU], found["terms"]["timeLimit"]) == (2, 3600)

    cluster.create(wrapper("batch", with_claim("batch", "late")))
    assert "late does not exist" in reaches(cluster, "batch", reason="unknown")["message"]
    cluster.create(template("late", choice(2)))
    reaches(cluster, "batch", reason="waits-for-quota")
    hub.stop("ada")
    reaches(cluster, "batch", running=1)

    cluster.delete("ResourceClaimTemplate", "late")
    cluster.create(wrapper("own", template("own", choice(2)), with_claim("own", "own")))
    reaches(cluster, "own", reason="waits-for-quota")
    cluster.delete("AppWrapper", "batch")
    eventually(lambda: cluster.get("Pod", "own"))
    assert reaches(cluster, "own", running=1)["charged"][GPU] == 2


def test_one_request_starts_on_whichever_source_is_free_first(cluster, start_either_hub):
    cluster.add_node("plugin", gpus=1, labels=model("Tesla-T4"))
    cluster.add_node("dra", taints=[GPU_TAINT])
    cluster.create_all(DEVICE_CLASS, slice_manifest("dra", 1))
    hub = start_either_hub("c.KubeSpawner.scheduler_name = 'jupyterhub-user-scheduler'")
    for name, gpu in (("t4", "Tesla-T4"), ("l4", "NVIDIA-L4")):
        cluster.create(wrapper(name, annotations={"gpu-spawner/gpu-model": gpu}))
        assert reaches(cluster, name, running=1)["gpumodel"] == gpu

    hub.start("ada", {"gpu": 1, "gpu_model": ["Tesla-T4", "NVIDIA-L4"]})
    eventually(lambda: cluster.get("AppWrapper", "jupyter-ada"))
    reaches(cluster, "jupyter-ada", reason="waits-for-capacity")
    cluster.delete("AppWrapper", "l4")
    hub.wait_until_ready("ada")

    spec = cluster.get("Pod", "jupyter-ada")["spec"]
    assert (spec["nodeName"], spec["schedulerName"]) == ("dra", "default-scheduler")
    assert GPU not in spec["containers"][0]["resources"].get("limits", {})
    assert reaches(cluster, "jupyter-ada", running=1)["charged"][GPU] == 1


def test_a_claim_that_the_hub_may_not_read_is_no_way_round_the_queue(cluster, start_either_hub):
    claims = claiming(pod("any")["spec"], "gpu")["resourceClaims"]
    hub = start_either_hub(
        f"c.KubeSpawner.extra_pod_config = {{'resourceClaims': {claims}}}",
        kubeconfig=cluster.kubeconfig_for(STOCK_RULES),
    )

    assert "may not use the GPU queue" in hub.refusal("ada")
    assert cluster.list("Pod") == []


def test_a_model_server_is_capped_and_queued(cluster, start_dispatcher, tmp_path):
    space = models_namespace(cluster)
    cluster.add_node("dra", taints=[GPU_TAINT])
    cluster.create_all(
        DEVICE_CLASS,
        slice_manifest("dra", 4),
        *load(EXAMPLES / "runtimes.yaml"),
        *quota(2, {"default": 2}),
    )

    def create(manifest):
        labels = {"serving.kserve.io/inferenceservice": "classifier"}
        manifest["metadata"] |= {"namespace": space, "labels": labels}
        return cluster.create(manifest)

    with installed(cluster, tmp_path) as (_, tenant, dispatcher):
        for count in (2, 4):
            create(template(f"claim-{count}", choice(count)))
        start_dispatcher(kubeconfig=dispatcher)
        tenant.apply(*load(EXAMPLES / "inference-service.yaml"))

        assert create(pod("limits", gpus=1))["spec"]["resourceClaims"]
        eventually(lambda: cluster.get("Pod", "limits", space)["status"]["phase"] == "Running")
        with pytest.raises(ApiError, match="4 GPUs"):
            create(with_claim("large", "claim-4"))
        with pytest.raises(ApiError, match="absent does not exist"):
            create(with_claim("early", "absent"))

        create(with_claim("claims", "claim-2"))
        eventually(lambda: "Waiting for quota" in why_waiting(cluster.get("Pod", "claims", space)))
        cluster.delete("Pod", "limits", space)
        eventually(lambda: cluster.get("Pod", "claims", space)["status"]["phase"] == "Running")
