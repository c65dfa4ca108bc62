"""The thread in which a client runs the scheduler, and the results that its callers share."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from gpu_spawner.core.quota.tree import Forest
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.kube.cluster import ChangeTracker, Cluster, Update
from gpu_spawner.threads import in_executor

P = ParamSpec("P")
T = TypeVar("T")

# An answer also changes with time alone, as room comes to be kept for those who have waited.
_FRESH_FOR = 5
# With more pods and workloads than this, something has always just changed. An answer is then
# shared for a while regardless, or many readers would keep the process doing nothing else.
_LARGE = 1000
_SHARED_WHEN_LARGE = 2


@dataclass(frozen=True, slots=True)
class _Answer:
    version: int
    at: float
    result: asyncio.Future[Any]


class Worker:
    """Everything that `core` computes here runs in one thread, so it needs no locks."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._changes = ChangeTracker(cluster)
        self._thread = ThreadPoolExecutor(1, "gpu-spawner")
        self._answers: dict[Hashable, _Answer] = {}
        self._updates: deque[Update] = deque()
        self._state: ClusterState | None = None

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `work` in the thread. It must not read what the event loop changes, like caches."""
        return await in_executor(self._thread, work, *args, **kwargs)

    async def shared(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `work`, which all with this key share until something changes."""
        now, cluster = time.monotonic(), self._cluster
        answer = self._answers.get(key)
        outdated = answer and answer.version != cluster.version
        lasts = (_SHARED_WHEN_LARGE if cluster.size > _LARGE else 0) if outdated else _FRESH_FOR
        if answer is None or now >= answer.at + lasts:
            self._answers = {k: a for k, a in self._answers.items() if now < a.at + _FRESH_FOR}
            answer = self._answers[key] = _Answer(
                cluster.version, now, asyncio.ensure_future(work())
            )
        result: T = await asyncio.shield(answer.result)
        return result

    def drop_stale_results(self) -> None:
        """Call this before asking anything whose answer stops or refuses somebody."""
        version = self._cluster.version
        self._answers = {key: one for key, one in self._answers.items() if one.version == version}

    async def state(self, scope: DispatcherScope | None) -> ClusterState:
        """Return the cluster as a dispatcher of this scope sees it, or else without our quota."""
        self._updates.append(self._changes.take())
        return await self.run(self._catch_up, scope)

    def _catch_up(self, scope: DispatcherScope | None) -> ClusterState:
        while self._updates:
            # If an update fails, the next must count from nothing.
            before, self._state = self._state, None
            self._state = self._updates.popleft().applied_to(before)
        assert self._state
        snapshot = self._state.snapshot
        if scope:
            seen = scope.over(snapshot)
        else:
            seen = replace(
                snapshot,
                forest=Forest(),
                quota_unseen="",
                limits_batch=False,
                chooses_source=False,
                keeps_budgets=False,
            )
        return self._state.after(seen, Changes())
