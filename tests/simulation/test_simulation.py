"""Every feature at once, drawn at random, through the real core and the dispatcher's steps."""

import pytest

from tests.simulation.promises import broken_in
from tests.simulation.scenario import HOUR, Machine, Scenario, Window, Work, draw, shrunk

SHORT = [pytest.param(seed, 8) for seed in range(200)]
LONG = [pytest.param(seed, 40, marks=pytest.mark.soak) for seed in range(1000, 1150)]


@pytest.mark.parametrize(("seed", "size"), SHORT + LONG)
def test_every_promise_is_kept(seed, size):
    if broken := broken_in(scenario := draw(seed, size)):

        def breaks_the_same(simpler):
            return getattr(broken_in(simpler), "promise", None) == broken.promise

        simplest = shrunk(scenario, breaks_the_same)
        pytest.fail(f"{broken_in(simplest)}\n{simplest!r}", pytrace=False)


@pytest.mark.parametrize("gpus", [0, 1])
def test_work_whose_cpus_a_weekly_reservation_needs_runs_between_its_windows(gpus):
    work = Work(gpus=gpus, cpu=7, runs=9 * HOUR)
    weekly = Window(3 * HOUR, gpus=2 - gpus, weekly=True)
    assert not broken_in(Scenario((Machine("A100", 2),), work=(work,), windows=(weekly,)))
