"""Giving back the GPUs of a running server, which goes on without them."""

from typing import Any

from gpu_spawner.core.messages import running
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.lifecycle.account_records import Action, Answer, Gpus
from gpu_spawner.hub.lifecycle.restart import restart


def action(spawner: SpawnerBase, gpus: Gpus) -> Action:
    return Action.on(spawner, "give-back", running.give_back(gpus.count), running.GIVE_BACK_CONFIRM)


async def give_back(handler: Any, spawner: SpawnerBase) -> Answer:
    """It keeps its profile, even one that comes with GPUs, since another may have other files."""
    options = dict(spawner.user_options or {})
    return Answer(running.GIVEN_BACK, await restart(handler, spawner, options, gpus=False))
