import math
import random
import statistics
import tempfile
import tracemalloc
from dataclasses import asdict
from itertools import permutations

import pytest
from sqlalchemy import MetaData, Table

from gpu_spawner.formats.kind import FormatError
from gpu_spawner.history import database, report, schema, store
from gpu_spawner.history.database import HistoryError
from gpu_spawner.history.report import STEPS, Period, Prices, Tally, demand
from gpu_spawner.history.schema import model_text
from tests.support.history import HOUR, MARCH, past_run

NOW = MARCH + 1000 * HOUR


@pytest.fixture
def history(url):
    return store.open(url, create=True)


def hours(since, until):
    return Period(MARCH + since * HOUR, MARCH + until * HOUR, NOW)


def rows(history, period, by="team", prices=None):
    with history.reading() as connection:
        found = report.grouped(report.tally(connection, period), by, Prices(prices or {}))
    return {row.name: row for row in found}


def test_a_run_that_crosses_an_edge_counts_in_each_period_for_its_part(history):
    history.write([past_run(start=8, hours=4, gpus=2, busy_seconds=HOUR)])

    parts = [rows(history, hours(*edges))["vision"] for edges in ((0, 9), (9, 10), (10, 99))]

    assert [(one.gpu_hours, one.busy_gpu_hours, one.runs) for one in parts] == [
        (2, 0.5, 1),
        (2, 0.5, 1),
        (4, 1, 1),
    ]
    assert rows(history, hours(0, 8)) == rows(history, hours(12, 99)) == {}


@pytest.mark.parametrize(("unseen_for", "gpu_hours"), [(10, 5), (2 * HOUR, 3)])
def test_an_open_run_counts_until_now_only_while_it_is_watched(history, unseen_for, gpu_hours):
    history.write([past_run(start=995, ended=None, last_seen=NOW - unseen_for)])

    assert rows(history, hours(0, 2000))["vision"].gpu_hours == gpu_hours


def test_unmet_requests_are_counted_apart_under_the_model_that_they_asked_for(history):
    unmet = {"started": None, "model": "", "models": "A100", "wait": 600}
    history.write(
        [past_run(ending=ending, **unmet) for ending in ("refused", "gave-up", "gave-up")]
    )

    [row] = rows(history, hours(0, 9), "model").values()

    assert (row.name, row.runs, row.wait_p95, row.refused, row.gave_up) == ("A100", 0, 0, 1, 2)


def test_every_wait_counts_however_many_one_user_has(history):
    history.write([past_run(start=500, wait=1_000_000 + index) for index in range(1001)])

    row = rows(history, hours(0, 999))["vision"]

    assert (row.runs, row.wait_median) == (1001, 1_000_500)


def test_a_model_with_no_price_is_left_out_of_the_cost_and_not_called_free(history):
    history.write([past_run(model="T4", gpus=4), past_run(model="A100")])

    row = rows(history, hours(0, 9), prices={"t4": 0.5})["vision"]
    assert (row.cost, row.unpriced_gpu_hours, row.unpriced_models) == (2, 1, ["A100"])
    assert rows(history, hours(0, 9), "model", {"t4": 0.5})["A100"].cost is None


@pytest.mark.parametrize("until", [9, 2], ids=["within", "across the edge"])
def test_a_run_on_two_models_is_charged_to_each_and_counted_once(history, until):
    model = model_text({"T4": 1, "L4": 2})
    history.write([past_run(hours=2, wait=60, gpus=3, model=model, busy_seconds=HOUR)])
    period, prices, length = hours(0, until), {"T4": 1, "L4": 10}, min(2, until - 1)

    by_model, team = rows(history, period, "model", prices), rows(history, period, "team", prices)

    assert {
        name: (row.gpu_hours, row.busy_gpu_hours, row.cost, row.runs, row.wait_p95)
        for name, row in (by_model | team).items()
    } == {
        "L4": (2 * length, length, 20 * length, 1, 60),
        "T4": (length, length / 2, length, 0, 0),
        "vision": (3 * length, 1.5 * length, 21 * length, 1, 60),
    }


@pytest.mark.parametrize("until", [10_000, 21], ids=["within", "across the edge"])
def test_spare_work_has_its_hours_apart_and_is_in_nobodys_waits(history, until):
    history.write(
        [
            past_run(20, 1, wait=HOUR),
            past_run(20, 1, wait=15 * HOUR, gpus=2, spare=True),
            past_run(6, 0.01, wait=60, gpus=100, user="bo", spare=True),
            past_run(5.5, 0, wait=60, user="bo", spare=True, started=None, ending="gave-up"),
        ]
    )

    row = rows(history, hours(0, until))["vision"]
    with history.reading() as connection:
        chart = demand(connection, hours(0, until))

    assert (row.gpu_hours, row.spare_gpu_hours, row.runs) == (4, 3, 3)
    assert (row.wait_median, row.wait_p95) == (HOUR, HOUR)
    span = (chart.end - chart.start) / HOUR
    areas = [statistics.fmean(levels) * span for levels in (chart.held, chart.waiting)]
    assert areas == pytest.approx([4, 1], abs=0.01)


def test_lines_add_up_to_the_same_total_to_the_cent_however_they_are_grouped():
    rng, prices = random.Random(1), Prices({"m": 0.35, "n": 3.199})
    tallies = [
        Tally(rng.choice("xyz"), rng.choice("abcdefg"), rng.choice("mno"), rng.uniform(0, HOUR))
        for _ in range(200)
    ]
    totals = set()
    for by in (keys for count in (1, 2, 3) for keys in permutations(report.GROUPINGS, count)):
        found = report.summary(tallies, ",".join(by), hours(0, 9), prices)
        costs = [row.cost for row in found.rows if row.cost is not None]

        assert all(cost == round(cost, 2) for cost in costs)
        assert sum(round(100 * cost) for cost in costs) == round(100 * found.total.cost)
        assert [tuple(row.names) for row in found.rows] == [by] * len(found.rows)
        assert sorted(tuple(row.names.values()) for row in found.rows) == sorted(
            {tuple(getattr(one, key) for key in by) for one in tallies}
        )
        totals.add(found.total.cost)
    assert len(totals) == 1


def test_half_a_cent_is_rounded_up():
    assert Prices({"T4": 0.29}).cost([Tally("vision", "ada", "T4", HOUR / 2)]) == 0.15


def test_a_list_of_runs_holds_no_lock_while_it_is_read_and_can_be_one_users(history, monkeypatch):
    monkeypatch.setattr(report, "_ROWS_AT_ONCE", 2)
    history.write(
        [past_run(9 - index, name=str(index), user="ab"[index % 2]) for index in range(9)]
    )

    with history.reading() as connection:
        listed = report.list_runs(connection, hours(0, 99), schema.runs.c.user == "a")
    first = next(listed)
    history.write([past_run(user="a")])

    assert [one["name"] for one in (first, *listed)] == ["8", "6", "4", "2", "0"]


@pytest.mark.soak
def test_a_list_of_runs_takes_no_more_memory_for_being_longer(history, monkeypatch):
    monkeypatch.setattr(report, "_ROWS_AT_ONCE", 50)
    monkeypatch.setattr(report, "_SPOOLED_IN_MEMORY", 1)
    history.write([past_run(1 if index < 200 else 5, name="x" * 2000) for index in range(2000)])

    def peak(until, count):
        tracemalloc.start()
        try:
            with history.reading() as connection:
                assert sum(1 for _ in report.list_runs(connection, hours(0, until))) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = peak(3, 200)
    assert peak(9, 2000) < 2 * short


def test_a_list_with_nowhere_to_wait_says_what_to_do(history, monkeypatch, tmp_path):
    history.write([past_run()])
    monkeypatch.setattr(report, "_SPOOLED_IN_MEMORY", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))

    with pytest.raises(HistoryError, match="set TMPDIR"), history.reading() as connection:
        report.list_runs(connection, hours(0, 9))


def test_a_history_from_before_spare_work_is_reported_on_as_it_is(url, monkeypatch):
    monkeypatch.setattr(database, "REVISION", "2")
    old, run = store.open(url, create=True), asdict(past_run(wait=60, hours=2))
    with old.writing() as connection:
        stored = Table(schema.runs.name, MetaData(), autoload_with=connection)
        assert "spare" not in stored.c
        connection.execute(stored.insert(), {key: run[key] for key in run if key in stored.c})

    assert [rows(old, hours(0, until))["vision"].gpu_hours for until in (2, 9)] == [1, 2]
    with old.reading() as connection:
        assert max(demand(connection, hours(0, 9)).held) == 1
        [listed] = report.list_runs(connection, hours(0, 9))
    assert listed.items() >= {"duration": 2 * HOUR, "spare": False, "warned": None}.items()


def test_demand_is_what_was_held_and_waited_for_beside_what_there_was(history):
    history.write([past_run(start=2, wait=2 * HOUR, hours=1.5, gpus=2)])
    history.note_capacity(MARCH - 1, {"T4": 2})
    history.note_capacity(MARCH + HOUR, {"T4": 1, "A100": 8})

    with history.reading() as connection:
        found = demand(connection, hours(0, STEPS))

    assert found.waiting[:5] == [2, 2, 0, 0, 0]
    assert found.held[:5] == [0, 0, 2, 1, 0]
    assert found.capacity[:3] == [2, 9, 9]


def test_every_report_agrees_with_plain_arithmetic(history):
    rng = random.Random(1)
    runs = [
        past_run(
            start=rng.randrange(2, 60),
            hours=rng.choice([0, 0.01, 1, 3, 40]),
            wait=rng.choice([0, rng.randrange(HOUR)]),
            gpus=rng.randint(1, 8),
            user=rng.choice("abc"),
            team=rng.choice("xy"),
            model=rng.choice("mn"),
        )
        for _ in range(300)
    ]
    history.write(runs)
    for since in range(0, 60, 7):
        period, by = hours(since, since + rng.randrange(5, 60)), rng.choice(report.GROUPINGS)
        start, end = period.since, period.until
        inside = [r for r in runs if r.started < end and (r.ended > start or r.started >= start)]

        def held(some, start=start, end=end):
            return sum(r.gpus * (min(r.ended, end) - max(r.started, start)) for r in some)

        found = rows(history, period, by)
        assert found.keys() == {getattr(run, by) for run in inside}
        for name, row in found.items():
            own = [run for run in inside if getattr(run, by) == name]
            waits = sorted(run.started - run.submitted for run in own)
            assert (row.gpu_hours, row.runs) == (pytest.approx(held(own) / HOUR), len(own))
            assert row.wait_median == statistics.median(waits)
            assert row.wait_p95 == waits[math.ceil(len(waits) * 95 / 100) - 1]
        with history.reading() as connection:
            chart, listed = demand(connection, period), report.list_runs(connection, period)
        area = statistics.fmean(chart.held) * (chart.end - chart.start)
        assert area == pytest.approx(held(inside))
        assert sum(one["gpus"] * one["duration"] for one in listed) == pytest.approx(held(inside))


@pytest.mark.parametrize(
    "text",
    [
        *("2026-03-01", " 2026-03 ", "2026-03-01T01:00+01:00", "2026-03-01 0:00", str(MARCH)),
        *("1 March 2026 12am", "1000h", "60000min", "1000 hours ago", "41-16:00:00"),
    ],
)
def test_an_edge_may_be_a_date_a_time_or_a_time_ago(text):
    assert Period.parse(text, "", NOW).since == MARCH


@pytest.mark.parametrize(
    "until", ["soon", "2026-13-01", "-5", "nan", "09:30:00", "9" * 400, "2026-03-01"]
)
def test_a_bad_edge_is_named(until):
    with pytest.raises(FormatError, match=r"^until"):
        Period.parse("2026-03-01", until, NOW)
