"""What all of one hub's spawners and pages share."""

import asyncio
import logging
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

from kubernetes_asyncio.client import Configuration

from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import HUB_LABEL, is_from_a_hub
from gpu_spawner.formats.jobs import JOB_LABEL
from gpu_spawner.formats.k8s.pod import HUB_USER
from gpu_spawner.hub.configured import Configured, trait_value
from gpu_spawner.hub.monitoring.gpu_use import GpuUse
from gpu_spawner.hub.monitoring.history import HubHistory
from gpu_spawner.hub.upstream.app import HubApp, attached_to
from gpu_spawner.kube import credentials
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.kube.credentials import pod_namespace
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Submission

# Seconds to wait for the first read of the cluster. After that, spawns go on with capacity unknown.
_FIRST_READ = 5
# Two hubs can only share a namespace if they differ in one of these traits.
_IDENTITY = ("namespace", "user_namespace_template", "pod_name_template", "component_label")


class HubContext:
    """There is one for each hub. `queue` and `use` exist once `connect` has returned."""

    queue: Queue
    use: GpuUse

    def __init__(self, hub: HubApp) -> None:
        self.hub = hub
        self.configured: Configured = partial(trait_value, hub.config, hub.spawner_class)
        identity = [pod_namespace(), hub.base_url, *map(self.configured, _IDENTITY)]
        # It marks a wrapper as this hub's, so it must be the same after a restart.
        self.label = sha256(repr(identity).encode()).hexdigest()[:16]
        self.history = HubHistory(hub, self.configured)
        self.failed_scale_ups: dict[Hashable, float] = {}  # see `options.scale_up`
        self.gpus_on_their_way: dict[str, int] = {}  # by user, of the job that is being released
        self._connected: asyncio.Future[Queue] | None = None

    @staticmethod
    def of(handler: Any) -> "HubContext":
        context: HubContext = attached_to(handler)
        return context

    @property
    def namespace(self) -> str:
        """The hub's own, where it keeps what is not any one server's."""
        own = pod_namespace() or self.configured("namespace")
        return str(own or self.queue.cluster.client.namespace)

    async def connect(self) -> Queue:
        if self._connected is None:
            self._connected = asyncio.get_running_loop().create_future()
            self.hub.run_in_background(self._stay_connected(self._connected))
        return await asyncio.shield(self._connected)

    async def _stay_connected(self, connected: asyncio.Future[Queue]) -> None:
        """Keep the caches running until the hub cancels its tasks."""
        logging.getLogger("gpu_spawner").parent = logging.getLogger("JupyterHub")
        # KubeSpawner has loaded the credentials and applied its k8s_api_* settings to them.
        client = Client(Configuration.get_default_copy(), credentials.own_namespace())
        # Somebody is looking at a page, so a hung API server must not hold a request up for long.
        client = client.with_patience(False)
        async with client, Cluster(client) as cluster:
            self.queue = queue = Queue(cluster)
            self.use = GpuUse(queue, self.configured)
            await cluster.answered(_FIRST_READ)
            with suppress(ApiError, TimeoutError):
                await asyncio.wait_for(queue.selection.refresh(), _FIRST_READ)
            connected.set_result(queue)
            await asyncio.Event().wait()

    def owns(self, submission: Submission) -> bool:
        """Whether this hub submitted it."""
        labelled = submission.meta.label(HUB_LABEL) == self.label
        return labelled and is_from_a_hub(submission.workload, self.queue.cluster.settings)

    def gpus_of_jobs(self, user: str) -> int:
        """Return the GPUs of a user's jobs that are in line or running."""
        jobs = (one for one in self.queue.submissions() if one.meta.label(JOB_LABEL))
        own = (one for one in jobs if one.meta.annotation(HUB_USER) == user and self.owns(one))
        return self.gpus_on_their_way.get(user, 0) + sum(
            self.gpu_count(one.workload) for one in own if not one.progress.state.final
        )

    def gpu_count(self, workload: Workload) -> int:
        cluster = self.queue.cluster
        return cluster.settings.gpu_count(cluster.counted(workload).request.demand)
