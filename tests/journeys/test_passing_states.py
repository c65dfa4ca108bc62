"""Those who wait keep their places while the cluster is briefly in no state to run them."""

import pytest

from tests.journeys.test_waiting import NO_WAIT_FOR_AN_ANSWER, token_of, told, works
from tests.support.manifests import model, quota, settings, wrapper
from tests.support.waiting import eventually

T4 = {"gpu": 1, "gpu_model": "T4"}
KEPT = "you keep your place for up to 15 minutes"
PRODUCT = "nvidia.com/gpu.product"


def taint(cluster, *taints):
    cluster.patch("Node", "gpu", {"spec": {"taints": list(taints)}})


@pytest.mark.soak
def test_a_refusal_must_last_before_it_ends_a_wait(cluster, start_hub, start_dispatcher, subtests):
    def register():
        cluster.add_node("gpu", gpus=1, labels=model("T4"))

    def stand_in_line():
        told(hub, "ada", "1st in line")
        told(hub, "bo", "2nd in line")

    def both_are_told():
        assert all(told(hub, user, KEPT) for user in ("ada", "bo"))

    register()
    cluster.create(wrapper("holder"))
    start_dispatcher()
    eventually(lambda: cluster.get("Pod", "holder"))
    hub = start_hub(NO_WAIT_FOR_AN_ANSWER + "c.JupyterHub.services = []")
    for user in ("ada", "bo"):
        hub.start(user, T4)
        told(hub, user, "in line")
    reserved = {"key": "reserved", "effect": "NoSchedule"}

    with subtests.test("a tree whose root comes before its teams"):
        root, teams = quota(8, {"vision": 4, "speech": 3, "default": 1}, hard=["default"])
        cluster.create(root)
        both_are_told()
        cluster.create(teams)
        stand_in_line()

    with subtests.test("a brief taint, for which a new request is refused at once"):
        taint(cluster, reserved)
        both_are_told()
        assert "reserved for other work" in hub.refusal("new", T4)
        taint(cluster)
        stand_in_line()

    with subtests.test("a missing model label"):
        cluster.patch("Node", "gpu", {"metadata": {"labels": {PRODUCT: None}}})
        both_are_told()
        cluster.patch("Node", "gpu", {"metadata": {"labels": {PRODUCT: "T4"}}})
        stand_in_line()

    with subtests.test("a node that registers again, across a restart of the hub"):
        cluster.delete("Node", "gpu")
        both_are_told()
        hub.restart(kill=True)
        eventually(lambda: not (hub.server("ada") or hub.server("bo")))
        assert "no such GPUs" in hub.refusal("bo", {"gpu": 2})
        hub.start("bo", T4)
        hub.start("ada")
        both_are_told()
        register()
        stand_in_line()

    with subtests.test("a lost Secret is there again before the pod"):
        cluster.delete("Secret", "jupyter-ada.env")
        cluster.delete("AppWrapper", "holder")
        eventually(lambda: cluster.get("Pod", "jupyter-ada"))
        assert works(hub, token_of(cluster, "ada"))
        hub.wait_until_ready("ada")

    with subtests.test("a refusal that lasts ends the wait, with its reason"):
        cluster.create(settings(machineTimeout="2s"))
        told(hub, "bo", "1st in line")
        events = hub.progress("bo")
        next(events)
        taint(cluster, reserved)
        *earlier, last = (event["message"] for event in events)
        assert "up to 2 seconds" in earlier[-1]
        assert "reserved for other work" in last
