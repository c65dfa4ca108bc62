"""A hub under a crowd, the loss of a node, and a long outage."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.dispatcher import reaches
from tests.support.manifests import quota
from tests.support.waiting import eventually

ONE = {"gpu": 1}


def test_a_hundred_users_at_once_on_ten_gpus(cluster, start_hub, audit):
    cluster.add_node("gpu", gpus=10)
    hub = start_hub("c.Spawner.http_timeout = c.Spawner.start_timeout = 300")
    users = [f"user{index}" for index in range(100)]
    with ThreadPoolExecutor(len(users)) as pool:
        assert all(answer.ok for answer in pool.map(lambda user: hub.start(user, ONE), users))

    def in_state(state):
        found = [w for w in cluster.list("AppWrapper") if w.get("status", {}).get("state") == state]
        found.sort(
            key=lambda w: (
                w["metadata"]["creationTimestamp"],
                w["status"]["controllerfirsttimestamp"],
            )
        )
        return [w["metadata"]["name"].removeprefix("jupyter-") for w in found]

    eventually(lambda: (len(in_state("Running")), len(in_state("Pending"))) == (10, 90), 180)
    running, waiting = in_state("Running"), in_state("Pending")
    for user in running:
        hub.wait_until_ready(user)
    assert all(hub.server(user)["pending"] == "spawn" for user in waiting)
    for user in running[:3]:
        hub.stop(user)

    eventually(lambda: in_state("Pending") == waiting[3:])
    for user in waiting[:3]:
        hub.wait_until_ready(user)
    audit.passes(most_gpus=10, pods=[f"jupyter-{user}" for user in (*running, *waiting[:3])])


def test_a_node_that_is_lost_under_a_notebook(cluster, start_hub, audit):
    cluster.add_node("lost", gpus=1)
    hub = start_hub()
    hub.start("ada", ONE)
    hub.wait_until_ready("ada")
    cluster.add_node("spare", gpus=1)

    # Kubernetes collects the pods of a node that has gone, about a minute later.
    cluster.delete("Node", "lost")
    eventually(lambda: hub.server("ada") is None, timeout=180)

    assert cluster.list("AppWrapper") == cluster.list("Secret") == []
    hub.start("ada", ONE)
    assert "Your last server was stopped" in str(list(hub.progress("ada")))
    assert cluster.get("Pod", "jupyter-ada")["spec"]["nodeName"] == "spare"
    audit.passes(most_gpus=1, pods=["jupyter-ada"] * 2)


def test_an_outage_of_a_minute_and_a_half(cluster, start_hub, start_dispatcher, audit):
    """`benchmarks/outage.py` times how soon both are current again."""
    cluster.add_node("gpu", gpus=2)
    cluster.create_all(*quota(1, {"default": 1}))
    dispatcher = start_dispatcher()
    hub = start_hub("c.Spawner.poll_interval = 5\nc.JupyterHub.services = []")
    hub.start("holder", ONE)
    hub.wait_until_ready("holder")
    hub.start("ada", ONE)
    reaches(cluster, "jupyter-ada", reason="waits-for-quota")

    cluster.plane.stop_api_server()
    assert any("not answering" in event["message"] for event in hub.progress("ada"))
    # The length is the fault: KubeSpawner's watches give up after about 50 s.
    time.sleep(90)
    assert "gpu_spawner_cluster_readable 0.0" in hub.request("GET", "/hub/metrics").text
    hub.create_user("bo")
    assert hub.api("GET", "/gpu/preview/bo?gpu=1").json()["outcome"] == "unknown"
    assert "Capacity and quota are unknown" in dispatcher.log()
    cluster.plane.start_api_server()
    audit.restart()

    eventually(lambda: "cluster_readable 1.0" in hub.request("GET", "/hub/metrics").text)
    assert hub.server("holder")["ready"]
    hub.stop("holder")
    hub.wait_until_ready("ada", timeout=60)
    audit.passes(most_gpus=1, pods=["jupyter-holder", "jupyter-ada"])
