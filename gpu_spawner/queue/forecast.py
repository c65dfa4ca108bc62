"""What the dispatcher would decide, worked out from this process's own view of the cluster."""

import time
from collections.abc import Callable
from dataclasses import replace

from gpu_spawner.core.quota.tree import Forest
from gpu_spawner.core.scheduling.line import Line, walk
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.kube.cluster import Cluster

# A line also changes with time alone, as room comes to be kept for those who have waited.
_FRESH_FOR = 5
# With more pods and workloads than this, a walk is slow and something has always just changed.
_LARGE = 1000


class Forecast:
    """Many users ask between one change and the next, so each line is walked once."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._snapshot: Snapshot | None = None
        self._lines: dict[object, Line] = {}
        self._followed: dict[object, Line] = {}

    def line(
        self,
        namespace: str,
        priority: int | None = None,
        without: str = "",
        dispatched: bool = True,
    ) -> Line:
        """The line that a newcomer of this priority would join the end of, or all of it."""
        snapshot = self._cluster.snapshot()
        if without and not any(workload.key == without for workload in snapshot.workloads):
            without = ""
        if priority is not None and all(one.priority >= priority for one in snapshot.workloads):
            priority = None
        lease = self._cluster.dispatcher(namespace) if dispatched else None

        def walked(now: float) -> Line:
            # The next leader may add nodes, so a restart must not take a pool's GPUs off offer.
            seen = lease.scope.over(snapshot) if lease else replace(snapshot, scale_up=dispatched)
            ahead = (
                workload
                for workload in snapshot.workloads
                if workload.key != without and (priority is None or workload.priority >= priority)
            )
            return walk(seen, now, ahead)

        return self._once((lease and lease.scope, priority, without, dispatched), walked)

    def followed(self, namespace: str, dispatched: bool = True) -> Line:
        """The whole line, for all who wait in it. On a large cluster it may be seconds old, or
        they would keep the process walking it and doing nothing else."""
        lease = self._cluster.dispatcher(namespace) if dispatched else None
        key = lease and lease.scope, dispatched
        line = self._followed.get(key)
        if not (line and _is_large(line.allocations.snapshot) and _is_fresh(line)):
            line = self._followed[key] = self.line(namespace, dispatched=dispatched)
        return line

    def nodes_alone(self) -> Line:
        """For where our quota and our pools play no part."""
        snapshot = self._cluster.snapshot()
        return self._once(
            None, lambda now: walk(replace(snapshot, forest=Forest(), quota_unseen=""), now, ())
        )

    def _once(self, key: object, walked: Callable[[float], Line]) -> Line:
        if (snapshot := self._cluster.snapshot()) is not self._snapshot:
            self._snapshot, self._lines = snapshot, {}
        if key not in self._lines or not _is_fresh(self._lines[key]):
            self._lines[key] = walked(time.time())
        return self._lines[key]


def _is_fresh(line: Line) -> bool:
    return time.time() <= line.now + _FRESH_FOR


def _is_large(snapshot: Snapshot) -> bool:
    return len(snapshot.pods) + len(snapshot.workloads) > _LARGE
