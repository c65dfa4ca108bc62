"""After each fault no hard limit was passed, nothing was admitted twice, and the line moves."""

import json
import signal
from collections import Counter

from aiohttp import web

from gpu_spawner.demo.machines import pool_manifest
from tests.support.dispatcher import reaches, status
from tests.support.manifests import pod, quota, settings, wrapper
from tests.support.relay import ACCEPTED, is_write
from tests.support.waiting import eventually


def work(name, team, gpus=1):
    return wrapper(name, pod(name, gpus, tolerations=[{"operator": "Exists"}]), team=team)


def test_killed_after_every_write_of_a_scale_up_and_an_eviction(
    cluster, start_dispatcher, relay, history, machine_controller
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
                if changed := is_write(request) and request[ACCEPTED]:
                    process.kill()
                    kills.append(request.path.split("/")[-2:])
                return changed

            relay.after = kill
            eventually(lambda process=process: process.poll() is not None or done(), timeout=60)
            process.kill()
            assert len(kills) < 60

    one_write_at_a_time(lambda: status(cluster, "borrower").get("running"))
    cluster.create(work("owner", "b"))
    one_write_at_a_time(lambda: status(cluster, "owner").get("running"))

    assert ["machinesets", "pool"] in kills
    assert ["pods", "borrower"] in kills
    assert history.replay() == (2, {"own": 1, "borrower": 1, "owner": 1})
    assert cluster.get("MachineSet", "pool")["spec"]["replicas"] == 1
    assert status(cluster, "borrower")["state"] == "Pending"


def test_a_leader_that_was_paused_writes_nothing_when_it_wakes(
    cluster, start_dispatcher, relay, history
):
    cluster.add_node("gpu", gpus=4)
    cluster.create_all(*quota(1, {"a": 1}), *(work(name, "a") for name in "cba"))
    paused = start_dispatcher(kubeconfig=relay.kubeconfig)
    reaches(cluster, "c", running=1)
    paused.process.send_signal(signal.SIGSTOP)
    cluster.delete("AppWrapper", "c")
    start_dispatcher()
    reaches(cluster, "b", timeout=60, running=1)
    writes = []
    relay.after = lambda request: writes.append(request.path) if request.method != "GET" else None

    paused.process.send_signal(signal.SIGCONT)
    paused.says("Standing by: ")

    assert writes == []
    assert history.replay() == (1, {"c": 1, "b": 1})


def test_throttling_conflicts_expired_watches_and_lost_answers(
    cluster, start_dispatcher, relay, history
):
    seen = Counter()

    def every_other(kind):
        seen[kind] += 1
        return seen[kind] % 2

    def before(request):
        if request.query.get("watch") and seen[request.path] < 1 and every_other(request.path):
            return web.Response(text=json.dumps({"type": "ERROR", "object": {"code": 410}}) + "\n")
        if request.method == "PUT" and is_write(request) and every_other("put"):
            refusal = (429, {"Retry-After": "1"}) if every_other("kind") else (409, {})
            return web.json_response({"message": "later"}, status=refusal[0], headers=refusal[1])
        return None

    relay.before = before
    relay.after = lambda request: is_write(request) and every_other(f"answer to {request.method}")
    cluster.add_node("gpu", gpus=4)
    cluster.create_all(*quota(2, {"a": 2}), *(work(name, "a") for name in "dcba"))
    start_dispatcher(kubeconfig=relay.kubeconfig)

    for name in "dcba":
        reaches(cluster, name, timeout=60, running=1)
        cluster.delete("AppWrapper", name)

    peak, created = history.replay()
    assert peak <= 2
    assert created == dict.fromkeys("abcd", 1)
    assert seen["answer to POST"] >= 4


def test_room_that_is_taken_between_admission_and_binding(cluster, start_dispatcher, relay):
    def steal(request):
        if request.method == "POST" and request.path.endswith("/pods"):
            relay.before = lambda request: None
            cluster.create(pod("thief", 1, nodeName="gpu"))

    relay.before = steal
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(settings(unschedulableTimeout="1s"), wrapper("robbed"))
    start_dispatcher(kubeconfig=relay.kubeconfig)

    reaches(cluster, "robbed", reason="waits-for-capacity", numberOfRequeueings=1)
    cluster.delete("Pod", "thief")
    reaches(cluster, "robbed", running=1)


def test_a_quiet_line_of_two_thousand_causes_no_write(cluster, start_dispatcher, relay):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*(wrapper(f"waiting-{index}") for index in range(2001)))
    renewals, writes = [], []
    relay.after = lambda r: (
        (writes if is_write(r) else renewals).append(r.method) if r.method != "GET" else None
    )
    start_dispatcher(kubeconfig=relay.kubeconfig)
    eventually(lambda: len(writes) > 2001, timeout=300)
    eventually(lambda: all(one.get("status") for one in cluster.list("AppWrapper")), timeout=60)
    reaches(cluster, "waiting-0", running=1)

    before = len(writes), len(renewals)
    eventually(lambda: len(renewals) >= before[1] + 5)

    assert len(writes) == before[0]
