"""`GET /hub/api/gpus`: what the caller may see of `gpu-spawner status -o json`."""

import msgspec
from jupyterhub.apihandlers.base import APIHandler

from gpu_spawner.hub.configured import trait_value
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.web.viewer import limited_viewer, own_work, without_details
from gpu_spawner.queue.overview import overview


class OverviewHandler(APIHandler):  # type: ignore[misc]
    async def get(self) -> None:
        caller, viewer, queue = self.current_user, await limited_viewer(self), await shared_queue()
        if caller.kind == "user":
            namespace = caller.spawner.namespace
        else:
            namespace = trait_value(self.config, self.spawner_class, "namespace")
        seen = await overview(queue, namespace or queue.cluster.client.namespace)
        if viewer:
            seen = without_details(own_work(seen, queue, caller), viewer.teams)
        self.set_header("Cache-Control", "no-store")
        self.write(msgspec.json.encode(seen))
