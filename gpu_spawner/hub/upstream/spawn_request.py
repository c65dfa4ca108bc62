"""The request that begins a spawn: making one ourselves, and where its options came from."""

from typing import Any
from weakref import WeakKeyDictionary

from jupyterhub.apihandlers.base import APIHandler

from gpu_spawner.formats.kind import Json

# The requests that `start` has used, and whether the server of each may have GPUs.
_ours: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


async def start(handler: Any, spawner: Any, options: Json, gpus: bool) -> None:
    """Start a server as the hub's own routes do. This may return before the server is ready."""
    _ours[handler] = gpus
    await handler.spawn_single_user(spawner.user, spawner.name, options=options)


async def stop(handler: Any, spawner: Any) -> None:
    """Stop a server as the hub's own routes do, but wait for as long as that takes."""
    await (await handler.stop_single_user(spawner.user, spawner.name))


async def cancel(handler: Any, spawner: Any) -> None:
    """Cancel a spawn and clear up after it, as the hub's own stop does, but with no pause."""
    may_have_a_route = spawner._proxy_pending
    if spawner.spawn_task:
        spawner.spawn_task.cancel()
    await spawner.spawn_is_over()
    if spawner.server and not spawner.pending:
        # The hub logs an error if it is made to delete a route that the proxy does not have.
        await (stop(handler, spawner) if may_have_a_route else spawner.user.stop(spawner.name))


def is_ours(handler: Any) -> bool:
    """Whether `start` gave the options, so that they are not the user's own choice."""
    return handler in _ours


def gives_up_gpus(handler: Any) -> bool:
    return is_ours(handler) and not _ours[handler]


def posted_form(handler: Any) -> dict[str, list[str]]:
    """The fields of the spawn page, if that is where the request came from."""
    if handler is None or is_ours(handler) or isinstance(handler, APIHandler):
        return {}
    return {name: handler.get_body_arguments(name) for name in handler.request.body_arguments}


def is_replay(handler: Any) -> bool:
    """Whether the request had no options, so that the hub supplied those of the last start.

    The hub does not say so, and this repeats how its spawn handlers decide. A restart that gives
    up its GPUs counts too: it asks for nothing new, so no option of its own may have it refused.
    """
    if handler is None or is_ours(handler):
        return gives_up_gpus(handler)
    if isinstance(handler, APIHandler):
        body = handler.get_json_body() or {}
        return not body.get("user_options", body.keys() - {"display_name"})
    arguments = handler.request.query_arguments.keys() - {"next", "display_name", "_xsrf"}
    return bool(handler.request.method == "GET" and not arguments)
