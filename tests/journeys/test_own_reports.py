"""A hub without Prometheus, whose servers report their own GPUs' use."""

import sys
import time

import pytest
from playwright.sync_api import expect

from tests.support import fake_notebook
from tests.support.browser import log_in
from tests.support.gpu_use import REPORTING, doctor_says, environment_of, set_gpu
from tests.support.hub import Tab, actions, request
from tests.support.lab import needs_extension, write
from tests.support.manifests import settings, wrapper
from tests.support.waiting import eventually

IDLE_FOR_EVER = {"gpus": [{"busy": 0}], "now": 1e6, "looked_at": 1e6, "quiet_since": 0}
OLD_IMAGE = f"""
def old_image(spawner):
    if spawner.user.name == "old":
        spawner.cmd = {fake_notebook.COMMAND!r}
c.Spawner.pre_spawn_hook = old_image
c.GPUSpawner.gpu_choice = True
"""


def culler(timeout):
    """The real one, with the role that Zero to JupyterHub gives it."""
    command = [sys.executable, "-m", "jupyterhub_idle_culler", f"--timeout={timeout}"]
    service = {"name": "culler", "command": [*command, "--cull-every=1"]}
    scopes = ["list:users", "read:users:activity", "read:servers", "delete:servers"]
    role = {"name": "culler", "scopes": scopes, "services": ["culler"]}
    return f"c.JupyterHub.services.append({service!r})\nc.JupyterHub.load_roles = [{role!r}]\n"


def post_report(hub, server, token, report=IDLE_FOR_EVER):
    headers = {"Authorization": f"token {token}"}
    return hub.api("POST", f"/gpu/use/{server}", json=report, headers=headers)


def test_only_a_server_that_is_measured_to_be_idle_is_stopped(cluster, start_either_hub, subtests):
    cluster.add_node("gpu", gpus=3)
    cluster.create(settings(timeLimit="8h"))
    hub = start_either_hub(
        f"{REPORTING}\n{OLD_IMAGE}"
        "c.GPUSpawner.update(dict(gpu_idle_timeout=1, gpu_idle_warning=600, gpu_idle_keeps=1))"
    )
    for user, hours in {"old": 1, "trainer": 1, "away": 2}.items():
        hub.start(user, {"gpu": 1, "duration": hours * 3600})
    hub.start("trainer", {"gpu": 0}, "cpu")
    old, trainer, away = (Tab(hub, user) for user in ("old", "trainer", "away"))
    set_gpu(hub, "trainer", 60)
    eventually(lambda: (trainer.status()["use"] or {}).get("busy") == 0.6)

    with subtests.test("doctor names the server that is not measured, and none without a GPU"):
        expected = f"1 of 3 running GPU servers ({cluster.namespace}/jupyter-old)"
        eventually(lambda: expected in doctor_says(cluster, "warning", check="gpu-use"))

    with subtests.test("a server can report only about itself"):
        own = environment_of(hub, "trainer")["JUPYTERHUB_API_TOKEN"]
        other = environment_of(hub, "trainer", "cpu")["JUPYTERHUB_API_TOKEN"]
        assert post_report(hub, "old/", own).status_code == 404
        assert post_report(hub, "trainer/", other).status_code == 403
        assert request(hub, "/hub/api/gpu/use/old/", "POST").status_code == 403
        refused = post_report(hub, "trainer/", own, IDLE_FOR_EVER | {"gpus": [{"busy": 90}]})
        assert (refused.status_code, "gpus[0].busy" in refused.json()["message"]) == (400, True)
        sees_none = IDLE_FOR_EVER | {"gpus": []}
        assert post_report(hub, "trainer/cpu", other, sees_none).json() == {"interval": 3600}

    with subtests.test("work on a GPU that the queue does not count, as under KAI, is activity"):
        started = hub.server("trainer", "cpu")["last_activity"]
        at_work = IDLE_FOR_EVER | {"gpus": [{"busy": 0.9}], "quiet_since": 1e6, "worked_at": 1e6}
        assert post_report(hub, "trainer/cpu", other, at_work).json() == {"interval": 1}
        eventually(lambda: hub.server("trainer", "cpu")["last_activity"] > started)

    with subtests.test("Extend ends an idle warning, as Keep it does"):
        # Its estimate rests on the servers that end first, so time can be added to the third.
        cluster.create(wrapper("first", gpus=1))
        first = away.reaches("warned")
        answer = away.post("extend").json()["message"]
        assert answer.startswith("Your server can run for 1 hour longer. Your server is kept. If")
        second = away.reaches("warned")
        assert second["warning"]["at"] > first["warning"]["at"]

    with subtests.test("no time is promised to a server that cannot be kept again"):
        assert actions(second) == ["give-back"]
        refused = away.post("extend")
        assert (refused.status_code, "Put it to work" in refused.json()["message"]) == (409, True)
        assert away.status()["ends_at"] == first["ends_at"] + 3600

    before = {user: hub.server(user)["last_activity"] for user in ("trainer", "away")}
    cluster.create_all(wrapper("second", gpus=1), wrapper("third", gpus=1))

    with subtests.test("an admin's extension ends the warning too"):
        path = f"/gpus/extend/{cluster.namespace}/jupyter-away"
        hub.api("POST", path, json={"by": "1h"}).raise_for_status()
        eventually(lambda: away.reaches("warned")["warning"]["at"] > second["warning"]["at"])

    with subtests.test("neither the busy server nor the unmeasured one is warned"):
        assert (old.status()["state"], old.status()["use"]) == ("running", None)
        assert trainer.status()["state"] == "running"

    with subtests.test("only work on the GPU is activity"):
        eventually(lambda: hub.server("trainer")["last_activity"] > before["trainer"])
        assert hub.server("away")["last_activity"] == before["away"]


@pytest.mark.soak
@needs_extension
def test_the_culler_spares_work_under_default_settings(cluster, start_hub, request, subtests):
    """The servers are real, and have nothing but the wheel to measure them."""
    timeout = 30
    terminals = "--ServerApp.terminado_settings={'shell_command': ['sh', 'run.sh']}"
    cluster.add_node("gpu", gpus=2)
    cluster.add_node("mig", resources={"nvidia.com/mig-1g.5gb": "1"})
    hub = start_hub(
        culler(timeout)
        + "def slice(spawner):\n"
        + "    if spawner.user.name == 'mig':\n"
        + "        spawner.extra_resource_limits = {'nvidia.com/mig-1g.5gb': '1'}\n"
        + "c.Spawner.pre_spawn_hook = slice\n"
        + "c.GPUSpawner.gpu_choice = True\n"
        + f"c.Spawner.cmd = ['jupyterhub-singleuser', {terminals!r}]\n",
        lab=True,
    )

    def start(user, options):
        hub.start(user, options)
        return hub.wait_until_ready(user)["url"]

    trainer = start("trainer", {"gpu": 1})
    write(hub, trainer, "gpu-busy", "90")
    mig = start("mig", {})
    write(hub, mig, "run.sh", "while [ ! -e done ]; do seq 3000000 >/dev/null; sleep 0.1; done")
    hub.request("POST", f"{mig}api/terminals").raise_for_status()
    start("away", {"gpu": 1})

    with subtests.test("only the idle server is culled"):
        eventually(lambda: hub.server("away") is None, 120)
        assert hub.server("trainer")["ready"]
        assert hub.server("mig")["ready"]
        assert "such as a MIG instance" in doctor_says(cluster, "warning", check="gpu-use")

    with subtests.test("a run outlasts a long outage of the hub"):
        hub.process.kill()
        back_at = time.time() + timeout + 5
        eventually(lambda: time.time() > back_at, 60)
        hub.process.start()
        eventually(lambda: Tab(hub, "trainer").status()["use"])
        assert hub.server("mig")["ready"]

    with subtests.test("the GPU page shows the use"):
        page = request.getfixturevalue("page")
        log_in(page, hub, "admin", to="/hub/gpus")
        expect(page.locator("#holders tr", has_text="trainer")).to_contain_text("90%")
        expect(page.locator("#holders tr", has_text="unknown")).to_contain_text("mig")

    with subtests.test("once their work is done, they are culled too"):
        write(hub, trainer, "gpu-busy", "0")
        write(hub, mig, "done", "")
        eventually(lambda: not (hub.server("trainer") or hub.server("mig")), 120)


@pytest.mark.soak
def test_a_run_is_spared_while_prometheus_is_down(cluster, start_hub, gpu_use):
    cluster.add_node("gpu", gpus=2)
    hub = start_hub(gpu_use.hub_config + culler(30))
    gpu_use.make_busy(cluster.namespace, "jupyter-trainer")
    hub.start("trainer", {"gpu": 1})
    started = hub.wait_until_ready("trainer")["last_activity"]
    eventually(lambda: hub.server("trainer")["last_activity"] > started)

    gpu_use.prometheus.process.kill()
    doctor_says(cluster, "failed")
    hub.start("away", {"gpu": 1})
    hub.wait_until_ready("away")
    eventually(lambda: hub.server("away") is None, 90)
    assert hub.server("trainer")["ready"]


@pytest.mark.soak
def test_doctor_wants_no_samples_of_a_server_that_works_while_it_waits(cluster, start_hub, gpu_use):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(gpu_use.hub_config)
    hub.start("bo", {"gpu": 1})
    bo = Tab(hub, "bo")
    hub.start("ada", {"gpu": 1, "gpu_meanwhile": True})
    assert Tab(hub, "ada").status()["place"]
    eventually(lambda: bo.status()["use"])
    hub.restart()
    eventually(lambda: "every running GPU server (1)" in doctor_says(cluster, "ok"))
    hub.stop("bo")
    eventually(lambda: "No GPU server is running" in doctor_says(cluster, "ok"))
