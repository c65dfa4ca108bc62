"""The hub's own stop, extended so that a user is told when somebody else has asked for it."""

from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.lifecycle import leaving
from gpu_spawner.hub.upstream.handlers import ServerApiHandler, in_place_of_base
from gpu_spawner.hub.web.server_handler import spawner_in_scope


class StopHandler(ServerApiHandler):  # type: ignore[misc]
    async def delete(self, user_name: str, server_name: str = "") -> None:
        spawner = spawner_in_scope(self, "delete:servers", user_name, server_name)
        if spawner and spawner.pending != "stop":
            queue = await shared_queue()
            if spawner.active:
                leaving.note_stop(spawner, queue, self.current_user)
            await leaving.give_up_kept_place(spawner, queue, self.current_user)
        await super().delete(user_name, server_name)


ROUTES = in_place_of_base(StopHandler)
