"""A real hub on Kueue. Starting one is slow, so the first test is a long story."""

import json

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.core.messages import running
from gpu_spawner.demo.errors import DemoError
from gpu_spawner.demo.hub import Hub
from tests.support import kueue, mcad
from tests.support.history import runs_in, states_in
from tests.support.hub import Tab, actions
from tests.support.kueue_states import ADMITTED, WAITING
from tests.support.mail import mail_server
from tests.support.manifests import GPU, settings
from tests.support.upstream_crds import KUEUE, MCAD_2023, OURS, OURS_AND_KUEUE
from tests.support.waiting import eventually

ONE_GPU = {"gpu": 1}
TEAMS = "c.GPUSpawner.teams = lambda spawner: ['gone' if spawner.user.name == 'lost' else 'team']\n"


def told(hub, user, words):
    """Follow a start until its user is told this."""
    assert any(words in event["message"] for event in hub.progress(user))


def doctor(cluster):
    env = {"KUBECONFIG": str(cluster.kubeconfig)}
    return json.loads(CliRunner().invoke(main, ["doctor", "-o", "json"], env=env).stdout)


def ignored_traits(cluster):
    return [
        row["message"].split("`")[1] for row in doctor(cluster) if "The hub's `" in row["message"]
    ]


def account(hub, user):
    return hub.api("GET", f"/gpu/server/{user}/").json()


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
        told(hub, "bob", "team team is using 1 of its 1 GPU. You are 1st in line.")
        quotas = hub.page_as("bob", "/hub/api/gpus").json()["quotas"]
        assert [quota["node"] for quota in quotas] == [cluster.namespace]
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


@pytest.mark.parametrize(
    ("installed", "kind"),
    [((OURS, KUEUE), "Pod"), (OURS_AND_KUEUE, kueue.WRAPPER)],
    ids=["pods", "wrapped"],
)
@pytest.mark.soak
def test_others_pass_a_kept_place_and_its_user_is_first_again(cluster, start_hub, states, kind):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*kueue.queues(cluster, "team", 1))
    hub = start_hub(TEAMS + "c.JupyterHub.services = []\nc.Spawner.poll_interval = 3600")
    with kueue.KueuePlayer(cluster, states, kind, 1) as player:
        run(hub, "ann")
        for user, place in (("bob", "1st"), ("cy", "2nd"), ("di", "3rd")):
            hub.start(user, ONE_GPU)
            told(hub, user, f"team team is using 1 of its 1 GPU. You are {place} in line.")
        kept = cluster.get(kind, "jupyter-bob")["metadata"]["uid"]

        hub.restart(kill=True)
        for user in ("bob", "cy", "di"):
            eventually(lambda u=user: "is kept for up to 30 minutes" in account(hub, u)["message"])
        hub.start("cy", ONE_GPU)
        told(hub, "cy", "1st in line")
        player.preempt("jupyter-ann")
        hub.wait_until_ready("cy")
        eventually(lambda: hub.server("ann") is None)
        assert "Work with a stronger claim" in account(hub, "ann")["message"]

        hub.start("di", ONE_GPU)
        told(hub, "di", "1st in line")
        assert hub.api("POST", "/gpu/resume/bob/").ok
        told(hub, "bob", "1st in line")
        told(hub, "di", "2nd in line")
        player.time_out("jupyter-cy")
        hub.wait_until_ready("bob")
        assert cluster.get(kind, "jupyter-bob")["metadata"]["uid"] == kept
        eventually(lambda: hub.server("cy") is None)
        assert "It reached its time limit." in account(hub, "cy")["message"]

    told(hub, "di", "The queue is not running")
    assert [row["result"] for row in doctor(cluster) if row["check"] == "kueue"] == ["failed"]


@pytest.mark.parametrize("installed", [(MCAD_2023, KUEUE)], ids=["mcad-2023"])
@pytest.mark.soak
def test_mcad_keeps_a_place_only_until_its_turn_and_its_user_is_told_so(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*mcad.tree("default", {GPU: 4}))
    with mail_server() as mailbox, mcad.McadPlayer(cluster, mcad.OF_2023, 1, GPU):
        hub = start_hub(f"""
            c.JupyterHub.services = []
            c.GPUSpawner.notify_urls = ["{mailbox.url}&to={{username}}@example.org"]
        """)
        run(hub, "ann")
        hub.start("bob", ONE_GPU)
        told(hub, "bob", "1st in line")
        hub.restart(kill=True)
        eventually(lambda: mailbox.received)
        assert "kept until your turn comes" in mailbox.received[0].text

        hub.stop("ann")
        eventually(lambda: len(mailbox.received) == 2)
        assert mailbox.received[1].text.startswith(running.OFFER_MISSED)
        assert account(hub, "bob")["message"] == running.OFFER_MISSED


@pytest.mark.soak
def test_a_user_is_told_of_a_place_that_ran_out_or_whose_turn_came_in_an_outage(
    cluster, start_hub, states
):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*kueue.queues(cluster, "team", 1))
    timeouts = "c.GPUSpawner.place_timeout = c.Spawner.http_timeout = 3"
    hub = start_hub(f"{TEAMS}c.JupyterHub.services = []\n{timeouts}")
    for user in ("ann", "bob"):
        hub.start(user, ONE_GPU)
        wrapper = eventually(lambda u=user: cluster.get(kueue.WRAPPER, f"jupyter-{u}"))
        kueue.play(cluster, states[WAITING], wrapper)
        told(hub, user, "in line")

    hub.process.kill()
    cluster.patch("Node", "gpu", {"spec": {"unschedulable": True}})
    kueue.play(cluster, states[ADMITTED], wrapper)
    hub.process.start()

    eventually(lambda: account(hub, "ann")["message"] == running.PLACE_EXPIRED)
    eventually(lambda: account(hub, "bob")["message"] == running.OFFER_MISSED)
    assert cluster.list(kueue.WRAPPER) == []


@pytest.mark.soak
def test_doctor_fails_for_what_would_break_a_running_hub(cluster, start_hub):
    cluster.create_all(*kueue.queues(cluster, "default", 1))
    start_hub("c.JupyterHub.services = []\nc.GPUSpawner.cpu_limit = 1")

    def failures():
        failed = (row for row in doctor(cluster) if row["result"] == "failed")
        return [row["message"] for row in failed if row["check"] == "queues"]

    eventually(lambda: len(failures()) == 2)
    default, coverage = failures()
    assert "breaks `helm upgrade`" in default
    assert "does not cover cpu," in coverage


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
    assert actions(Tab(hub, "ann").status()) == ["give-back"]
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
        assert actions(ann.status()) == ["give-back"]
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


@pytest.mark.soak
@pytest.mark.parametrize("installed", [(KUEUE,)], ids=["no-queue"])
def test_a_hub_with_no_queue_and_nowhere_to_write_at_first(cluster, start_hub, tmp_path):
    url = tmp_path / "volume" / "history.sqlite"
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(f"""
        gpu_spawner.hub.configure(c, dispatcher=False)
        c.GPUSpawner.history_db_url = {str(url)!r}
        c.JupyterHub.cleanup_servers = True
    """)
    hub.start("ada", {"gpu": 1})
    hub.wait_until_ready("ada")
    assert "GPU servers start as plain pods" in hub.log()
    assert "unable to open database file" in hub.log()
    answer = hub.api("GET", "/gpus/usage")
    assert (answer.status_code, str(url) in answer.json()["message"]) == (503, True)

    url.parent.mkdir()
    eventually(lambda: states_in(url) == [("jupyter-ada", "running")], timeout=90)
    hub.process.stop()

    [run] = runs_in(url)
    assert (run.user, run.ending, run.estimated) == ("ada", "stopped", False)
