"""What the `gpu` command prints of jobs and of a server."""

import re

import msgspec
import pytest
from gpu_spawner_lab import layout

from gpu_spawner.hub.jobs.status import JobStatus
from gpu_spawner.hub.server.status import Gpus, PlaceInLine, ServerStatus, Utilisation
from gpu_spawner.hub.server.stop_warning import StopWarning

NOW, HOUR = 1_000_000, 3600
BUSY = Utilisation(0.93, 3 * 2**29, 16 * 2**30)


def job(id_, state="waiting", message="It waits.", **fields):
    """It is made by the hub's own record, so that the two cannot drift apart."""
    started = None if state == "waiting" else NOW - 2 * HOUR
    usual = {"name": "train", "log": "", "output": None, "array": None, "index": None, "gpus": 1}
    usual |= {"spare": False, "attempt": 1, "submitted": NOW - 3 * HOUR, "started": started}
    usual["ended"] = None if state in ("waiting", "running") else NOW - HOUR
    return msgspec.to_builtins(JobStatus(id=id_, state=state, message=message, **usual | fields))


def member(id_, *args, **fields):
    return job(id_, *args, name="sweep", array=2, index=id_ - 1, spare=True, **fields)


def test_an_array_of_a_thousand_takes_a_few_rows():
    jobs = [
        job(1, "running", "It runs.", use=BUSY, ends_at=NOW + 90 * 60),
        *(member(id_, "succeeded", "Fine.") for id_ in range(2, 400, 2)),
        *(member(id_, "failed", f"Code {1 + (id_ > 9)}.") for id_ in range(3, 400, 2)),
        member(400, position=1, starts_by=NOW + 600),
        *(member(id_) for id_ in range(401, 1002)),
    ]
    rows = [re.split(r"  +", row) for row in layout.overview(jobs, NOW)[1:]]
    assert rows == [
        ["1", "train", "running", "1", "93%", "2 h, 1 h 30 min left", "It runs."],
        ["2,4,6,8,10,12,14,16,...", "sweep", "199 succeeded", "1 spare", "Each: Fine."],
        ["3,5,7,9,11,13,15,17,...", "sweep", "199 failed", "1 spare", "195 of them: Code 2."],
        ["400", "sweep[399]", "waiting", "1 spare", "3 h", "It waits. It starts within 10 min."],
        ["401-1001", "sweep", "601 waiting", "1 spare", "Each: It waits."],
    ]


def test_only_the_submissions_that_ended_last_are_listed():
    jobs = [job(1), *(job(id_, "failed", ended=NOW - id_) for id_ in range(2, 40))]
    _, *rows, rest = layout.overview(jobs, NOW)
    assert [int(row.split()[0]) for row in rows] == list(range(1, 12))
    assert rest == "28 more ended earlier. To list every job: gpu jobs --all"


@pytest.mark.parametrize(
    "text", ["\x1b[2J", "\r", "\n", "\x9b", "\u202e", "\u2028", "\udce9"], ids=ascii
)
def test_no_text_of_a_users_can_move_the_cursor(text):
    one = job(1, message=text, name=text, log=text, output=text)
    lines = [*layout.overview([one], NOW), *layout.submitted([one], NOW)]
    assert all(line.isprintable() for line in lines)


def test_columns_line_up_after_wide_letters():
    _, wide, narrow = layout.overview([job(1, name="学習率"), job(2, name="e\u0301")], NOW)
    assert wide.startswith("1   学習率  waiting")
    assert narrow.startswith("2   e\u0301       waiting")


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (-5, "0 s"),
        (59, "59 s"),
        (60, "1 min"),
        (HOUR, "1 h"),
        (3690, "1 h 1 min"),
        (24 * HOUR + 60, "1 d"),
        (50 * HOUR + 60, "2 d 2 h"),
    ],
)
def test_lengths_of_time(seconds, text):
    assert layout.length(seconds) == text


@pytest.mark.parametrize(
    ("fields", "lines"),
    [
        ({}, ["Up. It has no GPU."]),
        ({"runs_jobs": True}, ["Up. It has no GPU.", "You have no job that waits or runs."]),
        (
            {"gpus": Gpus(2, "T4"), "use": BUSY, "ends_at": NOW + HOUR},
            ["Up.", "2 x T4, 93% busy, 1.5 of 16 GB, 1 h left"],
        ),
        (
            {"gpus": Gpus(1, ""), "warning": StopWarning("idle", NOW + 300, "Up.")},
            ["Up.", "1 x GPU, stops in 5 min"],
        ),
        (
            {"place": PlaceInLine("2nd in line.", 2, NOW + HOUR, expected=True)},
            ["Up.", "2nd in line. It is expected to start in about 1 h."],
        ),
    ],
)
def test_a_servers_status(fields, lines):
    server = ServerStatus(state="running", message="Up.", now=NOW, ending_url="", **fields)
    assert layout.status(msgspec.to_builtins(server), [], NOW) == lines
