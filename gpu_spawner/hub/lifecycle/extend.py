"""The button "Extend", which asks the dispatcher for more time.

More time is of no use to a server that is about to be stopped as idle. So during an idle warning,
an extension also counts as a press of "Keep it".
"""

import asyncio

from gpu_spawner.core.messages import extension as words
from gpu_spawner.core.messages import running
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.lifecycle import idle
from gpu_spawner.hub.lifecycle.account_records import Action, Answer, Declined
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue.backends.base import Capability, Ticket

_ANSWER_WITHIN = 15


def actions(spawner: SpawnerBase, ticket: Ticket | None) -> list[Action]:
    """It is offered even while somebody waits. Only the dispatcher can tell if they would mind."""
    if not (ticket and ticket.backend.can(Capability.EXTEND) and ticket.workload.ends_at):
        return []
    hopeless = ticket.workload.admission.evict_at or ticket.workload.admission.shortened
    return (
        [] if hopeless or idle.must_work(spawner) else [Action.on(spawner, "extend", words.LABEL)]
    )


async def extend(spawner: SpawnerBase) -> Answer:
    if not spawner.ready:
        raise Declined(running.BUSY if spawner.pending else running.STOPPED)
    queue = await shared_queue()
    ticket = wrappers.find(spawner, queue)
    if not (ticket and ticket.workload.request.time_limit):
        raise Declined(words.NO_END)
    if not ticket.backend.can(Capability.EXTEND):
        raise Declined(words.NOT_HERE)
    if not ticket.workload.ends_at:
        raise Declined(words.NO_END)
    if idle.must_work(spawner):
        raise Declined(running.kept_enough(spawner.idle_watch.keeps))
    if queue.trouble or ticket.backend.stalled(spawner.namespace):
        raise Declined(words.NO_ANSWER)
    try:
        answer = await asyncio.wait_for(ticket.backend.extend(ticket), _ANSWER_WITHIN)
    except (ApiError, TimeoutError) as error:
        spawner.log.warning("No answer to %s's request for time: %r", spawner.pod_name, error)
        raise Declined(words.NO_ANSWER) from None
    if answer is None or not spawner.ready:
        raise Declined(running.stopping())
    if not answer.added:
        raise Declined(answer.notice)
    spawner.log.info("%s may run for %d s longer", spawner.pod_name, answer.added)
    if idle.may_keep(spawner):
        return Answer(f"{answer.notice} {idle.keep(spawner).message}")
    # A warning may have come while the dispatcher was being asked.
    if idle.must_work(spawner):
        raise Declined(running.kept_enough(spawner.idle_watch.keeps))
    return Answer(answer.notice)
