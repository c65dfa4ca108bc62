"""The dispatcher gives a pod a claim in place of its limit, on a node that has a DRA driver."""

from gpu_spawner.core.model.workload import GpuClaim
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, DRIVER, slice_manifest
from gpu_spawner.formats.k8s.dra_claims import GpuSource
from tests.support.claims import choice, template
from tests.support.dispatcher import reaches, status
from tests.support.manifests import GPU, GPU_TAINT, job, wrapper
from tests.support.relay import ACCEPTED, BREAK, is_write
from tests.support.waiting import eventually


def devices_given(cluster):
    allocations = (one["status"]["allocation"] for one in cluster.list("ResourceClaim"))
    return [len(one["devices"]["results"]) for one in allocations]


def test_the_choice_outlives_the_dispatcher_that_made_it(cluster, start_dispatcher, relay):
    cluster.add_node("dra", taints=[GPU_TAINT])
    cluster.create_all(DEVICE_CLASS, slice_manifest("dra", 4))
    process = start_dispatcher(kubeconfig=relay.kubeconfig).process

    def kill(request):
        if not (is_write(request) and request[ACCEPTED] and "appwrappers" in request.path):
            return None
        process.kill()
        return BREAK

    relay.after = kill
    cluster.create(wrapper("train", job("train", 1, parallelism=2)))
    eventually(lambda: process.poll() is not None)
    assert status(cluster, "train")["terms"]["podSets"][0]["claim"]["count"] == 1
    assert cluster.list("ResourceClaimTemplate") == cluster.list("Job") == []

    cluster.add_node("plugin", gpus=2)
    cluster.delete("Lease", "gpu-spawner")
    start_dispatcher()
    assert reaches(cluster, "train", running=2)["charged"][GPU] == 2
    assert {one["spec"]["nodeName"] for one in cluster.list("Pod")} == {"dra"}
    assert devices_given(cluster) == [1, 1]

    # Somebody has taken the name of the next template, for one that asks for more.
    name = GpuSource(GpuClaim(DRIVER, 2)).template["metadata"]["name"]
    cluster.create(template(name, choice(4)))
    cluster.create(wrapper("next", gpus=2, annotations={"gpu-spawner/gpu-model": "NVIDIA-L4"}))
    found = reaches(cluster, "next", state="Pending", numberOfRequeueings=1)
    assert f"{name} asks for other devices" in found["message"]
    assert not cluster.get("Pod", "next")
