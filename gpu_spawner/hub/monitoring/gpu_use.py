"""What each pod's GPUs are doing, by its own reports and by Prometheus, if the hub has one."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.hub.configured import Configured
from gpu_spawner.hub.pod.user_pod import wrapper_name
from gpu_spawner.kube.hub_reports import UseReport
from gpu_spawner.queue import Queue
from gpu_spawner.telemetry import servers
from gpu_spawner.telemetry.prometheus import Prometheus, PrometheusReader, use_report
from gpu_spawner.telemetry.servers import ReceivedReport, Report
from gpu_spawner.telemetry.use import PodGpus, Use, combine_sources, gpus_by_pod

log = logging.getLogger(__name__)

_LONGEST_INTERVAL = 10
_POLLS_PER_TIMEOUT = 20
# A pod with no GPU has nothing to report.
_INTERVAL_WITHOUT_GPUS = 3600


class GpuUse:
    """Pods are named by their key, `namespace/name`."""

    def __init__(self, queue: Queue, configured: Configured) -> None:
        timeouts = configured("gpu_idle_timeout"), configured("gpu_pool_idle_timeout")
        timeout = min(filter(None, timeouts), default=0)
        self._queue = queue
        self.interval: float = max(
            1, min(timeout / _POLLS_PER_TIMEOUT or _LONGEST_INTERVAL, _LONGEST_INTERVAL)
        )
        self.reader: PrometheusReader | None = None
        if url := configured("prometheus_url"):
            prometheus = Prometheus(url, configured("prometheus_token_file"))
            # Twice the timeout, so that a server that was warned is still idle after a restart.
            self.reader = PrometheusReader(
                prometheus, configured("prometheus_queries"), 2 * max(timeouts)
            )
        self.reported: dict[str, ReceivedReport] = {}
        self._held: dict[str, PodGpus] = {}
        self._expected: list[str] = []  # this hub's running GPU pods
        self.refreshed = asyncio.Event()

    @property
    def has_a_source(self) -> bool:
        return bool(self.reader or self.reported)

    @property
    def problem(self) -> str:
        """For admins: why Prometheus cannot be read."""
        return self.reader.problem if self.reader else ""

    def of(self, key: str) -> Use | None:
        """Return None unless one of the sources has a current measure of all the pod's GPUs.

        Count idle time up to `Use.as_of`, and not up to the present.
        """
        (namespace, name), since = key.split("/"), 0.0
        if submission := self._queue.find(wrapper_name(name), namespace):
            if submission.workload.phase.in_line:
                return None
            since = (
                submission.workload.admission.admitted_at or submission.workload.queueing.created
            )
        held, reported = self._held.get(key, PodGpus()), self.reported.get(key)
        scraped = self.reader.of(key, since, held.gpus) if self.reader else None
        # A pod that was given no GPU may see its neighbours', whose rest says nothing of its own.
        if not reported or self.has_no_gpu(key):
            return scraped
        own = reported.use(time.time(), held, since)
        return combine_sources(scraped, own) if scraped and own else scraped or own

    def has_no_gpu(self, key: str) -> bool:
        """It is the pod that counts. One that works while it waits has GPUs only in its wrapper."""
        cluster = self._queue.cluster
        pod: Pod | None = cluster.watch(PODS).records.get(key)
        return bool(pod and not (pod.device_claims or cluster.settings.gpus(pod.requests)))

    def receive(self, key: str, report: Report) -> float:
        """Take a pod's report, and return the seconds after which it should send the next."""
        # A share from gpushare or KAI is no GPU to the queue, but work on it is still activity.
        if self.has_no_gpu(key) and not report.gpus:
            return _INTERVAL_WITHOUT_GPUS
        self.reported[key] = ReceivedReport.of(report, time.time(), self.reported.get(key))
        return float(self.interval)

    def refresh(self, active: Collection[str], running: Iterable[str]) -> None:
        """Count each pod's GPUs again, and forget the reports of pods that are no longer active."""
        self._held = gpus_by_pod(self._queue.cluster.snapshot())
        self.reported = {key: one for key, one in self.reported.items() if key in active}
        self._expected = [key for key in running if key in self._held]
        self.refreshed.set()

    def report(self) -> UseReport:
        """Return which of this hub's GPU pods are not measured, and why."""
        now, unknown = time.time(), {}
        for key in self._expected:
            if not self.of(key):
                reported = self.reported.get(key)
                problem = reported and reported.problem(now, self._held.get(key, PodGpus()))
                unknown[key] = problem or servers.SILENT
        return use_report(self.reader, len(self._expected), unknown)

    async def poll_prometheus(self) -> None:
        """This is a task of its own, so that a Prometheus that hangs holds up nothing else."""
        while reader := self.reader:
            failed_before = reader.problem
            try:
                await reader.poll()
            except Exception:
                log.exception("gpu-spawner could not read the GPUs' use this time")
            if (problem := reader.problem) and not failed_before:
                log.warning("Only servers that report their own use are measured. %s", problem)
            elif failed_before and not problem:
                log.info("%s answers again.", reader.prometheus.title)
            await asyncio.sleep(self.interval)
