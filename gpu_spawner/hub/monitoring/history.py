"""The hub's part in the history: where it is kept, what only it knows, and what its pages ask."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sqlalchemy import URL, Connection
from traitlets.config import Config

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.formats.kind import Meta
from gpu_spawner.history import database, gaps, store, waits
from gpu_spawner.history.database import Address, HistoryError
from gpu_spawner.history.gaps import Receipt
from gpu_spawner.history.recorder import Recorder, Writer
from gpu_spawner.history.report import Period
from gpu_spawner.history.schema import Actor, End
from gpu_spawner.history.watcher import Watcher
from gpu_spawner.hub.configured import Configured
from gpu_spawner.hub.monitoring.gpu_use import GpuUse
from gpu_spawner.hub.pod.user_pod import UserPod
from gpu_spawner.hub.traits import HISTORY_OFF
from gpu_spawner.hub.upstream.app import HubApp
from gpu_spawner.hub.upstream.database import engine_options
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.kube.credentials import pod_namespace
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Submission
from gpu_spawner.queue.records import Progress
from gpu_spawner.threads import in_executor, in_thread

log = logging.getLogger(__name__)

T = TypeVar("T")

# `doctor` names a gap for as long as the Usage page does, in the period that it opens with.
_RECENT = 31 * 86400
# Past waits are read again after this many times as long as that took, within these seconds.
_REST, _SHORTEST_REST, _LONGEST_REST = 200, 10, 300
_WAITS = {outcome.value for outcome in Outcome if outcome.waits}


def configured_address(setting: str, config: Config, hub_url: URL) -> Address | None:
    if setting == HISTORY_OFF:
        return None
    if setting:
        return database.parse(setting)
    return database.default_for(hub_url, engine_options(config))


class HubHistory:
    """`address` is None if this hub keeps no history."""

    _cluster: Cluster  # set once it records

    def __init__(self, hub: HubApp, configured: Configured) -> None:
        url, setting = hub.database.url, configured("history_db_url")
        self.address = configured_address(setting, hub.config, url)
        self.recorder: Recorder | None = None  # set once it records
        self._configured = configured
        self._directory = database.directory_of(url)
        # One report at a time, so that many of them take neither the hub's threads nor its memory.
        self._reports = ThreadPoolExecutor(1, thread_name_prefix="usage")
        self._lookups = ThreadPoolExecutor(1, thread_name_prefix="runs")
        self._waits = waits.PastWaits()
        self._likenesses: waits.Likenesses | None = None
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
            self._cluster = queue.cluster
            refreshing = asyncio.create_task(self._keep_waits_current(self.address))
            try:
                await self.recorder.run()
            finally:
                refreshing.cancel()

    async def _keep_waits_current(self, address: Address) -> None:
        def read() -> waits.PastWaits:
            with store.open(address).reading() as connection:
                return waits.past_waits(connection, time.time())

        while True:
            began = time.monotonic()
            try:
                self._waits = await in_thread(read)
                rest = _REST * (time.monotonic() - began)
            except Exception as error:
                self._waits, rest = waits.PastWaits(), 0
                # The recorder has already said why a history cannot be used.
                if not isinstance(error, HistoryError):
                    log.exception("gpu-spawner could not read the past waits this time")
            await asyncio.sleep(min(max(_SHORTEST_REST, rest), _LONGEST_REST))

    def past_waits(self, submission: Submission, progress: Progress) -> str:
        """Return `waits_like` for a submission that waits for others, and has no estimate."""
        if progress.starts_by or progress.reason not in _WAITS or not self._waits.sentences:
            return ""
        return self.waits_like(self._cluster.counted(submission.workload), submission.meta)

    def waits_like(self, workload: Workload, meta: Meta | None = None) -> str:
        """Return how long requests like this have waited, or nothing. It asks no database."""
        if workload.request.spare or not self._waits.sentences:
            return ""
        snapshot = self._cluster.snapshot()
        if not self._likenesses or self._likenesses.snapshot is not snapshot:
            self._likenesses = waits.Likenesses(snapshot)
        return self._waits.of(self._likenesses.of(workload, meta or Meta()))

    def expect(self, pod: UserPod, ending: End, **how: Any) -> None:
        """Say why the hub is about to delete this pod. `how` is as for `Watcher.expect`."""
        if self.recorder and (work := pod.find() or pod.in_cluster):
            self.recorder.watcher.expect(work, ending, **how)

    def expect_stop_by(self, pod: UserPod, caller: Any) -> None:
        """Say which of the hub's users or services is stopping this pod, if not its own user."""
        if caller.kind == "service":
            actor = Actor.CULLER if "cull" in caller.name.lower() else Actor.SERVICE
            self.expect(pod, End.STOPPED, stopped_by=actor)
        elif caller.name != pod.user:
            self.expect(pod, End.STOPPED, stopped_by=Actor.ADMIN)

    async def read(
        self, period: Period, ask: Callable[[Connection], T], *, brief: bool = False
    ) -> tuple[T, str]:
        """Return the answer to a query, and which runs of the period it lacks.

        A `brief` query does not wait for its turn behind reports.
        """

        def answered() -> tuple[T, str]:
            assert self.address
            receipt = self._receipt
            with store.open(self.address, create=True).reading() as connection:
                lacks = gaps.caveat(connection, period, receipt)
                return ask(connection), lacks

        return await in_executor(self._lookups if brief else self._reports, answered)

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
