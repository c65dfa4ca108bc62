from functools import partial

import pytest
from traitlets.config import Config

from gpu_spawner.hub import GPUSpawner
from gpu_spawner.hub.configured import trait_value
from gpu_spawner.hub.report import ignored


@pytest.mark.parametrize(
    ("backend", "traits", "named"),
    [
        ("kueue", {}, []),
        ("kueue", {"gpu_idle_timeout": 60, "turn_timeout": 0}, ["gpu_idle_timeout"]),
        ("kueue", {"queue_priority": -1, "max_missed_turns": 3}, ["queue_priority"]),
        ("mcad", {"gpu_idle_timeout": 60, "turn_timeout": 60}, ["turn_timeout"]),
        ("builtin", {"gpu_idle_timeout": 60, "turn_timeout": 60}, []),
    ],
)
def test_only_a_trait_that_is_set_in_vain_is_named(backend, traits, named):
    configured = partial(trait_value, Config({"GPUSpawner": traits}), GPUSpawner)
    assert list(ignored(backend, configured)) == named
