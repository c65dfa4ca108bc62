"""ReadWriteOnce homes under Kueue and MCAD, which know nothing of volumes."""

import pytest

from tests.support import kueue, mcad
from tests.support.jobs import JOBS_ON, Jobs, until_file
from tests.support.manifests import GPU
from tests.support.upstream_crds import KUEUE, MCAD_2023, OURS_AND_KUEUE
from tests.support.volumes import GPU_TAINT, HOMES, give_home, job_nodes, node_of

pytestmark = pytest.mark.soak

CONFIG = f"""{JOBS_ON}{HOMES}
c.JupyterHub.services = []
c.GPUSpawner.gpu_choice = True
"""


def shares_a_home(cluster, kubelet, hub, kind):
    ada = Jobs(hub, "ada", kubelet.directory / cluster.namespace)
    hub.start("ada", {"gpu": 0})
    hub.wait_until_ready("ada")
    first, second = (job["id"] for job in ada.submit(until_file("go"), array="1-2"))
    ada.reaches(first, "waiting", "Waiting for your server to stop")
    assert not cluster.list(kind)

    assert ada.send("POST", f"/{first}/stop-server").ok
    ada.reaches(first, "running")
    ada.reaches(second, "running")
    [node] = set(job_nodes(cluster, "ada"))
    assert f"Your job {first} has your home folder" in hub.refusal("ada", {"gpu": 2})
    hub.start("ada", {"gpu": 0})
    hub.wait_until_ready("ada")
    assert node_of(cluster, "jupyter-ada") == node
    (ada.home / "go").touch()
    ada.reaches(second, "succeeded")


@pytest.fixture
def site(cluster):
    cluster.add_node("cpu")
    for name in ("gpu-a", "gpu-b"):
        cluster.add_node(name, gpus=2, taints=[GPU_TAINT])
    give_home(cluster, "ada", "ReadWriteOnce")


@pytest.mark.parametrize("installed", [OURS_AND_KUEUE], ids=["kueue"])
def test_a_home_under_kueue(cluster, site, kubelet, start_hub, states):
    cluster.create_all(*kueue.queues(cluster, "team", 4))
    hub = start_hub(CONFIG + "c.GPUSpawner.teams = ['team']")
    with kueue.KueuePlayer(cluster, states, kueue.WRAPPER, 4):
        shares_a_home(cluster, kubelet, hub, kueue.WRAPPER)


@pytest.mark.parametrize("installed", [(MCAD_2023, KUEUE)], ids=["mcad-2023"])
def test_a_home_under_mcad(cluster, site, kubelet, start_hub):
    cluster.create_all(*mcad.tree("default", {GPU: 4}))
    hub = start_hub(CONFIG)
    with mcad.McadPlayer(cluster, mcad.OF_2023, 4, GPU):
        shares_a_home(cluster, kubelet, hub, "AppWrapper")
