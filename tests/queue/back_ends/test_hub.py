"""A real hub on Kueue. Starting one is slow, so the first test is a long story."""

import json

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.errors import DemoError
from gpu_spawner.demo.hub import Hub
from tests.support import kueue, mcad
from tests.support.account import Tab, actions
from tests.support.kueue_states import WAITING
from tests.support.manifests import GPU, settings
from tests.support.upstream_crds import KUEUE, MCAD_2023, OURS
from tests.support.waiting import eventually

ONE_GPU = {"gpu": 1}
TEAMS = "c.GPUSpawner.teams = lambda spawner: ['gone' if spawner.user.name == 'lost' else 'team']\n"


def told(hub, user, words):
    """Follow a start until its user is told this."""
    assert any(words in event["message"] for event in hub.progress(user))


def ignored_traits(cluster):
    env = {"KUBECONFIG": str(cluster.kubeconfig)}
    rows = json.loads(CliRunner().invoke(main, ["doctor", "-o", "json"], env=env).stdout)
    return [row["message"].split("`")[1] for row in rows if "The hub's `" in row["message"]]


def run(hub, user):
    hub.start(user, ONE_GPU)
    hub.wait_until_ready(user)


def test_notebooks_across_a_switch_to_kueue(cluster, start_hub, states):
    cluster.add_node("gpu", gpus=4)
    # An ending must be noticed at once, and not by the next poll.
    hub = start_hub(TEAMS + "c.Spawner.poll_interval = 3600")
    run(hub, "early")
    assert cluster.get("AppWrapper.mcad.ibm.com", "jupyter-early")

    cluster.create_all(*kueue.queues(cluster, "team", 1))
    with kueue.KueuePlayer(cluster, states, kueue.WRAPPER, 1) as player:
        run(hub, "ann")
        assert "uses Kueue, with AppWrappers, because it has a LocalQueue" in hub.log()
        assert cluster.get(kueue.WRAPPER, "jupyter-ann")
        assert hub.server("early")["ready"]
        hub.stop("early")
        assert cluster.list("AppWrapper.mcad.ibm.com") == []
        assert cluster.get("Pod", "jupyter-early") is None

        hub.start("bob", ONE_GPU)
        told(hub, "bob", "is using 1 of its 1 GPU. You are 1st in line.")
        page = hub.page_as("admin", "/hub/gpus").text
        assert 'id="timeline"' in page
        assert "Stop bob" in page
        assert "Reserve GPUs" not in page
        assert "Move to front" not in page
        player.preempt("jupyter-ann")
        hub.wait_until_ready("bob")
        eventually(lambda: hub.server("ann") is None)
        hub.start("ann", ONE_GPU)
        told(hub, "ann", "Your last server was stopped. Work with a stronger claim")
        told(hub, "ann", "1st in line")

        cluster.create(settings(machineTimeout="2s"))
        cluster.patch("LocalQueue", "team", {"spec": {"stopPolicy": "Hold"}})
        told(hub, "ann", "you keep your place")
        eventually(lambda: hub.server("ann") is None)
        assert "team is stopped" in list(hub.progress("ann"))[-1]["message"]
        assert "gone does not exist. Create it, or use one of: team" in hub.refusal("lost", ONE_GPU)

        cluster.delete("Pod", "jupyter-bob")
        eventually(lambda: hub.server("bob") is None)
        assert cluster.list(kueue.WRAPPER) == []
        hub.start("bob", {"gpu": 0})
        told(hub, "bob", "Your last server was stopped. It was removed from the cluster.")


@pytest.mark.parametrize("installed", [(OURS, KUEUE)], ids=["no-wrappers"])
@pytest.mark.soak
def test_a_labelled_pod_keeps_its_place_across_a_restart(cluster, start_hub, states):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*kueue.queues(cluster, "team", 1))
    hub = start_hub(TEAMS + "c.JupyterHub.services = []\nc.GPUSpawner.gpu_idle_timeout = 60")
    assert eventually(lambda: ignored_traits(cluster)) == ["GPUSpawner.gpu_idle_timeout"]
    hub.start("ann", ONE_GPU)
    waiting = eventually(lambda: cluster.get("Pod", "jupyter-ann"))
    kueue.play(cluster, states[WAITING], waiting)
    told(hub, "ann", "1st in line")

    hub.restart(kill=True)
    hub.start("ann", ONE_GPU)
    told(hub, "ann", "1st in line")
    assert cluster.get("Pod", "jupyter-ann")["metadata"]["uid"] == waiting["metadata"]["uid"]

    kueue.play(cluster, states["running"], waiting)
    assert actions(Tab(hub, "ann").account()) == ["give-back"]
    hub.stop("ann")
    assert cluster.list("Pod") == cluster.list("Secret") == []


@pytest.mark.parametrize("installed", [(MCAD_2023, KUEUE)], ids=["mcad-2023"])
@pytest.mark.soak
def test_a_waiter_under_mcad_outlasts_a_taint_and_a_lost_secret(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*mcad.tree("default", {GPU: 4, "gpu-model/T4": 0}), settings(timeLimit="1h"))
    hub = start_hub("c.JupyterHub.services = []")
    with mcad.McadPlayer(cluster, mcad.OF_2023, 1, GPU):
        run(hub, "ann")
        hub.start("bob", ONE_GPU)
        told(hub, "bob", "1st in line")
        ann = Tab(hub, "ann")
        assert actions(ann.account()) == ["give-back"]
        assert "cannot extend a time limit" in ann.post("extend").json()["message"]
        assert actions(hub.api("GET", "/gpu/server/bob/").json()) == ["leave"]
        hub.create_user("cy")
        preview = hub.api("GET", "/gpu/preview/cy", params=ONE_GPU).json()
        assert preview["durations"]
        assert preview["shorter"] is None
        assert "of its 4 GPUs" in preview["team"]
        assert "T4" not in preview["team"]
        reserved = {"key": "reserved", "effect": "NoSchedule"}
        cluster.patch("Node", "gpu", {"spec": {"taints": [reserved]}})
        told(hub, "bob", "you keep your place")
        cluster.patch("Node", "gpu", {"spec": {"taints": []}})
        told(hub, "bob", "1st in line")
        cluster.delete("Secret", "jupyter-bob.env")
        hub.stop("ann")
        hub.wait_until_ready("bob")


@pytest.mark.parametrize("installed", [(OURS, KUEUE)], ids=["no-mcad"])
@pytest.mark.parametrize(
    ("name", "advice"),
    [("queue", 'no back end "queue". Did you mean "kueue"?'), ("mcad", "Install MCAD")],
    ids=["unknown", "unserved"],
)
@pytest.mark.soak
def test_a_back_end_that_cannot_be_had_stops_the_hub(cluster, tmp_path, name, advice):
    cluster.create(settings(backend=name))
    hub = Hub(tmp_path, cluster.kubeconfig, cluster.namespace, config="c.JupyterHub.services = []")

    # It may answer for a moment first, since it reads the cluster while it starts.
    with pytest.raises(DemoError, match="JupyterHub exited with status 1"), hub:
        eventually(hub.check)

    assert advice in hub.log.read_text()
