"""The GPU page: what is free and one's own place, and for admins, everything."""

import time

from jupyterhub.handlers.base import BaseHandler
from tornado.web import authenticated

from gpu_spawner.core.messages import phrases, users
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.clock import time_of_day
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.upstream.database import saved_servers
from gpu_spawner.queue.overview import Work, overview


class GpuPageHandler(BaseHandler):  # type: ignore[misc]
    @authenticated
    async def get(self) -> None:
        user, queue = self.current_user, await shared_queue()
        seen = await overview(queue, user.spawner.namespace)
        # Match on this hub's wrappers too, as another hub may have a user of the same name.
        ours = {ticket.workload.key for ticket in wrappers.of_this_hub(queue)}

        def is_ours(work: Work) -> bool:
            return f"{work.namespace}/{work.name}" in ours

        def is_mine(work: Work) -> bool:
            return is_ours(work) and work.user == user.name

        # With no filter such as "!user=", this scope is the right to see everybody's servers.
        sees_all = "read:servers" in self.expanded_scopes
        page = await self.render_template(
            "gpu-spawner/gpus.html",
            models=seen.models,
            troubled=bool(seen.problem),
            my_servers=list(filter(is_mine, seen.holders)),
            my_places=list(filter(is_mine, seen.line)),
            everything=seen if sees_all else None,
            may_stop="delete:servers" in self.expanded_scopes,
            is_ours=is_ours,
            idle_for=self._idle_for,
            words=users,
            phrases=phrases,
            ago=_ago,
            time_of_day=time_of_day,
        )
        self.finish(page)

    def _idle_for(self, work: Work) -> str:
        server = saved_servers(self.find_user(work.user)).get(work.server)
        return _ago(server.last_activity) if server else ""


def _ago(moment: float | None) -> str:
    return phrases.rough_duration(time.time() - moment) if moment else ""
