"""The keys of the JSON that commands print. The hub's are in `test_hub.py`."""

import json

from gpu_spawner.demo.deployment import Connection, Workspace
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.demo.stand_ins.machines import pool_manifest
from tests.compatibility.commands import on_cluster, on_files
from tests.compatibility.shapes import missing_keys
from tests.support.dispatcher import reaches
from tests.support.manifests import model, quota, wrapper
from tests.support.serving import runtime, service
from tests.support.waiting import eventually

STATUS = """
    backend problem
    models.model models.title models.total models.free models.can_grow
    nodes.name nodes.model nodes.title nodes.total nodes.used nodes.in_service
    quotas.tree quotas.node quotas.resource quotas.used quotas.quota quotas.hard
    holders.namespace holders.name holders.gpus holders.user holders.server holders.team
    holders.since holders.queued holders.nodes holders.pods holders.ends_at
    line.namespace line.name line.gpus line.user line.server line.team line.since line.queued
    line.position line.reason line.message line.starts_by
"""
CHECKS = {"access", "settings", "crds", "backend", "dispatcher", "gpu-nodes", "quota", "webhook"}


def test_status(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1, labels=model("T4"))
    cluster.create_all(*quota(2, {"default": 2}), wrapper("holder"))
    start_dispatcher()
    reaches(cluster, "holder", running=1)
    cluster.create(wrapper("next"))

    seen = eventually(lambda: (found := on_cluster("status", cluster))["line"] and found)

    assert missing_keys(seen, STATUS) == set()
    assert seen["backend"] == "builtin"


def test_doctor(cluster):
    cluster.create_all(*quota(1, {"vision": 1}))
    rows = on_cluster("doctor", cluster)

    assert missing_keys(rows, "check result message") == set()
    assert {row["check"] for row in rows} >= CHECKS
    assert {row["result"] for row in rows} >= {"ok", "warning", "failed"}


def test_simulate():
    pool = pool_manifest("gpus", maximum=1, gpus=1)
    pool["spec"]["template"]["spec"]["taints"] = []
    rows = on_files("simulate --scale-up", pool, wrapper("work"))

    assert missing_keys(rows, "name outcome message adds.gpus") == set()


def test_replay(tmp_path):
    (runs := tmp_path / "runs.csv").write_text("name,submitted,duration,gpus\nwork,0,60,2\n")
    found = on_files(f"replay --runs {runs}", nodes.manifest("gpu", gpus=1))
    figures = "runs never_started wait_mean wait_p95 utilisation cut_short evicted"

    assert missing_keys(found, figures) == set()
    assert missing_keys(found["teams"]["default"], figures) == set()
    assert missing_keys(found["reasons"], "runs first outcome message") == set()


def test_serving_options():
    rows = on_files("serving options", runtime("2"))

    assert missing_keys(rows, "runtime namespace choices") == set()


def test_serving_check():
    rows = on_files("serving check", runtime("2"), service(1))

    assert missing_keys(rows, "name allowed message warnings") == set()


def test_the_demos_announcement(tmp_path):
    workspace = Workspace(tmp_path)
    with workspace.lock(), workspace.announce(Connection("a", "b", "c", "d")):
        announced = json.loads((tmp_path / "demo.json").read_text())

    assert missing_keys(announced, "url token kubeconfig namespace") == set()
