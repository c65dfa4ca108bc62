"""Work that was given an end before a window: what happens at that end, and what lifts it."""

from dataclasses import replace

import msgspec
import pytest

from gpu_spawner.core.model.reservation import WEEK
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.time_limits import SHUTDOWN
from gpu_spawner.formats.appwrapper.status import Controls
from tests.simulation.scenario import DAY, HOUR, MINUTE, Grant, Machine, Window, Work
from tests.simulation.world import BEGINNING
from tests.support.stepped import Stepped

OPENS = 2 * DAY
CLASS = Window(OPENS, weekly=True)
REPAIR = Window(OPENS, node=0)


def started(window, kind="batch", limit=None):
    work = Work(kind=kind, limit=limit, runs=9 * WEEK)
    world = Stepped(Machine("T4", 1), work=(work,), windows=(window,)).until(MINUTE)
    assert end_of(world) == pytest.approx(OPENS - SHUTDOWN, abs=1)
    return world


def end_of(world):
    at = world["w0"].wrapper.workload.ends_at
    return at and at - BEGINNING


@pytest.mark.parametrize(("window", "cause"), [(CLASS, "reserved"), (REPAIR, "maintenance")])
@pytest.mark.parametrize(("kind", "state"), [("batch", "Pending"), ("server", "Failed")])
def test_at_that_end_batch_work_is_requeued_and_a_server_stops(window, cause, kind, state):
    (stop,) = started(window, kind).until(OPENS).stops
    assert (stop.reason, stop.state) == (cause, state)


def test_requeued_work_runs_again_after_the_window():
    world = started(CLASS).until(OPENS + 3 * HOUR)
    assert end_of(world) == pytest.approx(OPENS + WEEK - SHUTDOWN, abs=1)


def test_work_that_was_cut_short_once_then_waits_for_a_gpu_that_it_can_keep():
    work = Work(runs=4 * DAY), Work(at=MINUTE, runs=2 * WEEK)
    world = Stepped(Machine("T4", 2), work=work, windows=(CLASS,))
    assert world.until(DAY).running == ["w0", "w1"]
    assert world.until(3 * DAY).running == ["w0"]
    assert world.until(2 * WEEK).running == ["w1"]
    assert [stop.reason for stop in world.stops].count("reserved") == 1


@pytest.mark.parametrize(("limit", "end"), [(None, None), (2 * WEEK, 2 * WEEK)])
def test_cancelling_the_reservation_gives_back_the_time_that_was_asked_for(limit, end):
    world = started(CLASS, "server", limit)
    world.reservations.clear()
    assert end_of(world.until(HOUR)) == pytest.approx(end, abs=MINUTE)


def test_the_time_that_is_given_back_is_within_the_budget():
    work, grant = Work(runs=9 * WEEK), Grant(hours=72)
    world = Stepped(Machine("T4", 1), work=(work,), windows=(CLASS,), grants=(grant,))
    assert end_of(world.until(MINUTE)) == pytest.approx(OPENS - SHUTDOWN, abs=1)
    world.reservations.clear()
    assert end_of(world.until(HOUR)) == pytest.approx(3 * DAY, abs=MINUTE)


@pytest.mark.parametrize("name", ["r0", "another"])
def test_the_end_moves_to_the_next_window_that_is_in_the_way(name):
    world = started(CLASS)
    (was,) = world.reservations
    world.reservations[:] = [replace(was, name=name, start=was.start + DAY)]
    assert end_of(world.until(HOUR)) == pytest.approx(OPENS + DAY - SHUTDOWN, abs=1)


def test_an_outage_lifts_no_end():
    world = started(CLASS)
    world.reservations.clear()
    world.outage(0)
    assert end_of(world.until(2 * MINUTE))


def test_work_whose_time_an_admin_has_cut_ends_for_good():
    world = started(CLASS)
    one = world["w0"]
    terms = msgspec.structs.replace(one.status.terms, time_limit=HOUR)
    one.write(one.status.but(terms=terms, controls=Controls(shortened=True)))
    world.until(2 * HOUR)
    assert (one.status.reason, one.wrapper.workload.phase) == ("time-limit", Phase.ENDED)
