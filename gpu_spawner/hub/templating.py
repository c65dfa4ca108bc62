"""Our templates, and the addresses that their scripts call."""

from typing import Any
from urllib.parse import quote

from jinja2 import ChoiceLoader, DictLoader, Environment, PackageLoader, PrefixLoader
from jupyterhub.utils import url_path_join

from gpu_spawner.formats.kind import Json

TEMPLATES = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True)


def add_to_hub(hub_settings: Json) -> None:
    """Put our link into whichever `page.html` the site has, and our page beside the hub's."""
    ours = PackageLoader(__package__)
    with_link = DictLoader({"page.html": ours.get_source(TEMPLATES, "nav.html")[0]})
    for name in ("jinja2_env", "jinja2_env_sync"):
        environment = hub_settings[name]
        site = environment.loader
        prefixed = PrefixLoader({"site": site, "gpu-spawner": ours})
        environment.loader = ChoiceLoader([with_link, prefixed, site])
        environment.cache.clear()


def api_url(spawner: Any, action: str) -> str:
    names = spawner.user.escaped_name, quote(spawner.name, safe="")
    return str(url_path_join(spawner.hub.base_url, "api/gpu", action, *names))
