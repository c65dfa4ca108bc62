"""What the dispatcher cannot see: nodes in an outage, and a cloud's undeclared pools."""

import json
from datetime import UTC, datetime

import pytest
from aiohttp import web
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.core.messages import users
from tests.support.dispatcher import published, reaches, status
from tests.support.manifests import pod, wrapper
from tests.support.waiting import eventually

CLOUD = {"cloud.google.com/gke-nodepool": "gpus"}


@pytest.mark.parametrize("code", [500, 403], ids=["failing", "refused in passing"])
def test_nothing_is_admitted_while_nodes_cannot_be_read(cluster, relay, start_dispatcher, code):
    cluster.add_node("gpu", gpus=1)
    names = ["a", "b", "c"]
    cluster.create_all(*map(wrapper, names))
    asked = []

    def without_nodes(request):
        asked.append(request.path.rpartition("/")[2])
        return web.Response(status=code) if asked[-1] == "nodes" else None

    relay.before = without_nodes
    start_dispatcher(kubeconfig=relay.kubeconfig)
    if code == 500:
        assert "keeps its place" in reaches(cluster, "c", reason="unknown")["message"]
    else:
        eventually(lambda: asked.count("selfsubjectaccessreviews") > 2)
    assert cluster.list("Pod") == []

    relay.before = lambda request: None
    reaches(cluster, "a", running=1)
    published(cluster, ["b", "c"])


def autoscaler_says(cluster, name, reason):
    def refused():
        found = cluster.get("Pod", name)
        return found and found["status"].get("conditions") and found["metadata"]

    meta = eventually(refused)
    about = {"kind": "Pod", **{field: meta[field] for field in ("name", "namespace", "uid")}}
    header = {"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": name}}
    # KubeSpawner sorts Events by time, so one without a time would fail a later test's hub.
    now = datetime.now(UTC).isoformat()
    cluster.create(header | {"involvedObject": about, "reason": reason, "lastTimestamp": now})


def pods(cluster):
    return {found["metadata"]["name"] for found in cluster.list("Pod")}


def test_a_cloud_at_its_max_size_has_a_line(cluster, start_dispatcher):
    cluster.add_node("gpu-1", gpus=1, labels=CLOUD)
    names = ["a", "b", "c", "d", "e"]
    limits = {"dispatchDuration": {"limit": 3600}, "requeuing": {"maxNumRequeuings": 1}}
    start_dispatcher().says("Dispatching")
    for name in names:
        cluster.create(wrapper(name, pod(name, 1), schedulingSpec=limits))
        reaches(cluster, name, **{"running" if name == "a" else "pending": 1})

    autoscaler_says(cluster, "d", "NotTriggerScaleUp")
    line = published(cluster, ["c", "d", "e"])
    assert [place["position"] for place in line.values()] == [1, 2, 3]
    eventually(lambda: pods(cluster) == {"a", "b"})
    eventually(lambda: published(cluster, ["c", "d", "e"])["e"]["starts_by"])

    # A GPU that frees goes to the first, and only the next takes its place.
    freed = datetime.now().astimezone()
    cluster.delete("AppWrapper", "a")
    assert datetime.fromisoformat(reaches(cluster, "b", running=1)["startedat"]) > freed
    published(cluster, ["d", "e"])
    eventually(lambda: pods(cluster) == {"b", "c"})

    cluster.add_node("gpu-2", gpus=1, labels=CLOUD)
    eventually(lambda: pods(cluster) == {"b", "c", "d", "e"})
    assert not any("numberOfRequeueings" in status(cluster, name) for name in names[1:])


def test_a_pool_at_zero_is_not_said_to_add_nothing_while_a_machine_is_coming(
    cluster, start_dispatcher
):
    cluster.add_node("cpu", labels=CLOUD)
    limit = {"dispatchDuration": {"limit": 3600}}
    cluster.create_all(*(wrapper(name, schedulingSpec=limit) for name in "ab"))
    cluster.create(wrapper("wide", gpus=2))
    start_dispatcher()
    autoscaler_says(cluster, "b", "TriggeredScaleUp")
    autoscaler_says(cluster, "a", "NotTriggerScaleUp")
    autoscaler_says(cluster, "wide", "NotTriggerScaleUp")
    reaches(cluster, "wide", notice=users.NO_MACHINE_OFFERED)
    assert pods(cluster) == {"a", "b", "wide"}
    assert "ceiling" not in status(cluster, "a")

    # Their time limits have not begun.
    shown = CliRunner().invoke(
        main, ["status", "-o", "json"], env={"KUBECONFIG": str(cluster.kubeconfig)}
    )
    assert [holder["ends_at"] for holder in json.loads(shown.stdout)["holders"]] == [None] * 3
