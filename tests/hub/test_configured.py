import pytest
from traitlets.config import Config
from traitlets.config.loader import KVArgParseConfigLoader

from gpu_spawner.hub import GPUSpawner
from gpu_spawner.hub.configured import trait_value
from gpu_spawner.hub.traits import GPUSpawnerTraits


@pytest.mark.parametrize(
    ("name", "method", "argument", "value"),
    [
        ("prometheus_queries", "update", {"busy": "up"}, {"busy": "up"}),
        ("notify_urls", "append", "json://localhost", ["json://localhost"]),
    ],
)
def test_a_trait_that_is_added_to(name, method, argument, value):
    config = Config()
    getattr(config.GPUSpawner[name], method)(argument)

    assert trait_value(config, GPUSpawner, name) == value
    spawner = GPUSpawnerTraits(config=Config(GPUSpawnerTraits=config.GPUSpawner))
    assert getattr(spawner, name) == value


def test_a_trait_that_is_only_read_hides_nothing():
    config = Config()
    config.Spawner.start_timeout = 7
    assert config.GPUSpawner.start_timeout is not None

    assert trait_value(config, GPUSpawner, "start_timeout") == 7


def test_a_trait_from_the_command_line():
    config = KVArgParseConfigLoader(["--GPUSpawner.gpu_idle_timeout=60"]).load_config()

    assert trait_value(config, GPUSpawner, "gpu_idle_timeout") == 60
