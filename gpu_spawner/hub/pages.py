"""Our templates, and the addresses that their scripts call."""

from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader
from jupyterhub.utils import url_path_join

TEMPLATES = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True)


def api_url(spawner: Any, action: str) -> str:
    names = spawner.user.escaped_name, quote(spawner.name, safe="")
    return str(url_path_join(spawner.hub.base_url, "api/gpu", action, *names))
