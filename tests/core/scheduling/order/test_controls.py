"""Promotions, holds and shortened time limits, in the pass."""

from dataclasses import replace

import pytest

from gpu_spawner.core.messages import controls
from gpu_spawner.core.messages.places import Place, places_in, with_moves
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.queries.preview import NewRequest
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.core.scheduling.time_limits import allowed_change
from tests.support.records import node, quota, snapshot, starts_by, workload

NOW, HOUR = 100, 3600
TREE = [quota("root", gpus=2), quota("lab", "root", gpus=0), quota("class", "root", gpus=2)]
HELD = {"phase": Phase.HELD}


def line_of(*waiting, busy=2, **fields):
    """`waiting` are the fields of each, oldest first."""
    usual = {"gpus": 1, "team": "class", "time_limit": HOUR}
    works = [workload(**usual | one, name=str(at), created=at) for at, one in enumerate(waiting)]
    running = {"team": "lab", "gpus": busy, "phase": Phase.RUNNING, "admitted_at": 1}
    holders = [workload(**usual | running)] if busy else []
    return whole_pass(snapshot(node(gpus=2), *TREE, *holders, *works, **fields), NOW)


@pytest.mark.parametrize("half_life", [0, HOUR], ids=["by age", "under fair share"])
@pytest.mark.parametrize(
    ("waiting", "order"),
    [
        pytest.param([{}, {"promoted": 9}], "10", id="before older work"),
        pytest.param([{"priority": 2**31 - 1}, {"promoted": 9}], "10", id="before any priority"),
        pytest.param([{}, {"promoted": 9, "team": "lab"}], "10", id="even as a borrower"),
        pytest.param([{"promoted": 8}, {"promoted": 9}], "10", id="the latest first"),
        pytest.param([{"phase": Phase.OFFERED}, {"promoted": 9}], "01", id="not before an offer"),
    ],
)
def test_promoted_work_goes_first(waiting, order, half_life):
    line = line_of(*waiting, settings=Settings(fair_share_half_life=half_life))
    assert "".join(one.name for one, *_ in line.considered) == order


def test_room_is_kept_for_promoted_work_at_once():
    small, large = {"time_limit": None}, {"gpus": 2, "time_limit": None}
    assert line_of(small, large, busy=1).admitted
    assert not line_of(small, large | {"promoted": 9}, busy=1).admitted


def test_a_promoted_borrower_has_an_estimate():
    assert "hub/0" in starts_by(line_of({"promoted": 9, "team": "lab"}))


def test_a_preview_does_not_pass_promoted_work():
    state = line_of({}, {"promoted": 9}).state
    assert NewRequest(workload(gpus=1, priority=5), state, NOW).ahead() == ("hub/1",)


def test_held_work_lets_others_pass_even_if_promoted():
    line = line_of(HELD | {"gpus": 2, "promoted": 9}, {"gpus": 2}, busy=0)
    assert [one.name for one in line.admitted] == ["1"]


def test_held_work_keeps_its_place_and_counts_in_no_estimate():
    before = places_in(line_of({"gpus": 2}, {"gpus": 2}))
    after = places_in(line_of(HELD | {"gpus": 2}, {"gpus": 2}))
    assert list(after) == list(before)
    assert (after["hub/0"].notice, after["hub/0"].starts_by) == (controls.YOU_ARE_HELD, None)
    assert [place.position for place in after.values()] == [None, 1]
    assert after["hub/1"].starts_by == before["hub/0"].starts_by


@pytest.mark.parametrize(
    ("asked", "limit", "left", "allowed"),
    [
        pytest.param(HOUR, HOUR, 5, HOUR, id="longer"),
        pytest.param(-1800, HOUR, HOUR, -1800, id="shorter"),
        pytest.param(-9 * HOUR, HOUR, 1000, -400, id="never into the warning"),
        pytest.param(-HOUR, 120, 100, -40, id="which is half of a short limit"),
        pytest.param(-60, HOUR, 300, 0, id="nor once it has been given"),
    ],
)
def test_a_change_of_time_leaves_the_usual_warning(asked, limit, left, allowed):
    assert allowed_change(asked, limit, left) == allowed


def place(position, starts_by):
    return {"a": Place("uid", "", "", "", position, starts_by)}


@pytest.mark.parametrize(
    ("before", "after", "told", "is_news"),
    [
        (place(1, 1000), place(2, 5000), controls.LATER, True),
        (place(2, 5000), place(1, 1000), controls.EARLIER, True),
        (place(1, 1000), place(2, None), controls.NO_LONGER_ESTIMATED, True),
        (place(2, None), place(1, 1000), controls.NOW_ESTIMATED, True),
        (place(1, None), place(2, None), controls.PASSED, False),
        (place(1, 1000), place(2, 1010), "", False),
    ],
)
def test_a_move_is_explained_only_after_a_control(before, after, told, is_news):
    found = with_moves(before, after, {"other": NOW})["a"]
    assert (found.moved, found.moved_at) == (told, NOW if is_news else 0)
    assert with_moves(before, after, {}) == after


def test_a_move_is_explained_until_the_estimate_changes_again():
    told = with_moves(place(1, 1000), place(2, 5000), {"other": NOW})
    assert with_moves(told, place(1, 5000), {})["a"] == replace(told["a"], position=1)
    assert with_moves(told, place(1, 2000), {}) == place(1, 2000)
