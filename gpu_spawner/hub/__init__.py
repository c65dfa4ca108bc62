"""The JupyterHub side. These names are public."""

from gpu_spawner.hub import startup as lifetime
from gpu_spawner.hub.config import configure
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.upstream import adapter as upstream

__all__ = ["GPUSpawner", "configure"]

upstream.when_the_hub_is_built(lifetime.begin)
