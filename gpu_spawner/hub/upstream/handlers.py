"""The hub's request handlers: extending its routes, and the request that begins a spawn."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jupyterhub
from jupyterhub.apihandlers import users
from jupyterhub.apihandlers.base import APIHandler
from jupyterhub.handlers import pages
from tornado.web import RequestHandler

from gpu_spawner.formats.kind import Json

ServerApiHandler = users.UserServerAPIHandler
SpawnPageHandler = pages.SpawnHandler


def in_place_of_base(handler: type) -> list[tuple[str, type]]:
    """The routes that serve a subclass of one of those wherever the hub serves its own."""
    [base] = handler.__bases__
    # The hub labels its request metrics with these, and a site's dashboards rely on them.
    handler.__module__, handler.__name__ = base.__module__, base.__name__
    routes = (*users.default_handlers, *pages.default_handlers)
    return [(path, handler) for path, served, *_ in routes if served is base]


class Polled(RequestHandler):
    """A route that every open tab polls. The hub has no setting to leave it out of the log."""

    def _log(self) -> None:
        if self.get_status() >= 400:
            super()._log()


async def start_server(handler: Any, spawner: Any, options: Json, gpus: bool) -> None:
    """Start a server as the hub's own routes do. This may return before the server is ready."""
    handler._gpu_spawner_allows_gpus = gpus
    await handler.spawn_single_user(spawner.user, spawner.name, options=options)


async def stop_server(handler: Any, spawner: Any) -> None:
    """Stop a server as the hub's own routes do, but wait for as long as that takes."""
    await (await handler.stop_single_user(spawner.user, spawner.name))


async def cancel_spawn(handler: Any, spawner: Any) -> None:
    """Cancel a spawn and clear up after it, as the hub's own stop does, but with no pause."""
    may_have_a_route = spawner._proxy_pending
    if spawner.spawn_task:
        spawner.spawn_task.cancel()
    await spawner.spawn_is_over()
    if spawner.server and not spawner.pending:
        # The hub logs an error if it is made to delete a route that the proxy does not have.
        await (
            stop_server(handler, spawner) if may_have_a_route else spawner.user.stop(spawner.name)
        )


def is_ours(handler: Any) -> bool:
    """Whether `start_server` gave the options, so that they are not the user's own choice."""
    return hasattr(handler, "_gpu_spawner_allows_gpus")


def gives_up_gpus(handler: Any) -> bool:
    return not getattr(handler, "_gpu_spawner_allows_gpus", True)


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


class HubLimits:
    """Keeps servers that wait or are refused from tripping the hub's own safety limits.

    The hub has no hook for those, but reads them from its settings on each request.
    """

    def __init__(self, handler: Any) -> None:
        """`handler` is that of the request that began the spawn, or None if there was none."""
        self._settings: Json = handler.settings if handler else {}

    @contextmanager
    def not_counted(self) -> Iterator[None]:
        """Raise the spawn limits by one, so that a waiting server brings nobody else a 429."""
        names = "concurrent_spawn_limit", "active_server_limit"
        limits = [limit for limit in names if self._settings.get(limit)]
        for limit in limits:
            self._settings[limit] += 1
        try:
            yield
        finally:
            for limit in limits:
                self._settings[limit] -= 1

    def forgive_refusal(self) -> None:
        """JupyterHub 5 counts a refusal as a failure of its own."""
        if jupyterhub.version_info[0] < 6:
            self.forgive_failure()

    def forgive_failure(self) -> None:
        """Cancel out the failure that the hub is about to count.

        At `consecutive_failure_limit` it shuts down.
        """
        self._settings["failure_count"] = self._settings.get("failure_count", 0) - 1
