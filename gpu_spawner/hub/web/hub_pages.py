"""What we add to the hub's own pages and routes: links, scripts, and its spawn and stop."""

from collections.abc import Iterator
from typing import Any

from jinja2 import BaseLoader, ChoiceLoader, DictLoader, PrefixLoader
from markupsafe import escape
from tornado.web import authenticated

from gpu_spawner.core.messages import users
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.clock import time_of_day
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.jobs.controller import JobController
from gpu_spawner.hub.server import stop
from gpu_spawner.hub.server.status import ServerState, status_of
from gpu_spawner.hub.server_record import ServerRecord
from gpu_spawner.hub.templates import LOADER, TEMPLATES
from gpu_spawner.hub.upstream.database import saved_servers
from gpu_spawner.hub.upstream.handlers import ServerApiHandler, SpawnPageHandler, posted_form

_HOME_SLOT = "announcement_home"
# The form's field that names the start which the user has agreed to give up.
_REPLACES = "form_replaces"


def extend(context: HubContext, jobs: JobController) -> None:
    hub = context.hub
    hub.wrap_template_loader(_with_our_templates)
    hub.set_template_variable("keeps_gpu_history", bool(context.history.address))
    own, general = hub.template_variable(_HOME_SLOT), hub.template_variable("announcement")

    def announcement(user: Any) -> str | None:
        """Our lines go in the home page's announcement, so that no template has to be replaced."""
        ours = list(_home_lines(user))
        # The page shows the general announcement only while this slot is empty. So when we fill
        # the slot, we must repeat that announcement in it.
        site = own or (general if ours else None)
        site = site(user) if callable(site) else site
        lines = "<br>".join(map(escape, ours))
        return f'{site or ""}<div id="gpu-servers">{lines}</div>' if ours else site or None

    def shows_jobs(user: Any) -> bool:
        """A user may have jobs from before they were turned off, or by a hook of the site's."""
        has_some = user and user.name in jobs.lists.by_user
        return bool(has_some or context.configured("max_jobs_per_user"))

    hub.set_template_variable(_HOME_SLOT, announcement)
    hub.set_template_variable("shows_gpu_jobs", shows_jobs)


def _with_our_templates(site: BaseLoader) -> BaseLoader:
    """Return the site's templates, with ours added under the prefix `gpu-spawner/`.

    Every hub page extends `page.html`. Ours takes that name, adds to it, and extends whichever
    `page.html` the site had, which it finds as `site/page.html`.
    """
    ours = DictLoader({"page.html": LOADER.get_source(TEMPLATES, "page.html")[0]})
    return ChoiceLoader([ours, PrefixLoader({"site": site, "gpu-spawner": LOADER}), site])


def _home_lines(user: Any) -> Iterator[str]:
    """Each server's GPUs and end, or why it stopped. `home.js` replaces these with its status."""
    for name, saved in saved_servers(user).items():
        record = ServerRecord.from_state(saved.state, saved.active)
        ends = users.ends_at(time_of_day(record.ends_at)) if record.ends_at else ""
        running = f"{ends} {record.gpus_given}".strip() if saved.active else ""
        if words := running or record.last_ending:
            yield f"{name}: {words}" if name else words


class SpawnHandler(SpawnPageHandler):  # type: ignore[misc]
    """The hub's spawn page, extended for a form that is sent while its server is on its way.

    The form's script holds such a submission back, but it may not have run, or may be late.
    """

    @authenticated
    async def post(self, user_name: str = "", server_name: str = "") -> None:
        user_name = user_name or self.current_user.name
        replaces = self.get_body_argument(_REPLACES, None)
        self.request.body_arguments.pop(_REPLACES, None)
        spawner = await _spawner_in_scope(self, "servers", user_name, server_name)
        if spawner and spawner.pending == "spawn":
            status = await status_of(spawner)
            if status.state is not ServerState.WAITING:
                self.redirect(spawner.page_url("spawn-pending"))
                return
            if replaces != spawner.record.run_id:
                await self._offer_to_change(spawner, status.message)
                return
            await stop.leave(self, spawner, replaces)
        await super().post(user_name, server_name)

    async def _offer_to_change(self, spawner: SpawnerBase, why: str) -> None:
        self.set_status(409)
        page = await self.render_template(
            "gpu-spawner/already_waiting.html",
            why=why,
            fields=posted_form(self) | {_REPLACES: [spawner.record.run_id]},
            form_url=self.request.uri,
            waiting_url=spawner.page_url("spawn-pending"),
        )
        self.finish(page)


class StopHandler(ServerApiHandler):  # type: ignore[misc]
    """The hub's stop, extended so that a user is told when somebody else has asked for it."""

    async def delete(self, user_name: str, server_name: str = "") -> None:
        spawner = await _spawner_in_scope(self, "delete:servers", user_name, server_name)
        if spawner and spawner.pending != "stop":
            if spawner.active:
                stop.note_stop(spawner, self.current_user)
            await stop.give_up_interrupted_wait(spawner, self.current_user)
        await super().delete(user_name, server_name)


async def _spawner_in_scope(
    handler: Any, scope: str, user_name: str, server_name: str
) -> SpawnerBase | None:
    """The hub's own route answers a caller who lacks the scope."""
    await HubContext.of(handler).connect()
    allowed = handler.has_scope(f"{scope}!server={user_name}/{server_name}")
    user = handler.find_user(user_name) if allowed else None
    spawner = user and server_name in saved_servers(user) and user.spawners[server_name]
    return spawner if isinstance(spawner, SpawnerBase) else None
