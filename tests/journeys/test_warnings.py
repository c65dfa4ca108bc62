"""A server's account: its warnings, its buttons, and who may use them."""

from tests.support.account import Tab, request
from tests.support.dispatcher import reaches
from tests.support.manifests import wrapper


def test_idle_then_warned_then_stopped(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub("""
        c.GPUSpawner.gpu_idle_timeout = 1
        c.GPUSpawner.gpu_idle_keeps = 1
        c.GPUSpawner.gpu_idle_warning = 600
    """)
    hub.start("ada", {"gpu": 1})
    tab = Tab(hub, "ada")
    assert tab.account()["gpus"]["count"] == 1
    assert tab.post("keep").status_code == 409
    cluster.create(wrapper("waiting", gpus=1))
    first = tab.reaches("warned")
    print(first)
    assert tab.post("keep").ok
    assert tab.post("give-back").json()["next"].startswith("/hub/spawn-pending/ada")
    reaches(cluster, "waiting", running=1)
    assert Tab(hub, "ada").account()["gpus"] is None
    assert "started again" in request(hub, first["ending_url"]).json()["message"]
