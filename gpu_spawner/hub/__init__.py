"""The JupyterHub side. These names are public."""

from gpu_spawner.hub import lifetime, upstream
from gpu_spawner.hub.config import configure
from gpu_spawner.hub.spawner import GPUSpawner

__all__ = ["GPUSpawner", "configure"]

upstream.when_the_hub_is_built(lifetime.begin)
