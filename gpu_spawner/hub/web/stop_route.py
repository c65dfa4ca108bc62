"""The hub's own stop, extended so that a user is told when somebody else has asked for it."""

from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.lifecycle import leaving
from gpu_spawner.hub.upstream.database import saved_servers
from gpu_spawner.hub.upstream.stop_request import PATHS, HubServerHandler


class StopHandler(HubServerHandler):
    async def delete(self, user_name: str, server_name: str = "") -> None:
        allowed = self.has_scope(f"delete:servers!server={user_name}/{server_name}")
        user = self.find_user(user_name) if allowed else None
        spawner = user and server_name in saved_servers(user) and user.spawners[server_name]
        if isinstance(spawner, SpawnerBase) and spawner.pending != "stop":
            queue = await shared_queue()
            if spawner.active:
                leaving.note_stop(spawner, queue, self.current_user)
            await leaving.give_up_kept_place(spawner, queue, self.current_user)
        await super().delete(user_name, server_name)


ROUTES = [(path, StopHandler) for path in PATHS]
