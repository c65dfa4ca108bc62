import pytest
from traitlets import TraitError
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


@pytest.mark.parametrize("written", ["60", "1m"])
def test_a_trait_from_the_command_line(written):
    config = KVArgParseConfigLoader([f"--GPUSpawner.gpu_idle_timeout={written}"]).load_config()

    assert trait_value(config, GPUSpawner, "gpu_idle_timeout") == 60


@pytest.mark.parametrize(
    "name",
    ["queue_timeout", "place_timeout", "turn_timeout", "gpu_idle_timeout", "gpu_idle_warning"],
)
def test_a_trait_in_seconds_takes_a_length_too(name):
    config = Config(GPUSpawnerTraits={name: "10 minutes"})

    assert trait_value(config, GPUSpawner, name) == 600
    assert getattr(GPUSpawnerTraits(config=config), name) == 600
    with pytest.raises(TraitError, match=f"{name}: .* needs a unit"):
        GPUSpawnerTraits(**{name: "1:30"})
