"""Reservations and maintenance, with a real dispatcher and scheduler."""

import time
from datetime import UTC, datetime

from gpu_spawner.formats.k8s.pod import GATE, GATED_LABEL
from tests.support.dispatcher import published, reaches
from tests.support.manifests import model, pod, quota, wrapper
from tests.support.reserving import reservation, standing
from tests.support.waiting import eventually

HOUR = 3600


def reserve(cluster, name, start, **spec):
    when = datetime.fromtimestamp(start, UTC).isoformat()
    cluster.create(reservation(name, **{"from": when}, **spec))
    standing(cluster, name, "Accepted")


def limited(name, seconds, **fields):
    return wrapper(name, schedulingSpec={"dispatchDuration": {"limit": seconds}}, **fields)


def test_others_keep_clear_of_a_window(cluster, start_dispatcher, subtests):
    def node_of(name):
        return eventually(
            lambda: (cluster.get("Pod", name) or {"spec": {}})["spec"].get("nodeName")
        )

    cluster.add_node("t4", gpus=2, labels=model("T4", 15360))
    cluster.add_node("a100", gpus=2, labels=model("A100", 40536))
    cluster.create_all(*quota(4, {"course": 2, "lab": 2, "default": 0}))
    start_dispatcher()
    opens = round(time.time()) + HOUR
    reserve(cluster, "class", opens, gpus=2, model="T4")

    with subtests.test("long work is held to the other model, even where it prefers this one"):
        t4 = {"key": "nvidia.com/gpu.product", "operator": "In", "values": ["T4"]}
        wishes = [{"weight": 100, "preference": {"matchExpressions": [t4]}}] * 3
        affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wishes}}
        cluster.create(wrapper("long", pod("long", 1, affinity=affinity), team="lab"))
        served = pod("served", 1, affinity=affinity, schedulingGates=[{"name": GATE}])
        served["metadata"]["labels"] = {GATED_LABEL: "true"}
        cluster.create(served)
        assert [node_of("long"), node_of("served")] == ["a100", "a100"]

    with subtests.test("more must wait, and is told until when, while short work passes"):
        cluster.create(limited("waiter", 8 * HOUR, team="lab"))
        found = reaches(cluster, "waiter", reason="waits-for-capacity")
        assert "A duration of 55 minutes or less" in found["message"]
        assert published(cluster, ["waiter"])["waiter"]["starts_by"] == opens + 2 * HOUR
        cluster.create(limited("short", 55 * 60, team="lab"))
        assert node_of("short") == "t4"
        cluster.delete("AppWrapper", "short")

    with subtests.test("the team has the window, and the rest is released with no other event"):
        start = round(time.time())
        when = datetime.fromtimestamp(start, UTC).isoformat()
        cluster.patch("Reservation", "class", {"spec": {"from": when, "grace": "3s"}})
        cluster.create(wrapper("student", team="course"))
        assert node_of("student") == "t4"
        admitted = reaches(cluster, "waiter", running=1)["admittedat"]
        assert datetime.fromisoformat(admitted).timestamp() >= start + 3

    with subtests.test("maintenance keeps off pods with no GPU too"):
        reserve(cluster, "repair", opens + 5 * HOUR, team="", node="t4")
        cluster.create(wrapper("cpu", pod("cpu", affinity=affinity), team="lab"))
        assert node_of("cpu") == "a100"
