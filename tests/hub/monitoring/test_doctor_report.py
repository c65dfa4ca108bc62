from functools import partial

import pytest
from traitlets.config import Config

from gpu_spawner.hub import GPUSpawner
from gpu_spawner.hub.configured import trait_value
from gpu_spawner.hub.monitoring.doctor_report import ignored, requested
from gpu_spawner.queue.backends.builtin import Builtin
from gpu_spawner.queue.backends.kueue import Kueue
from gpu_spawner.queue.backends.mcad import Mcad


@pytest.mark.parametrize(
    ("backend", "traits", "named"),
    [
        (Kueue, {}, []),
        (Kueue, {"gpu_idle_timeout": 60, "turn_timeout": 0}, ["gpu_idle_timeout"]),
        (Kueue, {"gpu_pool_idle_timeout": 60, "gpu_idle_keeps": 1}, []),
        (Kueue, {"queue_priority": -1, "max_missed_turns": 3}, ["queue_priority"]),
        (Mcad, {"gpu_idle_timeout": 60, "turn_timeout": 60}, ["turn_timeout"]),
        (Builtin, {"gpu_idle_timeout": 60, "turn_timeout": 60}, []),
    ],
)
def test_only_a_trait_that_is_set_in_vain_is_named(backend, traits, named):
    configured = partial(trait_value, Config({"GPUSpawner": traits}), GPUSpawner)
    assert list(ignored(backend.capabilities, configured)) == named


@pytest.mark.parametrize(
    ("traits", "resources"),
    [
        ({}, ()),
        ({"mem_guarantee": "1G", "cpu_limit": None}, ("memory",)),
        ({"extra_resource_limits": {"ephemeral-storage": "1G"}}, ("ephemeral-storage",)),
        ({"profile_list": [{"kubespawner_override": {"cpu_limit": 2}}]}, ("cpu",)),
        ({"profile_list": lambda spawner: []}, ()),
    ],
)
def test_the_resources_that_servers_request_come_from_traits_and_profiles(traits, resources):
    assert requested(partial(trait_value, Config({"GPUSpawner": traits}), GPUSpawner)) == resources
