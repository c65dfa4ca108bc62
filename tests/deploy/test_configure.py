import pytest
from kubespawner import KubeSpawner
from traitlets.config import Config

from gpu_spawner.hub import GPUSpawner, configure


class SiteSpawner(GPUSpawner):
    pass


@pytest.mark.parametrize(
    ("before", "after"),
    [(KubeSpawner, "gpu"), ("kubespawner.KubeSpawner", "gpu"), (SiteSpawner, SiteSpawner)],
)
def test_only_the_stock_spawner_is_replaced(before, after):
    c = Config({"JupyterHub": {"spawner_class": before}})
    configure(c)
    assert c.JupyterHub.spawner_class == after


def test_a_later_call_replaces_the_dispatcher_and_keeps_other_services():
    c = Config()
    c.JupyterHub.services.append({"name": "culler"})
    configure(c)
    configure(c, dispatcher_args=["--reclaim"])
    _, dispatcher = c.JupyterHub.services
    assert dispatcher["command"][-1] == "--reclaim"
    configure(c, dispatcher=False)
    assert c.JupyterHub.services == [{"name": "culler"}]
