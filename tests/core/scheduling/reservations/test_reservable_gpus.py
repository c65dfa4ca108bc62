"""A reservation is covered only by GPUs that its team can use, with the CPUs that go with them."""

from dataclasses import replace

import pytest

from gpu_spawner.core.messages import reserving, users
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.constraints import CORDON, Taint
from gpu_spawner.core.model.reservation import WEEK, Reservation
from gpu_spawner.core.model.settings import NamespaceRule, Settings
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.reservations.limits import MOST_RESERVATIONS, refusal
from gpu_spawner.core.scheduling.reservations.make_room import in_the_way
from gpu_spawner.core.scheduling.scheduling_pass import Line, whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from tests.support.manifests import model
from tests.support.records import (
    NAMESPACE,
    allocations_in,
    node,
    node_of,
    pod,
    pool,
    quota,
    snapshot,
    with_nodes,
    workload,
)

HOUR = 3600
NOW = 1_799_150_400
CLASS = Reservation("class", NOW + 2 * HOUR, 2 * HOUR, "course", 2)
T4 = node("t4", gpus=2, labels=model("T4"))
A100 = node("a100", gpus=2, labels=model("A100"))
COMPLETE = Settings(pools_complete=True)
NO_A100 = [
    quota("root", gpus=4, models={"A100": 2}),
    quota("course", "root", gpus=4, models={"A100": 0}, hard=True),
    quota("lab", "root", gpus=4, models={"A100": 0}, hard=True),
]
UNUSABLE = pytest.mark.parametrize(
    ("others", "why"),
    [
        ([A100, *NO_A100], "quota for their model"),
        ([replace(A100, taints=(Taint("dedicated", "others"),))], "tainted nodes"),
        ([node(labels=model("A100"), resources={"nvidia.com/mig-1g.5gb": 7})], "MIG slices"),
    ],
    ids=["model quota", "taint", "slices"],
)


def why_refused(new, *records, reservations=()):
    found = refusal(new, snapshot(*records, reservations=reservations), NOW)
    return reserving.refused(new, found) if found else ""


def starts(work, *records, reservation=CLASS, **fields):
    cluster = snapshot(work, *records, reservations=[reservation], **fields)
    whole = whole_pass(cluster, NOW)
    assert Line(ClusterState(cluster), NOW).decide().admitted == whole.admitted
    return whole.admitted == [work] and whole.verdicts[work.key].obstacle is None


def lasting(hours, **fields):
    return workload(team="lab", time_limit=hours * HOUR, created=NOW, **fields)


@UNUSABLE
def test_gpus_that_the_team_cannot_use_cannot_be_reserved(others, why):
    assert why_refused(CLASS, T4, *others) == ""
    assert why in why_refused(replace(CLASS, gpus=3), T4, *others)


@UNUSABLE
def test_nor_do_they_cover_its_window(others, why):
    assert not starts(lasting(8, gpus=1), T4, *others)
    assert starts(lasting(1, gpus=1), T4, *others)


@pytest.mark.parametrize(
    ("cpu", "hours", "others", "expected"),
    [
        (8, 8, [], False),
        (8, 1, [], True),
        (8, 8, [node("plain")], True),
        (8, 8, [A100], True),
    ],
)
def test_work_with_no_gpu_leaves_the_cpus_of_reserved_gpus(cpu, hours, others, expected):
    assert starts(lasting(hours, cpu=cpu), T4, *others) is expected


@pytest.mark.parametrize(
    ("team", "settings", "stopped"),
    [
        ("lab", Settings(), True),
        ("course", Settings(), False),
        ("", Settings(namespaces={NAMESPACE: NamespaceRule(("course",))}), False),
    ],
    ids=["another team", "by label", "by namespace"],
)
def test_with_no_tree_a_team_is_not_in_its_own_way(team, settings, stopped):
    work = workload(gpus=2, team=team, phase=Phase.RUNNING, admitted_at=NOW)
    lesson, held = replace(CLASS, stops=True), pod("t4", gpus=2, member=Membership(work.name))
    cluster = snapshot(T4, work, held, reservations=[lesson], settings=settings)
    assert bool(in_the_way(allocations_in(cluster, NOW), lesson)) is stopped


@pytest.mark.parametrize(("maximum", "expected"), [(0, False), (1, True)])
def test_a_node_that_its_pool_is_giving_back_is_cover_only_if_another_can_come(maximum, expected):
    cloud = pool(gpus=2, maximum=maximum)
    cloud = replace(cloud, additions=replace(cloud.additions, uncounted=("going",)))
    going = node_of(cloud, "going", leaving=True, taints=(CORDON,))
    fields = {"pools": [with_nodes(cloud, going)], "scale_up": True, "settings": COMPLETE}
    assert starts(lasting(8, gpus=1), T4, going, **fields) is expected


def test_a_node_that_its_pool_has_given_back_is_not_counted_twice():
    cloud = pool(gpus=2, maximum=1)
    cloud = replace(cloud, additions=replace(cloud.additions, uncounted=("going",)))
    going = node_of(cloud, "going", leaving=True, taints=(CORDON,))
    cluster = snapshot(going, pools=[with_nodes(cloud, going)], scale_up=True)
    assert [bool(refusal(replace(CLASS, gpus=n), cluster, NOW)) for n in (2, 3)] == [False, True]


@pytest.mark.parametrize("weeks", [0, 1, 2, 5])
def test_a_weekly_window_is_covered_in_the_week_of_maintenance_too(weeks):
    down = Reservation("repair", CLASS.start + weeks * WEEK - HOUR, 5 * HOUR, node="t4")
    work = workload(gpus=2, team="lab", created=NOW, requeues=False)
    cluster = snapshot(T4, A100, work, reservations=[replace(CLASS, weekly=True), down])
    assert not whole_pass(cluster, NOW).admitted


def test_work_with_no_gpu_is_not_told_that_it_waits_for_one():
    line = whole_pass(snapshot(T4, work := lasting(8, cpu=7), reservations=[CLASS]), NOW)
    assert users.explain(line.verdicts[work.key]).startswith(
        "Waiting for a machine: those that you could use are reserved from 14:00"
    )


def test_one_reservation_too_many_is_refused_before_any_is_compared():
    made = [replace(CLASS, name=str(n), weekly=True) for n in range(MOST_RESERVATIONS)]
    assert why_refused(CLASS, T4, reservations=made) == (
        "There are 2,000 reservations already, which is the limit. Cancel one first."
    )


def test_reservations_that_are_over_do_not_count_towards_the_limit():
    over = [replace(CLASS, name=str(n), start=NOW - 9 * HOUR) for n in range(MOST_RESERVATIONS)]
    assert why_refused(CLASS, T4, reservations=over) == ""
