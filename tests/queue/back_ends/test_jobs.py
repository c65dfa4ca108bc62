"""Background jobs under Kueue and MCAD."""

import pytest

from tests.support import kueue, mcad
from tests.support.jobs import JOBS_ON, Jobs, until_file
from tests.support.manifests import GPU
from tests.support.upstream_crds import KUEUE, MCAD_2023, OURS, OURS_AND_KUEUE
from tests.support.waiting import eventually

CONFIG = f"{JOBS_ON}c.JupyterHub.services = []\n"


def wrapper_of(cluster, kind, id_):
    [found] = cluster.list(kind, labels={"gpu-spawner/job": str(id_)})
    return found["metadata"]["name"]


@pytest.mark.parametrize(
    ("installed", "kind"),
    [(OURS_AND_KUEUE, kueue.WRAPPER), pytest.param((OURS, KUEUE), "Pod", marks=pytest.mark.soak)],
    ids=["wrapped", "pods"],
)
def test_jobs_under_kueue(cluster, kubelet, start_hub, states, kind):
    cluster.add_node("gpu", gpus=2)
    cluster.create_all(*kueue.queues(cluster, "team", 1))
    hub = start_hub(CONFIG + "c.GPUSpawner.teams = ['team']")
    ada = Jobs(hub, "ada", kubelet.directory / cluster.namespace)
    with kueue.KueuePlayer(cluster, states, kind, 1) as player:
        assert "has no spare jobs" in ada.refusal(spare=True)
        once = ada.run(until_file("never"))
        ada.reaches(once, "running")
        again = ada.run(until_file("go", "exit 4"), requeue=True, duration="1h")
        ada.reaches(again, "waiting", "team team is using 1 of its 1 GPU", position=1)

        player.preempt(wrapper_of(cluster, kind, once))
        ada.reaches(once, "failed", "Work with a stronger claim")
        assert ada.reaches(again, "running")["ends_at"]
        player.time_out(wrapper_of(cluster, kind, again))
        ada.reaches(again, "running", attempt=2)
        (ada.home / "go").touch()
        ada.reaches(again, "failed", exit_code=4)
        eventually(lambda: not any(map(cluster.list, (kind, "Pod", "Secret"))))


@pytest.mark.soak
@pytest.mark.parametrize("installed", [(MCAD_2023, KUEUE)], ids=["mcad-2023"])
def test_jobs_under_mcad(cluster, kubelet, start_hub):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*mcad.tree("default", {GPU: 4}))
    ada = Jobs(start_hub(CONFIG), "ada", kubelet.directory / cluster.namespace)
    with mcad.McadPlayer(cluster, mcad.OF_2023, 1, GPU):
        first, second = (job["id"] for job in ada.submit(until_file("go"), array="1-2"))
        ada.reaches(first, "running")
        ada.reaches(second, "waiting", position=1)
        (ada.home / "go").touch()
        ada.reaches(second, "succeeded")
        eventually(lambda: not any(map(cluster.list, ("AppWrapper", "Pod", "Secret"))))


@pytest.mark.soak
@pytest.mark.parametrize("installed", [(KUEUE,)], ids=["no-queue"])
def test_a_hub_with_no_queue_has_no_jobs(cluster, kubelet, start_hub):
    ada = Jobs(start_hub(CONFIG), "ada", kubelet.directory / cluster.namespace)
    assert "Jobs need a queue" in ada.refusal()
