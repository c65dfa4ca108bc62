import math
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from gpu_spawner.core.model.budget import HOUR, Account, Budget, Every, Spending
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.constraints import CORDON, Taint
from gpu_spawner.core.model.reservation import WEEK
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.scheduling import replay as engine
from gpu_spawner.core.scheduling.replay import Figures, Run, replay, report
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from tests.support.manifests import model
from tests.support.records import node, pod, quota, snapshot, workload

TEAMS = [quota("root", gpus=4), quota("a", "root", gpus=2), quota("b", "root", gpus=2)]


def run(submitted, duration, gpus=1, **fields):
    return Run("run", submitted, duration, gpus, **fields)


def waits(cluster, *runs, **options):
    return [result.wait for result in replay(cluster, runs, **options)]


def test_runs_start_in_order_of_submission_whatever_the_order_of_the_list():
    runs = run(20, 5), run(0, 100), run(10, 50), run(10, 0)
    assert waits(snapshot(node(gpus=1)), *runs) == [130, 0, 90, 140]


@pytest.mark.parametrize(("after", "expected"), [(1000, [0, 0, 190, 0]), (30, [0, 0, 90, 50])])
def test_small_runs_pass_a_large_one_only_until_room_is_kept_for_it(after, expected):
    cluster = snapshot(node(gpus=2), settings=Settings(keep_room_after=after))
    assert waits(cluster, run(0, 100), run(0, 50), run(10, 10, 2), run(60, 140)) == expected


@pytest.mark.parametrize("placement", ["pack", "scheduler"])
def test_a_run_of_several_pods_starts_when_all_fit_and_then_holds_just_its_gpus(placement):
    nodes = node("a", gpus=4), node("b", gpus=4)
    cluster = snapshot(*nodes, settings=Settings(placement=placement))
    runs = (
        run(0, 100, 2),
        run(10, 50, 7, pods=2),
        run(110, 5),
        run(120, 5, 2),
        run(200, 9, 8, pods=4),
    )
    assert waits(cluster, *runs, run(201, 1), run(300, 1, 9, pods=3)) == [0, 90, 0, 30, 0, 8, None]


def test_a_run_is_cut_at_its_teams_time_limit():
    cluster = snapshot(node(gpus=2), settings=Settings(time_limit=60, team_time_limits={"a": 90}))
    runs = [run(0, 500), run(0, 500, team="a"), run(0, 60), run(0, 500, 0)]
    found = [(result.held, result.cut_short) for result in replay(cluster, runs)]
    assert found == [(60, True), (90, True), (60, False), (500, False)]


def test_only_a_run_whose_limit_ends_in_time_passes_one_with_an_estimate():
    settings = Settings(time_limit=1000, team_time_limits={"short": 100})
    runs = run(0, 1000), run(10, 10, 2), run(20, 5), run(30, 5, team="short")
    assert waits(snapshot(node(gpus=2), settings=settings), *runs) == [0, 990, 990, 0]


def test_a_hard_limit_holds_a_team_back_while_gpus_are_free():
    cluster = snapshot(node(gpus=4), *TEAMS[:2], quota("b", "root", gpus=1, hard=True))
    runs = [run(0, 100, team=team) for team in "bbaaa"]
    assert waits(cluster, *runs) == [0, 100, 0, 0, 0]


def test_an_evicted_borrower_runs_again_from_its_beginning():
    runs = [run(0, 1000, 4, team="a"), run(100, 50, 2, team="b")]
    assert waits(snapshot(node(gpus=4), *TEAMS), *runs) == [0, 900]
    borrower, owner = replay(snapshot(node(gpus=4), *TEAMS, reclaim=True), runs, reclaim_notice=30)
    assert [(stint.start, stint.end) for stint in borrower.stints] == [(0, 130), (180, 1180)]
    assert (borrower.wait, owner.wait) == (50, 30)


def test_a_borrower_that_ends_within_its_notice_is_not_evicted():
    runs = run(0, 120, 4, team="a"), run(100, 50, 2, team="b")
    assert waits(snapshot(node(gpus=4), *TEAMS, reclaim=True), *runs) == [0, 20]


def test_a_run_waits_for_one_of_its_models():
    nodes = [node(name, gpus=1, labels=model(name)) for name in ("T4", "L4", "A100")]
    results = replay(snapshot(*nodes), [run(0, 10, models=("a100", "L4"))] * 3)
    assert [result.wait for result in results] == [0, 0, 10]
    assert {result.stints[0].node for result in results} == {"L4", "A100"}


@pytest.mark.parametrize("placement", ["pack", "scheduler"])
def test_a_run_that_names_no_model_keeps_off_one_whose_quota_is_used_up(placement):
    nodes = node("T4", gpus=1, labels=model("T4")), node("A100", gpus=4, labels=model("A100"))
    tree = quota("root", gpus=5), quota("a", "root", gpus=5, models={"A100": 1}, hard=True)
    cluster = snapshot(*nodes, *tree, settings=Settings(placement=placement))
    runs = [run(0, 100, team="a", models=("A100",)), run(1, 50, team="a"), run(2, 10, team="a")]
    found = [(result.stints[0].node, result.wait) for result in replay(cluster, runs)]
    assert found == [("A100", 0), ("T4", 0), ("T4", 49)]


def test_an_evicted_run_may_start_again_on_another_model():
    nodes = [node(name, gpus=1, labels=model(name)) for name in ("T4", "A100")]
    tree = quota("root", gpus=2), quota("a", "root", models={"A100": 0})
    cluster = snapshot(*nodes, *tree, quota("b", "root", gpus=2), reclaim=True)
    runs = [
        run(0, 200, team="b", models=("T4",)),
        run(1, 1000, team="a"),
        run(10, 1000, team="b", models=("A100",)),
    ]
    stints = replay(cluster, runs)[1].stints
    assert [(stint.node, stint.start) for stint in stints] == [("A100", 1), ("T4", 200)]


def test_a_run_asks_for_the_kind_of_gpu_that_the_cluster_has():
    assert waits(snapshot(node(resources={"amd.com/gpu": 1})), run(0, 10), run(0, 10)) == [0, 10]


@pytest.mark.parametrize(("placement", "wait"), [("pack", 0), ("scheduler", 90)])
def test_the_scheduler_left_to_itself_spreads_small_runs_over_large_nodes(placement, wait):
    cluster = snapshot(node(gpus=4), node(gpus=4), settings=Settings(placement=placement))
    assert waits(cluster, *[run(0, 100, cpu=1000)] * 4, run(10, 10, 4))[-1] == wait


def test_a_run_stays_in_line_if_the_scheduler_gives_its_room_to_another():
    nodes = node(gpus=1, cpu=2), node(gpus=2, cpu=64)
    cluster = snapshot(*nodes, settings=Settings(placement="scheduler"))
    assert waits(cluster, run(0, 100, cpu=1000), run(0, 10, 2)) == [0, 100]


def test_pods_from_outside_the_queue_stay_and_queued_work_does_not():
    pods = pod("n", gpus=1), pod("n", gpus=1, member=Membership("old"))
    cluster = snapshot(node("n", gpus=2), *pods, workload(gpus=1), autoscaler=True)
    assert waits(cluster, run(0, 10), run(0, 10)) == [0, 10]


def test_each_run_that_never_starts_has_its_reason():
    cluster = snapshot(node(gpus=2), node(gpus=4, taints=(CORDON,)), node(gpus=1), *TEAMS)
    runs = [run(0, 10, gpus, team="a") for gpus in (5, 4, 1)]
    runs += [run(5, 10, team="c"), run(5, 10, team="a", models=("H100",))]
    assert [result.verdict and result.verdict.outcome for result in replay(cluster, runs)] == [
        Outcome.OVER_QUOTA,
        Outcome.WAITS_FOR_CAPACITY,
        None,
        Outcome.INVALID,
        Outcome.NEVER_FITS,
    ]


def test_the_figures_of_teams_add_up():
    cluster = snapshot(node(gpus=2))
    runs = [run(50, 100, 2, team="a"), run(50, 100), run(0, 10, 3)]
    found = report(cluster, replay(cluster, runs))
    assert found.overall == Figures(3, 1, 50, 100, 0.75, 0, 0)
    assert found.teams == {
        "a": Figures(1, 0, 0, 0, 0.5, 0, 0),
        "default": Figures(2, 1, 100, 100, 0.25, 0, 0),
    }


def random_case(seed):
    chance = Random(seed)
    pick = chance.choice
    records = [node(gpus=pick((1, 2, 4)), labels=model(name)) for name in "xxyz"]
    if with_teams := seed % 3:
        by_model = ({}, {"x": 1}, {"x": 2, "y": 0}, {"z": 2}) if with_teams == 2 else ({},)
        records.append(quota("root", gpus=pick((6, 20)), cpu=100, models=pick(by_model)))
        records += [
            quota(team, "root", gpus=3, cpu=12, models=pick(by_model), hard=pick((True, False)))
            for team in "abc"
        ]
    settings = Settings(
        placement=pick(("pack", "scheduler")),
        keep_room_after=pick((0, 60, 600)),
        team_time_limits={"a": 200, "b": 50} if seed % 4 == 0 else {},
    )
    cluster = snapshot(*records, settings=settings, reclaim=bool(with_teams) and seed % 5 == 0)
    runs = [
        run(
            chance.randrange(500),
            chance.randrange(300),
            pick((1, 1, 1, 2, 4, seed % 2)),
            team=pick("aabc"),
            models=pick(((), (), ("x",), ("y", "z"))),
            cpu=pick((1000, 5000)),
        )
        for _ in range(30)
    ]
    return cluster, runs


class WholePass(Line):
    """It counts everything again from nothing, and judges all who wait."""

    def __init__(self, state, now):
        super().__init__(ClusterState(state.snapshot), now)

    decide = Line.finish


def outcomes(cluster, runs):
    return [(one.stints, one.verdict and one.verdict.outcome) for one in replay(cluster, runs)]


@pytest.mark.parametrize("seed", range(16))
def test_the_shortcuts_start_each_run_when_and_where_the_whole_pass_does(seed, monkeypatch):
    case = random_case(seed)
    quick = outcomes(*case)
    monkeypatch.setattr(engine, "Line", WholePass)
    assert quick == outcomes(*case)


@pytest.mark.parametrize("seed", range(2, 32, 3))
def test_no_limit_on_a_model_is_passed_at_any_moment(seed):
    cluster, runs = random_case(seed)
    held = [(one.run, stint) for one in replay(cluster, runs) for stint in one.stints]
    (tree,) = cluster.forest.trees.values()
    assert held
    for _, latest in held:
        used = Counter()
        for one, stint in held:
            if stint.start <= latest.start < stint.end:
                name = cluster.nodes_by_name[stint.node].labels["nvidia.com/gpu.product"]
                for owner in (one.team, "root"):
                    used[owner, f"gpu-model/{name}"] += one.gpus
        for (owner, resource), gpus in used.items():
            if tree.limits(tree.nodes[owner]):
                assert gpus <= tree.nodes[owner].amounts.get(resource, gpus)


def test_a_higher_priority_and_an_earlier_place_go_first():
    runs = run(0, 100), run(10, 10), run(20, 10, first_submitted=5), run(30, 10, priority=1)
    assert waits(snapshot(node(gpus=1)), *runs) == [0, 110, 90, 70]


def test_a_higher_priority_takes_room_that_was_kept_for_others():
    cluster = snapshot(node(gpus=2), settings=Settings(keep_room_after=1))
    assert waits(cluster, run(0, 100), run(1, 10, 2), run(50, 10, priority=1))[2] == 0


def test_a_run_waits_for_enough_memory_a_whole_card_or_its_slice():
    mig = "nvidia.com/mig-1g.5gb"
    cluster = snapshot(
        node(gpus=1, labels=model("A100", 40960)),
        node(gpus=8, labels=model("T4-SHARED")),
        node(resources={mig: 1}),
    )
    for asked in ({"gpu_memory": 30_000}, {"whole_cards": True}, {"resource": mig}):
        assert waits(cluster, run(0, 100, **asked), run(10, 5, **asked)) == [0, 90]


def test_a_run_that_names_a_model_may_use_its_nodes_though_all_are_tainted():
    closed = node(gpus=1, labels=model("A100"), taints=(Taint("large", "yes"),))
    cluster = snapshot(closed, node(gpus=1, labels=model("T4")))
    assert waits(cluster, run(0, 100), run(1, 5), run(2, 5, models=("A100",))) == [0, 99, 0]


@pytest.mark.parametrize(
    ("fields", "held"),
    [
        ({"time_limit": 50}, 50),
        ({"time_limit": 100, "extended": True}, 500),
        ({"time_limit": 400, "extended": True}, 100),
        ({"kind": "wrapper"}, 200),
        ({"kind": "wrapper", "time_limit": 250}, 250),
        ({"kind": "wrapper", "time_limit": 400}, 300),
        ({"kind": "model"}, 500),
    ],
)
def test_each_kind_of_run_has_its_own_time_limits(fields, held):
    settings = Settings(time_limit=100, batch_time_limit=200, max_batch_time_limit=300)
    [result] = replay(snapshot(node(gpus=1), settings=settings), [run(0, 500, **fields)])
    assert result.held == held


def test_an_extended_run_ends_at_the_most_that_it_may_run_in_all():
    cluster = snapshot(node(gpus=1), settings=Settings(time_limit=100, max_total_time=300))
    [result] = replay(cluster, [run(0, 500, time_limit=100, extended=True)])
    assert (result.held, result.cut_short) == (300, True)


def test_an_eviction_that_is_in_the_list_is_not_served_twice():
    cluster = snapshot(node(gpus=1))
    gave_way, again = run(0, 102, spare=True, requeues=False), run(102, 50, spare=True)
    results = replay(cluster, [gave_way, run(100, 20), again])
    assert [(one.wait, one.held) for one in results] == [(0, 102), (2, 20), (20, 50)]


def test_a_server_that_is_reclaimed_does_not_run_again():
    cluster = snapshot(node(gpus=4), *TEAMS, reclaim=True)
    server, owner = replay(
        cluster, [run(0, 1000, 4, team="a", requeues=False), run(100, 10, team="b")]
    )
    assert (server.held, server.evicted, owner.wait) == (160, True, 60)


MONDAY = 1_772_409_600  # 2 March 2026


def under(budget, *runs, **options):
    """Each run's wait and the hours that it held its GPUs. A run's times are hours from Monday."""
    cluster = snapshot(
        node(gpus=4, labels=model("A100")), node(gpus=4, labels=model("T4")), budgets=[budget]
    )
    runs = [
        replace(one, submitted=MONDAY + one.submitted * HOUR, duration=one.duration * HOUR)
        for one in runs
    ]
    found = replay(cluster, runs, **options)
    return [(one.wait and one.wait / HOUR, round(one.held / HOUR, 2)) for one in found]


WEEKLY = Budget("week", "default", 10, Every.WEEK)


def test_a_job_waits_for_the_renewal_and_a_server_is_turned_away():
    runs = run(0, 5, 2), run(24, 1), run(24, 1, kind="notebook"), run(24, 1, team="other")
    assert under(WEEKLY, *runs) == [(0, 5), (144, 1), (None, 0), (0, 1)]


def test_a_server_takes_the_time_that_is_left_and_a_job_with_its_own_limit_waits():
    asks = {"time_limit": 8 * HOUR}
    runs = run(0, 6), run(10, 8, **asks), run(11, 8, kind="notebook", **asks)
    assert under(WEEKLY, *runs) == [(0, 6), (158, 8), (0, 4)]


def test_a_run_that_a_budget_cut_short_runs_on_after_the_renewal():
    assert under(WEEKLY, run(0, 8), run(167, 5.5)) == [(0, 8), (0, 5.5)]


def test_each_user_has_their_own_hours_of_one_model():
    budget = Budget("a100", "default", 2, each_user=True, model="A100")
    runs = [run(at, 2, user=user, models=("A100",)) for at, user in enumerate(("ada", "bo"))]
    later = run(5, 3, user="ada"), run(5, 1, user="ada", models=("A100",))
    assert under(budget, *runs, *later) == [(0, 2), (0, 2), (0, 3), (None, 0)]


def test_a_model_server_is_charged_and_spare_work_is_not():
    runs = run(0, 20, spare=True), run(0, 12, kind="model"), run(13, 1, kind="model"), run(24, 1)
    assert under(WEEKLY, *runs) == [(0, 20), (0, 12), (0, 1), (144, 1)]


def test_a_saved_budget_starts_full_whenever_it_was_made():
    spent = Spending(MONDAY, {"": Account(10 * HOUR, MONDAY)})
    budget = Budget("grant", "default", 10, created=MONDAY + 30 * WEEK, spending=spent)
    assert under(budget, run(0, 7), run(8, 7)) == [(0, 7), (0, 3)]


@pytest.mark.parametrize(("until", "wait"), [(math.inf, None), (MONDAY + 20 * WEEK, 20 * 168)])
def test_a_run_that_no_period_could_pay_for_waits_until_the_budget_ends(until, wait):
    [(found, _)] = under(replace(WEEKLY, until=until), run(0, 1, time_limit=10**9))
    assert found == wait
