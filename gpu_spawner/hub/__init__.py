"""The JupyterHub side. These names are public."""

from gpu_spawner.hub.config import configure
from gpu_spawner.hub.spawner import GPUSpawner

__all__ = ["GPUSpawner", "configure"]
