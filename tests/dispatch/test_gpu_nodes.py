"""Wrapped GPU work on nodes that are tainted, between drivers or strict, with a real scheduler."""

from tests.support.dispatcher import reaches
from tests.support.manifests import GPU, GPU_TAINT, RUNTIME_CLASS, job, pod, settings, wrapper


def test_gpu_work_through_a_nodes_troubles(cluster, start_dispatcher, subtests):
    cluster.add_node("gpu", gpus=4, taints=[GPU_TAINT])
    cluster.report_gpus("gpu", 0)
    cluster.create_all(RUNTIME_CLASS, settings(runtimeClassName="nvidia"))
    start_dispatcher().says("Dispatching")

    with subtests.test("it waits out a driver upgrade, then runs with what its node needs"):
        cluster.create(wrapper("train", job("train", 2)))
        waiting = reaches(cluster, "train", reason="waits-for-capacity")
        assert "missing devices" in waiting["message"]
        cluster.report_gpus("gpu", 4)
        reaches(cluster, "train", running=1)
        assert [one["spec"]["runtimeClassName"] for one in cluster.list("Pod")] == ["nvidia"]

    with subtests.test("the kubelet's reason for rejecting a pod is passed on"):
        gate = [{"name": "example.com/hold"}]
        cluster.create(wrapper("late", pod("late", 2, schedulingGates=gate)))
        reaches(cluster, "late", pending=1)
        to_mps = {"labels": {f"{GPU}.sharing-strategy": "mps"}}
        cluster.patch("Node", "gpu", {"metadata": to_mps})
        cluster.patch("Pod", "late", {"spec": {"schedulingGates": None}})
        ended = reaches(cluster, "late", state="Failed", reason="item-failed")
        assert "node gpu said: UnexpectedAdmissionError" in ended["message"]
        assert "maximum request size for shared resources is 1" in ended["message"]
        assert ended["notice"].startswith("Its machine could not give it a GPU.")
