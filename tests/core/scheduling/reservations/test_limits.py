"""Which reservations can be kept, who is in their way, and what they ask of pools."""

from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from gpu_spawner.core.messages import reserving
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.constraints import NOT_READY
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.core.model.reservation import WEEK, Reservation
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.reservations.limits import refusal
from gpu_spawner.core.scheduling.reservations.make_room import ReservedPools, in_the_way
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from tests.support.manifests import model
from tests.support.records import (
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
START = datetime.fromisoformat("2027-03-02 14:00Z").timestamp()
NOW = START - 5 * HOUR
NODES = [node("t4", gpus=4, labels=model("T4")), node("a100", gpus=4, labels=model("A100"))]


def reserved(gpus, team="a", name="new", start=START, length=2 * HOUR, **fields):
    return Reservation(name, start, length, team=team, gpus=gpus, **fields)


def closed(on, name="new", start=START, **fields):
    return Reservation(name, start, node=on, **fields)


def old(gpus, team="b", **fields):
    return reserved(gpus, team, "old", **fields)


def teams(root=8, **of_a):
    return [quota("root", gpus=root), quota("a", "root", gpus=2, **of_a), quota("b", "root")]


def why(new, *records, nodes=NODES, **fields):
    others = [one for one in records if isinstance(one, Reservation)]
    found = refusal(new, snapshot(*nodes, *records, reservations=others, **fields), NOW)
    return reserving.refused(new, found) if found else ""


@pytest.mark.parametrize(
    ("new", "beside"),
    [
        (reserved(8), []),
        (reserved(4, model="t4"), [old(4)]),
        (reserved(8), [old(8, start=START + 2 * HOUR)]),
        (reserved(8), [reserved(8, name="new")]),
        (reserved(4), [old(4, length=HOUR), reserved(4, name="next", start=START + HOUR)]),
        (reserved(8), teams()),
        (reserved(4, model="A100"), [closed("t4", "old"), *teams(models={"T4": 0})]),
        (closed("t4"), [old(4)]),
    ],
)
def test_what_fits_is_accepted(new, beside):
    assert why(new, *beside) == ""


@pytest.mark.parametrize(
    ("new", "beside", "words"),
    [
        (reserved(9), [], "asks for 9 GPUs, but the cluster has 8 GPUs. Reserve 8 or fewer"),
        (reserved(5, model="T4"), [], "asks for 5 T4 GPUs, but the cluster has 4 T4 GPUs"),
        (reserved(1, model="A10"), [], 'no model "A10". Did you mean "A100"?'),
        (reserved(1, "c"), teams(), 'no team "c". Use one of: a, b.'),
        (closed("t5"), [], 'no node "t5"'),
        (reserved(1, start=NOW - 2 * HOUR), [], "closed on Tue 2 Mar 2027 09:00 UTC"),
        (reserved(3), teams(hard=True), 'asks for 3 GPUs, but the quota of "a" is 2 GPUs'),
        (reserved(2, model="T4"), teams(hard=True, models={"T4": 1}), '"a" is 1 T4 GPU.'),
        (reserved(4), [old(3), *teams(6)], '7 would be reserved, but the quota of "root" is 6'),
        (reserved(3), [old(6)], '"old" (6 GPUs for team b) on Tue 2 Mar 2027 14:00 UTC: 9 would'),
        (reserved(3), [old(6)], "the cluster has 8 GPUs. Reserve 2 or fewer"),
        (reserved(2, model="t4"), [old(3, model="T4")], "5 would be reserved"),
        (reserved(5, weekly=True), [old(4, start=START + 90 * WEEK)], "Tue 21 Nov 2028"),
        (reserved(5), [closed("t4", "old", START + HOUR)], "has 4 GPUs without t4"),
        (closed("t4", start=NOW), [old(5, weekly=True)], "5 would be reserved"),
        (closed("t4"), [closed("t4", "old", NOW)], 'already has the maintenance "old"'),
    ],
)
def test_a_refusal_has_the_numbers(new, beside, words):
    assert words in why(new, *beside)


def test_weekly_windows_that_meet_only_when_one_zone_changes_its_clocks_clash():
    berlin = old(8, length=HOUR, weekly=True, zone=ZoneInfo("Europe/Berlin"))
    fixed = reserved(1, start=START - HOUR, length=HOUR, weekly=True)
    assert "on Tue 30 Mar 2027 13:00 UTC" in why(fixed, berlin)


def test_a_node_that_is_away_and_a_pool_that_will_grow_both_count():
    assert why(reserved(4), nodes=[replace(NODES[0], taints=(NOT_READY,))]) == ""
    pools = [pool(gpus=2, maximum=3)]
    assert why(reserved(14), pools=pools, scale_up=True) == ""
    assert "has 14 GPUs" in why(reserved(15), pools=pools, scale_up=True)
    assert "has 8 GPUs" in why(reserved(9), pools=pools)


def running(name, gpus, on="t4", team="b", **fields):
    fields = {"admitted_at": NOW, "phase": Phase.RUNNING} | fields
    work = workload(name=name, gpus=gpus, team=team, **fields)
    return [work, pod(on, gpus=gpus, member=Membership(name))]


@pytest.mark.parametrize(
    ("new", "records", "names"),
    [
        (reserved(4), running("spare", 4), []),
        (reserved(4, model="T4"), running("endless", 1), ["endless"]),
        (reserved(8), running("in-time", 4, time_limit=5 * HOUR), []),
        (reserved(8), running("late", 4, time_limit=6 * HOUR), ["late"]),
        (reserved(8), running("own", 4, team="a"), []),
        (reserved(6), [*running("old", 2, admitted_at=1), *running("young", 2)], ["young"]),
        (reserved(6), [*running("low", 2, priority=-1, admitted_at=1), *running("x", 2)], ["low"]),
        (reserved(7), [*running("large", 3, admitted_at=1), *running("small", 1)], ["large"]),
        (reserved(6), [pod("t4", gpus=2, name="outside"), *running("queued", 2)], ["queued"]),
        (reserved(8), [pod("t4", gpus=2, name="outside")], ["outside"]),
        (reserved(2), [*running("borrower", 3), *teams(4)], ["borrower"]),
        (reserved(4), [*running("theirs", 4), *running("c", 1, "a100", "c"), old(4)], ["c"]),
        (reserved(8, start=NOW - HOUR), running("after-grace", 4), []),
        (closed("t4"), [*running("here", 1), *running("there", 1, "a100")], ["here"]),
        (closed("t4"), [pod("t4", name="light"), pod("t4", resident=True)], ["light"]),
    ],
)
def test_who_is_in_the_way(new, records, names):
    others = [one for one in records if isinstance(one, Reservation)]
    held = allocations_in(snapshot(*NODES, *records, reservations=[*others, new]), NOW)
    assert [one.workload.name for one in in_the_way(held, new)] == names


@pytest.mark.parametrize(
    ("spare", "names"),
    [
        (NODES[1], []),
        (replace(NODES[1], taints=(NOT_READY,)), ["young", "old"]),
        (node("a100", gpus=3, unhealthy=Resources({NVIDIA: 1})), ["young"]),
    ],
)
def test_gpus_that_are_out_of_service_spare_nobody(spare, names):
    work = [*running("old", 2, admitted_at=1), *running("young", 2)]
    held = allocations_in(snapshot(NODES[0], spare, *work, reservations=[reserved(4)]), NOW)
    assert [one.workload.name for one in in_the_way(held, reserved(4))] == names


EMPTY = pool(gpus=2, maximum=4)
ONE_UP = with_nodes(replace(EMPTY, replicas=1), node_of(EMPTY, "up"))


@pytest.mark.parametrize(
    ("gpus", "records", "now", "wanted", "kept"),
    [
        (ONE_UP, [reserved(5)], START - HOUR, 0, False),
        (ONE_UP, [reserved(5)], START - 900, 2, True),
        (replace(ONE_UP, replicas=3), [reserved(5)], START - 900, 0, True),
        (ONE_UP, [reserved(3), old(3)], START - 900, 2, True),
        (ONE_UP, [reserved(2), *running("endless", 2, "up")], START - 900, 1, True),
        (ONE_UP, [reserved(2), *running("own", 2, "up", "a")], START, 0, True),
        (ONE_UP, [reserved(2, model="T4")], START - 900, 0, False),
        (ONE_UP, [reserved(5)], START + HOUR, 0, True),
        (ONE_UP, [reserved(5)], START + 2 * HOUR, 0, False),
    ],
)
def test_a_pool_grows_ahead_of_the_window_and_keeps_its_nodes(gpus, records, now, wanted, kept):
    found = [one for one in records if isinstance(one, Reservation)]
    cluster = snapshot(*gpus.nodes, *records, reservations=found, pools=[gpus], scale_up=True)
    asked = ReservedPools(ClusterState(cluster), now)
    assert (asked.wanted.total(), "up" in asked.kept) == (wanted, kept)
    assert asked.due > now
