"""What the routes about one server have in common."""

from typing import Any

import msgspec
from jupyterhub.apihandlers.base import APIHandler
from jupyterhub.scopes import needs_scope
from tornado.web import HTTPError

from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.lifecycle.account_records import Answer, Declined
from gpu_spawner.hub.upstream.database import saved_servers


def spawner_in_scope(
    handler: Any, scope: str, user_name: str, server_name: str
) -> SpawnerBase | None:
    """For a route of the hub's own, which itself answers a caller who lacks the scope."""
    allowed = handler.has_scope(f"{scope}!server={user_name}/{server_name}")
    user = handler.find_user(user_name) if allowed else None
    spawner = user and server_name in saved_servers(user) and user.spawners[server_name]
    return spawner if isinstance(spawner, SpawnerBase) else None


class ServerHandler(APIHandler):  # type: ignore[misc]
    def set_default_headers(self) -> None:
        # With `subdomain_host`, JupyterLab is on another origin. A browser sends no cookie to an
        # address that allows "*", so only a page that holds a token gains anything.
        self.set_header("Access-Control-Allow-Origin", "*")
        self.set_header("Cache-Control", "no-store")
        super().set_default_headers()

    def spawner(self, user_name: str, server_name: str) -> SpawnerBase:
        user = self.find_user(user_name)
        known = user and (not server_name or server_name in saved_servers(user))
        if not (known and isinstance(spawner := user.spawners[server_name], SpawnerBase)):
            raise HTTPError(404)
        return spawner

    def may_act(self, user_name: str, server_name: str, scope: str = "servers") -> bool:
        """A JupyterLab tab's token can only access its server, which is enough for its owner.

        Somebody with whom the server is shared has the same scope, and must not restart it.
        """
        caller, only = self.current_user, f"!server={user_name}/{server_name}"
        owns = caller and caller.kind == "user" and caller.name == user_name
        return bool(
            self.has_scope(scope + only) or (owns and self.has_scope(f"access:servers{only}"))
        )

    def answer(self, body: Any) -> None:
        self.write(msgspec.json.encode(body))


class ActionHandler(ServerHandler):
    """One of the buttons in a server's account."""

    async def act(self, spawner: SpawnerBase) -> Answer:
        """Raises `Declined` if the action does not apply now."""
        raise NotImplementedError

    @needs_scope("access:servers", "servers")  # type: ignore[untyped-decorator]
    async def post(self, user_name: str, server_name: str = "") -> None:
        if not self.may_act(user_name, server_name):
            raise HTTPError(403, "Only the owner of this server, or an admin, can do that.")
        try:
            self.answer(await self.act(self.spawner(user_name, server_name)))
        except Declined as declined:
            self.set_status(409)
            self.answer({"status": 409, "message": str(declined)})
