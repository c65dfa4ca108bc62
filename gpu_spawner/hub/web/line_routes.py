"""The buttons of somebody who waits: work meanwhile, switch to the GPU, go on, and leave."""

from jupyterhub.scopes import needs_scope
from tornado.web import HTTPError

from gpu_spawner.core.messages import meanwhile
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.lifecycle import interrupted, kept_turns, leaving
from gpu_spawner.hub.lifecycle.account_records import Answer, Declined
from gpu_spawner.hub.templating import page_url
from gpu_spawner.hub.web.server_handler import ActionHandler, ServerHandler


class MeanwhileHandler(ActionHandler):
    async def act(self, spawner: SpawnerBase) -> Answer:
        offer = spawner.launch and spawner.launch.offer
        if not offer:
            raise Declined(meanwhile.NOT_WAITING)
        if not offer.is_open:
            raise Declined(meanwhile.NOT_OFFERED)
        await offer.accept()
        return Answer(meanwhile.STARTING, page_url(spawner, "spawn-pending"))


class SwitchHandler(ActionHandler):
    async def act(self, spawner: SpawnerBase) -> Answer:
        return await kept_turns.switch(self, spawner)


class ResumeHandler(ActionHandler):
    async def act(self, spawner: SpawnerBase) -> Answer:
        return await interrupted.resume(self, spawner)


class LeaveHandler(ServerHandler):
    """Leaves the line. Unlike the hub's own stop, it answers only once a new start would work."""

    @needs_scope("delete:servers", "access:servers")  # type: ignore[untyped-decorator]
    async def post(self, user_name: str, server_name: str = "") -> None:
        if not self.may_act(user_name, server_name, "delete:servers"):
            raise HTTPError(403, "Only the owner of this server, or an admin, can do that.")
        await leaving.leave(
            self, self.spawner(user_name, server_name), self.get_argument("run", "")
        )
        self.set_status(204)
