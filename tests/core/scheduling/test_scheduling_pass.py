import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.constraints import Placement
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.ledger import NamespaceQuota
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.manifests import GPU
from tests.support.records import node, pod, pod_set, quota, snapshot, workload

LONG = Settings().keep_room_after


def admitted(*records, now=0, **fields):
    return [work.name for work in whole_pass(snapshot(*records, **fields), now).admitted]


def running(gpus, team=""):
    return workload(gpus=gpus, team=team, phase=Phase.RUNNING)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param({"priority": 1, "created": 9}, {"created": 1}, id="priority"),
        pytest.param({"created": 1, "first_seen": 9}, {"created": 2}, id="then age"),
        pytest.param({"first_seen": 1.1}, {"first_seen": 1.2}, id="then arrival"),
        pytest.param(
            {"phase": Phase.PREEMPTING}, {"priority": 9}, id="room freed for it is its own"
        ),
        pytest.param({"phase": Phase.OFFERED}, {"priority": 9}, id="so is room held for it"),
        pytest.param({}, {"priority": 9, "phase": Phase.AWAY}, id="those away are passed"),
        pytest.param({}, {"priority": 9, "not_before": 5}, id="so are the paused"),
    ],
)
def test_the_order_of_the_line(first, second):
    line = [workload(gpus=1, name="a", **second), workload(gpus=1, name="z", **first)]
    assert admitted(node(gpus=1), *line) == ["z"]


@pytest.mark.parametrize(("gpus", "expected"), [(2, []), (3, ["gang"])])
def test_work_starts_only_if_all_its_pods_fit_at_once(gpus, expected):
    gang = workload(pod_set(gpus=1, count=3), name="gang")
    assert admitted(node(gpus=gpus), gang) == expected


def test_requeued_work_waits_for_its_own_old_pods_to_go():
    old = pod("n", gpus=1, member=Membership("again"))
    assert admitted(node("n", gpus=4), old, workload(gpus=1, name="again")) == []


def large_then_small(large_team="", small_team="", large=2):
    return [
        workload(gpus=large, name="large", team=large_team),
        workload(gpus=1, name="small", team=small_team, created=1),
    ]


@pytest.mark.parametrize(
    "limit",
    [
        pytest.param([node(gpus=2)], id="room"),
        pytest.param([node(gpus=8), quota("default", gpus=2)], id="quota"),
    ],
)
@pytest.mark.parametrize(("now", "expected"), [(LONG - 1, ["small"]), (LONG, [])])
def test_small_work_passes_large_work_until_that_has_waited_long(limit, now, expected):
    assert admitted(*limit, running(1), *large_then_small(), now=now) == expected


def test_room_is_kept_on_no_more_nodes_than_it_needs():
    nodes = [node("a", gpus=2), pod("a", gpus=1), node("b", gpus=2), pod("b", gpus=1)]
    last = workload(gpus=1, created=2)
    assert admitted(*nodes, *large_then_small(), last, now=LONG) == ["small"]


@pytest.mark.parametrize("limit", [[node(gpus=2)], [node(gpus=8), quota("default", gpus=2)]])
def test_work_that_can_never_run_holds_up_nobody(limit):
    assert admitted(*limit, *large_then_small(large=3), now=LONG) == ["small"]


def test_a_team_that_waits_for_its_own_limit_idles_nothing_that_others_share():
    tree = [quota("root", gpus=4), quota("a", "root", gpus=3, hard=True), quota("b", "root")]
    line = large_then_small("a", "b")
    assert admitted(node(gpus=8), *tree, running(3, "a"), *line, now=LONG) == ["small"]


def capped(namespace):
    key = f"requests.{GPU}"
    return [NamespaceQuota(namespace, "cap", Resources({key: 2}), Resources({key: 1}))]


def test_work_that_waits_for_its_resource_quota_idles_nothing_in_other_namespaces():
    large, small = large_then_small()
    large = Workload("capped", "large", large.request)
    records = node(gpus=8), quota("default", gpus=2), large, small
    assert admitted(*records, now=LONG, namespace_quotas=capped("capped")) == ["small"]


def test_small_work_cannot_starve_large_work_of_a_resource_quota():
    line = large_then_small()
    assert admitted(node(gpus=8), *line, now=LONG, namespace_quotas=capped("hub")) == []


def rival(**fields):
    return pod(**{"gpus": 1, "phase": "Pending", "placement": Placement()} | fields)


FULL = [node("n", gpus=1), pod("n", gpus=1)]
LINE = [workload(gpus=1, name="head"), workload(gpus=1, name="next", created=1)]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        pytest.param([rival()], ["head"], id="the head alone"),
        pytest.param([], [], id="no rival"),
        pytest.param([rival(gpus=0, cpu=1)], [], id="it wants no GPU"),
        pytest.param([rival(gpus=2)], [], id="it can never run"),
        pytest.param([rival(priority=-10)], [], id="a placeholder"),
        pytest.param([rival(terminating=True)], [], id="it is leaving"),
        pytest.param([rival(), running(1)], [], id="one of ours is there already"),
        pytest.param(
            [rival(), quota("default", gpus=1), pod("n", gpus=1, member=Membership("old"))],
            [],
            id="quota holds",
        ),
    ],
)
def test_the_head_goes_to_the_scheduler_when_outside_pods_compete(records, expected):
    assert admitted(*FULL, *LINE, *records) == expected


def test_work_with_no_pods_starts_behind_work_that_was_admitted_blind():
    limited = {"time_limit": 600, "admitted_at": 1}
    records = [
        node("n", gpus=1),
        workload(gpus=1, name="holder", phase=Phase.RUNNING, **limited),
        workload(gpus=1, name="paused", not_before=0, time_limit=600, created=1),
        workload(pod_set(gpus=1, count=0), name="empty", created=3),
        workload(pod_set(gpus=1, resources={"example.com/dra": 1}), name="blind", created=2),
    ]
    assert admitted(*records, now=5, dra_resources={"example.com/dra"}) == ["blind", "empty"]


def test_a_workload_that_trips_a_bug_gets_a_verdict_and_holds_up_nobody():
    broken = workload(gpus=1, name="broken", not_before=None)
    line = whole_pass(snapshot(node(gpus=1), broken, workload(gpus=1, name="next", created=1)), 0)

    assert [work.name for work in line.admitted] == ["next"]
    assert line.verdicts[broken.key].outcome is Outcome.INVALID
    assert list(line.errors) == [broken.key]


@pytest.mark.parametrize(("started", "expected"), [(False, []), (True, ["next"])])
def test_pods_that_cannot_be_labelled_take_their_room_twice_only_at_first(started, expected):
    train = workload(
        pod_set(gpus=4, item="TrainJob/t"), phase=Phase.RUNNING if started else Phase.STARTING
    )
    assert (
        admitted(node("n", gpus=8), train, pod("n", gpus=4), workload(gpus=1, name="next"))
        == expected
    )
