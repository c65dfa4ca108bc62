"""The button "Extend", which asks the dispatcher for more time.

More time is of no use to a server that is about to be stopped as idle. So during an idle warning,
an extension also counts as a press of "Keep it".
"""

import asyncio

from gpu_spawner.core.messages import budgets, running
from gpu_spawner.core.messages import controls as words
from gpu_spawner.core.model.budget import HOUR
from gpu_spawner.core.scheduling.state.cluster_state import gpus_under
from gpu_spawner.core.scheduling.time_limits import HANDOVER
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Declined
from gpu_spawner.hub.options.budgets import balances_of_server
from gpu_spawner.hub.server import idle
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue.backends.base import Capability, Submission

_ANSWER_WITHIN = 15


def is_offered(spawner: SpawnerBase, submission: Submission | None) -> bool:
    """It is offered even while somebody waits. Only the dispatcher can tell if they would mind."""
    if not (
        submission and submission.backend.can(Capability.EXTEND) and submission.workload.ends_at
    ):
        return False
    admission = submission.workload.admission
    return not (admission.evict_at or admission.shortened or idle.must_work(spawner))


async def extend(spawner: SpawnerBase) -> str:
    """Return what to tell the user, or raise `Declined`."""
    queue, submission = spawner.context.queue, spawner.user_pod.find()
    if not (submission and submission.workload.request.time_limit):
        raise Declined(words.NO_END)
    if not submission.backend.can(Capability.EXTEND):
        raise Declined(words.CANNOT_EXTEND)
    if not submission.workload.ends_at:
        raise Declined(words.NO_END)
    if idle.must_work(spawner):
        raise Declined(running.kept_enough(spawner.record.idle_watch.keeps))
    if queue.trouble or submission.backend.stalled(spawner.namespace):
        raise Declined(words.EXTENSION_UNANSWERED)
    try:
        answer = await asyncio.wait_for(submission.backend.extend(submission), _ANSWER_WITHIN)
    except (ApiError, TimeoutError) as error:
        spawner.log.warning("No answer to %s's request for time: %r", spawner.pod_name, error)
        raise Declined(words.EXTENSION_UNANSWERED) from None
    if answer is None or not spawner.ready:
        raise Declined(running.stopping())
    notice = " ".join([answer.notice, *await _spent_budgets(spawner, submission)])
    if not answer.added:
        raise Declined(notice)
    spawner.log.info("%s may run for %d s longer", spawner.pod_name, answer.added)
    if idle.may_keep(spawner):
        return f"{notice} {idle.keep(spawner)}"
    # A warning may have come while the dispatcher was being asked.
    if idle.must_work(spawner):
        raise Declined(running.kept_enough(spawner.record.idle_watch.keeps))
    return notice


async def _spent_budgets(spawner: SpawnerBase, submission: Submission) -> list[str]:
    """Name each budget that could give the server no more, and say when it renews."""
    spawner.context.queue.worker.drop_stale_results()
    settings = spawner.context.queue.cluster.settings
    charged = submission.wrapper.status.charged if submission.wrapper else {}
    return [
        budgets.after_extension(one)
        for one in await balances_of_server(spawner)
        if (gpus := gpus_under(one.budget, charged, settings)) and one.left * HOUR / gpus < HANDOVER
    ]
