"""Spare work has only what nobody else wants, and to everybody else that room is free."""

from dataclasses import replace

import pytest

from gpu_spawner.core.model.cluster import Additions, Membership, Mounts
from gpu_spawner.core.model.constraints import NODE_NAME, Access, Placement, Selector, Volume
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.verdict import NoSpareRoom, Outcome, SpareLeaving, VolumeInUse
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.quota.ledger import NamespaceQuota
from gpu_spawner.core.scheduling.endings import Cause
from gpu_spawner.core.scheduling.preemption.idle import idle_in_the_way
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.core.scheduling.queries.explain import node_by_node
from gpu_spawner.core.scheduling.queries.extension import STEP, extension
from gpu_spawner.core.scheduling.queries.preview import NewRequest, simulate
from gpu_spawner.core.scheduling.replay import Run, replay
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.core.scheduling.time_limits import SHUTDOWN
from tests.support.manifests import GPU
from tests.support.records import (
    node,
    node_of,
    pod,
    pod_set,
    pool,
    quota,
    snapshot,
    with_nodes,
    workload,
)

NOW = 1000
A, B = node("a", gpus=2), node("b", gpus=2)


def running(name, on, gpus=1, at=1, cpu=0, **fields):
    work = workload(gpus=gpus, cpu=cpu, name=name, phase=Phase.RUNNING, admitted_at=at, **fields)
    return work, pod(on, gpus=gpus, cpu=cpu, name=name, member=Membership(name))


def spare(name, on, gpus=1, **fields):
    return running(name, on, gpus, spare=True, **fields)


def left_behind(on, gpus, **fields):
    return pod(on, gpus=gpus, member=Membership("gone", item="Pod/gone", spare=True), **fields)


def line_of(*records, **fields):
    line = whole_pass(snapshot(*records, **fields), NOW)
    assert not line.errors
    return line


def names(keys):
    return sorted(key.removeprefix("hub/") for key in keys)


def admitted(line):
    return [one.name for one in line.admitted]


@pytest.mark.parametrize(
    ("present", "gpus", "expected"),
    [
        pytest.param([*spare("s", "a", 2)], 2, [], id="free room comes first"),
        pytest.param([*spare("s", "a"), *spare("t", "b", 2)], 1, [], id="even beside spare work"),
        pytest.param(
            [*spare("old", "a", 2, at=1), *spare("new", "b", 2, at=9)], 1, ["new"], id="least lost"
        ),
        pytest.param(
            [*spare("s", "a", at=9), *spare("t", "a", at=9), *spare("one", "b", 2)],
            2,
            ["one"],
            id="fewest",
        ),
        pytest.param(
            [*spare("new", "a", 2, at=9), *spare("old", "b"), *running("other", "b")],
            1,
            ["old"],
            id="a whole node stays whole",
        ),
        pytest.param(
            [*spare("s", "a"), *running("x", "a"), *running("y", "b", 2)], 2, [], id="never in vain"
        ),
    ],
)
def test_who_is_evicted(present, gpus, expected):
    assert names(line_of(A, B, *present, workload(gpus=gpus)).victims) == expected


def test_work_waits_for_spare_work_to_leave_and_nobody_slips_in():
    leaving = left_behind("a", 1, terminating=True, gone_by=NOW + 9)
    line = line_of(A, leaving, workload(gpus=2, name="w"), workload(gpus=1, spare=True))
    assert (line.admitted, line.victims, line.preempting) == ([], {}, {"hub/w"})
    assert line.verdicts["hub/w"].obstacle == SpareLeaving()


@pytest.mark.parametrize(("gone_by", "expected"), [(NOW + 9, []), (NOW - 600, ["s"])])
def test_other_spare_work_goes_only_if_the_first_is_stuck(gone_by, expected):
    leaving = left_behind("a", 2, terminating=True, gone_by=gone_by)
    waiting = workload(gpus=2, phase=Phase.PREEMPTING, nodes=("a",))
    assert names(line_of(A, B, leaving, *spare("s", "b", 2), waiting).victims) == expected


def stuck(on, gpus, **fields):
    return left_behind(on, gpus, terminating=True, gone_by=NOW - 600, **fields)


@pytest.mark.parametrize(
    ("present", "gpus", "expected"),
    [
        ([stuck("a", 1), *running("x", "a"), *spare("s", "b", 2)], 1, ["s"]),
        ([stuck("a", 1), *spare("s", "a"), *running("x", "b", 2)], 2, []),
    ],
)
def test_the_room_of_a_stuck_pod_is_not_counted_on(present, gpus, expected):
    line = line_of(A, B, *present, workload(gpus=gpus))
    assert (names(line.victims), bool(line.clearing)) == (expected, bool(expected))


def test_work_whose_quota_a_stuck_pod_has_holds_no_room():
    work, its_pod = spare("s", "lost", 2, team="t")
    ended, its_pod = replace(work, phase=Phase.ENDED), replace(its_pod, terminating=True, gone_by=1)
    waiting = workload(gpus=2, name="w", team="t"), workload(gpus=2, name="x", team="u", created=1)
    line = line_of(A, *HARD_TEAM, quota("u", "root", gpus=2), ended, its_pod, *waiting)
    assert line.verdicts["hub/w"].outcome is Outcome.WAITS_FOR_QUOTA
    assert (admitted(line), line.estimates) == (["x"], {})


@pytest.mark.parametrize(
    ("access", "gpus", "starts"),
    [(Access.ONE_NODE, 1, True), (Access.ONE_NODE, 2, False), (Access.ONE_POD, 1, False)],
)
def test_a_stuck_pod_keeps_its_volume(access, gpus, starts):
    holder = stuck("b", 1, mounts=Mounts(("home",)))
    waiting = workload(pod_set(gpus=gpus, claims=("home",)), name="w")
    line = line_of(A, B, Volume("home", access=access), holder, waiting)
    if starts:
        assert [spot.node for spot in line.allocation_of("hub/w").spots] == ["b"]
    else:
        assert isinstance(line.verdicts["hub/w"].obstacle, VolumeInUse)
    assert (bool(line.admitted), line.clearing) == (starts, set())


def test_a_pass_is_due_when_a_leaving_pod_would_be_overdue():
    line = line_of(A, left_behind("a", 2, terminating=True, gone_by=NOW + 99), workload(gpus=1))
    [leaving] = line.state.spare.values()
    assert line.spare.due == leaving.end


def test_a_pod_that_outlives_its_wrapper_is_deleted_once_its_room_is_needed():
    stray = left_behind("a", 2)
    assert line_of(A, stray).spare.strays == []
    assert line_of(A, stray, workload(gpus=1)).spare.strays == [stray]


def test_it_goes_last_whatever_its_priority_and_age():
    first = workload(gpus=2, name="s", spare=True, priority=9, created=5)
    others = (workload(gpus=2, name=name, created=at) for at, name in enumerate("vw"))
    line = line_of(A, first, *others)
    assert admitted(line) == ["v"]
    assert line.positions.by_key == {"hub/w": 1, "hub/s": 2}
    assert not line.positions.overtaken(line.held_up[0].workload)


def test_it_runs_in_the_gap_before_a_slot_and_changes_no_estimate():
    records = A, *running("x", "a", time_limit=3600), workload(gpus=2, name="w")
    line = line_of(*records, workload(gpus=1, name="s", spare=True))
    assert admitted(line) == ["s"]
    assert line.estimates == line_of(*records).estimates != {}
    assert line_of(*records, *spare("s", "a")).estimates == line.estimates


HARD_TEAM = [quota("root", gpus=9), quota("t", "root", gpus=2, hard=True)]
LIMITED = NamespaceQuota("hub", "gpus", Resources({GPU: 2}), Resources({GPU: 2}))


@pytest.mark.parametrize(
    ("records", "fields"), [(HARD_TEAM, {}), ([], {"namespace_quotas": [LIMITED]})]
)
def test_it_stays_inside_a_hard_limit_and_gives_that_up_too(records, fields):
    present = A, B, *records, *spare("s", "a", 2, team="t")
    line = line_of(*present, workload(gpus=1, name="more", team="t", spare=True), **fields)
    assert line.verdicts["hub/more"].outcome is Outcome.WAITS_FOR_QUOTA
    line = line_of(*present, workload(gpus=1, team="t"), **fields)
    assert (line.admitted, names(line.victims)) == ([], ["s"])


def test_it_goes_before_a_borrower_and_makes_nobody_one():
    tree = quota("root", gpus=4), quota("t", "root", gpus=2), quota("u", "root", gpus=0)
    present = A, *tree, *spare("s", "a", team="t"), *running("borrower", "a", team="u", at=9)
    for gpus, expected in ((1, ["s"]), (2, ["borrower", "s"])):
        line = line_of(*present, workload(gpus=gpus, team="t"), reclaim=True)
        assert names(line.victims) == expected


def test_it_takes_nothing_from_a_pod_that_the_scheduler_would_preempt():
    placeholder = pod("a", gpus=2, priority=-10)
    assert not line_of(A, placeholder, workload(gpus=1, spare=True)).admitted


@pytest.mark.parametrize(
    "fields",
    [
        {"pools": [pool(gpus=2)], "scale_up": True},
        {"pools": [pool(gpus=2, replicas=None)]},
        {"autoscaler": True},
    ],
)
def test_no_node_is_added_for_it(fields):
    line = line_of(A, *running("x", "a", 2), workload(gpus=1, name="s", spare=True), **fields)
    assert (line.admitted, line.allocations.new_nodes) == ([], {})
    assert line.verdicts["hub/s"].obstacle == NoSpareRoom()


def test_on_a_node_that_could_be_given_back_it_runs_only_beside_other_work():
    ours = pool(gpus=2, replicas=1, additions=Additions(replicas=1, added=1))
    paid = node_of(ours, "paid")
    fields = {"pools": [with_nodes(ours, paid)], "scale_up": True}
    waiting, other = workload(gpus=1, name="s", spare=True), running("x", "paid")
    assert admitted(line_of(paid, waiting, **fields)) == []
    assert admitted(line_of(paid, *other, waiting, **fields)) == ["s"]
    assert names(line_of(paid, *other, *spare("s", "paid"), **fields).spare.endings) == []
    assert names(line_of(paid, *spare("s", "paid"), **fields).spare.endings) == ["s"]


def test_it_leaves_a_node_in_time_for_maintenance():
    def line_with(opens, *records):
        return line_of(A, *records, reservations=[Reservation("m", opens, 3600, node="a")])

    waiting = workload(gpus=1, name="s", spare=True)
    assert admitted(line_with(NOW + 3600, waiting)) == ["s"]
    assert admitted(line_with(NOW + 60, waiting)) == []
    early = line_with(NOW + 60, *spare("s", "a"))
    assert (early.spare.endings, early.due) == ({}, NOW + 60 - SHUTDOWN)
    ending = line_with(NOW + SHUTDOWN, *spare("s", "a")).spare.endings["hub/s"]
    assert ending.cause is Cause.MAINTENANCE


def pending(**fields):
    return pod(phase="Pending", placement=Placement(), unschedulable="no room", **fields)


@pytest.mark.parametrize(("cpu", "expected"), [(1, []), (4, ["s"]), (99, [])])
def test_it_leaves_for_a_pending_pod_that_does_not_queue(cpu, expected):
    assert names(line_of(A, *spare("s", "a", cpu=6), pending(cpu=cpu)).spare.endings) == expected


@pytest.mark.parametrize("on", "ab")
@pytest.mark.parametrize("other", [[], spare("t", "c", cpu=6, at=9)])
def test_it_leaves_the_node_that_such_a_pods_volume_reaches(on, other):
    home = Volume("home", Selector.of_labels({NODE_NAME: on}))
    server = pending(cpu=4, mounts=Mounts(("home",)))
    line = line_of(A, B, node("c", gpus=2), home, *spare("s", on, cpu=6), *other, server)
    assert names(line.spare.endings) == ["s"]


def test_it_does_not_take_back_the_room_that_such_a_pod_waits_for():
    assert not line_of(A, pending(cpu=4), workload(gpus=1, cpu=6, spare=True)).admitted


def test_it_leaves_room_that_the_scheduler_gave_it_by_mistake():
    late = workload(gpus=2, name="w", phase=Phase.STARTING, admitted_at=NOW)
    line = line_of(A, *spare("s", "a"), late, pending(gpus=2, member=Membership("w")))
    assert names(line.spare.endings) == ["s"]


def test_previews_count_its_gpus_as_free_except_for_more_spare_work():
    line, request = line_of(A, *spare("s", "a", 2)), workload(gpus=2)
    assert [one.free for one in availability(line.allocations)] == [2]
    assert node_by_node(line.state, request) == {"a": None}
    for asked, expected in ((request, None), (request.with_request(spare=True), NoSpareRoom())):
        assert NewRequest(asked, line.state, NOW).line().judge(asked).obstacle == expected


def test_simulate_shows_it_evicted_by_work_that_comes_later():
    work = (workload(gpus=2, name=name, spare=name == "s") for name in "vsw")
    found = simulate(snapshot(A, B, *work), NOW)
    assert found["hub/w"].verdict.outcome is Outcome.STARTS_NOW
    assert found["hub/s"].evicted_for == "hub/w"


def test_it_stops_no_idle_server_and_holds_up_no_extension():
    line = line_of(A, *running("x", "a", 2, time_limit=3600), workload(gpus=1, spare=True))
    assert idle_in_the_way(line, ["hub/x"]) == {}
    assert extension(line, "hub/x").added == STEP


def test_an_idle_server_is_stopped_for_work_that_also_needs_spare_room():
    line = line_of(A, *running("x", "a"), *spare("s", "a"), waiter := workload(gpus=2))
    assert idle_in_the_way(line, ["hub/x"]) == {"hub/x": waiter}


def test_work_of_several_pods_takes_scattered_free_gpus():
    line = line_of(A, B, *spare("s", "a"), *spare("t", "b"), workload(pod_set(gpus=1, count=2)))
    assert (len(line.admitted), line.victims) == (1, {})


def test_it_is_ordinary_work_where_no_dispatcher_would_evict_it():
    line = line_of(A, *spare("s", "a", 2), namespaces=("other",))
    assert line.judge(workload(gpus=1)).outcome is Outcome.WAITS_FOR_CAPACITY


def test_in_a_replay_it_delays_a_run_by_its_notice_and_then_runs_again():
    job = Run("job", 0, 1000, gpus=2, spare=True)
    results = replay(snapshot(A), [job, replace(job, name="x", submitted=100, spare=False)])
    gone = 100 + SHUTDOWN
    assert [[(one.start, one.end) for one in result.stints] for result in results] == [
        [(0, gone), (gone + 1000, gone + 2000)],
        [(gone, gone + 1000)],
    ]
