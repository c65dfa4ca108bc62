import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.records import node, pod, pod_set, quota, snapshot, workload

TREE = [quota("root", gpus=4), quota("a", "root", gpus=2), quota("b", "root", gpus=2)]
NODE = node("n", gpus=16)


def held(name, team, gpus=1, at=1, **fields):
    return workload(gpus=gpus, name=name, team=team, phase=Phase.RUNNING, admitted_at=at, **fields)


def placed(name, team, on, gpus=1, at=1, cpu=0):
    return held(name, team, gpus, at, cpu=cpu), pod(on, gpus=gpus, cpu=cpu, member=Membership(name))


def new(gpus=1, **fields):
    return workload(gpus=gpus, team="a", **fields)


def victims(*records, reclaim=True):
    return set(whole_pass(snapshot(*records, reclaim=reclaim), now=10).victims)


def names(*found):
    return {f"hub/{name}" for name in found}


BORROWERS = [held(f"b{at}", "b", at=at) for at in (1, 2, 3, 4)]
OWN = [held("own", "a", 2), held("other", "b", 2)]


@pytest.mark.parametrize(
    ("running", "preemptor", "expected"),
    [
        pytest.param(BORROWERS, new(), ["b4"], id="the newest borrower"),
        pytest.param(BORROWERS, new(2), ["b3", "b4"], id="as many as it takes"),
        pytest.param(BORROWERS, new(priority=-1), ["b4"], id="whatever its priority"),
        pytest.param(
            [held("low", "b", priority=-1), *BORROWERS[1:]], new(), ["low"], id="lowest first"
        ),
        pytest.param(
            [held("warned", "b", evict_at=20), *BORROWERS[1:]], new(), ["warned"], id="on notice"
        ),
        pytest.param(
            [held("large", "b", 3), held("small", "b", at=2)], new(2), ["large"], id="no spare one"
        ),
        pytest.param(OWN, new(priority=1), ["own"], id="lower priority in its own team"),
        pytest.param(OWN, new(), [], id="not equal priority"),
        pytest.param(BORROWERS, new(3), [], id="not in order to borrow"),
        pytest.param(BORROWERS, new(was_evicted=True), [], id="not once it has been evicted"),
        pytest.param(BORROWERS, new(phase=Phase.AWAY), [], id="not while its submitter is away"),
        pytest.param(BORROWERS[:3], new(), [], id="not when it fits anyway"),
    ],
)
def test_who_is_evicted(running, preemptor, expected):
    assert victims(NODE, *TREE, *running, preemptor) == names(*expected)


def test_nothing_is_evicted_unless_reclaim_is_on():
    assert not victims(NODE, *TREE, *BORROWERS, new(), reclaim=False)


def test_nobody_is_evicted_unless_the_preemptor_then_starts():
    assert not victims(NODE, pod("n", cpu=8), *TREE, *BORROWERS, new(cpu=1))


def test_a_team_within_its_guarantee_is_safe_from_any_priority():
    assert not victims(node(gpus=2), *TREE, held("b", "b", 2), new(priority=9))


@pytest.mark.parametrize(("department", "expected"), [(2, ["x"]), (3, [])])
def test_a_borrower_is_above_its_guarantee_at_every_node_below_the_shared_one(department, expected):
    tree = [*TREE[:2], quota("dept", "root", gpus=department), quota("x", "dept", gpus=1)]
    assert victims(node(gpus=3), *tree, held("x", "x", 3), new()) == names(*expected)


def test_work_that_is_leaving_is_counted_on_before_anyone_is_evicted():
    leaving = pod("n", gpus=1, member=Membership("gone", teams=(("teams", "b"),)))
    assert not victims(NODE, *TREE, *BORROWERS[:3], leaving, new())


def test_nobody_slips_into_room_that_is_being_cleared():
    line = [new(2), workload(gpus=1, team="b", created=1)]
    found = whole_pass(snapshot(NODE, *TREE, *BORROWERS[:3], *line, reclaim=True), now=10)
    assert (set(found.victims), found.admitted) == (names("b3"), [])


def test_a_borrower_that_is_no_help_does_not_shield_one_that_is():
    nodes = node("small", gpus=1), node("large", gpus=2)
    running = *placed("old", "b", "large", 2), *placed("young", "b", "small", at=2)
    assert victims(*nodes, *TREE, *running, new(2)) == names("old")


def test_eviction_stops_where_borrowing_does():
    nodes = node("small", gpus=1), node("large", gpus=2)
    running = *placed("x", "b", "large"), *placed("y", "b", "large"), *placed("z", "b", "small")
    assert not victims(*nodes, *TREE, *running, new(2))


CPU_TREE = [
    quota("root", gpus=8, cpu=32),
    quota("a", "root", gpus=4, cpu=16),
    quota("b", "root", gpus=4, cpu=1),
]


@pytest.mark.parametrize(
    ("other_node", "pods"),
    [
        pytest.param([], pod_set(gpus=1, cpu=4, count=2), id="each node has CPU for its share"),
        pytest.param([pod("m", cpu=8)], pod_set(gpus=1, cpu=4), id="only another node lacks CPU"),
    ],
)
def test_borrowing_a_resource_that_is_not_short_costs_nothing(other_node, pods):
    nodes = node("n", gpus=1), node("m", gpus=1), *other_node
    assert not victims(*nodes, *CPU_TREE, *placed("b", "b", "n", cpu=2), workload(pods, team="a"))


def test_two_preemptors_evict_no_more_than_they_need_together():
    tree = [quota("root", gpus=6), *(quota(team, "root", gpus=2) for team in "abc")]
    running = [held(f"{team}{at}", team, at=at) for team in "bc" for at in (1, 2, 3)]
    assert victims(NODE, *tree, *running, new(), new()) == names("b3", "c3")


@pytest.mark.parametrize(("needs_confirmation", "evicted"), [(False, ["b2"]), (True, [])])
def test_an_offer_that_may_be_declined_makes_no_teammate_a_borrower(needs_confirmation, evicted):
    full = node("n", gpus=2), *placed("b1", "b", "n"), *placed("b2", "b", "n", at=2)
    third = workload(gpus=1, team="b", priority=1, needs_confirmation=needs_confirmation)
    assert victims(*TREE, *full, node("m", gpus=1), third, new()) == names(*evicted)
