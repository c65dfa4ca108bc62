"""Nothing is evicted for somebody who does not come, and an offer that is taken is kept."""

import pytest

from gpu_spawner.formats.appwrapper.wrapper import AWAY, CONFIRMATION
from tests.simulation.scenario import DAY, HOUR, MINUTE, Event, Machine, Team, Window, Work
from tests.simulation.world import OFFER_HOLD
from tests.support.stepped import Stepped

BORROWER = Work(team="speech", runs=DAY)


def reclaiming(*work, **fields):
    teams = Team("lab", 1), Team("speech", 0), Team("course", 0)
    return Stepped(Machine("T4", 1), work=(BORROWER, *work), teams=teams, reclaim=True, **fields)


@pytest.mark.parametrize("kind", ["server", "meanwhile"])
def test_nobody_is_warned_or_evicted_for_a_user_who_never_answers(kind):
    world = reclaiming(Work(at=MINUTE, kind=kind, answers_after=None)).until(5 * HOUR)
    assert (world.running, world.notices, world.stops) == (["w0"], [], [])


@pytest.mark.parametrize(
    ("kind", "answers_after"), [("batch", 1), ("server", 1), ("meanwhile", OFFER_HOLD - 5)]
)
def test_the_borrower_is_warned_and_evicted_once_for_one_who_answers(kind, answers_after):
    world = reclaiming(Work(at=MINUTE, kind=kind, answers_after=answers_after)).until(15 * MINUTE)
    assert (world.running, len(world.notices), len(world.stops)) == (["w1"], 1, 1)


# The offer is made after ten minutes and is taken 5 s later. The server then takes 30 s to stop.
HOLDER = Work(runs=10 * MINUTE)
SWITCHER = Work(at=MINUTE, team="speech", kind="meanwhile", answers_after=5, limit=HOUR)
MID_SWITCH = 10 * MINUTE + 15


@pytest.mark.parametrize(
    "rival",
    [
        {"work": (Work(at=MID_SWITCH, priority=9),)},
        {"work": (Work(at=MID_SWITCH),), "teams": (Team("lab", 1), Team("speech", 0))},
        {"work": (Work(at=2 * MINUTE),), "events": (Event(MID_SWITCH, "promote", 1),)},
        {"windows": (Window(40 * MINUTE, made=MID_SWITCH),)},
        {"windows": (Window(40 * MINUTE, node=0, made=MID_SWITCH),)},
    ],
    ids=["priority", "guarantee", "promotion", "reservation", "maintenance"],
)
def test_a_switch_is_kept_once_its_server_has_stopped_for_it(rival):
    fields = rival | {"work": (HOLDER, SWITCHER, *rival.get("work", ()))}
    assert Stepped(Machine("T4", 1), **fields).until(12 * MINUTE).running == ["w1"]


@pytest.mark.parametrize(
    "cause",
    [
        {"work": (Work(at=HOUR),)},
        {"work": (), "windows": (Window(HOUR, stops=True, made=5 * MINUTE),)},
    ],
    ids=["reclaim", "reservation"],
)
def test_running_work_whose_submitter_is_marked_away_still_makes_way(cause):
    world = reclaiming(*cause["work"], windows=cause.get("windows", ())).until(MINUTE)
    world["w0"].annotate({CONFIRMATION: AWAY})
    assert "w0" not in world.until(HOUR + 5 * MINUTE).running
