"""The routes that we add to the hub."""

from jupyterhub.apihandlers.base import APIHandler
from jupyterhub.scopes import needs_scope
from tornado.web import HTTPError

from gpu_spawner.core.sentences import users
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import form
from gpu_spawner.hub.options.choices import Menu
from gpu_spawner.hub.options.preview import preview
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.web.gpu_page import GpuPageHandler


class _ServerHandler(APIHandler):  # type: ignore[misc]
    def spawner(self, user_name: str, server_name: str) -> GPUSpawner:
        user = self.find_user(user_name)
        known = user and (not server_name or server_name in user.orm_spawners)
        if not (known and isinstance(spawner := user.spawners[server_name], GPUSpawner)):
            raise HTTPError(404)
        return spawner


class PreviewHandler(_ServerHandler):
    """Keeps the spawn page's verdict fresh."""

    @needs_scope("servers")  # type: ignore[untyped-decorator]
    async def get(self, user_name: str, server_name: str = "") -> None:
        spawner = self.spawner(user_name, server_name)
        # The hub replaces its Spawner objects at will, and a page may outlive the hub itself.
        if spawner.menu is None:
            await spawner.run_auth_state_hook(await spawner.user.get_auth_state())
            spawner.menu = await Menu.open(spawner)
        menu = spawner.menu
        fields = {name: self.get_argument(name) for name in self.request.query_arguments}
        self.write(preview(menu, form.options_in(menu, fields)))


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
