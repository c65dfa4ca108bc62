"""The hub's part in the history: where it is kept, and what only the hub knows of a run."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sqlalchemy import URL, Connection
from traitlets.config import Config

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.history import database, gaps, store
from gpu_spawner.history.database import Address
from gpu_spawner.history.gaps import Receipt
from gpu_spawner.history.recorder import Recorder, Writer
from gpu_spawner.history.report import Period
from gpu_spawner.history.schema import End
from gpu_spawner.history.watcher import Watcher
from gpu_spawner.hub.configured import Configured
from gpu_spawner.hub.monitoring.gpu_use import GpuUse
from gpu_spawner.hub.pod.user_pod import UserPod
from gpu_spawner.hub.traits import HISTORY_OFF
from gpu_spawner.hub.upstream.app import HubApp
from gpu_spawner.hub.upstream.database import engine_options
from gpu_spawner.kube.credentials import pod_namespace
from gpu_spawner.queue import Queue
from gpu_spawner.threads import in_executor

T = TypeVar("T")

# `doctor` names a gap for as long as the Usage page does, in the period that it opens with.
_RECENT = 31 * 86400


def configured_address(setting: str, config: Config, hub_url: URL) -> Address | None:
    if setting == HISTORY_OFF:
        return None
    if setting:
        return database.parse(setting)
    return database.default_for(hub_url, engine_options(config))


class HubHistory:
    """`address` is None if this hub keeps no history."""

    def __init__(self, hub: HubApp, configured: Configured) -> None:
        url, setting = hub.database.url, configured("history_db_url")
        self.address = configured_address(setting, hub.config, url)
        self.recorder: Recorder | None = None  # set once it records
        self._configured = configured
        self._directory = database.directory_of(url)
        # One report at a time, so that many of them take neither the hub's threads nor its memory.
        self._reports = ThreadPoolExecutor(1, thread_name_prefix="usage")
        if self.address:
            hub.log.info("GPU runs are recorded in %s", self.address.title)
            if self.address.file and not (setting or database.sqlite_file(url)):
                hub.log.warning(
                    "The history is in the hub's working directory. If that does not outlast the "
                    "hub, set GPUSpawner.history_db_url."
                )

    async def record(self, queue: Queue, use: GpuUse, served_namespaces: str, hub: str) -> None:
        """Record until cancelled."""

        def at_work(pod: Pod, since: float) -> float | None:
            measured = use.of(pod.key)
            return measured.at_work if measured and measured.as_of > since else None

        if self.address:
            client, retention = queue.cluster.client, self._configured("history_retention_days")
            namespace = pod_namespace() or self._configured("namespace") or client.namespace
            self.recorder = Recorder(
                Watcher(queue, served_namespaces, at_work),
                Writer(self.address, retention * 86400, self._directory),
                gaps.ReceiptInCluster(client, namespace, hub),
            )
            await self.recorder.run()

    def expect(self, pod: UserPod, ending: End) -> None:
        """Say why the hub is about to delete this pod's wrapper."""
        if self.recorder and (submission := pod.find()):
            self.recorder.watcher.expect(submission, ending)

    async def read(self, period: Period, ask: Callable[[Connection], T]) -> tuple[T, str]:
        """Return the answer to a query, and which runs of the period it lacks."""

        def in_thread() -> tuple[T, str]:
            assert self.address
            receipt = self._receipt
            with store.open(self.address, create=True).reading() as connection:
                lacks = gaps.caveat(connection, period, receipt)
                return ask(connection), lacks

        return await in_executor(self._reports, in_thread)

    @property
    def problem(self) -> str:
        """For admins: why there are runs that are not in it yet."""
        return self.recorder.problem if self.recorder else ""

    @property
    def recent_gaps(self) -> str:
        """Which runs have been lost for good lately."""
        found = [*self.recorder.writer.gaps, self._receipt.dropped] if self.recorder else []
        return gaps.describe(gap for gap in found if gap and gap.until > time.time() - _RECENT)

    @property
    def _receipt(self) -> Receipt:
        return self.recorder.writer.receipt if self.recorder else gaps.read_receipt(self._directory)
