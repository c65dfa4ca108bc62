"""`configure`, which the drop-in config calls, and the dispatcher that it runs beside the hub."""

import asyncio
import os
import re
import secrets
import sys
import time
from collections.abc import Sequence

from kubespawner import KubeSpawner
from traitlets.config import Config
from traitlets.config.loader import LazyConfigValue

from gpu_spawner.hub.configured import served_namespaces, trait_value
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.upstream.app import HubApp
from gpu_spawner.hub.upstream.hook import when_hub_is_built
from gpu_spawner.kube.credentials import OVERRIDES
from gpu_spawner.kube.leader import SUPERVISOR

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
# What it takes to reach the API server: proxies, authorities, and what exec plugins read.
_ACCESS = re.compile(
    r"(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|(AAD|ARM|AWS|AZURE|CLOUDSDK|DIGITALOCEAN|GCE|GOOGLE|IDENTITY|MSI|OCI|OS|TELEPORT|VAULT|XDG)_.+"
)
_LOOK_EVERY = 0.2
# One that dies sooner than this after a restart probably cannot start, and is given a pause.
_SETTLED = 30
_LONGEST_PAUSE = 30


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
        when_hub_is_built(_share_access_to_the_cluster)
        when_hub_is_built(_supervise)
        namespaces = served_namespaces(c, GPUSpawner)
        command = [sys.executable, "-m", "gpu_spawner.cli", "dispatcher", "--exit-with-parent"]
        command += (f"--namespace={namespaces}", f"--hub-namespace={namespaces}")
        c.JupyterHub.services.append(
            {
                "name": SERVICE,
                "command": [*command, *dispatcher_args],
                "environment": {
                    name: os.environ[name] for name in _FORWARDED if name in os.environ
                },
                "display": False,
            }
        )


def _share_access_to_the_cluster(hub: HubApp) -> None:
    """This waits for the hub, which by then has read all its config and stored its services'.

    So a setting may follow the call to `configure`, and no credential reaches the hub's database.
    """
    variables = {name: value for name, value in os.environ.items() if _ACCESS.fullmatch(name)}
    spawner = hub.spawner_class if issubclass(hub.spawner_class, KubeSpawner) else GPUSpawner
    for setting, name in OVERRIDES.items():
        if (value := trait_value(hub.config, spawner, f"k8s_api_{setting}")) not in (None, ""):
            variables[name] = str(value)
    hub.add_to_service_environment(SERVICE, variables)


def _warn_if_another_spawner_is_set(hub: HubApp) -> None:
    if not issubclass(hub.spawner_class, GPUSpawner):
        hub.log.warning(
            "gpu-spawner is loaded, but the spawner is %s, so no server is checked or queued. "
            'Set c.JupyterHub.spawner_class = "gpu" after any other config that sets it.',
            hub.spawner_class.__name__,
        )


def _supervise(hub: HubApp) -> None:
    """Start the dispatcher again as soon as it dies. JupyterHub looks only every 30 s."""
    # The hub starts a dispatcher only once the last has ended, so each may take the last's Lease.
    hub.add_to_service_environment(SERVICE, {SUPERVISOR: secrets.token_hex(4)})
    hub.run_in_background(_keep_running(hub))


async def _keep_running(hub: HubApp) -> None:
    pause, restarted = 0.0, time.monotonic()
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        if not hub.service_has_died(SERVICE):
            continue
        if time.monotonic() - restarted > _SETTLED:
            pause = 0
        await asyncio.sleep(pause)
        await hub.restart_service_if_dead(SERVICE)
        pause, restarted = min(2 * pause or 0.5, _LONGEST_PAUSE), time.monotonic()
