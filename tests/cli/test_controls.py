"""`promote`, `hold`, `resume` and `extend`, with a real dispatcher."""

import time

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.core.messages import controls
from gpu_spawner.formats.appwrapper.status import moment
from gpu_spawner.formats.appwrapper.wrapper import EXTEND
from tests.support.dispatcher import finish, published, reaches, status
from tests.support.manifests import wrapper
from tests.support.waiting import eventually

HOUR = 3600
READS = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}
WRITES = {"apiGroups": ["*"], "resources": ["appwrappers", "events"], "verbs": ["*"]}
ADMINISTERS = {"apiGroups": ["*"], "resources": ["appwrappers/status"], "verbs": ["update"]}


def run(kubeconfig, *args, exits=0):
    result = CliRunner().invoke(main, args, env={"KUBECONFIG": str(kubeconfig)})
    assert result.exit_code == exits, (result.output, result.exception)
    return result.output


def timed(name, user="", gpus=1):
    limit = {"dispatchDuration": {"limit": HOUR}}
    return wrapper(name, gpus=gpus, annotations={"gpu-spawner/user": user}, schedulingSpec=limit)


def test_an_admin_orders_the_line_and_an_author_cannot(cluster, start_dispatcher):
    admin = cluster.kubeconfig_for([WRITES, ADMINISTERS], [READS])
    author = cluster.kubeconfig_for([WRITES], [READS])
    cluster.add_node("gpu", gpus=1)
    dispatcher = start_dispatcher()
    cluster.create(timed("running"))
    reaches(cluster, "running", running=1)
    cluster.create_all(timed("a"), timed("b", "bo"))
    forged = {"status": {"controls": {"promotedAt": "2100-01-01T00:00:00Z"}}}
    cluster.create(timed("c") | forged)
    cluster.patch("AppWrapper", "c", forged)
    published(cluster, ["a", "b", "c"])
    assert "update appwrappers/status" in run(author, "promote", "c", exits=1)

    assert "front of the line" in run(admin, "promote", "bo")
    places = published(cluster, ["b", "a", "c"])
    assert [place["moved"] for place in places.values()] == ["", controls.LATER, ""]

    begins = moment(time.time() + 2 * HOUR).isoformat(timespec="minutes")
    run(cluster.kubeconfig, "reserve", "repair", "--node", "gpu", "--from", begins)
    eventually(lambda: cluster.get("Reservation", "repair").get("status"))

    dispatcher.kill()
    run(admin, "hold", "b")
    said = run(admin, "extend", "running", "--by", "2h")
    assert "runs into the maintenance of node gpu (reservation repair)" in said
    assert "leaves 10 minutes" in run(admin, "extend", "running", "--by", "-1d")
    assert 600 <= status(cluster, "running")["terms"]["timeLimit"] < 900
    cluster.delete("Lease", "gpu-spawner")
    start_dispatcher()
    cluster.patch("AppWrapper", "running", {"metadata": {"annotations": {EXTEND: "1"}}})
    answer = eventually(lambda: status(cluster, "running").get("extension"))
    assert answer == {"request": "1", "notice": controls.NO_MORE_TIME}
    finish(cluster, "running")
    reaches(cluster, "a", running=1)
    assert status(cluster, "b")["reason"] == "held"
    assert "gpu-spawner resume" in run(admin, "explain", "b")

    run(admin, "resume", "b")
    finish(cluster, "a")
    reaches(cluster, "b", running=1)
    assert "no longer in line" in run(admin, "hold", "b", exits=1)
    ours = (one for one in cluster.list("Event") if one["source"] == {"component": "gpu-spawner"})
    events = [
        one
        for one in ours
        if one["type"] == "Normal" and one["involvedObject"]["kind"] == "AppWrapper"
    ]
    assert sorted((one["involvedObject"]["name"], one["reason"]) for one in events) == [
        ("b", "Held"),
        ("b", "Promoted"),
        ("b", "Resumed"),
        ("running", "Extended"),
        ("running", "Shortened"),
    ]
    who = f"system:serviceaccount:{cluster.namespace}:{admin.name} "
    assert all(one["message"].startswith(who) for one in events)


def test_a_promotion_is_for_what_was_asked_and_by_whom(cluster):
    cluster.create_all(timed("ada"), timed("thesis", "ada"))
    assert "could mean any of" in run(cluster.kubeconfig, "promote", "ada", exits=2)
    run(cluster.kubeconfig, "promote", f"{cluster.namespace}/ada")
    assert '"promoted": true' in run(cluster.kubeconfig, "status", "-o", "json")
    cluster.patch("AppWrapper", "ada", {"spec": timed("ada", gpus=8)["spec"]})
    assert '"promoted": true' not in run(cluster.kubeconfig, "status", "-o", "json")


@pytest.mark.parametrize("by", ["soon", "0", "--2h", "", "99999d"])
def test_a_bad_change_of_time_is_named(by):
    assert "'--by'" in run("no-cluster", "extend", "ada", f"--by={by}", exits=2)
