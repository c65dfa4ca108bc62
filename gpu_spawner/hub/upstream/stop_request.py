"""The hub's own route for stopping a server, which tells a spawner nothing of who asked."""

from jupyterhub.apihandlers import users

_HANDLER = users.UserServerAPIHandler
PATHS = [path for path, handler, *_ in users.default_handlers if handler is _HANDLER]


class HubServerHandler(_HANDLER):  # type: ignore[misc,valid-type]
    """A subclass may be served at `PATHS`, in place of the hub's handler."""

    def __init_subclass__(cls) -> None:
        # The hub labels its request metrics with these, and a site's dashboards rely on them.
        cls.__module__, cls.__name__ = _HANDLER.__module__, _HANDLER.__name__
