"""A dispatcher whose passes fail or do not end tries again, says so, and at last makes way."""

import asyncio
import json

import pytest
import requests
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from gpu_spawner.demo.process import LOOPBACK, free_ports
from gpu_spawner.queue import State, connect
from tests.cli.test_live_commands import checks, run
from tests.journeys.test_waiting import NO_WAIT_FOR_AN_ANSWER, await_renewals, join, told
from tests.support.browser import launch, log_in
from tests.support.dispatcher import published, reaches, status
from tests.support.faulty_dispatcher import Faults
from tests.support.manifests import wrapper
from tests.support.relay import HANG, is_write
from tests.support.waiting import eventually, until

soak = pytest.mark.soak
PASS_ERRORS = "gpu_spawner_dispatcher_errors_total", "pass"
WORKLOAD_ERRORS = "gpu_spawner_dispatcher_errors_total", "workload"
OVERDUE = ("gpu_spawner_pass_overdue_seconds",)
LONGEST_WAIT = ("gpu_spawner_longest_wait_seconds",)
SOON_STUCK = {"_STUCK_AFTER": 1, "_LOOK_EVERY": 0.1}


class Probed:
    """A dispatcher, as Kubernetes and Prometheus see it."""

    def __init__(self, start_dispatcher, **options):
        (self._port,) = free_ports(1)
        self._started = start_dispatcher(f"--port={self._port}", **options)

    def __getattr__(self, name):
        return getattr(self._started, name)

    def says(self, words):
        self._started.says(words)
        return self

    def healthz(self):
        return self._get("healthz").status_code

    def metric(self, series):
        families = text_string_to_metric_families(self._get("metrics").text)
        found = {(s.name, *s.labels.values()): s.value for one in families for s in one.samples}
        return found.get(series, -1)

    def _get(self, route):
        with requests.Session() as session:
            session.trust_env = False
            return session.get(f"http://{LOOPBACK}:{self._port}/{route}", timeout=30)


@pytest.fixture
def faults(cluster, tmp_path):
    cluster.add_node("gpu", gpus=1)
    return Faults(tmp_path)


@pytest.fixture
def start(start_dispatcher, faults):
    return lambda **options: Probed(start_dispatcher, launcher=faults.launcher, **options)


def holder(cluster):
    return (cluster.get("Lease", "gpu-spawner") or {}).get("spec", {}).get("holderIdentity")


def condition_is(cluster, expected):
    def matches():
        lease = cluster.get("Lease", "gpu-spawner")
        return lease and lease["metadata"]["annotations"].get("gpu-spawner/condition") == expected

    eventually(matches)


async def is_told_of_no_dispatcher(cluster, name):
    async with connect(cluster.kubeconfig) as queue:
        await until(queue.follow(name, cluster.namespace), State.WAITING, reason="no-dispatcher")


def test_after_any_exception_the_same_leader_tries_again(cluster, faults, start, subtests):
    faults.set(_PAUSES=[0.05] * 9)
    dispatcher = start()
    published(cluster, [])
    leader, waiting = holder(cluster), []
    cases = [
        ("decide", "stop-iteration"),
        ("decide", "cancelled"),
        ("pass", "stop-iteration"),
        ("pass", "cancelled"),
        ("publish", "stop-iteration"),
    ]
    for count, (where, what) in enumerate(cases, 1):
        with subtests.test(where=where, what=what):
            faults.set(where, what, times=1)
            waiting.append(f"wide-{count}")
            cluster.create(wrapper(waiting[-1], gpus=2))
            eventually(lambda count=count: dispatcher.metric(PASS_ERRORS) == count)
            published(cluster, waiting)

    cluster.create(wrapper("work"))
    reaches(cluster, "work", running=1)
    condition_is(cluster, None)
    assert (holder(cluster), dispatcher.healthz()) == (leader, 200)
    assert "next(iter(()))" in dispatcher.log()


def test_a_bug_that_one_workload_trips_is_counted_and_holds_up_no_other(cluster, faults, start):
    faults.set("workload", "stop-iteration")
    cluster.create_all(wrapper("cursed", gpus=2), wrapper("other"))
    dispatcher = start()
    reaches(cluster, "other", running=1)
    eventually(lambda: dispatcher.metric(WORKLOAD_ERRORS) > 1)
    assert dispatcher.log().count("cursed could not be judged") == 1
    assert (dispatcher.metric(PASS_ERRORS), dispatcher.healthz()) == (0, 200)


def test_passes_that_keep_failing_are_reported_and_end_the_process(cluster, faults, start):
    faults.set("decide", "error", _PAUSES=[0.05, 0.05, 600])
    cluster.create(wrapper("work"))
    first = start().says("Trying again in 600 s")
    condition_is(cluster, "failing")
    assert (first.healthz(), first.metric(PASS_ERRORS)) == (503, 3)
    assert first.metric(OVERDUE) > 0
    assert first.log().count("1 / 0") == 1
    assert "passes keep failing" in checks(cluster.kubeconfig)["dispatcher"]
    for command in (["status"], ["explain", "work"]):
        assert "passes keep failing" in run(cluster.kubeconfig, *command).stdout
    asyncio.run(is_told_of_no_dispatcher(cluster, "work"))

    faults.set("decide", "error", _PAUSES=[0.05])
    second = start().says("Standing by")
    first.process.terminate()
    assert second.process.wait(60) == 1
    assert "2 passes in a row failed" in second.log().splitlines()[-1]
    assert not holder(cluster)
    assert "None is running now" in checks(cluster.kubeconfig)["dispatcher"]


@pytest.mark.parametrize(
    ("where", "what", "frame"),
    [
        ("decide", "spin", "in _spin"),
        ("pass", "block", "in faulty_pass"),
        pytest.param("publish", "block", "in wait", marks=soak),
    ],
)
def test_a_stuck_leader_exits_and_a_standby_takes_over(
    cluster, faults, start, start_dispatcher, where, what, frame
):
    stuck = start()
    published(cluster, [])
    standby = Probed(start_dispatcher).says("Standing by")
    faults.set(where, what, **SOON_STUCK)
    cluster.create(wrapper("work"))

    condition_is(cluster, "stuck")
    stuck.says(frame)
    assert (stuck.healthz(), standby.healthz()) == (503, 200)
    assert stuck.metric(OVERDUE) > 0 == standby.metric(OVERDUE)
    assert "got stuck" in checks(cluster.kubeconfig)["dispatcher"]

    faults.set(where, what, _GIVE_UP_AFTER=1)
    assert stuck.process.wait(60) == 1
    assert "run it again" in stuck.log().splitlines()[-1]
    reaches(cluster, "work", running=1)
    condition_is(cluster, None)
    assert "dispatcher" not in checks(cluster.kubeconfig)


def test_a_pass_that_was_only_slow_takes_the_fault_back(cluster, faults, start):
    faults.set("decide", "slow", **SOON_STUCK)
    dispatcher = start()
    condition_is(cluster, "stuck")
    faults.set()
    condition_is(cluster, None)
    eventually(lambda: (dispatcher.healthz(), dispatcher.metric(OVERDUE)) == (200, 0))


def test_a_stuck_thread_does_not_hold_up_a_stop(cluster, faults, start):
    faults.set("decide", "block", **SOON_STUCK)
    dispatcher = start().says("stuck for")
    dispatcher.process.terminate()
    assert dispatcher.process.wait(30) == 0
    assert not holder(cluster)
    condition_is(cluster, "stuck")


@pytest.mark.parametrize(
    ("where", "what"), [("decide", "hold-the-gil"), pytest.param("pass", "spin", marks=soak)]
)
def test_a_process_whose_event_loop_cannot_run_exits_and_the_next_says_so(
    cluster, faults, start, where, what
):
    one_after_another = {"GPU_SPAWNER_SUPERVISOR": "test"}
    faults.set(where, what, _BLOCKED_AFTER=3, _LOOK_EVERY=0.1)
    first = start(env=one_after_another)
    assert first.process.wait(60) == 1
    assert "most recent call first" in first.log()

    faults.set("decide", "block")
    start(env=one_after_another)
    condition_is(cluster, "crashing")
    assert "died before" in checks(cluster.kubeconfig)["dispatcher"]


def test_a_slow_api_server_a_quiet_cluster_and_a_standby_are_not_stuck(
    cluster, faults, start, relay
):
    cluster.create_all(wrapper("holder"), wrapper("next"))
    leader = start(kubeconfig=relay.kubeconfig)
    reaches(cluster, "holder", running=1)
    reaches(cluster, "next", reason="waits-for-capacity")
    published(cluster, ["next"])
    standby = start().says("Standing by")
    faults.set(_STUCK_AFTER=3, _GIVE_UP_AFTER=3, _LOOK_EVERY=0.1)

    await_renewals(cluster, 1)
    writes, waited = [], leader.metric(LONGEST_WAIT)
    relay.before = lambda request: writes.append(request.path) if is_write(request) else None
    eventually(lambda: leader.metric(LONGEST_WAIT) > waited + 4)
    assert (writes, leader.metric(OVERDUE)) == ([], 0)

    relay.after = lambda request: HANG if is_write(request) else None
    cluster.delete("AppWrapper", "holder")
    eventually(lambda: leader.metric(OVERDUE) > 4)
    assert (leader.healthz(), standby.healthz(), standby.metric(OVERDUE)) == (200, 200, 0)
    assert "stuck" not in leader.log() + standby.log()
    assert "dispatcher" not in checks(cluster.kubeconfig)


@soak
def test_an_outage_is_neither_a_failure_nor_a_stuck_pass(cluster, faults, start):
    dispatcher = start()
    published(cluster, [])
    faults.set(_STUCK_AFTER=3, _GIVE_UP_AFTER=3, _PAUSES=[])
    cluster.plane.stop_api_server()
    dispatcher.says("Cannot take the Lease")
    assert (dispatcher.healthz(), dispatcher.metric(PASS_ERRORS)) == (200, 0)
    cluster.plane.start_api_server()
    cluster.create(wrapper("work"))
    reaches(cluster, "work", running=1, timeout=90)


@soak
def test_users_are_told_while_a_hubs_dispatcher_gets_stuck_again_and_again(
    cluster, faults, start_hub
):
    faults.set("decide", "block", **SOON_STUCK, _GIVE_UP_AFTER=1)
    command = f"c.JupyterHub.services[-1]['command'][:3] = {faults.launcher!r}"
    hub = start_hub(NO_WAIT_FOR_AN_ANSWER + command)
    eventually(lambda: hub.log().count("Leading as") > 1)

    # The next one holds a fresh Lease, and has found nothing wrong with itself.
    faults.set("decide", "block", _STUCK_AFTER=600, _GIVE_UP_AFTER=600)
    await_renewals(cluster, 1)
    join(hub, cluster, "ada")
    assert told(hub, "ada", "The queue is not running")["queue"]["reason"] == "no-dispatcher"
    assert "got stuck" in checks(cluster.kubeconfig)["dispatcher"]
    assert json.loads(run(cluster.kubeconfig, "status", "-o", "json").stdout)["problem"]
    with launch() as browser:
        log_in(page := browser.new_page(), hub, "bo")
        page.goto(f"{hub.url}/hub/spawn")
        page.get_by_label("GPUs").select_option("1")
        expect(page.locator("body")).to_contain_text("The queue is not running")
    assert status(cluster, "jupyter-ada") == {}

    faults.set(**SOON_STUCK, _GIVE_UP_AFTER=3)
    hub.wait_until_ready("ada")
    eventually(lambda: "dispatcher" not in checks(cluster.kubeconfig))
