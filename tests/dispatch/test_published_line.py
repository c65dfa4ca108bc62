"""The dispatcher publishes the line, and everybody else reads it."""

import json

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.dispatch.transitions import WITH_FIGURES
from gpu_spawner.queue import State, connect
from tests.support.dispatcher import published, reaches
from tests.support.manifests import GPU, quota, subtree, wrapper
from tests.support.waiting import until
from tests.support.webhook import READ, rule

HOUR = {"dispatchDuration": {"limit": 3600}}


def run(cluster, *args):
    return CliRunner().invoke(main, args, env={"KUBECONFIG": str(cluster.kubeconfig)}).stdout


def places(cluster):
    seen = json.loads(run(cluster, "status", "-o", "json"))
    return {one["name"]: one["position"] for one in seen["line"]}, seen["line_as_of"]


def test_readers_follow_the_dispatchers_own_namespaces(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    cluster.create(wrapper("holder", schedulingSpec=HOUR))
    start_dispatcher("--namespace", cluster.namespace)
    reaches(cluster, "holder", running=1)
    unserved = wrapper("unserved", priority=9)
    unserved["metadata"]["namespace"] = "default"
    cluster.create_all(
        unserved, wrapper("late"), wrapper("urgent", priority=1, schedulingSpec=HOUR)
    )

    line = published(cluster, ["urgent", "late"])

    assert line["late"]["starts_by"] == line["urgent"]["starts_by"] + 3660
    positions, as_of = places(cluster)
    assert (positions["urgent"], positions["late"], as_of) == (1, 2, None)


@pytest.mark.soak
def test_a_line_whose_dispatcher_has_gone_is_shown_with_its_age(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(wrapper("holder"), wrapper("next"))
    dispatcher = start_dispatcher()
    published(cluster, ["next"])

    dispatcher.process.terminate()
    dispatcher.process.wait()
    cluster.create(wrapper("urgent", priority=1))

    positions, as_of = places(cluster)
    assert positions == {"next": 1, "urgent": None}
    assert as_of
    for command in (["status"], ["explain", "next"]):
        assert "The line is shown as it was" in run(cluster, *command)


async def test_a_changed_figure_is_not_written_to_everyone_who_waits(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=8)
    names = [f"work-{index:02}" for index in range(WITH_FIGURES + 6)]
    cluster.create_all(*quota(8, {"default": 1}, hard=["default"]), *map(wrapper, names))
    start_dispatcher()
    last = reaches(cluster, names[-1], reason="waits-for-quota")
    assert "gpu-spawner explain" in last["message"]
    version = cluster.get("AppWrapper", names[-1])["metadata"]["resourceVersion"]

    raised = subtree("teams", {"default": 2}, "root", ["default"])
    cluster.patch("QuotaSubtree", "teams", {"spec": raised["spec"]})

    figures = f"it asks for 1 {GPU}, and quota node default in tree teams is using 2 of 2."
    reaches(cluster, names[2], message=f"Waiting for quota: {figures}")
    async with connect(cluster.kubeconfig) as queue:
        progress = await until(
            queue.follow(names[-1], cluster.namespace), State.WAITING, position=len(names) - 2
        )
    assert figures in progress.message
    assert cluster.get("AppWrapper", names[-1])["metadata"]["resourceVersion"] == version


async def test_without_the_right_to_publish_places_are_still_told(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(wrapper("holder"), wrapper("next"))
    writes = rule("get create update", "leases", "pods", "appwrappers/status")
    account = cluster.kubeconfig_for(cluster_rules=[READ, writes, rule("create", "configmaps")])
    start_dispatcher(kubeconfig=account).says("Cannot publish the line")

    async with connect(cluster.kubeconfig) as queue:
        await until(queue.follow("next", cluster.namespace), State.WAITING, position=1)
