import math

import pytest

from gpu_spawner.dispatch.dispatcher import Pace


@pytest.mark.parametrize(
    ("cost", "changes", "timer", "due"),
    [
        pytest.param(0.1, [], math.inf, math.inf, id="nothing has changed"),
        pytest.param(0.1, [], 60, 60, id="a timer"),
        pytest.param(0.001, [10], math.inf, 10.002, id="at once on a small cluster"),
        pytest.param(0.1, [10, 10.1], math.inf, 10.3, id="after a lull"),
        pytest.param(0.1, [10, 10.95], math.inf, 11, id="or when it is overdue"),
        pytest.param(1, [0.1], 0.5, 4, id="a slow one is followed by a rest"),
    ],
)
def test_when_the_next_full_pass_is_due(cost, changes, timer, due):
    pace = Pace()
    pace.passed(-cost, 0)
    pace.wake_at(timer)
    for at in changes:
        pace.changed(at)
    assert pace.due == pytest.approx(due)
