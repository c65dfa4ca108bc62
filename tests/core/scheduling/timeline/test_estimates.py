from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.core.fit.room import copies
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.core.scheduling.time_limits import HANDOVER
from gpu_spawner.core.scheduling.timeline.estimates import WITH_SLOTS
from tests.support.records import (
    changed,
    node,
    pod,
    pod_set,
    promises,
    quota,
    snapshot,
    starts_by,
    workload,
)

HOUR = 3600
NOW = 1000


def running(on, gpus, limit, **fields):
    work = workload(gpus=gpus, phase=Phase.RUNNING, admitted_at=NOW, time_limit=limit, **fields)
    return work, pod(on, gpus=gpus, member=Membership(work.name))


def line_of(*waiting):
    return [changed(work, created=NOW, first_seen=place) for place, work in enumerate(waiting, 1)]


def estimated(*records, **fields):
    found = starts_by(whole_pass(snapshot(*records, **fields), NOW))
    return {key.partition("/")[2]: (at - NOW) // HOUR for key, at in found.items()}


def test_each_place_follows_from_the_limits_ahead():
    holders = [*running("a", 1, HOUR), *running("a", 1, 5 * HOUR)]
    line = line_of(*(workload(gpus=1, name=name, time_limit=3 * HOUR) for name in "xyz"))
    assert estimated(node("a", gpus=2), *holders, *line) == {"x": 1, "y": 4, "z": 5}


def test_there_is_no_figure_behind_work_with_no_limit():
    line = line_of(workload(gpus=1, name="x"), workload(gpus=1, name="y"))
    assert estimated(node("a", gpus=1), *running("a", 1, HOUR), *line) == {"x": 1}
    assert estimated(node("a", gpus=1), *running("a", 1, None), *line) == {}


def test_gpus_that_free_on_different_nodes_do_not_add_up():
    holders = [running(on, 1, hours * HOUR) for on, hours in zip("abab", (1, 2, 7, 9), strict=True)]
    nodes = node("a", gpus=2), node("b", gpus=2)
    assert estimated(*nodes, *sum(holders, ()), *line_of(workload(gpus=2, name="x"))) == {"x": 7}


def test_a_wait_for_quota_ends_with_the_teams_own_work():
    tree = quota("root", gpus=9), quota("a", "root", gpus=1, hard=True), quota("b", "root", gpus=8)
    holders = [*running("n", 1, 6 * HOUR, team="a"), *running("n", 1, HOUR, team="b")]
    records = node("n", gpus=9), *tree, *holders, *line_of(workload(gpus=1, name="x", team="a"))
    assert estimated(*records) == estimated(*records, reclaim=True) == {"x": 6}


@pytest.mark.parametrize(
    ("fields", "is_promised"),
    [
        ({}, True),
        ({"reclaim": True}, False),
        ({"settings": Settings(fair_share_half_life=86400)}, False),
        ({"reservations": [Reservation("class", NOW + 9 * HOUR, HOUR, "course", 1)]}, True),
        ({"reservations": [Reservation("class", NOW + 2 * HOUR, HOUR, "course", 1)]}, False),
    ],
)
def test_a_time_that_cannot_be_promised_is_still_given_as_expected(fields, is_promised):
    line = line_of(workload(gpus=1, time_limit=2 * HOUR))
    walked = whole_pass(snapshot(node("a", gpus=1), *running("a", 1, HOUR), *line, **fields), NOW)
    assert [one.expected for one in walked.estimates.values()] == [not is_promised]


def test_the_far_end_of_a_long_line_has_expected_times():
    line = line_of(*(workload(gpus=1, time_limit=HOUR) for _ in range(WITH_SLOTS + 50)))
    walked = whole_pass(snapshot(node("a", gpus=1), *running("a", 1, HOUR), *line), NOW)
    turns = range(1, len(line) + 1)
    assert [starts_by(walked)[one.key] for one in line] == [
        NOW + turn * (HOUR + HANDOVER) for turn in turns
    ]
    assert list(promises(walked)) == [one.key for one in line[:WITH_SLOTS]]


def test_only_work_that_ends_in_time_may_pass_a_promise():
    small = [workload(gpus=1, name="endless"), workload(gpus=1, name="brief", time_limit=HOUR)]
    elsewhere = workload(pod_set(cpu=1, node_selector={"pool": "cpu"}), name="elsewhere")
    line = line_of(workload(gpus=2, cpu=4), *small, workload(cpu=6, name="hog"), elsewhere)
    nodes = node("a", gpus=2), node(labels={"pool": "cpu"}, cpu=2)
    walked = whole_pass(snapshot(*nodes, *running("a", 1, 2 * HOUR), *line), NOW)
    assert [work.name for work in walked.admitted] == ["brief", "elsewhere"]


def test_a_promise_does_not_slide_while_a_pod_terminates():
    leaving = pod("a", gpus=1, member=Membership("gone"), terminating=True, gone_by=NOW + 300)
    cluster = snapshot(node("a", gpus=1), leaving, workload(gpus=1, time_limit=HOUR))
    figures = [
        list(starts_by(whole_pass(cluster, NOW + later)).values()) for later in (0, 200, 400)
    ]
    assert figures == [[NOW + 315], [NOW + 315], []]


ARRIVALS = st.lists(
    st.fixed_dictionaries(
        {
            "after": st.sampled_from([0, 0, 600, HOUR]),
            "gpus": st.sampled_from([0, 1, 1, 1, 2, 2, 4]),
            "cpu": st.sampled_from([1, 1, 1, 6]),
            "team": st.sampled_from("ab"),
            "limit": st.sampled_from([HOUR, 2 * HOUR, 5 * HOUR, 5 * HOUR, None]),
            "runs": st.sampled_from([600, 2 * HOUR, 99 * HOUR, 99 * HOUR]),
        }
    ),
    min_size=5,
    max_size=16,
)


@given(st.lists(st.sampled_from([1, 2, 4]), min_size=1, max_size=3), ARRIVALS, st.randoms())
def test_nothing_starts_later_than_it_was_promised(sizes, arrivals, random):
    """Work ends early or at its limit, and the scheduler puts each pod wherever it may."""
    nodes = [node(f"n{index}", gpus=gpus) for index, gpus in enumerate(sizes)]
    tree = [quota("root", gpus=8), quota("a", "root", gpus=4, hard=random.random() < 0.5)]
    tree.append(quota("b", "root", gpus=random.choice([1, 2, 4])))
    events, now = [], NOW
    for index, arrival in enumerate(arrivals):
        now += arrival["after"]
        fields = {
            "cpu": arrival["cpu"],
            "created": now,
            "first_seen": index + 1,
            "time_limit": arrival["limit"],
        }
        events.append((now, workload(gpus=arrival["gpus"], team=arrival["team"], **fields)))
    runs = {work.key: arrival["runs"] for (_, work), arrival in zip(events, arrivals, strict=True)}
    works, pods, estimates = {}, {}, {}

    while events:
        events.sort(key=lambda event: event[0])
        now, work = events.pop(0)
        if work.phase.in_line:
            works[work.key] = work
        else:
            del works[work.key], pods[work.key]
        while True:
            line = whole_pass(snapshot(*nodes, *tree, *works.values(), *pods.values()), now)
            for key, at in promises(line).items():
                estimates[key] = min(at, estimates.get(key, at))
            if not line.admitted:
                break
            work = changed(line.admitted[0], phase=Phase.RUNNING, admitted_at=now)
            assert now <= estimates.pop(work.key, now)
            free = {one.name: one.allocatable for one in nodes}
            for one in pods.values():
                free[one.node] -= one.requests
            placement = line.flavors[work.key].pod_sets[0].placement
            free = {one.name: free[one.name] for one in nodes if one.accepts(placement)}
            on = random.choice(
                [name for name, room in free.items() if copies(work.request.demand, room)]
            )
            works[work.key] = work
            pods[work.key] = replace(
                pod(on, member=Membership(work.name)), requests=work.request.demand
            )
            longest = (
                work.request.time_limit + HANDOVER / 2
                if work.request.time_limit
                else runs[work.key]
            )
            events.append((now + min(runs[work.key], longest), work))

    assert not estimates
