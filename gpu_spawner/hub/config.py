"""What the drop-in config calls."""

import os
import sys
from collections.abc import Sequence

from kubespawner import KubeSpawner
from traitlets.config import Config
from traitlets.config.loader import LazyConfigValue

from gpu_spawner.kube.credentials import pod_namespace

SERVICE = "gpu-dispatcher"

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
    """
    c.JupyterHub.spawner_class = "gpu"
    # Otherwise a restart of the hub would stop every server and empty the line.
    c.JupyterHub.setdefault("cleanup_servers", False)
    if dispatcher:
        command = [sys.executable, "-m", "gpu_spawner.cli", "dispatcher", "--exit-with-parent"]
        c.JupyterHub.services.append(
            {
                "name": SERVICE,
                "command": [*command, f"--namespace={_namespaces(c)}", *dispatcher_args],
                "environment": {
                    name: os.environ[name] for name in _FORWARDED if name in os.environ
                },
                "display": False,
            }
        )


def _namespaces(c: Config) -> str:
    def setting(name: str, default: object) -> object:
        found = (c[section].get(name) for section in ("GPUSpawner", "KubeSpawner", "Spawner"))
        return next((v for v in found if not isinstance(v, LazyConfigValue | None)), default)

    own = pod_namespace() or "default"
    if not setting("enable_user_namespaces", False):
        return str(setting("namespace", own))
    template = str(
        setting("user_namespace_template", KubeSpawner.user_namespace_template.default())
    )
    prefix = template.replace("{hubnamespace}", "user" if own == "default" else own)
    return f"{prefix.partition('{')[0]}*"
