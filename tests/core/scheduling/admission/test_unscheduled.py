"""Queueing for a pool that we cannot see."""

import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.admission.unscheduled import max_size_shown_at
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.records import node, pod, quota, snapshot, starts_by, workload

NOW = 1000
HOUR = {"time_limit": 3600}
FULL = [
    node("old", gpus=1),
    workload(gpus=1, name="holder", phase=Phase.RUNNING, admitted_at=NOW, **HOUR),
    pod("old", gpus=1, member=Membership("holder")),
]


def waiting(count, **fields):
    return [
        workload(gpus=1, name=f"w{at}", created=at, **HOUR, **fields) for at in range(1, count + 1)
    ]


def at_scheduler(name="first", **fields):
    return workload(gpus=1, name=name, phase=Phase.UNSCHEDULED, **HOUR, **fields)


def cloud(*records, now=NOW):
    return whole_pass(snapshot(*records, autoscaler=True), now)


def admitted(line):
    return [work.name for work in line.admitted]


def test_a_class_of_30_goes_to_the_scheduler_at_once():
    assert len(cloud(*FULL, *waiting(30)).admitted) == 30


def test_at_a_max_size_the_others_have_places_and_estimates_behind_the_first():
    line = cloud(*FULL, at_scheduler(max_size_node="old"), *waiting(2))

    assert not line.admitted
    assert line.positions.by_key == {"hub/w1": 1, "hub/w2": 2}
    assert [starts_by(line)[f"hub/w{at}"] - NOW for at in (1, 2)] == [7320, 10980]


def test_when_the_first_has_gone_only_the_next_takes_its_place():
    assert admitted(cloud(*FULL, *waiting(3, max_size_node="old"))) == ["w1"]


def test_a_new_node_lets_them_all_try_again():
    new = node("new", gpus=1, created=1), pod("new", gpus=1)
    assert admitted(cloud(*FULL, *new, *waiting(3, max_size_node="old"))) == ["w1", "w2", "w3"]


def test_another_shape_has_a_max_size_of_its_own():
    large = workload(gpus=2, name="large", created=9)
    assert admitted(cloud(*FULL, at_scheduler(max_size_node="old"), *waiting(1), large)) == [
        "large"
    ]


def test_a_pool_at_zero_that_cannot_grow_refuses_nobody():
    line = cloud(node(), at_scheduler(max_size_node="(none)"), *waiting(1))
    assert line.verdicts["hub/w1"].outcome is Outcome.WAITS_FOR_CAPACITY


@pytest.mark.parametrize(("priority", "recalled"), [(0, set()), (1, {"hub/first"})])
def test_the_first_makes_way_for_a_higher_priority(priority, recalled):
    line = cloud(*FULL, at_scheduler(max_size_node="old"), *waiting(1, priority=priority))
    assert line.to_requeue == recalled


def test_small_work_is_not_sent_to_the_scheduler_to_take_room_that_is_kept():
    large = workload(gpus=2, phase=Phase.UNSCHEDULED)
    line = cloud(
        node("n", gpus=2), pod("n", gpus=1), large, *waiting(1), now=Settings().keep_room_after
    )
    assert not line.admitted


@pytest.mark.parametrize(
    ("offered", "expected"),
    [
        pytest.param({"p": False}, 0, id="declined"),
        pytest.param({}, 10 + 120, id="no answer"),
        pytest.param({"earlier": False}, 10 + 120, id="its namesake was declined"),
        pytest.param({"p": True}, None, id="offered a machine"),
        pytest.param(None, 10 + 900, id="Events cannot be read"),
    ],
)
def test_when_a_pod_shows_that_no_machine_is_coming(offered, expected):
    pending = pod(gpus=1, uid="p", unschedulable="no room", unschedulable_since=10)
    assert max_size_shown_at([pending], offered, Settings()) == expected


def test_two_borrowers_of_something_else_do_not_recall_each_other():
    tree = quota("root", gpus=8), quota("a", "root"), quota("b", "root")
    holders = [workload(gpus=1, cpu=4, team=team, phase=Phase.RUNNING) for team in "ab"]
    first = workload(cpu=1, team="a", phase=Phase.UNSCHEDULED, max_size_node="n", admitted_at=1)
    line = cloud(node("n", gpus=2), *tree, *holders, first, workload(cpu=1, team="b", created=1))

    assert (line.admitted, line.to_requeue) == ([], set())
