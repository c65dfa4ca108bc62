"""The place in line of a server that runs without its GPUs: its turns, the switch, and its end.

Nothing here stops a server except `switch`, which its user asks for.
"""

import asyncio
import time
from typing import Any

from gpu_spawner.core.messages import meanwhile, running, users
from gpu_spawner.core.model.phase import Phase
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.formats.appwrapper.wrapper import Wrapper
from gpu_spawner.formats.kind import seconds
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.lifecycle import ending, restart
from gpu_spawner.hub.lifecycle.account_records import Account, Action, Answer, Declined, News, Place
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Backend, Ticket

_CONFIRMED_WITHIN = 10


def _kept(spawner: SpawnerBase, queue: Queue) -> tuple[Backend, Ticket, Wrapper] | None:
    keeps_place = spawner.meanwhile and not spawner.meanwhile.lost
    ticket = wrappers.waiting(spawner, queue) if keeps_place else None
    if ticket and ticket.wrapper:
        return ticket.backend, ticket, ticket.wrapper
    return None


def _turn_ends(wrapper: Wrapper) -> float | None:
    """Without the time that the dispatcher adds for the restart, once a turn is taken."""
    status = wrapper.status
    return seconds(status.invitedat) + wrapper.workload.submitter.turn if status.helduntil else None


async def add_to(account: Account, spawner: SpawnerBase, queue: Queue) -> None:
    """Add the place, its news and its buttons to the account of a running server."""
    if not spawner.meanwhile:
        return
    if not (kept := _kept(spawner, queue)):
        account.message = f"{account.message} {spawner.meanwhile.lost or meanwhile.REMOVED}"
        return
    backend, ticket, wrapper = kept
    progress, missed = await backend.progress(ticket), wrapper.status.missed
    place = (await backend.places(spawner.namespace)).of(ticket.workload)
    # The published line may be older than the status, which names the nodes that are held.
    outcome = place.reason if place and not wrapper.status.nodes else Outcome.STARTS_NOW
    switch = Action.on(spawner, "switch", meanwhile.SWITCH, meanwhile.SWITCH_CONFIRM)
    if spawner.switching:
        account.place = Place(meanwhile.SWITCHING)
        return
    if (until := _turn_ends(wrapper)) and account.now < until:
        turns_left = max(0, spawner.max_missed_turns - missed - 1)
        message = meanwhile.turn(Outcome(outcome), turns_left)
        account.place = Place(message, turn_until=until)
        account.news.append(News(f"turn:{ticket.meta.uid}:{wrapper.invitation}", "turn", message))
        account.actions.append(switch)
    elif missed and wrapper.status.absent and (not place or place.available):
        account.place = Place(meanwhile.STILL_FREE)
        account.actions.append(switch)
    else:
        words = [
            progress.notice,
            users.in_line(progress.position) if progress.position else "",
            progress.moved,
            meanwhile.missed(missed, spawner.max_missed_turns)
            if 0 < missed < spawner.max_missed_turns
            else "",
        ]
        message = " ".join(filter(None, words)) or users.QUEUE_DECIDING
        account.place = Place(
            message, progress.position, progress.starts_by, expected=progress.expected
        )
    account.message = meanwhile.RUNNING
    account.actions.append(Action.on(spawner, "leave", meanwhile.LEAVE, meanwhile.LEAVE_CONFIRM))


async def switch(handler: Any, spawner: SpawnerBase) -> Answer:
    """The new start finds the wrapper, rewrites it and its Secret, and takes the turn."""
    state = spawner.meanwhile
    if not state:
        raise Declined(meanwhile.NOT_WAITING)
    if spawner.switching or not spawner.ready:
        raise Declined(running.BUSY)
    spawner.switching = True
    try:
        await _take_turn(spawner, await shared_queue())
        return Answer(meanwhile.SWITCHING, await restart.restart(handler, spawner, state.options))
    finally:
        spawner.switching = False


async def _take_turn(spawner: SpawnerBase, queue: Queue) -> None:
    """Return once the dispatcher has held the room for longer, so no kernel is lost for nothing."""
    try:
        async with asyncio.timeout(_CONFIRMED_WITHIN):
            with queue.cluster.changes(lambda record: isinstance(record, Wrapper)) as changed:
                while kept := _kept(spawner, queue):
                    backend, ticket, wrapper = kept
                    status = wrapper.status
                    if not (status.helduntil or (status.absent and status.missed)):
                        break
                    if not wrapper.answered:
                        await backend.accept(ticket, wrapper.invitation)
                    elif (ends := _turn_ends(wrapper)) and seconds(status.helduntil) > ends + 1:
                        return
                    await next_change(changed, 1)
    except TimeoutError:
        raise Declined(meanwhile.NO_ANSWER) from None
    raise Declined(meanwhile.NOT_YOUR_TURN)


async def look_after(spawner: SpawnerBase, queue: Queue) -> None:
    """Give up a place that has missed too many turns, or has outlasted `queue_timeout`."""
    state, kept = spawner.meanwhile, _kept(spawner, queue)
    if not state or spawner.switching:
        return
    if state.lost:
        await leave(spawner, state.lost)
    elif kept:
        status = kept[2].status
        # Time on hold does not count.
        since = state.since + (status.controls.held_for if status.controls else 0)
        waits = not (status.helduntil or kept[2].workload.phase is Phase.HELD)
        if status.missed >= spawner.max_missed_turns:
            await leave(spawner, meanwhile.missed_too_many(status.missed))
        elif waits and time.time() > since + spawner.queue_timeout:
            await leave(spawner, meanwhile.waited_too_long(spawner.queue_timeout))


async def leave(spawner: SpawnerBase, why: str) -> None:
    """The server goes on running. If the cluster does not answer, `look_after` tries again."""
    if spawner.meanwhile and not spawner.meanwhile.lost:
        spawner.meanwhile.lost = why
        spawner.save_state()
    await ending.delete(
        await shared_queue(), wrappers.name_for(spawner.pod_name), spawner.namespace
    )
