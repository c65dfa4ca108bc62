"""A real hub's history, through restarts and its database's faults."""

import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from playwright.sync_api import expect
from sqlalchemy import make_url

from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from gpu_spawner.history import gaps, observations, schema, store
from gpu_spawner.history.database import FILE_NAME
from tests.compatibility.commands import on_cluster
from tests.support.browser import log_in
from tests.support.history import revision_1, runs_in, states_in
from tests.support.manifests import GPU_TAINT, model, wrapper
from tests.support.waiting import eventually

ONE = {"gpu": 1}


def reach(url, **states):
    expected = sorted((f"jupyter-{user}", state) for user, state in states.items())
    eventually(lambda: states_in(url) == expected, timeout=90)
    return {run.user: run for run in runs_in(url)}


def lose_the_disk(hub):
    """As when the pod of a hub with no volume is replaced."""
    hub.process.kill()
    for file in hub.process.directory.glob("gpu-history*"):
        file.unlink()


def usage(hub):
    """As `kubectl exec` runs it: in the hub's directory, with none of what its config has set."""
    command = [sys.executable, "-m", "gpu_spawner.cli", "usage", "--by=user", "-o", "json"]
    done = subprocess.run(command, cwd=hub.process.directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {row["name"]: row for row in json.loads(done.stdout)}, done.stderr


def doctors_findings(cluster):
    return [row for row in on_cluster("doctor", cluster) if row["check"] == "history"]


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
@pytest.mark.parametrize("start_either_hub", [5], indirect=True)
def test_a_hub_on_a_server_keeps_its_history_through_a_new_pod_and_a_new_jupyterhub(
    request,
    cluster,
    start_either_hub,
    kind,
):
    server = request.getfixturevalue(kind)
    url = server.new_database()
    config = f"c.JupyterHub.db_url = {url!r}"
    if kind == "postgres":
        bare = make_url(url)._replace(password=None).render_as_string()
        config = f"c.JupyterHub.db_url = {bare!r}\nimport os\n"
        config += f"os.environ['PGPASSWORD'] = {server.password!r}"
    cluster.add_node("gpu", gpus=1)
    hub = start_either_hub(
        f"{config}\nc.JupyterHub.upgrade_db = True\nc.GPUSpawner.history_retention_days = 0"
    )
    hub.start("bo", ONE)
    hub.wait_until_ready("bo")
    before = reach(url, bo="running")["bo"]
    copied = revision_1(hub.process.directory / "copied")
    copied.rename(copied.with_name(FILE_NAME))
    eventually(lambda: "Brought 4 runs" in hub.log())

    lose_the_disk(hub)
    hub.process.env["PYTHONPATH"] = hub.process.env["PYTHONPATH"].partition(":")[2]
    hub.process.start()

    assert hub.api("GET", "/").json()["version"].startswith("6.")
    assert "Upgrading " in hub.log()
    back = time.time()
    eventually(lambda: any(run.last_seen > back for run in runs_in(url)))
    hub.stop("bo")
    [after] = eventually(lambda: [r for r in runs_in(url) if r.id == before.id and r.ended])
    assert (after.started, after.ending, len(runs_in(url))) == (before.started, "stopped", 5)
    rows, warnings = usage(hub)
    assert (rows["ada"]["gpu_hours"], rows["bo"]["incomplete"], warnings) == (2, False, "")
    assert hub.api("GET", "/gpus/usage?by=user").json() == list(rows.values())
    assert not doctors_findings(cluster)
    kept = (hub.process.directory / gaps.RECEIPT_FILE).read_text()
    assert server.password not in hub.log() + kept


def test_a_history_that_goes_while_the_hub_is_down_is_missed_everywhere(cluster, start_hub):
    cluster.add_node("gpu", gpus=1, labels=model("T4"))
    hub = start_hub()
    url = hub.process.directory / FILE_NAME
    hub.refusal("cy", {"gpu": 3})
    reach(url, cy="refused")

    def published():
        [entry] = cluster.get("ConfigMap", gaps.CONFIG_MAP)["data"].values()
        return json.loads(entry)["latest"]

    eventually(published)
    lose_the_disk(hub)
    hub.process.start()
    hub.start("ada", ONE)
    reach(url, ada="running")

    said = "are missing, because the history was deleted"
    [finding] = eventually(lambda: doctors_findings(cluster), timeout=60)
    assert (finding["result"], said in finding["message"]) == ("warning", True)
    assert said in usage(hub)[1]
    assert said in hub.api("GET", "/gpus/usage").headers["GPU-Usage-Incomplete"]

    url.unlink()
    reach(url, ada="running")

    def capacity():
        with store.open(str(url)).reading() as connection:
            return [row.gpus for row in connection.execute(schema.capacity.select())]

    assert eventually(capacity) == [1]


def test_a_killed_hub_and_a_locked_file_lose_and_double_nothing(cluster, start_hub):
    cluster.add_node("gpu", gpus=2, labels=model("T4"))
    hub = start_hub("c.JupyterHub.cleanup_servers = False")
    url = hub.process.directory / "gpu-history.sqlite"
    for user in ("ada", "bo"):
        hub.start(user, ONE)
        hub.wait_until_ready(user)
    hub.refusal("cy", {"gpu": 3})
    hub.start("di", ONE)
    states = {"ada": "running", "bo": "running", "cy": "refused", "di": "waiting"}
    reach(url, **states)
    assert hub.api("POST", "/gpu/leave/di/").ok
    before = reach(url, **(states := states | {"di": "gave-up"}))
    assert (before["ada"].model, before["cy"].gpus) == ("T4", 3)
    assert url.stat().st_mode & 0o077 == 0

    hub.process.kill()
    killed = time.time()
    cluster.delete("Pod", "jupyter-bo")
    hub.process.start()
    eventually(lambda: dict(states_in(url))["jupyter-bo"] != "running")
    after = {run.user: run for run in runs_in(url)}
    assert after["bo"].estimated
    assert after["bo"].ended <= killed
    assert (after["ada"].started, after["ada"].ended) == (before["ada"].started, None)

    assert store.open(str(url)).erase("ada") == 1
    with closing(sqlite3.connect(url, isolation_level=None)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        hub.start("eve", ONE)
        hub.wait_until_ready("eve")
        hub.stop("eve")
        stopped = time.time()
        hub.stop("ada")
        eventually(lambda: "database is locked" in hub.log())
        unsaved = url.with_name(observations.SPOOL_FILE)

        def endings():
            kept = observations.read_spool(unsaved).observations.values()
            return {seen[-1].run.user: seen[-1].run.ending for seen in kept}

        eventually(lambda: endings().get("eve") and endings().get("ada"))
        hub.process.kill()
        hub.process.start()
    caught_up = reach(url, bo=after["bo"].ending, cy="refused", di="gave-up", eve="stopped")
    assert caught_up["eve"].started < caught_up["eve"].ended <= stopped
    eventually(lambda: not unsaved.exists())


def test_postgres_that_is_away_as_the_hub_starts_is_caught_up(
    cluster, start_hub, postgres, gpu_use
):
    url = postgres.new_database()
    postgres.stop()
    cluster.add_node("gpu", gpus=1)
    settings = {"history_db_url": url, "gpu_idle_timeout": 3, "gpu_idle_warning": 1}
    hub = start_hub(
        f"{gpu_use.hub_config}c.GPUSpawner.update({settings!r})\nc.JupyterHub.db_url = 'sqlite://'"
    )
    gpu_use.make_busy(cluster.namespace, "jupyter-ada")
    hub.start("ada", ONE)
    hub.wait_until_ready("ada")
    [check] = eventually(lambda: doctors_findings(cluster))
    assert check["result"] == "failed"
    assert postgres.password not in check["message"] + hub.log()

    postgres.start()
    eventually(lambda: any(run.busy_seconds for run in runs_in(url)))
    gpu_use.make_busy(cluster.namespace, "jupyter-ada", 0)
    cluster.create(wrapper("jupyter-bo"))

    ada = reach(url, ada="idle", bo="running")["ada"]
    assert 0 < ada.busy_seconds < ada.ended - ada.started - 2
    assert (ada.made_way_for, ada.made_way_for_name) == ("wrapper", "default")
    assert ada.started < ada.warned <= ada.ended - 1


def test_each_refusal_counts_once_and_a_claimed_gpu_is_a_run(cluster, start_hub, page):
    cluster.add_node("dra", taints=[GPU_TAINT])
    cluster.create_all(DEVICE_CLASS, slice_manifest("dra", 2))
    hub = start_hub("c.GPUSpawner.max_gpus_per_user = 2")
    url = hub.process.directory / "gpu-history.sqlite"
    asked = {
        "many": {"gpu": 9},
        "model": ONE | {"gpu_model": "H100"},
        "memory": ONE | {"gpu_memory": 999},
    }
    for user, options in asked.items():
        hub.refusal(user, options)
    hub.start("ada", ONE, "held")
    hub.wait_until_ready("ada", "held")
    log_in(page, hub, "ada", to="/hub/spawn/ada")
    page.get_by_label("GPUs", exact=True).select_option("2")
    page.get_by_role("button", name="Start", exact=True).click()

    states = dict.fromkeys([*asked, "ada"], "refused") | {"ada--held": "running"}
    found = reach(url, **states)
    assert (found["many"].gpus, found["model"].models, found["ada"].gpus) == (9, "H100", 2)
    [run] = (run for run in runs_in(url) if run.started)
    assert (run.user, run.gpus, run.model) == ("ada", 1, "NVIDIA-L4")


def test_a_hub_that_keeps_no_history_says_so(start_hub, page):
    hub = start_hub("c.GPUSpawner.history_db_url = 'off'")
    assert hub.api("GET", "/gpus/usage").status_code == 404
    log_in(page, hub, "ada", to="/hub/gpus/usage")
    expect(page.get_by_role("alert")).to_contain_text("keeps no history")
    assert not list(hub.process.directory.glob("gpu-history*"))
