"""What the dispatcher would decide, worked out from this process's own view of the cluster."""

import time
from dataclasses import replace

from gpu_spawner.core.line import Line, walk
from gpu_spawner.core.quota import Forest
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.formats.wrapper import WRAPPERS
from gpu_spawner.kube.cache import State
from gpu_spawner.kube.cluster import Cluster

# A line also changes with time alone, as room comes to be kept for those who have waited.
_FRESH_FOR = 5


class Forecast:
    """Many users ask between one change and the next, so each line is walked once."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._snapshot: Snapshot | None = None
        self._lines: dict[object, Line] = {}

    @property
    def has_queue(self) -> bool:
        """False only once the API server has said so. An outage is no way round the queue."""
        return self._cluster.watch(WRAPPERS).state not in (State.ABSENT, State.FORBIDDEN)

    def line(self, namespace: str, priority: int | None = None, without: str = "") -> Line:
        """The line that a newcomer of this priority would join the end of, or all of it."""
        snapshot, now = self._cluster.snapshot(), time.time()
        if snapshot is not self._snapshot:
            self._snapshot, self._lines = snapshot, {}
        if not any(workload.key == without for workload in snapshot.workloads):
            without = ""
        if priority is not None and all(one.priority >= priority for one in snapshot.workloads):
            priority = None
        lease = self._cluster.dispatcher(namespace)
        key = lease and lease.mandate, priority, without
        if key not in self._lines or self._lines[key].now + _FRESH_FOR < now:
            snapshot = lease.mandate.over(snapshot) if lease else snapshot
            if not self.has_queue:
                snapshot = replace(snapshot, forest=Forest(), quota_unseen="")
            ahead = (
                workload
                for workload in snapshot.workloads
                if workload.key != without and (priority is None or workload.priority >= priority)
            )
            self._lines[key] = walk(snapshot, now, ahead)
        return self._lines[key]
