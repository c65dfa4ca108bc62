import math
from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from gpu_spawner.core.messages import users
from gpu_spawner.core.model.budget import HOUR, Account, Budget, Every, Spending, TopUp
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.constraints import Access, Volume
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.admission.budgets import accounts, balances, metered
from gpu_spawner.core.scheduling.queries.extension import Bound, Extension, extension
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from tests.support.manifests import model
from tests.support.records import node, pod, pod_set, promises, quota, snapshot, workload

NOW = 1_799_107_200  # midnight, on Tuesday 5 January 2027 in UTC
MONDAY = NOW + 6 * 24 * HOUR
TRUSTING = Settings(trusted_user_namespaces=("*",))


def grant(hours=10, used=0, name="grant", **fields):
    user = "ann" if fields.get("each_user") else ""
    spending = Spending(NOW, {user: Account(used * HOUR, NOW)}) if used else Spending()
    return Budget(name, "lab", hours, spending=spending, **fields)


def asks(name, hours=None, *pod_sets, **fields):
    fields = {"gpus": 1, "team": "lab", "user": "ann", "created": NOW} | fields
    return workload(*pod_sets, name=name, uid=name, time_limit=hours and hours * HOUR, **fields)


def runs(name, hours=None, began=NOW, gpus=1, on="n", **fields):
    work = asks(name, hours, gpus=gpus, phase=Phase.RUNNING, admitted_at=began, **fields)
    return work, pod(on, gpus=gpus, member=Membership(name))


def cluster(*records, gpus=8, **fields):
    budgets = [one for one in records if isinstance(one, Budget)]
    machine = node("n", gpus=gpus, labels=model("T4"))
    return snapshot(machine, *records, budgets=budgets, **{"settings": TRUSTING} | fields)


def given(*records, now=NOW, **fields):
    """For each that waits: the hours that it is cut to, or else its reason."""
    verdicts = whole_pass(cluster(*records, **fields), now).verdicts
    return {
        key.partition("/")[2]: one.time_given / HOUR if one.time_given else one.reason
        for key, one in verdicts.items()
    }


def after(budget, *steps, watched=True):
    """The budget once it has been metered at each pair of a time and what then runs."""
    for now, records in steps:
        budget = metered(ClusterState(cluster(budget, *records)), budget, now, watched)
    return budget


def used(budget, now, *records):
    return sum(one.used for one in accounts(ClusterState(cluster(budget, *records)), budget, now))


# Admission


def test_work_that_starts_together_cannot_overspend():
    found = given(grant(), asks("a", 3, gpus=2), asks("b", 5), asks("c", 4), asks("d", 1))
    assert found == {"a": "starts-now", "b": "over-budget", "c": "starts-now", "d": "over-budget"}


def test_running_work_counts_for_the_rest_of_its_limit_and_gives_back_what_it_leaves():
    first, later = runs("a", 8), NOW + HOUR
    budget = after(grant(), (NOW, first))
    assert given(budget, *first, asks("b"), now=later) == {"b": 2}
    assert given(after(budget, (later, ())), asks("b"), now=later) == {"b": 9}


@pytest.mark.parametrize(
    ("request_", "result"),
    [
        (asks("a"), 4),
        (asks("a", gpus=2), 2),
        (asks("a", 8, flexible=True), 4),
        (asks("a", 8), "over-budget"),
        (asks("a", 4), "starts-now"),
        (asks("a", 8, gpus=0, cpu=1), "starts-now"),
        (asks("a", 8, spare=True), "starts-now"),
        (asks("a", exists=True), "starts-now"),
        (asks("a", serving=True), "starts-now"),
        (asks("a", 8, team="other"), "starts-now"),
        (asks("a", 8, gpus=9), "never-fits"),
    ],
)
def test_what_a_request_gets_when_four_hours_are_left(request_, result):
    assert given(grant(used=6), request_) == {"a": result}


def test_a_request_for_too_much_is_offered_what_is_left():
    budget = grant(20, used=7.5, every=Every.WEEK, each_user=True)
    line = whole_pass(cluster(budget), NOW)
    assert users.explain(line.judge(asks("a", 16))) == (
        'You asked for 16 hours, but your own budget "grant" has 12 hours 30 minutes left for 1 '
        "GPU. The budget renews on Monday 11 January. Choose 12 hours 30 minutes or less, or ask "
        "your hub's admin for more hours."
    )


def test_work_waits_for_the_renewal_and_is_woken_then():
    records = grant(used=10, every=Every.WEEK), asks("a", 1)
    assert given(*records, now=MONDAY - 1) == {"a": "over-budget"}
    assert whole_pass(cluster(*records), NOW).due == MONDAY
    assert given(*records, now=MONDAY) == {"a": "starts-now"}


def test_a_top_up_is_for_its_own_user_and_period():
    budget = grant(2, every=Every.WEEK, each_user=True, top_ups=(TopUp(3, NOW, "ann"),))
    work = asks("a"), asks("b", user="bob")
    assert given(budget, *work) == {"a": 5, "b": 2}
    assert given(budget, *work, now=MONDAY) == {"a": 2, "b": 2}


def test_time_after_a_budgets_end_is_free():
    ending = grant(used=8, until=NOW + HOUR)
    assert given(ending, asks("a", 50), asks("b", 50, gpus=2)) == {
        "a": "starts-now",
        "b": "over-budget",
    }
    assert given(ending, asks("b", 50, gpus=2), now=NOW + HOUR) == {"b": "starts-now"}


def test_every_budget_that_applies_binds():
    budgets = grant(5, name="team"), grant(3, each_user=True)
    assert given(*budgets, asks("a"), asks("b", user="bob")) == {"a": 3, "b": 2}
    found = balances(ClusterState(cluster(*budgets)), "lab", "ann", NOW)
    assert [one.left for one in found] == [3, 5]


def test_names_that_nothing_vouches_for_share_one_users_hours():
    work = asks("a", 2, user="x"), asks("b", 2, user="y"), asks("c", 2, user="")
    found = given(grant(3, each_user=True), *work, settings=Settings())
    assert found == {"a": "starts-now", "b": "over-budget", "c": "over-budget"}


def test_work_that_is_held_back_keeps_no_room_and_uses_no_guarantee():
    tree = quota("root", gpus=4), quota("lab", "root", gpus=1), quota("other", "root")
    work = asks("a", 1, created=0), asks("b", 1, team="other"), asks("c", 1, user="bob")
    line = whole_pass(cluster(grant(used=10, each_user=True), *tree, *work, gpus=1), NOW)
    assert [one.name for one in line.admitted] == ["c"]
    assert line.positions.by_key == {"hub/b": 1}


def test_work_that_is_held_back_keeps_no_volume():
    def mounting(name, **asked):
        return asks(name, 1, pod_set(claims=("home",), **asked), created=0)

    home, work = (
        Volume("home", access=Access.ONE_POD),
        (mounting("a", gpus=1), mounting("b", cpu=1)),
    )
    assert given(grant(used=10), home, *work) == {"a": "over-budget", "b": "starts-now"}


def test_no_time_is_promised_behind_work_that_a_top_up_could_bring_back():
    records = *runs("x", 1, team="other"), asks("b", 1, team="other"), grant(used=10)
    assert promises(whole_pass(cluster(*records, gpus=1), NOW))
    assert not promises(whole_pass(cluster(*records, asks("a", 1), gpus=1), NOW))


@pytest.mark.parametrize("hours_used", [9, 10])
def test_work_that_could_use_another_model_does(hours_used):
    budget, other = grant(used=hours_used, model="t4"), node("m", gpus=8, labels=model("A100"))
    named = asks("b", 2, pod_set(gpus=1, node_selector=model("T4")))
    line = whole_pass(cluster(budget, other, asks("a"), named), NOW)
    assert line.verdicts["hub/a"].time_given is None
    assert line.allocation_of("hub/a").workload.request.pod_sets[0].need.never == ("t4",)
    assert line.verdicts["hub/b"].reason == "over-budget"


def test_naming_no_model_is_no_way_round_a_budget_on_one():
    assert given(grant(used=7, model="T4"), asks("a"), asks("b")) == {"a": 3, "b": "over-budget"}


def test_a_budget_that_cannot_be_read_holds_gpu_work_back():
    work = asks("a", 1), asks("b", gpus=0, cpu=1)
    assert given(grant(fault="bad"), *work) == {"a": "over-budget", "b": "starts-now"}
    line = whole_pass(cluster(*work, budgets_unseen="no right"), NOW)
    assert [one.name for one in line.admitted] == ["b"]
    assert line.verdicts["hub/a"].outcome is Outcome.UNKNOWN


@pytest.mark.parametrize(
    ("hours", "answer"),
    [
        (6, Extension(HOUR)),
        (5, Extension(HOUR // 2, Bound.BUDGET)),
        (4, Extension(0, Bound.BUDGET)),
    ],
)
def test_more_time_is_given_only_from_what_is_left(hours, answer):
    line = whole_pass(cluster(grant(hours), *runs("a", 2, gpus=2)), NOW)
    assert extension(line, "hub/a") == answer


# Running work


@pytest.mark.parametrize(
    ("budget", "work", "hours"),
    [
        (grant(10), [runs("a", 4), runs("b", 6)], {}),
        (grant(6), [runs("a", 2), runs("b", 6)], {"b": 4}),
        (grant(6), [runs("a"), runs("b", gpus=2)], {"a": 2, "b": 2}),
        (grant(6), [runs("a", exists=True), runs("b", 8)], {"b": 3}),
        (grant(6), [runs("a", 8, extended=True)], {}),
        (grant(1, used=5), [runs("a", 2), runs("b", spare=True)], {"a": 0}),
        (grant(1, fault="bad"), [runs("a", 2)], {}),
        (grant(150, every=Every.WEEK), [runs("a")], {}),
    ],
)
def test_running_work_is_stopped_when_the_hours_run_out(budget, work, hours):
    line = whole_pass(cluster(budget, *(record for one in work for record in one)), NOW)
    found = {one.name: line.allocations.budgets.overrun(one.key) for one, _ in work}
    assert {name: (one.at - NOW) / HOUR for name, one in found.items() if one} == hours


# Metering


def test_a_budget_counts_from_its_creation():
    assert used(grant(created=NOW), NOW + HOUR, *runs("a", began=NOW - 5 * HOUR, gpus=2)) == 2


def test_the_record_changes_only_with_a_rate():
    budget = after(grant(), (NOW, runs("a")))
    assert after(budget, (MONDAY, runs("a"))) is budget


def test_a_run_that_spans_a_renewal_is_charged_to_each_side():
    work = runs("a", began=MONDAY - 3 * HOUR)
    budget = after(grant(used=2, every=Every.WEEK), (MONDAY - 3 * HOUR, work))
    assert used(budget, MONDAY - HOUR, *work) == 4
    assert used(budget, MONDAY + HOUR, *work) == 1
    assert used(after(budget, (MONDAY + 2 * HOUR, ())), MONDAY + 9 * HOUR) == 2


def test_an_extension_charges_nothing_twice():
    steps = (NOW, runs("a", 2)), (NOW + HOUR, runs("a", 3)), (NOW + 3 * HOUR, ())
    assert used(after(grant(), *steps), MONDAY) == 3


def test_work_is_charged_only_once_it_has_a_node():
    starting = [asks("a", 2, phase=Phase.STARTING, admitted_at=NOW)]
    budget, placed = after(grant(), (NOW + 1, starting)), (NOW + 900, runs("a", 2))
    assert used(after(budget, (NOW + 900, ())), MONDAY) == 0
    assert used(after(budget, placed, (NOW + HOUR, ())), MONDAY) == 0.75
    assert used(after(budget, placed, (NOW + HOUR, ()), watched=False), MONDAY) == 1


def test_work_that_ended_unseen_is_charged_for_no_more_than_its_limit():
    assert used(after(grant(), (NOW, runs("a", 2)), (MONDAY, ()), watched=False), MONDAY) == 2


def test_a_pod_that_outlives_its_wrapper_goes_on_being_charged():
    work, own = runs("a", team="default")
    steps = (NOW, (work, own)), (NOW + HOUR, [own]), (NOW + 3 * HOUR, ())
    assert used(after(replace(grant(), team="default"), *steps), MONDAY) == 3


@pytest.mark.parametrize(
    ("every", "zone", "now", "start", "hours"),
    [
        ("week", "Europe/Berlin", "2027-03-28T23:59+02:00", "2027-03-22T00:00+01:00", 167),
        ("week", "Europe/Berlin", "2027-10-25T00:00+02:00", "2027-10-25T00:00+02:00", 169),
        ("month", "Asia/Tokyo", "2027-12-31T15:00Z", "2028-01-01T00:00+09:00", 744),
        ("month", "UTC", "2028-02-29T12:00Z", "2028-02-01T00:00Z", 696),
        # Here the clocks skipped midnight itself.
        ("month", "America/Asuncion", "2023-10-01T01:00-03:00", "2023-10-01T01:00-03:00", 743),
    ],
)
def test_a_period_runs_from_one_local_midnight_to_another(every, zone, now, start, hours):
    now, start = (datetime.fromisoformat(one).timestamp() for one in (now, start))
    assert grant(every=Every(every), zone=ZoneInfo(zone)).period(now) == (
        start,
        start + hours * HOUR,
    )
    assert grant().period(now) == (0, math.inf)


def test_hours_that_last_until_the_budget_ends_are_not_promised_twice():
    ending = grant(until=NOW + 9 * HOUR)
    assert given(ending, *runs("a"), asks("b", 8)) == {"b": "over-budget"}
    assert given(ending, *runs("a"), asks("b", 1)) == {"b": "starts-now"}
