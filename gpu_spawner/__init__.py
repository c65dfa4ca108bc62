"""GPU capacity checks, a queue and team quotas for JupyterHub and KServe."""

from importlib import import_module
from typing import Any

__all__ = ["GPUSpawner"]


def __getattr__(name: str) -> Any:
    # Lazy, so that the dispatcher and the webhook do not load JupyterHub.
    if name == "GPUSpawner":
        return import_module("gpu_spawner.hub").GPUSpawner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
