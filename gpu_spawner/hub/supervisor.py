"""Starting the hub's own dispatcher again as soon as it dies. JupyterHub looks every 30 s."""

import asyncio
import secrets
import time

from gpu_spawner.hub.upstream.app import HubApp
from gpu_spawner.kube.leader import SUPERVISOR

SERVICE = "gpu-dispatcher"

_LOOK_EVERY = 0.2
# One that dies sooner than this after a restart probably cannot start, and is given a pause.
_SETTLED = 30
_LONGEST_PAUSE = 30

# asyncio keeps only a weak reference to a task.
_running: set[asyncio.Task[None]] = set()


def supervise(hub: HubApp) -> None:
    # The hub starts a dispatcher only once the last has ended, so each may take the last's Lease.
    hub.add_to_service_environment(SERVICE, {SUPERVISOR: secrets.token_hex(4)})
    _running.add(asyncio.create_task(_keep_running(hub)))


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
