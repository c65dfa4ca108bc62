"""A server that runs without its GPUs and keeps its place in line: the switch, and giving up.

Nothing here stops a server except `switch`, which its user asks for.
"""

import asyncio
import time
from typing import Any

from gpu_spawner.core.messages import budgets, running
from gpu_spawner.core.model.verdict import OVER_BUDGET
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.formats.appwrapper.wrapper import Wrapper
from gpu_spawner.formats.kind import seconds
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Declined
from gpu_spawner.hub.server.restart import restart
from gpu_spawner.hub.server_record import ServerPhase
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.queue.backends.base import Submission

_CONFIRMED_WITHIN = 10


def place_of(spawner: SpawnerBase) -> tuple[Submission, Wrapper] | None:
    place = spawner.record.kept_place
    submission = spawner.place_in_line if place and not place.lost else None
    return (submission, submission.wrapper) if submission and submission.wrapper else None


def offer_ends(wrapper: Wrapper) -> float | None:
    """Return until when its user may switch. The dispatcher adds time for the restart to that."""
    status = wrapper.status
    return (
        seconds(status.offered_at) + wrapper.workload.submitter.offer_hold
        if status.held_until
        else None
    )


async def switch(handler: Any, spawner: SpawnerBase) -> None:
    """Start again with the GPUs. The new start rewrites the wrapper and its Secret."""
    if not (place := spawner.record.kept_place):
        raise Declined(running.NOT_WAITING)
    if spawner.record.phase is not ServerPhase.RUNNING_IN_LINE or not spawner.ready:
        raise Declined(running.BUSY)
    spawner.advance(spawner.record.begin_switch())
    try:
        await _accept_offer(spawner)
        await restart(handler, spawner, place.options)
    except BaseException:
        spawner.advance(spawner.record.call_off_switch())
        raise


async def _accept_offer(spawner: SpawnerBase) -> None:
    """Return once the dispatcher has held the room for longer, so no kernel is lost for nothing."""
    cluster = spawner.context.queue.cluster
    try:
        async with asyncio.timeout(_CONFIRMED_WITHIN):
            with cluster.changes(lambda record: isinstance(record, Wrapper)) as changed:
                while place := place_of(spawner):
                    submission, wrapper = place
                    status = wrapper.status
                    if not (status.held_until or (status.away and status.missed)):
                        break
                    if not wrapper.answered:
                        await submission.backend.accept(submission, wrapper.offer_id)
                    elif (ends := offer_ends(wrapper)) and seconds(status.held_until) > ends + 1:
                        return
                    await next_change(changed, 1)
    except TimeoutError:
        raise Declined(running.NO_ANSWER) from None
    raise Declined(running.NO_OFFER)


async def enforce_limits(spawner: SpawnerBase) -> None:
    """Give up a place that has missed too many offers, or has waited too long."""
    kept = spawner.record.kept_place
    if not kept or spawner.record.phase is ServerPhase.SWITCHING:
        return
    if kept.lost:
        await give_up_place(spawner, kept.lost)
    elif place := place_of(spawner):
        submission, status = place[0], place[1].status
        # Time on hold does not count.
        since = kept.since + (status.controls.held_for if status.controls else 0)
        waits = not (status.held_until or submission.workload.phase is Phase.HELD)
        if _has_stayed_over_budget(spawner, submission):
            await give_up_place(spawner, budgets.left_the_line(submission.progress.notice))
        elif status.missed >= spawner.max_missed_turns:
            await give_up_place(spawner, running.missed_too_many(status.missed))
        elif waits and time.time() > since + spawner.queue_timeout:
            await give_up_place(spawner, running.waited_too_long(spawner.queue_timeout))


def _has_stayed_over_budget(spawner: SpawnerBase, submission: Submission) -> bool:
    """Hours may come back, so the place is kept for as long as that of any start that waits."""
    now, record = time.time(), spawner.record
    was = record.warned.get(OVER_BUDGET, 0)
    since = (was or now) if submission.progress.reason == OVER_BUDGET else 0
    if since != was:
        spawner.advance(record.with_warning(OVER_BUDGET, since))
    return 0 < since < now - spawner.context.queue.cluster.settings.machine_timeout


async def give_up_place(spawner: SpawnerBase, why: str) -> None:
    """The server goes on running. If the cluster does not answer, `enforce_limits` tries again."""
    spawner.advance(spawner.record.with_place_lost(why))
    await spawner.user_pod.delete()
