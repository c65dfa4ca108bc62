"""The hub's own routes that we extend, since they tell a spawner too little or too late."""

from jupyterhub.apihandlers import users
from jupyterhub.handlers import pages

ServerApiHandler = users.UserServerAPIHandler
SpawnPageHandler = pages.SpawnHandler


def in_place_of_base(handler: type) -> list[tuple[str, type]]:
    """The routes that serve a subclass of one of those wherever the hub serves its own."""
    [base] = handler.__bases__
    # The hub labels its request metrics with these, and a site's dashboards rely on them.
    handler.__module__, handler.__name__ = base.__module__, base.__name__
    routes = (*users.default_handlers, *pages.default_handlers)
    return [(path, handler) for path, served, *_ in routes if served is base]
