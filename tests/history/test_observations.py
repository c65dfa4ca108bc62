import pytest

from gpu_spawner.history.observations import Backlog, Observation, lost, rows_after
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
