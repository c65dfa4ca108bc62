"""`promote`, `hold`, `resume` and `extend`, with a real dispatcher."""

import time

from gpu_spawner.core.messages import controls
from gpu_spawner.formats.appwrapper.status import moment
from gpu_spawner.formats.appwrapper.wrapper import EXTEND
from tests.support.controls import HOUR, run, timed
from tests.support.dispatcher import finish, published, reaches, status
from tests.support.waiting import eventually

READS = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}
WRITES = {"apiGroups": ["*"], "resources": ["appwrappers", "events"], "verbs": ["*"]}
ADMINISTERS = {"apiGroups": ["*"], "resources": ["appwrappers/status"], "verbs": ["update"]}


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
