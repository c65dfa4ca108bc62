import math
import random
import statistics

import pytest

from gpu_spawner.formats.kind import FormatError
from gpu_spawner.history import report, store
from gpu_spawner.history.report import STEPS, Period, Prices, demand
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

    assert rows(history, hours(0, 9), prices={"t4": 0.5})["vision"].cost == 2
    assert rows(history, hours(0, 9), "model", {"t4": 0.5})["A100"].cost is None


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
