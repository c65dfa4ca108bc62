"""An address at which an open tab can learn why its server stopped.

The hub revokes the tab's token with the server, so this address is signed instead. It is for one
run, and tells nothing about a later one.
"""

import hmac

from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.templating import api_url


def url(spawner: SpawnerBase) -> str:
    return api_url(spawner, f"ending/{_signed(spawner, spawner.run_id)}")


def run_in(key: str, spawner: SpawnerBase) -> str | None:
    """The run that this part of an address was made for, or None if it is not this server's."""
    run_id, _, _ = key.partition("-")
    genuine = hmac.compare_digest(key.encode(), _signed(spawner, run_id).encode())
    return run_id if genuine else None


def _signed(spawner: SpawnerBase, run_id: str) -> str:
    subject = repr(["gpu-spawner ending", spawner.user.name, spawner.name, run_id])
    return f"{run_id}-{hmac.digest(spawner.hub_secret, subject.encode(), 'sha256').hex()}"
