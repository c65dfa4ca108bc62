"""The routes under `/hub/api/gpu/`, which our pages and extensions call about one server."""

import hmac
from typing import Any

import msgspec
from jupyterhub.apihandlers.base import APIHandler
from jupyterhub.scopes import needs_scope
from tornado.web import HTTPError

from gpu_spawner.core.messages import running
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.errors import Declined
from gpu_spawner.hub.server import extend, idle, restart, running_in_line, stop
from gpu_spawner.hub.server.status import ServerState, signed_run, state_of, status_of
from gpu_spawner.hub.upstream.database import saved_servers
from gpu_spawner.hub.upstream.handlers import Polled
from gpu_spawner.telemetry.servers import Report


class ServerHandler(APIHandler):  # type: ignore[misc]
    def set_default_headers(self) -> None:
        # With `subdomain_host`, JupyterLab is on another origin. A browser sends no cookie to an
        # address that allows "*", so only a page that holds a token gains anything.
        self.set_header("Access-Control-Allow-Origin", "*")
        self.set_header("Cache-Control", "no-store")
        super().set_default_headers()

    async def spawner(self, user_name: str, server_name: str) -> SpawnerBase:
        await HubContext.of(self).connect()
        user = self.find_user(user_name)
        known = user and (not server_name or server_name in saved_servers(user))
        if not (known and isinstance(spawner := user.spawners[server_name], SpawnerBase)):
            raise HTTPError(404)
        return spawner

    def may_act(self, user_name: str, server_name: str, scope: str = "servers") -> bool:
        allowed = self.has_scope(f"{scope}!server={user_name}/{server_name}")
        return allowed or self.owns_server(user_name, server_name)

    def owns_server(self, user_name: str, server_name: str) -> bool:
        """A JupyterLab tab's token can only access its server, which is enough for its owner.

        Somebody with whom the server is shared has the same scope, and must not restart it.
        """
        caller = self.current_user
        owns = caller and caller.kind == "user" and caller.name == user_name
        return bool(owns and self.has_scope(f"access:servers!server={user_name}/{server_name}"))

    def answer(self, body: Any) -> None:
        self.write(msgspec.json.encode(body))


class PreviewHandler(ServerHandler):
    """The verdict on the options now in the spawn form. The page polls this."""

    @needs_scope("servers")  # type: ignore[untyped-decorator]
    async def get(self, user_name: str, server_name: str = "") -> None:
        spawner = await self.spawner(user_name, server_name)
        fields = {name: self.get_arguments(name) for name in self.request.query_arguments}
        self.write(await spawner.preview_form(fields))


class StatusHandler(Polled, ServerHandler):
    @needs_scope("access:servers", "read:servers")  # type: ignore[untyped-decorator]
    async def get(self, user_name: str, server_name: str = "") -> None:
        status = await status_of(await self.spawner(user_name, server_name))
        if not self.may_act(user_name, server_name):
            status.actions, status.notifications, status.budgets = [], [], []
        self.answer(status)


class EndingHandler(Polled, ServerHandler):
    """Why one run has stopped. It needs no token, because the address itself is signed."""

    def check_xsrf_cookie(self) -> None:
        """The hub checks even a GET that comes with its cookie, but this route uses no cookie."""

    async def get(self, key: str, user_name: str, server_name: str = "") -> None:
        spawner, run_id = await self.spawner(user_name, server_name), key.partition("-")[0]
        if not hmac.compare_digest(key.encode(), signed_run(spawner, run_id).encode()):
            raise HTTPError(404)
        state, message = state_of(spawner, spawner.user_pod.find())
        if run_id != spawner.record.run_id:
            state = ServerState.ENDED
            message = running.STARTED_AGAIN if spawner.active else running.STOPPED
        self.answer({"state": state, "message": message})


class UseHandler(Polled, ServerHandler):
    """A server's report of its GPU use. Its own token has both of these scopes.

    A guest's token lacks the first, and that of the user's other servers lacks the second.
    """

    @needs_scope("users:activity")  # type: ignore[untyped-decorator]
    async def post(self, user_name: str, server_name: str = "") -> None:
        if not self.has_scope(f"access:servers!server={user_name}/{server_name}"):
            raise HTTPError(403, "A server can report only its own use.")
        spawner = await self.spawner(user_name, server_name)
        try:
            report = msgspec.json.decode(self.request.body, type=Report)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise HTTPError(400, "This is no report of GPU use: %s", str(error)) from None
        use, key = spawner.context.use, spawner.user_pod.key
        self.answer({"interval": use.receive(key, report) if spawner.active else 1})


class LeaveHandler(ServerHandler):
    """Leaves the line. Unlike the hub's own stop, it answers only once a new start would work."""

    @needs_scope("delete:servers", "access:servers")  # type: ignore[untyped-decorator]
    async def post(self, user_name: str, server_name: str = "") -> None:
        if not self.may_act(user_name, server_name, "delete:servers"):
            raise HTTPError(403, "Only the owner of this server, or an admin, can do that.")
        spawner = await self.spawner(user_name, server_name)
        await stop.leave(self, spawner, self.get_argument("run", ""))
        self.set_status(204)


class ActionHandler(ServerHandler):
    """The other buttons in a server's status. `next` is where the tab should go."""

    @needs_scope("access:servers", "servers")  # type: ignore[untyped-decorator]
    async def post(self, action: str, user_name: str, server_name: str = "") -> None:
        if not self.may_act(user_name, server_name):
            raise HTTPError(403, "Only the owner of this server, or an admin, can do that.")
        spawner = await self.spawner(user_name, server_name)
        try:
            if action in ("keep", "extend"):
                self.answer({"message": await self._prolong(action, spawner), "next": None})
            else:
                message = await self._start(action, spawner)
                self.answer({"message": message, "next": spawner.page_url("spawn-pending")})
        except Declined as declined:
            self.set_status(409)
            self.answer({"status": 409, "message": str(declined)})

    async def _prolong(self, action: str, spawner: SpawnerBase) -> str:
        if not spawner.ready:
            raise Declined(running.BUSY if spawner.pending else running.STOPPED)
        return idle.keep(spawner) if action == "keep" else await extend.extend(spawner)

    async def _start(self, action: str, spawner: SpawnerBase) -> str:
        match action:
            case "meanwhile":
                if not spawner.launch:
                    raise Declined(running.NOT_WAITING)
                await spawner.launch.start_without_gpus()
                return running.STARTING_WITHOUT_GPUS
            case "switch":
                await running_in_line.switch(self, spawner)
                return running.SWITCHING
            case "resume":
                await restart.resume_wait(self, spawner)
                return running.RESUMED
            case _:
                if not (await status_of(spawner)).gpus:
                    raise Declined(running.BUSY if spawner.pending else running.NO_GPU_HELD)
                await restart.give_back_gpus(self, spawner)
                return running.GIVEN_BACK
