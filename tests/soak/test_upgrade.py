"""From the last release to today's code, with work running and waiting."""

from contextlib import ExitStack

import pytest

from gpu_spawner.demo.hub import Hub
from tests.compatibility.commands import on_cluster
from tests.support.dispatcher import reaches, status
from tests.support.hub import HubDriver, hub_config
from tests.support.manifests import quota, wrapper
from tests.support.waiting import eventually
from tests.support.webhook import replica, why_waiting

ONE = {"gpu": 1}
# A start that is never told its place then fails, and its progress stream ends.
GIVE_UP = "c.GPUSpawner.queue_timeout = 120\n"
NO_DISPATCHER = "gpu_spawner.hub.configure(c, dispatcher=False)\n"


@pytest.fixture
def start_released_hub(released, cluster, tmp_path):
    with ExitStack() as stack:

        def start(config=""):
            hub = Hub(
                tmp_path,
                cluster.kubeconfig,
                cluster.namespace,
                config=hub_config(GIVE_UP + config, lab=False),
                env=released.env,
                drop_ins=released.drop_ins,
            )
            # pytest shows this only for a test that fails.
            stack.callback(lambda: hub.log.exists() and print(hub.log.read_text()))
            return HubDriver(stack.enter_context(hub))

        yield start


def upgrade(hub, build, *, kill=False):
    hub.process.env, hub.process.drop_ins = build.env, build.drop_ins
    hub.restart(kill=kill)


def gated(name):
    """A model server's pod, as the release's webhook stores it."""
    manifest = replica(name, schedulingGates=[{"name": "gpu-spawner/quota"}])
    manifest["metadata"]["labels"]["gpu-spawner/gated"] = "true"
    return manifest


def join(hub, user, position):
    """Ask for a server, and follow it until its user is told why it waits, and this place."""
    hub.start(user, ONE)
    told(hub, user, position)


def told(hub, user, position):
    wanted = {"reason": "waits-for-quota", "position": position}.items()
    heard = []
    for event in hub.progress(user):
        if event.get("queue", {}).items() >= wanted and "quota" in event["message"]:
            return
        heard.append(event["message"])
    pytest.fail(f"{user} was never told of quota and place {position}, only: {heard}")


def running(cluster):
    pods = cluster.list("Pod")
    return {one["metadata"]["name"] for one in pods if one["status"]["phase"] == "Running"}


def uids(cluster):
    found = cluster.list("Pod") + cluster.list("AppWrapper")
    return {(one["kind"], one["metadata"]["name"]): one["metadata"]["uid"] for one in found}


def leader(cluster):
    return cluster.get("Lease", "gpu-spawner")["spec"].get("holderIdentity")


# A hub's own dispatcher is replaced with it. The chart's may be replaced before the hub, or after.
@pytest.mark.parametrize("how", ["stop the hub", "kill the hub", "dispatcher first", "hub first"])
def test_nothing_restarts_or_loses_its_place(
    cluster, start_released_hub, start_dispatcher, released, today, audit, how
):
    def upgrade_the_charts_dispatcher():
        # As in a rolling update, the old one is stopped once the new one is up.
        new = start_dispatcher(env=today.env).says("Standing by")
        of_the_chart.process.terminate()
        new.says("Dispatching")

    # The node has room to spare, so only a quota that is still charged keeps the rest waiting.
    cluster.add_node("gpu", gpus=8)
    cluster.create_all(*quota(3, {"default": 3}), wrapper("batch"), gated("model"))
    of_the_chart = start_dispatcher(env=released.env) if how.endswith("first") else None
    hub = start_released_hub(NO_DISPATCHER if of_the_chart else "")
    hub.start("holder", ONE)
    started = hub.wait_until_ready("holder")["started"]
    holders = {"jupyter-holder", "batch", "model"}
    eventually(lambda: running(cluster) == holders)

    # Neither their names nor their kinds sort into this order.
    line = ["jupyter-zoe", "next-model", "next-batch", "jupyter-ada"]
    join(hub, "zoe", 1)
    cluster.create(gated("next-model"))
    eventually(lambda: why_waiting(cluster.get("Pod", "next-model")))
    cluster.create(wrapper("next-batch"))
    reaches(cluster, "next-batch", reason="waits-for-quota")
    join(hub, "ada", 4)
    before, old_leader = uids(cluster), leader(cluster)
    admitted = {name: status(cluster, name)["admittedat"] for name in ("jupyter-holder", "batch")}
    assert released.ran("hub")
    assert released.ran("dispatcher")

    if how == "dispatcher first":
        upgrade_the_charts_dispatcher()
    upgrade(hub, today, kill=how == "kill the hub")
    if how == "hub first":
        upgrade_the_charts_dispatcher()

    eventually(lambda: leader(cluster) not in (old_leader, "", None))
    assert today.ran("hub")
    assert today.ran("dispatcher")
    assert hub.wait_until_ready("holder")["started"] == started
    # A restart of the hub ends each wait and keeps its place. The last in line comes back first.
    eventually(lambda: not (hub.server("zoe") or hub.server("ada")))
    hub.start("ada", ONE)
    join(hub, "zoe", 1)
    told(hub, "ada", 4)
    eventually(lambda: [one["name"] for one in on_cluster("status", cluster)["line"]] == line)
    assert (uids(cluster), running(cluster)) == (before, holders)
    assert {name: status(cluster, name)["admittedat"] for name in admitted} == admitted

    hub.stop("holder")
    hub.wait_until_ready("zoe")
    assert running(cluster) == {"batch", "model", "jupyter-zoe"}
    cluster.delete("AppWrapper", "batch")
    eventually(lambda: running(cluster) == {"model", "jupyter-zoe", "next-model"})
    cluster.delete("Pod", "model")
    eventually(lambda: running(cluster) == {"jupyter-zoe", "next-model", "next-batch"})
    told(hub, "ada", 1)
    cluster.delete("Pod", "next-model")
    hub.wait_until_ready("ada")
    # The audit counts a pod's GPU even while the pod is gated.
    audit.passes(most_gpus=3 + 1, pods=[*holders, *line])
