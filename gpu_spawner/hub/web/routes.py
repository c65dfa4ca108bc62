"""The routes that we add to the hub."""

from jupyterhub.apihandlers.base import APIHandler
from jupyterhub.scopes import needs_scope
from tornado.web import HTTPError

from gpu_spawner.core.messages import users
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.upstream.database import saved_servers
from gpu_spawner.hub.web.gpu_page import GpuPageHandler


class _ServerHandler(APIHandler):  # type: ignore[misc]
    def spawner(self, user_name: str, server_name: str) -> SpawnerBase:
        user = self.find_user(user_name)
        known = user and (not server_name or server_name in saved_servers(user))
        if not (known and isinstance(spawner := user.spawners[server_name], SpawnerBase)):
            raise HTTPError(404)
        return spawner


class PreviewHandler(_ServerHandler):
    """The verdict on the options now in the spawn form. The page polls this."""

    @needs_scope("servers")  # type: ignore[untyped-decorator]
    async def get(self, user_name: str, server_name: str = "") -> None:
        spawner = self.spawner(user_name, server_name)
        fields = {name: self.get_arguments(name) for name in self.request.query_arguments}
        self.write(await spawner.preview_form(fields))


class LeaveHandler(_ServerHandler):
    """Leaves the line. Unlike the hub's own stop, it answers only once a new start would work."""

    @needs_scope("delete:servers")  # type: ignore[untyped-decorator]
    async def post(self, user_name: str, server_name: str = "") -> None:
        spawner = self.spawner(user_name, server_name)
        if spawner.launch and spawner.launch.interrupt(Refusal(users.LEFT)):
            await spawner.spawn_is_over()
        self.set_status(204)


_SERVER = r"(?P<user_name>[^/]+)/?(?P<server_name>[^/]*)"
ROUTES = (
    (r"/gpus", GpuPageHandler),
    (rf"/api/gpu/preview/{_SERVER}", PreviewHandler),
    (rf"/api/gpu/leave/{_SERVER}", LeaveHandler),
)
