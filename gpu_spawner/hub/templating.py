"""Our templates, and the addresses that their scripts call."""

from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader
from jupyterhub.utils import url_path_join

LOADER = PackageLoader(__package__)
TEMPLATES = Environment(loader=LOADER, autoescape=True, trim_blocks=True)


def api_url(spawner: Any, action: str) -> str:
    """The address of one of the REST routes in `web.routes`, for this spawner's server."""
    return page_url(spawner, f"api/gpu/{action}")


def page_url(spawner: Any, page: str) -> str:
    """The address of one of the hub's pages about a server, such as "spawn"."""
    names = spawner.user.escaped_name, quote(spawner.name, safe="")
    return str(url_path_join(spawner.hub.base_url, page, *names))
