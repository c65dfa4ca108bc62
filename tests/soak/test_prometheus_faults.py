"""An idle server, while Prometheus hangs and the hub restarts."""

import psutil

from tests.support.dispatcher import reaches
from tests.support.hub import Tab
from tests.support.manifests import wrapper
from tests.support.waiting import eventually


def test_a_warning_does_not_become_a_stop_while_prometheus_hangs(cluster, start_hub, gpu_use):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(
        gpu_use.hub_config
        + "c.GPUSpawner.gpu_idle_timeout = 1\nc.GPUSpawner.gpu_idle_warning = 5\n"
    )
    hub.start("ada", {"gpu": 1})
    tab = Tab(hub, "ada")
    cluster.create(wrapper("waiting", gpus=1))
    tab.reaches("warned")

    [prometheus] = [
        process
        for process in psutil.Process().children(recursive=True)
        if process.name() == "prometheus"
    ]
    prometheus.suspend()
    eventually(lambda: "did not answer within 10 s" in hub.log())
    assert tab.reaches("running")["use"] is None

    prometheus.resume()
    reaches(cluster, "waiting", running=1)


def test_idle_time_is_read_back_after_a_hub_restart(cluster, start_hub, gpu_use):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(
        gpu_use.hub_config
        + "c.GPUSpawner.gpu_idle_timeout = 30\nc.GPUSpawner.gpu_idle_warning = 600\n"
    )
    hub.start("ada", {"gpu": 1})
    tab = Tab(hub, "ada")
    cluster.create(wrapper("waiting", gpus=1))
    warning = eventually(lambda: tab.status()["warning"], timeout=90)

    hub.restart(kill=True)
    eventually(lambda: tab.status()["use"])
    hub.start("bo", {"gpu": 0})
    hub.wait_until_ready("bo")
    assert tab.status()["warning"] == warning
    assert "idle warning of jupyter-ada has ended" not in hub.log()
