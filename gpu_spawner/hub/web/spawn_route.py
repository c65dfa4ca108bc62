"""The hub's own spawn page, extended for a form that is sent while its server is on its way.

The form's script holds such a submission back, but it may not have run, or may be a moment late.
"""

from tornado.web import authenticated

from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.lifecycle import account, leaving
from gpu_spawner.hub.lifecycle.account_records import ServerState
from gpu_spawner.hub.templating import page_url
from gpu_spawner.hub.upstream.handlers import SpawnPageHandler, in_place_of_base
from gpu_spawner.hub.upstream.spawn_request import posted_form
from gpu_spawner.hub.web.server_handler import spawner_in_scope

# The field that names the start which the user has agreed to give up.
_REPLACES = "form_replaces"


class SpawnHandler(SpawnPageHandler):  # type: ignore[misc]
    @authenticated
    async def post(self, user_name: str = "", server_name: str = "") -> None:
        user_name = user_name or self.current_user.name
        replaces = self.get_body_argument(_REPLACES, None)
        self.request.body_arguments.pop(_REPLACES, None)
        spawner = spawner_in_scope(self, "servers", user_name, server_name)
        if spawner and spawner.pending == "spawn":
            found = await account.of(spawner)
            if found.state is not ServerState.WAITING:
                self.redirect(page_url(spawner, "spawn-pending"))
                return
            if replaces != spawner.run_id:
                await self._offer_to_change(spawner, found.message)
                return
            await leaving.leave(self, spawner, replaces)
        await super().post(user_name, server_name)

    async def _offer_to_change(self, spawner: SpawnerBase, why: str) -> None:
        self.set_status(409)
        page = await self.render_template(
            "gpu-spawner/already_waiting.html",
            why=why,
            fields=posted_form(self) | {_REPLACES: [spawner.run_id]},
            form_url=self.request.uri,
            waiting_url=page_url(spawner, "spawn-pending"),
        )
        self.finish(page)


ROUTES = in_place_of_base(SpawnHandler)
