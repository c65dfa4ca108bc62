"""An admin's hub with its own dispatcher: batch limits, metrics, and a dispatcher that dies."""

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.dispatcher import reaches
from tests.support.manifests import quota, wrapper
from tests.support.waiting import eventually


def dispatchers():
    """Those that the hubs of this test have started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] if "--exit-with-parent" in process.cmdline() else []
        except psutil.Error:
            continue
    return found


def by_team(hub, name):
    headers = {"Authorization": f"token {hub.process.token}"}
    text = requests.get(f"{hub.process.url}/hub/metrics", headers=headers, timeout=30).text
    samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
    return {one.labels["team"]: one.value for one in samples if one.name == f"gpu_spawner_{name}"}


def test_batch_work_is_limited_and_counted_through_the_death_of_the_dispatcher(
    cluster, start_either_hub
):
    limits = {"batchTimeLimit": "1h", "maxBatchTimeLimit": "2h"}
    settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "gpu-spawner"}}
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*quota(1, {"default": 1}), settings | {"data": limits})
    others = dispatchers()
    hub = start_either_hub()
    too_long = wrapper("too-long", schedulingSpec={"dispatchDuration": {"limit": 7201}})
    cluster.create_all(too_long, wrapper("batch"))
    assert "Use 7200 or less" in reaches(cluster, "too-long", reason="invalid")["message"]
    assert reaches(cluster, "batch", state="Running")["terms"]["timeLimit"] == 3600
    hub.start("ada", {"gpu": 1})
    eventually(lambda: by_team(hub, "gpus_held") == {"default": 1})
    assert by_team(hub, "gpu_seconds_total")["default"] > 0

    def holder():
        return cluster.get("Lease", "gpu-spawner")["spec"]["holderIdentity"]

    [dispatcher], first = [one for one in dispatchers() if one not in others], holder()
    dispatcher.kill()
    cluster.delete("AppWrapper", "batch")

    eventually(lambda: holder() != first)
    assert "Standing by" not in hub.process.log.read_text()
    hub.wait_until_ready("ada")
    assert "timeLimit" not in reaches(cluster, "jupyter-ada", state="Running")["terms"]
    eventually(lambda: by_team(hub, "wait_seconds_count")["default"] >= 1)
