"""Giving up a wait or a start, and what a user is told when somebody asks for a stop."""

from typing import Any

from gpu_spawner.core.messages import running, users
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.lifecycle import ending, kept_turns
from gpu_spawner.hub.upstream import spawn_request
from gpu_spawner.queue import Queue


async def leave(handler: Any, spawner: SpawnerBase, run_id: str) -> None:
    """Free whatever the server waits for or has been given, and return once a start would work.

    A server that runs is stopped only for a button from its own start, which names `run_id`. That
    button may be pressed just as the server becomes ready.
    """
    queue, caller = await shared_queue(), handler.current_user
    if spawner.meanwhile:
        await kept_turns.leave(spawner, _by_admin(spawner, caller, waits=True) or users.LEFT)
    elif spawner.pending == "spawn":
        note_stop(spawner, queue, caller)
        await _cancel(handler, spawner)
    elif spawner.ready and run_id and run_id == spawner.run_id:
        note_stop(spawner, queue, caller)
        await spawn_request.stop(handler, spawner)
    else:
        await give_up_kept_place(spawner, queue, caller)


async def _cancel(handler: Any, spawner: SpawnerBase) -> None:
    """The hub takes no cancelled spawn for a failure, but it never answers that spawn's request.

    So while the request is still open, the spawn is refused instead.
    """
    launch = spawner.launch
    if spawner.spawn_request_is_open and launch and launch.interrupt(Refusal(users.LEFT)):
        await spawner.spawn_is_over()
    else:
        await spawn_request.cancel(handler, spawner)


async def give_up_kept_place(spawner: SpawnerBase, queue: Queue, caller: Any) -> None:
    if not spawner.active and wrappers.waiting(spawner, queue):
        note_stop(spawner, queue, caller)
        spawner.left_line = True
        spawner.save_state()
        await ending.delete(queue, wrappers.name_for(spawner.pod_name), spawner.namespace)


def note_stop(spawner: SpawnerBase, queue: Queue, caller: Any) -> None:
    """Keep the words for a stop that `caller` has asked for. An ordinary server gets none."""
    if not (wrappers.find(spawner, queue) or (spawner.launch and spawner.launch.workload)):
        return
    waits = bool(wrappers.waiting(spawner, queue)) and not spawner.meanwhile
    if told := _by_admin(spawner, caller, waits):
        spawner.last_ending = told
    elif not spawner.ready:
        spawner.farewell = users.LEFT if waits else running.CANCELLED


def _by_admin(spawner: SpawnerBase, caller: Any, waits: bool) -> str:
    """Nothing if the caller is the server's own user."""
    if caller.kind == "user" and caller.name == spawner.user.name:
        return ""
    service = caller.name if caller.kind == "service" else ""
    return running.taken_out_of_line(service) if waits else users.stopped(running.by_admin(service))
