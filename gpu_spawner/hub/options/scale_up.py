"""Learning that no machine comes for a remembered GPU, so that the next start need not wait.

A cloud with no GPU nodes may have a pool at zero or none at all, and only asking tells which.
"""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass

from gpu_spawner.core.messages import users
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.queue import Queue, State
from gpu_spawner.queue.backends.base import Submission

# A cloud that is out of stock, or a pool that is added and not declared, tells us nothing. So after
# this many seconds the next start asks again.
BELIEVED_FOR = 3600

_WAITS_FOR_A_MACHINE = (Outcome.NEEDS_SCALE_UP, Outcome.WAITS_FOR_CAPACITY)


class NoMachine(Exception):
    """Raised to begin a start again without its GPUs."""


def kind_of(snapshot: Snapshot, workload: Workload) -> Hashable:
    """What is learned holds only for the same pod, and while the pools stay as they are."""
    pools = tuple((pool.key, pool.maximum) for pool in snapshot.pools)
    return snapshot.resolve(workload.namespace, workload.request.pod_sets), pools


@dataclass
class ScaleUpAttempt:
    """A remembered choice of GPUs that no node has, and that only a new machine could meet."""

    kind: Hashable
    failures: dict[Hashable, float]  # the hub's: when each kind last went without a machine
    _since: float | None = None

    @property
    def failed_lately(self) -> bool:
        return time.monotonic() < self.failures.get(self.kind, -math.inf) + BELIEVED_FOR

    @property
    def has_begun(self) -> bool:
        """Whether its turn has come, so that it is a machine that it waits for."""
        return self._since is not None

    def give_up(self) -> None:
        self.failures[self.kind] = time.monotonic()

    def has_failed(self, queue: Queue, submission: Submission) -> bool:
        """Whether the autoscaler has declined such a pod, or a machine has had time enough."""
        progress, now = submission.progress, time.monotonic()
        if progress.state is State.ADMITTED or progress.reason in _WAITS_FOR_A_MACHINE:
            self._since = self._since or now
        if self._since is None:
            return False
        if self.failed_lately or now >= self._since + queue.cluster.settings.machine_timeout:
            return True
        # Only the first of those that are alike stays at the scheduler, and is told this.
        snapshot = queue.cluster.snapshot()
        return any(
            kind_of(snapshot, other.workload) == kind_of(snapshot, submission.workload)
            for other in queue.submissions()
            if other.progress.notice == users.NO_MACHINE_OFFERED
        )
