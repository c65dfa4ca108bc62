"""Working meanwhile, switching and giving back, for a named server whose GPUs come from DRA."""

from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from tests.support.dispatcher import reaches
from tests.support.hub import Tab, actions
from tests.support.manifests import GPU_TAINT, settings
from tests.support.waiting import eventually

L4 = {"gpu": 1, "gpu_model": "NVIDIA-L4"}


def test_the_claim_comes_and_goes_with_the_gpu(cluster, start_hub):
    cluster.add_node("cpu")
    cluster.add_node("dra", taints=[GPU_TAINT])
    cluster.create_all(DEVICE_CLASS, slice_manifest("dra", 1), settings(timeLimit="1h"))
    hub = start_hub()

    def placed(name):
        spec = cluster.get("Pod", name)["spec"]
        return spec["nodeName"], len(spec.get("resourceClaims", ()))

    hub.start("bo", L4)
    holder = Tab(hub, "bo")
    assert holder.status()["gpus"] == {"count": 1, "model": "NVIDIA L4"}
    hub.start("ada", None)
    hub.start("ada", {"gpu": 1, "gpu_meanwhile": True}, "run-1")
    default, named = Tab(hub, "ada"), Tab(hub, "ada", "run-1")
    assert placed("jupyter-ada--run-1") == ("cpu", 0)
    assert (actions(named.status()), actions(default.status())) == (["leave"], [])

    assert holder.post("give-back").ok
    assert holder.reaches("running")["gpus"] is None
    assert placed("jupyter-bo") == ("cpu", 0)

    eventually(lambda: "switch" in actions(named.status()))
    assert default.post("switch").status_code == 409
    assert named.post("switch").json()["next"].startswith("/hub/spawn-pending/ada/run-1")
    assert actions(named.reaches("running")) == ["extend", "give-back"]
    assert placed("jupyter-ada--run-1") == ("dra", 1)
    reaches(cluster, "jupyter-ada--run-1", running=1)
    assert default.status()["state"] == "running"
