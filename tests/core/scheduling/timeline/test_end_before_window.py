"""Work that cannot have all its time starts with an end before the window, if it can accept one."""

from dataclasses import replace

import pytest

from gpu_spawner.core.messages import users
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.records import node, snapshot, workload

HOUR, DAY = 3600, 86400
NOON = 1_799_150_400  # on Tuesday 5 January 2027, in UTC
CLASS = Reservation("class", NOON + 2 * HOUR, 2 * HOUR, "course", 1, weekly=True)
REPAIR = Reservation("repair", NOON + 90 * DAY, 2 * HOUR, node="only")
SERVER = {"needs_confirmation": True, "requeues": False}


def verdict_beside(reservation, **fields):
    work = workload(gpus=1, team="lab", created=NOON, **fields)
    line = whole_pass(snapshot(node("only", gpus=1), work, reservations=[reservation]), NOON)
    return line.verdicts[work.key]


@pytest.mark.parametrize("reservation", [CLASS, REPAIR], ids=["weekly", "months away"])
@pytest.mark.parametrize(
    ("fields", "gets_an_end"),
    [(SERVER, True), ({}, True), ({"requeues": False}, False), ({"exists": True}, False)],
    ids=["server", "batch", "batch that cannot run again", "model server"],
)
def test_who_starts_with_no_time_limit(reservation, fields, gets_an_end):
    verdict = verdict_beside(reservation, **fields)
    assert (verdict.admits, bool(verdict.ends_before)) == (gets_an_end, gets_an_end)


@pytest.mark.parametrize(
    ("reservation", "fields", "gets_an_end"),
    [
        (replace(CLASS, start=NOON + HOUR // 2), SERVER, False),  # too short to be worth it
        (replace(CLASS, weekly=False), SERVER, False),  # it can soon have all its time
        (CLASS, SERVER | {"time_limit": 8 * HOUR}, False),  # likewise
        (CLASS, SERVER | {"time_limit": 8 * DAY}, True),  # it never could
        (CLASS, {"time_limit": 8 * DAY}, False),  # nobody is there to accept less
    ],
)
def test_work_waits_if_an_end_would_serve_it_worse(reservation, fields, gets_an_end):
    verdict = verdict_beside(reservation, **fields)
    assert (verdict.admits, bool(verdict.ends_before)) == (gets_an_end, gets_an_end)


def test_the_user_is_told_of_the_end_before_starting():
    assert users.explain(verdict_beside(CLASS, **SERVER)) == (
        "This can start now. It will be stopped at 13:59 UTC on Tue 5 Jan, because its GPUs are "
        "reserved after that."
    )


def test_work_that_no_week_has_room_for_is_not_told_to_wait_for_the_window_to_close():
    assert "This repeats every week" in users.explain(verdict_beside(CLASS, requeues=False))
