"""A place in line that is kept for a start which the hub has forgotten, as after a restart."""

from typing import Any

from gpu_spawner.core.messages import meanwhile, running
from gpu_spawner.core.model.phase import Phase
from gpu_spawner.formats.appwrapper.wrapper import ATTENDED, AWAY
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.lifecycle import restart
from gpu_spawner.hub.lifecycle.account_records import Account, Action, Answer, Declined, News, Place
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Capability


def add_to(account: Account, spawner: SpawnerBase, queue: Queue) -> None:
    """Add the place, its news and its buttons to the account of a server that is not active."""
    if account.message in (running.PLACE_EXPIRED, running.TURN_MISSED):
        account.news.append(News(f"lost:{spawner.run_id}", "place", account.message))
        return
    ticket = None if spawner.farewell else wrappers.waiting(spawner, queue)
    # A server that switches to its GPUs is stopped for a moment, and comes back by itself.
    if not ticket or (ticket.workload.has_turn):
        return
    # Our dispatcher asks before it admits. Kueue has to be told not to, and MCAD cannot be.
    is_safe = ticket.backend.can(Capability.CONFIRMATION) or ticket.workload.phase is Phase.AWAY
    account.message = running.place_kept(spawner.place_timeout, past_its_turn=is_safe)
    account.place = Place(account.message)
    account.actions += [
        Action.on(spawner, "resume", running.RESUME),
        Action.on(spawner, "leave", meanwhile.LEAVE),
    ]
    # The cache shows a wrapper for a moment after its deletion, but only a kept one is marked away.
    if ticket.meta.annotation(ATTENDED) in ("", AWAY):
        account.news.append(
            News(f"kept:{ticket.meta.uid}:{spawner.run_id}", "kept", account.message)
        )


async def resume(handler: Any, spawner: SpawnerBase) -> Answer:
    """Ask again for what the interrupted start asked for, which takes up its place."""
    if spawner.active:
        raise Declined(running.BUSY)
    if not wrappers.waiting(spawner, await shared_queue()):
        raise Declined(running.PLACE_LOST)
    options = spawner.options_in_line or spawner.accepted_options
    return Answer(running.RESUMED, await restart.start(handler, spawner, options))
