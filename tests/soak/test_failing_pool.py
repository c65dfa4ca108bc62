"""A pool of ours whose machines do not come, and then do."""

from datetime import datetime

from gpu_spawner.demo.stand_ins.machines import BOOT_SECONDS, pool_manifest
from tests.support.dispatcher import status
from tests.support.hub import with_dispatcher_args
from tests.support.manifests import config_map, settings
from tests.support.waiting import eventually


def test_a_remembered_gpu_gives_way_to_a_failing_pool_only_until_that_delivers(
    cluster, start_hub, machine_controller
):
    def started(user, options=None):
        hub.start(user, options)
        hub.wait_until_ready(user)
        return cluster.get("Pod", f"jupyter-{user}")["spec"]["nodeName"]

    cluster.add_node("cpu")
    pool = pool_manifest("l4", maximum=2, gpus=1, boot_seconds=3600)
    cluster.create_all(pool, settings(machineTimeout="6s", timeLimit="1h"))
    for user in ("ada", "bob"):
        cluster.create(config_map(f"jupyterhub-singleuser-profile-{user}", profile="gpu: 1"))
    hub = start_hub(with_dispatcher_args("--scale-up"))
    eventually(lambda: "Dispatching" in hub.log())

    for user, words in (("ada", "no machine came"), ("bob", "a short while ago")):
        assert started(user) == "cpu"
        assert words in list(hub.progress(user))[-1]["message"]
        hub.stop(user)

    cluster.patch("MachineSet", "l4", {"metadata": {"annotations": {BOOT_SECONDS: "1"}}})
    assert started("cy", {"gpu": 1}).startswith("l4-")
    created = cluster.get("Node", cluster.get("Pod", "jupyter-cy")["spec"]["nodeName"])["metadata"]
    admitted = datetime.fromisoformat(status(cluster, "jupyter-cy")["admittedat"])
    assert admitted >= datetime.fromisoformat(created["creationTimestamp"])
    assert hub.server("cy")["state"]["ends_at"] == admitted.timestamp() + 3600
    assert started("ada").startswith("l4-")
