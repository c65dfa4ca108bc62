"""A dispatcher that is killed between two writes, or robbed of the room that it gave out."""

import pytest

from gpu_spawner.demo.stand_ins.machines import pool_manifest
from tests.support.dispatcher import reaches, status
from tests.support.manifests import pod, quota, settings, wrapper
from tests.support.relay import ACCEPTED, BREAK, is_write
from tests.support.waiting import eventually


def work(name, team):
    return wrapper(name, pod(name, 1, tolerations=[{"operator": "Exists"}]), team=team)


def is_any_step(path):
    # Each leader publishes the line under its own name, so that is never a step forward.
    return not path.endswith("/gpu-spawner-line")


def is_a_step_that_must_not_be_repeated(path):
    return not {"pods", "machinesets", "nodes"}.isdisjoint(path.split("/"))


@pytest.mark.parametrize(
    "is_fatal",
    [is_a_step_that_must_not_be_repeated, pytest.param(is_any_step, marks=pytest.mark.soak)],
)
def test_killed_after_each_write_of_a_scale_up_an_eviction_and_a_scale_down(
    cluster, start_dispatcher, relay, audit, machine_controller, is_fatal
):
    cluster.add_node("gpu", gpus=1)
    cluster.create(pool_manifest("pool", maximum=2, gpus=1, boot_seconds=0.5))
    cluster.create_all(*quota(2, {"a": 1, "b": 1}), work("own", "a"), work("borrower", "a"))
    kills = []

    def one_write_at_a_time(done):
        while not done():
            cluster.delete("Lease", "gpu-spawner")
            flags = "--scale-up", "--reclaim", "--reclaim-notice=0"
            process = start_dispatcher(*flags, kubeconfig=relay.kubeconfig).process

            def kill(request, process=process):
                # A successor repeats the last create, and is refused. That changes nothing.
                if not (is_write(request) and request[ACCEPTED] and is_fatal(request.path)):
                    return None
                process.kill()
                kills.append((request.method, *request.path.split("/")[-2:]))
                return BREAK

            relay.after = kill
            eventually(lambda process=process: process.poll() is not None or done())
            process.kill()
            assert len(kills) < 80

    def size():
        return cluster.get("MachineSet", "pool")["spec"]["replicas"]

    one_write_at_a_time(lambda: status(cluster, "borrower").get("running"))
    assert ("PATCH", "machinesets", "pool") in kills
    cluster.create(work("owner", "b"))
    one_write_at_a_time(lambda: status(cluster, "owner").get("running"))
    assert ("DELETE", "pods", "borrower") in kills
    assert (size(), status(cluster, "borrower")["state"]) == (1, "Pending")

    cluster.create(settings(idleNodeTimeout="1s"))
    cluster.delete("AppWrapper", "borrower")
    cluster.delete("AppWrapper", "owner")
    one_write_at_a_time(lambda: size() == 0)
    assert any(plural == "nodes" for _, plural, _ in kills)
    eventually(lambda: [node["metadata"]["name"] for node in cluster.list("Node")] == ["gpu"])

    start_dispatcher()
    audit.passes(most_gpus=2, pods=["own", "borrower", "owner"], team="a")


def test_room_that_is_taken_between_admission_and_binding(cluster, start_dispatcher, relay, audit):
    def steal(request):
        if request.method == "POST" and request.path.endswith("/pods"):
            relay.before = lambda request: None
            cluster.create(pod("thief", cpu="8", nodeName="gpu"))

    relay.before = steal
    cluster.add_node("gpu", gpus=1, cpu="8")
    cluster.create_all(settings(unschedulableTimeout="1s"), wrapper("robbed"))
    start_dispatcher(kubeconfig=relay.kubeconfig)

    reaches(cluster, "robbed", reason="waits-for-capacity", numberOfRequeueings=1)
    assert cluster.get("Pod", "robbed") is None
    cluster.delete("ConfigMap", "gpu-spawner")
    cluster.delete("Pod", "thief")
    reaches(cluster, "robbed", running=1)
    audit.passes(most_gpus=1, pods=["thief", "robbed", "robbed"])


@pytest.mark.soak
def test_a_quiet_line_of_two_thousand_causes_no_write(cluster, start_dispatcher, relay):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*(wrapper(f"waiting-{index}") for index in range(2001)))
    renewals, writes = [], []

    def count(request):
        if request.method != "GET":
            (writes if is_write(request) else renewals).append(request.path)

    relay.after = count
    start_dispatcher(kubeconfig=relay.kubeconfig)
    eventually(lambda: len(writes) > 2001, timeout=300)
    eventually(lambda: all(one.get("status") for one in cluster.list("AppWrapper")))
    reaches(cluster, "waiting-0", running=1)

    before = len(writes), len(renewals)
    eventually(lambda: len(renewals) >= before[1] + 5)
    assert len(writes) == before[0]
