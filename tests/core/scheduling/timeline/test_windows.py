"""Reservations and maintenance in the pass."""

import math
from dataclasses import replace
from random import Random

import pytest

from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.constraints import NOT_READY
from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.core.model.reservation import WEEK, Reservation
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome, Reserved
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.queries.extension import Bound, Extension, extension
from gpu_spawner.core.scheduling.queries.preview import longest_to_start_now, simulate
from gpu_spawner.core.scheduling.replay import Run, replay
from gpu_spawner.core.scheduling.reservations.make_room import in_the_way
from gpu_spawner.core.scheduling.scheduling_pass import Line, whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from tests.support.records import (
    allocations_in,
    node,
    pod,
    pod_set,
    pool,
    promises,
    quota,
    snapshot,
    starts_by,
    workload,
)

MINUTE, HOUR = 60, 3600
NOON = 1_799_150_400  # on Tuesday 5 January 2027, in UTC
OPENS, CLOSES = NOON + 2 * HOUR, NOON + 4 * HOUR
CLASS = Reservation("class", OPENS, 2 * HOUR, "course", 4)
REPAIR = Reservation("repair", OPENS, 2 * HOUR, node="a")


def card(name, model="T4", gpus=4):
    return node(name, gpus=gpus, labels={"nvidia.com/gpu.product": model})


def asks(gpus=1, hours=None, team="lab", at=NOON, **fields):
    return workload(gpus=gpus, team=team, time_limit=hours and hours * HOUR, created=at, **fields)


def running(on, gpus, hours=None, team="lab", at=NOON, **fields):
    holder = asks(gpus, hours, team, at, phase=Phase.RUNNING, admitted_at=at, **fields)
    return holder, pod(on, gpus=gpus, member=Membership(holder.name))


def line_at(now, *records, reservations=(CLASS,), **fields):
    line = whole_pass(snapshot(*records, reservations=reservations, **fields), now)
    assert not line.errors
    return line


def allowed_nodes(line, work):
    pods = line.flavors[work.key].pod_sets[0]
    return {one.name for one in line.state.snapshot.nodes if one.accepts(pods.placement)}


@pytest.mark.parametrize(
    ("now", "team", "hours", "starts"),
    [
        (NOON, "lab", 1.9, True),
        (NOON, "lab", 2, False),  # it needs time to shut down
        (NOON, "lab", None, False),
        (NOON, "course", None, True),
        (OPENS, "lab", 0.01, False),
        (OPENS, "course", 8, True),
        (OPENS + 15 * MINUTE - 1, "lab", 1, False),
        (OPENS + 15 * MINUTE, "lab", None, True),
        (CLOSES, "lab", None, True),
    ],
)
def test_who_may_start_on_gpus_that_are_all_reserved(now, team, hours, starts):
    assert bool(line_at(now, card("a"), asks(1, hours, team)).admitted) is starts


def test_only_the_reserved_count_is_held_back():
    line = line_at(NOON, card("a"), card("b"), *(asks() for _ in range(6)))
    assert len(line.admitted) == 4


def test_gpus_that_come_back_in_time_cover_the_window():
    assert line_at(NOON, card("a"), card("b"), *running("a", 4, 1), asks(4)).admitted
    assert not line_at(NOON, card("a"), card("b"), *running("a", 4, 3), asks(4)).admitted


def test_a_pod_from_outside_the_queue_is_taken_to_stay():
    assert not line_at(NOON, card("a"), card("b"), pod("a", gpus=4), asks()).admitted


def test_a_weekly_reservation_holds_back_work_that_would_reach_next_week():
    weekly = (replace(CLASS, weekly=True),)
    assert line_at(CLOSES, card("a"), asks(1, 160), reservations=weekly).admitted
    assert not line_at(CLOSES, card("a"), asks(1, 170), reservations=weekly).admitted


def test_the_wait_says_until_when_and_offers_a_duration_that_starts():
    line = line_at(NOON, card("a"), work := asks(1, 8))
    verdict = line.verdicts[work.key]
    assert users.explain(verdict) == (
        "Waiting for a GPU: those that you could use are reserved from 14:00 until 16:00 UTC on "
        "Tue 5 Jan. Any that are not in use at 14:15 are released. A duration of 90 minutes or "
        "less would end in time."
    )
    assert "reservation class" in admins.explain(verdict)
    assert longest_to_start_now(line, asks()) == 90 * MINUTE
    assert starts_by(line) == {work.key: CLOSES}
    assert OPENS - 92 * MINUTE < line.due < OPENS - 90 * MINUTE


def test_those_who_wait_for_reserved_gpus_are_told_until_when():
    line = line_at(OPENS + HOUR, card("a"), *running("a", 4, 2, "course", OPENS), work := asks())
    assert "reserved until 16:00 UTC" in users.explain(line.verdicts[work.key])


@pytest.mark.parametrize("reserved", [4, 2])
def test_long_work_that_waits_does_not_keep_short_work_from_the_gap(reserved):
    long, short = asks(2, 8, at=NOON - 9 * HOUR), asks(2, 1)
    held = running("a", 2, 8 if reserved == 2 else 1)
    line = line_at(
        NOON, card("a"), *held, long, short, reservations=[replace(CLASS, gpus=reserved)]
    )
    assert line.admitted == [short]


def test_the_team_goes_before_older_work_that_has_room_kept_for_it():
    older, student = asks(8, 1, at=NOON - 9 * HOUR, priority=5), asks(4, 8, "course", OPENS)
    records = card("a", gpus=8), *running("a", 4, 9), older, student
    assert line_at(OPENS, *records).admitted == [student]


def test_students_who_are_offered_their_reserved_gpus_are_counted_once():
    students = [asks(1, 2, "course", OPENS, phase=Phase.OFFERED) for _ in range(3)]
    state = ClusterState(snapshot(card("a"), *students, reservations=[CLASS]))
    assert Line(state, OPENS).decide().admitted == students


def test_a_request_made_in_time_keeps_its_reserved_gpu_after_the_grace_period():
    older, now = asks(4, 1), OPENS + HOUR
    early, late = (asks(4, 1, "course", at) for at in (OPENS, now))
    assert line_at(now, card("a"), older, early).admitted == [early]
    assert line_at(now, card("a"), older, late).admitted == [older]


def test_work_is_excluded_from_a_reserved_model():
    t4s, cards = [replace(CLASS, model="t4")], (card("a"), card("b", "A100"))
    line = line_at(NOON, *cards, long := asks(), short := asks(1, 1), reservations=t4s)
    assert line.admitted == [long, short]
    assert (allowed_nodes(line, long), allowed_nodes(line, short)) == ({"b"}, {"a", "b"})
    only_t4 = workload(pod_set(gpus=1, need=GpuNeed(("T4",))))
    assert isinstance(line.judge(only_t4).obstacle, Reserved)


def test_pods_may_share_out_what_is_spare_of_each_model():
    both = [replace(CLASS, model="T4", gpus=1), replace(CLASS, name="b", model="A100", gpus=2)]
    cards = card("a", gpus=1), card("b"), card("c", "A100")
    line = line_at(NOON, *cards, reservations=both)
    assert line.judge(workload(pod_set(gpus=2, count=3))).outcome is Outcome.STARTS_NOW
    assert line.judge(workload(pod_set(gpus=1, count=7))).outcome is Outcome.WAITS_FOR_CAPACITY


def test_a_borrower_leaves_the_teams_quota_free():
    tree = quota("root", gpus=6), quota("course", "root", gpus=4), quota("lab", "root", gpus=2)
    line = line_at(NOON, card("a", gpus=16), *tree, asks(2), asks(1), short := asks(4, 1))
    assert [one.request.time_limit for one in line.admitted] == [None, short.request.time_limit]


def test_a_borrower_may_use_the_gap_while_its_teammate_waits_for_the_window():
    tree = quota("root", gpus=4), quota("course", "root", gpus=3), quota("lab", "root", gpus=1)
    line = line_at(NOON, card("a"), *tree, asks(1, 8, arrival=1), short := asks(1, 1, arrival=2))
    assert line.admitted == [short]


def test_a_pool_grows_for_work_that_the_present_gpus_cannot_be_spared_for():
    def outcome(maximum):
        line = line_at(
            OPENS, card("a"), work := asks(), pools=[pool(maximum=maximum, gpus=4)], scale_up=True
        )
        return line.verdicts[work.key].outcome

    assert (outcome(1), outcome(0)) == (Outcome.NEEDS_SCALE_UP, Outcome.WAITS_FOR_CAPACITY)


def test_nothing_starts_on_a_node_that_it_would_be_on_during_maintenance():
    long, short, cpu, last = asks(4), asks(1, 1), asks(0, cpu=1), asks(1, 3)
    line = line_at(NOON, card("a"), card("b"), long, short, cpu, last, reservations=[REPAIR])
    assert [allowed_nodes(line, one) for one in line.admitted] == [{"b"}, {"a", "b"}, {"b"}]
    assert "maintenance from 14:00 until 16:00" in users.explain(line.verdicts[last.key])
    assert starts_by(line) == {last.key: CLOSES}


def test_maintenance_with_no_end_gives_no_estimate():
    endless = [replace(REPAIR, length=math.inf)]
    line = line_at(OPENS, card("a"), work := asks(1, 1), reservations=endless)
    assert "until further notice" in users.explain(line.verdicts[work.key])
    assert not starts_by(line)


def test_a_node_that_will_be_down_is_no_cover_for_a_reservation():
    repair = replace(REPAIR, start=OPENS + HOUR)
    line = line_at(NOON, card("a"), card("b"), work := asks(1, 2.5), reservations=[CLASS, repair])
    assert allowed_nodes(line, work) == {"a"}


def test_reserved_gpus_are_not_left_to_the_scheduler_in_the_hope_of_a_new_node():
    records = card("a"), *running("a", 4, 1), asks()
    assert line_at(NOON, *records, autoscaler=True, reservations=()).admitted
    assert not line_at(NOON, *records, autoscaler=True).admitted


@pytest.mark.parametrize("reservation", [CLASS, REPAIR])
@pytest.mark.parametrize(
    ("hours", "granted"),
    [
        (0.5, Extension(HOUR)),
        (1.4, Extension(30 * MINUTE, Bound.RESERVED)),
        (3, Extension(0, Bound.RESERVED)),
        (5, Extension(HOUR)),
    ],
)
def test_an_extension_stops_short_of_a_window(reservation, hours, granted):
    held = running("a", 1, hours)
    line = line_at(NOON, card("a"), *held, reservations=[reservation])
    assert extension(line, held[0].key) == granted


def test_simulate_lets_the_team_in_and_keeps_others_out():
    other, own = asks(4, 1), asks(4, None, "course")
    fates = simulate(snapshot(card("a"), other, own, reservations=[CLASS]), OPENS)
    assert isinstance(fates[other.key].verdict.obstacle, Reserved)
    assert fates[own.key].verdict.outcome is Outcome.STARTS_NOW


@pytest.mark.parametrize(
    ("weekly", "hours", "limit", "wait", "cut_short"),
    [
        (False, 1, None, 2 * HOUR + 15 * MINUTE, False),
        (True, 1, None, 0, False),
        (True, 3, None, 0, True),
        (True, 1, 2 * WEEK, None, False),
    ],
)
def test_a_replay_keeps_runs_out_of_windows(weekly, hours, limit, wait, cut_short):
    reservations, settings = [replace(CLASS, weekly=weekly)], Settings(time_limit=limit or 0)
    cluster = snapshot(card("a"), reservations=reservations, settings=settings)
    (result,) = replay(cluster, [Run("r", NOON, hours * HOUR, 1)])
    assert (result.wait, result.cut_short) == (wait, cut_short)


def random_cluster(chance):
    cards = [card(f"n{n}", chance.choice(["T4", "A100"])) for n in range(3)]
    model = chance.choice(["", cards[0].labels["nvidia.com/gpu.product"]])
    reserved = replace(CLASS, gpus=chance.randint(1, 4), model=model, weekly=chance.random() < 0.5)
    repair = replace(REPAIR, node="n2", start=OPENS + chance.randint(-1, 2) * HOUR)
    return cards, reserved, repair


@pytest.mark.parametrize("seed", range(25))
def test_in_any_replay_the_gpus_are_free_as_the_window_opens(seed):
    chance = Random(seed)
    cards, reserved, repair = random_cluster(chance)
    limit = chance.choice([0.5, 1, 3]) * HOUR
    settings = Settings(
        time_limit=limit, placement=chance.choice(["scheduler", Settings().placement])
    )
    runs = [
        Run(str(n), NOON + chance.uniform(-2, 3) * HOUR, limit, chance.randint(1, 4), team="lab")
        for n in range(20)
    ]
    results = replay(snapshot(*cards, reservations=[reserved, repair], settings=settings), runs)
    assert all(result.wait is not None and result.wait < WEEK for result in results)
    stints = [(stint, result.run.gpus) for result in results for stint in result.stints]
    window = repair.window(0)
    assert not [s for s, _ in stints if s.node == "n2" and window.overlaps(s)]
    down = {"n2"} if window.overlaps(reserved.window(0)) else set()
    names = {c.name for c in cards if reserved.model in ("", *c.labels.values())} - down
    for at in (OPENS, OPENS + reserved.grace - 1):
        used = sum(gpus for s, gpus in stints if s.node in names and s.start <= at < s.end)
        assert 4 * len(names) - used >= reserved.gpus


@pytest.mark.parametrize("seed", range(25))
def test_a_quick_pass_admits_whom_a_whole_one_does_and_estimates_hold(seed):
    chance = Random(seed)
    cards, *reservations = random_cluster(chance)
    limit = chance.choice([0.5, 1, 3]) * HOUR
    sizes = [chance.randint(1, 4) for _ in range(10)]
    work = [asks(gpus, limit / HOUR, arrival=n) for n, gpus in enumerate(sizes)]
    cluster = snapshot(*cards, reservations=reservations, settings=Settings(time_limit=limit))
    state = ClusterState(replace(cluster, workloads=work))
    line = Line(state, NOON).finish()
    assert Line(state, NOON).decide().admitted == line.admitted
    results = replay(cluster, [Run("r", NOON, limit, gpus, team="lab") for gpus in sizes])
    assert starts_by(line)
    for one, result in zip(work, results, strict=True):
        assert result.stints[0].start <= promises(line).get(one.key, math.inf)


@pytest.mark.parametrize("seed", range(25))
def test_nothing_that_the_pass_admits_is_then_in_the_way(seed):
    chance = Random(seed)
    cards, reserved, repair = random_cluster(chance)
    cards[1] = replace(cards[1], taints=chance.choice([(), (NOT_READY,)]))
    work = [asks(chance.randint(1, 4), chance.choice([1, 3, None])) for _ in range(10)]
    line = line_at(NOON, *cards, *work, reservations=[reserved, repair])
    records = []
    for one in line.admitted:
        (spot,) = line.allocations.by_key[one.key].spots
        window = line.verdicts[one.key].ends_before
        limit = window.fits if window else one.request.time_limit
        hours = limit and limit / HOUR
        records += running(spot.node, spot.requests["nvidia.com/gpu"], hours)
    held = allocations_in(snapshot(*cards, *records, reservations=[reserved, repair]), NOON)
    assert in_the_way(held, reserved) == in_the_way(held, repair) == []
