"""On the hub's home page: when a user's servers end, and why one was stopped."""

from html import escape
from typing import Any

from gpu_spawner.core.sentences import users
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.clock import time_of_day

_SLOT = "announcement_home"


def install(hub_settings: Json) -> None:
    """The page has a slot for an announcement, which spares us replacing a site's templates."""
    variables = hub_settings["template_vars"] = dict(hub_settings["template_vars"])
    own, general = variables.get(_SLOT), variables.get("announcement")

    def announcement(user: Any) -> str | None:
        ours = _news(user) if hasattr(user, "orm_spawners") else []
        site = own or (general if ours else None)
        site = site(user) if callable(site) else site
        return "<br>".join(filter(None, [site, *map(escape, ours)])) or None

    variables[_SLOT] = announcement


def _news(user: Any) -> list[str]:
    found = []
    for name, record in user.orm_spawners.items():
        state, server = record.state or {}, f"{name}: " if name else ""
        if record.server and state.get("ends_at"):
            found.append(server + users.ends_at(time_of_day(state["ends_at"])))
        elif state.get("last_ending"):
            found.append(server + state["last_ending"])
    return found
