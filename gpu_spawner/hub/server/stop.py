"""How a server or its start ends: polling it, stopping it, leaving the line, and saying why."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from jupyterhub.utils import exponential_backoff
from tenacity import AsyncRetrying, retry_if_not_result, wait_fixed

from gpu_spawner.core.messages import running, users
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.formats.k8s.pod import HUB_USER
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.pod import secret
from gpu_spawner.hub.server import running_in_line
from gpu_spawner.hub.server_record import ServerPhase
from gpu_spawner.hub.upstream.database import Database
from gpu_spawner.hub.upstream.handlers import cancel_spawn, stop_server
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import Queue, State
from gpu_spawner.queue.backends.base import Submission

log = logging.getLogger(__name__)


async def poll(spawner: SpawnerBase, poll_pod: Callable[[], Awaitable[int | None]]) -> int | None:
    # The hub skips stop() for a server that polls as stopped, so a queued one must poll as running.
    if spawner.record.phase.starts_through_queue:
        return None
    queue = await spawner.context.connect()
    from_before_a_restart = spawner.launch is None
    if from_before_a_restart:
        await _until_pods_are_known(spawner, queue)
    await spawner.revive_reflectors()
    submission = spawner.user_pod.find()
    # An evicted server counts as stopped even if it has a pod. A queue may have started that pod
    # anew, at an address that the proxy does not know.
    may_run = spawner.record.kept_place or not submission or submission.workload.phase.admitted
    status = await poll_pod() if may_run else 1
    record = spawner.record
    if status is not None and submission:
        if from_before_a_restart:
            await revoke_token(spawner.database, queue, submission)
        # Keep a wrapper that was waiting when the hub went down, to hold its user's place in line.
        if submission.progress.state is not State.WAITING or record.queued:
            await remove_wrapper(spawner)
    elif status and not (record.last_ending or record.cancellation):
        if why := why_evicted(spawner):
            spawner.advance(record.with_ending(users.stopped(why)))
        elif record.workload or record.gpus_given or record.ends_at:
            deleted = users.explain_ending(Ending(Cause.ITEM_DELETED))
            spawner.advance(record.with_ending(users.stopped(deleted)))
    return status


async def _until_pods_are_known(spawner: SpawnerBase, queue: Queue) -> None:
    """Wait out an API outage.

    A hub that is starting takes an error from `poll()` to mean "stopped", and would forget a
    server that is still running.
    """

    async def are_known() -> bool:
        if not (spawner.has_read_pods or queue.trouble):
            await spawner.revive_reflectors()
        return spawner.has_read_pods

    await AsyncRetrying(retry=retry_if_not_result(bool), wait=wait_fixed(1))(are_known)


def why_evicted(spawner: SpawnerBase) -> str:
    """Return why Kueue deleted the server's pod, if it did. That leaves no wrapper to ask."""
    pod = spawner.user_pod
    evicted = pod.queue.eviction(pod.wrapper_name, pod.namespace)
    # A later start that was not queued has a pod of the same name.
    if not evicted or (spawner.launch and not spawner.record.queued) or pod.find():
        return ""
    return evicted.notice


async def revoke_token(database: Database, queue: Queue, submission: Submission) -> None:
    """Revoke the API token in a wrapper's Secret.

    After a restart the hub no longer knows which token it gave that start, so it never would.
    """
    name = submission.workload.name
    try:
        if token := await secret.token_in(queue.cluster.client, submission.meta.namespace, name):
            database.revoke_token(token, submission.meta.annotation(HUB_USER))
    except ApiError as error:
        log.warning("Cannot revoke the token of %s: %s", name, error.advice)


async def remove_wrapper(spawner: SpawnerBase) -> bool:
    """Delete the server's wrapper and Secret, and remember why it ended if it failed.

    Returns False if they, and any pod of theirs, are left for the reconciler to delete.
    """
    await spawner.context.connect()
    record, pod = spawner.record, spawner.user_pod
    # A place outlasts the switch to its GPUs, and a start without them, even one that fails.
    if record.phase is ServerPhase.SWITCHING or (record.kept_place and spawner.spawn_is_under_way):
        return True
    if record.phase.starts_through_queue:
        # Nothing runs yet, so a user who leaves the line need not wait for an outage to end.
        deleted = await pod.delete()
        spawner.advance(spawner.record.with_line_left(still_to_delete=not deleted))
        return deleted
    if submission := pod.find():
        if submission.progress.state is State.FAILED:
            spawner.advance(record.with_ending(users.stopped(submission.progress.notice)))
        elif submission.workload.phase.admitted and record.phase is ServerPhase.INTERRUPTED:
            # It was admitted while the hub was down, and did not come up in time to be taken over.
            spawner.advance(record.with_wait_lapsed(running.OFFER_MISSED))
        # If an outage outlasts this, the reconciler deletes the wrapper afterwards.
        await exponential_backoff(
            pod.delete,
            f"Could not cancel {submission.meta.key}",
            timeout=spawner.k8s_api_request_retry_timeout,
        )
    if why := why_evicted(spawner):
        spawner.advance(spawner.record.with_ending(users.stopped(why)))
    return True


async def leave(handler: Any, spawner: SpawnerBase, run_id: str) -> None:
    """Free whatever the server waits for or has been given, and return once a start would work.

    A server that runs is stopped only for a button from its own start, which names `run_id`. That
    button may be pressed just as the server becomes ready.
    """
    caller = handler.current_user
    if spawner.record.kept_place:
        why = _by_admin(spawner, caller, waits=True) or users.LEFT
        spawner.context.history.expect_stop_by(spawner.user_pod, caller)
        await running_in_line.give_up_place(spawner, why)
    elif spawner.pending == "spawn":
        note_stop(spawner, caller)
        await _cancel(handler, spawner)
    elif spawner.ready and run_id and run_id == spawner.record.run_id:
        note_stop(spawner, caller)
        await stop_server(handler, spawner)
    else:
        await give_up_interrupted_wait(spawner, caller)


async def _cancel(handler: Any, spawner: SpawnerBase) -> None:
    """The hub takes no cancelled spawn for a failure, but it never answers that spawn's request.

    So while the request is still open, the spawn is refused instead.
    """
    launch = spawner.launch
    if spawner.spawn_request_is_open and launch and launch.interrupt(Refusal(users.LEFT)):
        await spawner.spawn_is_over()
    else:
        await cancel_spawn(handler, spawner)


async def give_up_interrupted_wait(spawner: SpawnerBase, caller: Any) -> None:
    if not spawner.active and spawner.place_in_line:
        note_stop(spawner, caller)
        spawner.advance(spawner.record.with_line_left(still_to_delete=True))
        await spawner.user_pod.delete()


def note_stop(spawner: SpawnerBase, caller: Any) -> None:
    """Keep the words for a stop that `caller` has asked for. An ordinary server gets none."""
    spawner.context.history.expect_stop_by(spawner.user_pod, caller)
    record = spawner.record
    if not (spawner.user_pod.find() or record.workload):
        return
    waits = bool(spawner.place_in_line) and not record.kept_place
    if told := _by_admin(spawner, caller, waits):
        spawner.advance(record.with_ending(told))
    elif not spawner.ready:
        spawner.advance(record.with_cancellation(users.LEFT if waits else running.CANCELLED))


def _by_admin(spawner: SpawnerBase, caller: Any, waits: bool) -> str:
    """Return what to tell the user, or nothing if the caller is that user."""
    if caller.kind == "user" and caller.name == spawner.user.name:
        return ""
    service = caller.name if caller.kind == "service" else ""
    return running.taken_out_of_line(service) if waits else users.stopped(running.by_admin(service))
