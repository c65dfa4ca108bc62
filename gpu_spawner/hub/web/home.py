"""On the hub's home page: a user's GPUs, when their servers end, and why one was stopped.

These are the words that the page is made with. `home.js` replaces them with each server's account.
"""

from html import escape
from typing import Any

from gpu_spawner.core.messages import users
from gpu_spawner.hub.clock import time_of_day
from gpu_spawner.hub.upstream.app import HubApp
from gpu_spawner.hub.upstream.database import saved_servers

_SLOT = "announcement_home"


def install(hub: HubApp) -> None:
    """Add our lines to the home page's announcement, so that no template has to be replaced."""
    own, general = hub.template_variable(_SLOT), hub.template_variable("announcement")

    def announcement(user: Any) -> str | None:
        ours = _news(user)
        # The page shows the general announcement only while this slot is empty. So when we fill
        # the slot, we must repeat that announcement in it.
        site = own or (general if ours else None)
        site = site(user) if callable(site) else site
        lines = "<br>".join(map(escape, ours))
        return f'{site or ""}<div id="gpu-accounts">{lines}</div>' if ours else site or None

    hub.set_template_variable(_SLOT, announcement)


def _news(user: Any) -> list[str]:
    found = []
    for name, saved in saved_servers(user).items():
        state, server = saved.state, f"{name}: " if name else ""
        ends_at, given = state.get("ends_at"), state.get("gpus_given")
        running = [ends_at and users.ends_at(time_of_day(ends_at)), given] if saved.active else []
        if words := " ".join(filter(None, running)) or state.get("last_ending"):
            found.append(server + words)
    return found
