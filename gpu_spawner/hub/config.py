"""`configure`, which the drop-in config file calls."""

import os
import sys
from collections.abc import Sequence

from kubespawner import KubeSpawner
from traitlets.config import Config
from traitlets.config.loader import LazyConfigValue

from gpu_spawner.hub.configured import served_namespaces
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.upstream.app import HubApp
from gpu_spawner.hub.upstream.hook import when_hub_is_built

SERVICE = "gpu-dispatcher"

_STOCK_SPAWNERS = (
    KubeSpawner,
    "kubespawner",
    "kubespawner.KubeSpawner",
    "kubespawner.spawner.KubeSpawner",
)
# The hub passes a managed service PATH and little else, so these are forwarded to the dispatcher.
_FORWARDED = (
    "GPU_SPAWNER_NAMESPACE",
    "GPU_SPAWNER_SHARE_NAMESPACE",
    "HOME",
    "KUBECONFIG",
    "KUBERNETES_SERVICE_HOST",
    "KUBERNETES_SERVICE_PORT",
    "PYTHONPATH",
)


def configure(c: Config, *, dispatcher: bool = True, dispatcher_args: Sequence[str] = ()) -> None:
    """Make GPUSpawner the hub's spawner and, unless told not to, run a dispatcher beside the hub.

    That dispatcher serves the hub's own namespaces, so set KubeSpawner's `namespace` first.
    A later call replaces an earlier one. A spawner class of the site's own is left in place.
    """
    when_hub_is_built(_warn_if_another_spawner_is_set)
    if c.JupyterHub.get("spawner_class", KubeSpawner) in _STOCK_SPAWNERS:
        c.JupyterHub.spawner_class = "gpu"
    # Otherwise a restart of the hub would stop every server and empty the line.
    c.JupyterHub.setdefault("cleanup_servers", False)
    services = c.JupyterHub.services
    if isinstance(services, LazyConfigValue):
        services = services.get_value([])
    c.JupyterHub.services = [service for service in services if service.get("name") != SERVICE]
    if dispatcher:
        namespaces = served_namespaces(c, GPUSpawner)
        command = [sys.executable, "-m", "gpu_spawner.cli", "dispatcher", "--exit-with-parent"]
        c.JupyterHub.services.append(
            {
                "name": SERVICE,
                "command": [*command, f"--namespace={namespaces}", *dispatcher_args],
                "environment": {
                    name: os.environ[name] for name in _FORWARDED if name in os.environ
                },
                "display": False,
            }
        )


def _warn_if_another_spawner_is_set(hub: HubApp) -> None:
    if not issubclass(hub.spawner_class, GPUSpawner):
        hub.log.warning(
            "gpu-spawner is loaded, but the spawner is %s, so no server is checked or queued. "
            'Set c.JupyterHub.spawner_class = "gpu" after any other config that sets it.',
            hub.spawner_class.__name__,
        )
