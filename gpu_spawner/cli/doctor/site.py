"""What every check is given, and what it gives back."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from gpu_spawner.core.model.settings import covers
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.kube import hub_reports
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.kube.credentials import pod_namespace
from gpu_spawner.kube.hub_reports import Entry, HubReport
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Backend
from gpu_spawner.telemetry.prometheus import PrometheusReader

OK, WARNING, FAILED = "ok", "warning", "failed"
Result = tuple[str, str]  # one of those, and what was found or the fix
Finding = tuple[str, Result]  # with the name of its check


@dataclass(frozen=True, slots=True)
class Site:
    queue: Queue
    namespace: str
    backend: Backend
    state: ClusterState  # as that back end sees it
    hubs: list[HubReport]  # of those that are running
    had_a_hub: bool  # whether any hub has ever reported in this namespace
    prometheus: PrometheusReader | None  # to be asked from here

    @property
    def cluster(self) -> Cluster:
        return self.queue.cluster

    @classmethod
    async def read(cls, queue: Queue, namespace: str, prometheus: PrometheusReader | None) -> Self:
        client = queue.cluster.client
        namespace, entries = namespace or client.namespace, dict[str, list[Entry]]()
        backend = await queue.selection.choose(namespace)
        for where in sorted({namespace, client.namespace, pod_namespace() or namespace}):
            with suppress(ApiError):
                entries[where] = await hub_reports.published(client, where)
        hubs = [
            entry.report
            for where, found in entries.items()
            for entry in found
            if where == namespace or covers(entry.report.serves, namespace)
            if entry.is_recent and not _has_gone(entry.report, queue)
        ]
        state = await backend.state(namespace)
        return cls(queue, namespace, backend, state, hubs, bool(entries.get(namespace)), prometheus)


def _has_gone(hub: HubReport, queue: Queue) -> bool:
    # An upgrade replaces a hub's pod well before its last report runs out.
    pods = queue.cluster.watch(PODS)
    return bool(hub.pod and not pods.trouble and hub.pod not in pods.records)
