from dataclasses import replace

import pytest

from gpu_spawner.history.observations import Backlog, Observation, Stop, lost, rows_after
from gpu_spawner.history.schema import Run


def seen(at, *, since=0, cause="", in_line=False, team="vision", **fields):
    run = Run("uid", "wrapper", "ns/job", "ada", team, 2, 100, at, **fields)
    return Observation(run, in_line, cause, "nvidia.com/gpu", since)


def waiting(at, **fields):
    return seen(at, in_line=True, **fields)


def summary(rows):
    return [(run.submitted, run.started, run.ended, run.ending, run.estimated) for run in rows]


RUNS = seen(130, started=120)
STORIES = {
    "it waits, runs and finishes": (
        [waiting(101), RUNS, seen(201, started=120, ended=200, ending="finished")],
        [(100, 120, 200, "finished", False)],
    ),
    "it is first seen when it is over": (
        [seen(900, since=899, started=120, ended=200, ending="finished")],
        [(100, 120, 200, "finished", False)],
    ),
    "its wait for a budget's hours is no wait for GPUs": (
        [
            waiting(101),
            *(waiting(at, cause="over-budget") for at in (102, 900)),
            seen(910, started=905),
        ],
        [(900, 905, None, "", False)],
    ),
    "it is deleted as it runs": ([RUNS, RUNS.gone(150)], [(100, 120, 150, "stopped", False)]),
    "it leaves the line": (
        [waiting(101), waiting(101).gone(150)],
        [(100, None, 150, "gave-up", False)],
    ),
    "it could never have run": (
        [waiting(101), waiting(102, cause="refused").gone(150)],
        [(100, None, 150, "refused", False)],
    ),
    "it holds nothing while it waits for a machine": (
        [seen(110), seen(400), seen(405, started=105)],
        [(100, 400, None, "", False)],
    ),
    "it is reclaimed, and runs again": (
        [RUNS, waiting(150, cause="reclaimed"), seen(301, started=300)],
        [(100, 120, 150, "reclaimed", False), (150, 300, None, "", False)],
    ),
    "a job between two pods is still one run": (
        [RUNS, seen(140), seen(150, started=120)],
        [(100, 120, None, "", False)],
    ),
    "the hub restarts as it runs": (
        [RUNS, seen(900, since=899, started=120)],
        [(100, 120, None, "", False)],
    ),
    "it was evicted and admitted again while the hub was down": (
        [RUNS, seen(900, since=899, started=800)],
        [(100, 120, 130, "evicted", True), (130, 800, None, "", False)],
    ),
    "a dispatcher saw its end while the hub was down": (
        [RUNS, seen(900, since=899, started=120, ended=500, ending="failed")],
        [(100, 120, 500, "failed", False)],
    ),
    "the dispatcher was down too": (
        [RUNS, seen(915, since=899, started=120, ended=914, ending="finished")],
        [(100, 120, 130, "finished", True)],
    ),
}


@pytest.mark.parametrize(("sightings", "expected"), STORIES.values(), ids=STORIES)
def test_sightings_become_the_same_rows_however_often_they_are_saved(sightings, expected):
    rows = rows_after(None, sightings)
    assert summary(rows) == expected
    assert len({run.id for run in rows}) == len(rows)
    assert rows_after(rows[-1], sightings) == rows[-1:]

    saved = {}
    for one in sightings:
        saved |= {run.id: run for run in rows_after(saved.get("uid"), [one])}
    assert set(saved.values()) == set(rows)


def test_a_run_that_was_taken_for_lost_goes_on_when_it_is_seen_again():
    [run] = rows_after(None, [RUNS])
    assert summary([lost(run)]) == [(100, 120, 130, "unknown", True)]
    again = rows_after(lost(run), [seen(900, started=120)])
    assert summary(again) == [(100, 120, None, "", False)]


def test_relabelling_a_running_wrapper_moves_none_of_its_hours():
    [run] = rows_after(None, [RUNS, seen(140, started=120, team="speech")])
    assert run.team == "vision"


def test_a_long_outage_keeps_the_busy_time_in_bounded_memory():
    backlog = Backlog()
    for at in range(130, 10_130, 10):
        backlog.add(seen(at, started=120, busy_seconds=4))
    assert len(backlog.observations["uid"]) == 2
    [run] = rows_after(None, backlog.observations["uid"])
    assert (run.last_seen, run.busy_seconds) == (10_120, 4000)


def test_a_run_keeps_what_it_asked_for_in_line_and_its_place_after_an_eviction():
    asked, narrowed = {"models": "", "asked_time_limit": None}, {"models": "T4", "time_limit": 60}
    first, second = rows_after(
        None,
        [
            waiting(101, models="L4"),
            waiting(102, **asked),
            seen(130, started=120, asked_time_limit=60, **narrowed),
            seen(900, since=899, started=800, asked_time_limit=60, **narrowed),
        ],
    )
    assert {(run.models, run.asked_time_limit) for run in (first, second)} == {("", None)}
    assert (first.time_limit, first.first_submitted, second.first_submitted) == (60, None, 100)


def test_a_run_is_charged_to_each_model_though_its_pods_come_and_go_apart():
    models = ["T4", "L4=1|T4=1", "L4=2|T4=1", "L4=1|T4=1", "L4", ""]
    [run] = rows_after(None, [seen(130 + n, started=120, model=m) for n, m in enumerate(models)])
    assert run.model == "L4=2|T4=1"


RECLAIM = Stop("reclaimed", 500, 440, "job", "speech")
ON_NOTICE = replace(seen(450, started=120, cause="reclaimed"), stop=RECLAIM)


def limited(at, due=400, **fields):
    return replace(seen(at, started=120, **fields), warning_due=due)


STOPS = {
    "it is deleted on notice": ([ON_NOTICE, ON_NOTICE.gone(500)], (500, 440, "job", "")),
    "it finishes on notice": (
        [ON_NOTICE, ON_NOTICE.with_run(last_seen=460, ending="finished")],
        (460, None, "", ""),
    ),
    "its notice is withdrawn": (
        [ON_NOTICE, seen(460, started=120), seen(470, started=120, ending="evicted")],
        (470, None, "", ""),
    ),
    "it was reclaimed and admitted again while the hub was down": (
        [RUNS, replace(seen(900, since=899, started=800), requeue=RECLAIM)],
        (500, 440, "job", ""),
    ),
    "it reaches its time limit": (
        [limited(390), limited(410), limited(1000, ending="time-limit")],
        (1000, 400, "", ""),
    ),
    "it was extended after its first warning": (
        [limited(410), limited(420, due=800), limited(1400, due=800, ending="time-limit")],
        (1400, 800, "", ""),
    ),
    "the hub came back in time to warn": (
        [limited(130), limited(701, since=700), limited(1000, since=700, ending="time-limit")],
        (1000, 700, "", ""),
    ),
    "the hub came back too late to warn": (
        [limited(130), limited(2001, since=2000, ended=1000, ending="time-limit")],
        (1000, None, "", ""),
    ),
    "the hub restarted after it had warned": (
        [limited(410), limited(2001, since=2000, ended=1000, ending="time-limit")],
        (1000, 400, "", ""),
    ),
    "it is idle while somebody waits": (
        [RUNS, RUNS.gone(500, Stop("idle", warned=200, made_way_for="notebook"))],
        (500, 200, "notebook", ""),
    ),
    "an admin stops it on notice": (
        [ON_NOTICE, ON_NOTICE.gone(460, Stop("stopped", stopped_by="admin"))],
        (460, None, "", "admin"),
    ),
    "the culler takes it out of the line": (
        [waiting(101), waiting(101).gone(150, Stop("stopped", stopped_by="culler"))],
        (150, None, "", "culler"),
    ),
}


@pytest.mark.parametrize(("observations", "expected"), STOPS.values(), ids=STOPS)
def test_a_row_has_only_the_warning_and_the_preemptor_of_what_ended_it(observations, expected):
    run, *later = rows_after(None, observations)
    assert (run.ended, run.warned, run.made_way_for, run.stopped_by) == expected
    assert [(one.warned, one.made_way_for) for one in later] == [(None, "")] * len(later)
