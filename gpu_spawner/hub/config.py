"""What the drop-in config calls."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from kubespawner import KubeSpawner
from traitlets.config import Config
from traitlets.config.loader import LazyConfigValue

from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.kube.credentials import pod_namespace

SERVICE = "gpu-dispatcher"
CONFIGURED: list[Config] = []  # what `configure` has been called on

_STOCK_SPAWNERS = (
    KubeSpawner,
    "kubespawner",
    "kubespawner.KubeSpawner",
    "kubespawner.spawner.KubeSpawner",
)
# A managed service inherits PATH and little else.
_FORWARDED = (
    "GPU_SPAWNER_NAMESPACE",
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
    CONFIGURED.append(c)
    if c.JupyterHub.get("spawner_class", KubeSpawner) in _STOCK_SPAWNERS:
        c.JupyterHub.spawner_class = "gpu"
    # Otherwise a restart of the hub would stop every server and empty the line.
    c.JupyterHub.setdefault("cleanup_servers", False)
    services = c.JupyterHub.services
    if isinstance(services, LazyConfigValue):
        services = services.get_value([])
    c.JupyterHub.services = [service for service in services if service.get("name") != SERVICE]
    if dispatcher:
        command = [sys.executable, "-m", "gpu_spawner.cli", "dispatcher", "--exit-with-parent"]
        c.JupyterHub.services.append(
            {
                "name": SERVICE,
                "command": [*command, f"--namespace={served_namespaces(c)}", *dispatcher_args],
                "environment": {
                    name: os.environ[name] for name in _FORWARDED if name in os.environ
                },
                "display": False,
            }
        )


def setting(config: Config, spawner_class: Any, name: str) -> Any:
    """What a spawner of this class would have for a trait, without making one."""
    sections = (config.get(base.__name__, {}) for base in spawner_class.__mro__)
    values = (section[name] for section in sections if name in section)
    default = spawner_class.class_traits()[name].default()
    return next((value for value in values if not isinstance(value, LazyConfigValue)), default)


def served_namespaces(c: Config) -> str:
    own = pod_namespace() or "default"
    if not setting(c, GPUSpawner, "enable_user_namespaces"):
        return str(setting(c, GPUSpawner, "namespace") or own)
    template = str(setting(c, GPUSpawner, "user_namespace_template"))
    prefix = template.replace("{hubnamespace}", "user" if own == "default" else own)
    return f"{prefix.partition('{')[0]}*"
