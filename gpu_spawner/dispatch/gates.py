"""The next status of each pod that waits, or has waited, behind our scheduling gate."""

from collections import defaultdict

from gpu_spawner.core.resources import Resources, total
from gpu_spawner.core.workload import Phase
from gpu_spawner.dispatch.steps import Steps
from gpu_spawner.formats.gated_pod import GatedPod
from gpu_spawner.formats.wrapper_status import RUNNING, Status


class Gates:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._lifted: defaultdict[str, Resources] = defaultdict(Resources)

    def next(self, pod: GatedPod, first_seen: float) -> Status:
        if pod.workload.phase is Phase.ENDED:
            return pod.status
        if pod.parent:
            return Status(state=RUNNING, canrun=True) if self._covered(pod) else pod.status
        if pod.workload.phase is Phase.WAITING:
            return _slim(self._steps.waiting(pod, first_seen))
        return _slim(self._steps.admitted(pod, {}))

    def _covered(self, pod: GatedPod) -> bool:
        """Whether its wrapper was admitted for this pod too. A label alone proves nothing."""
        assert pod.parent
        standing = self._steps.line.standing
        key = f"{pod.meta.namespace}/{pod.parent.workload}"
        holding = standing.holdings.get(key)
        if not holding or holding.leaving or holding.workload.uid != pod.parent.uid:
            return False
        others = standing.snapshot.pods_of(holding.workload)
        after = total(other.requests for other in others if not other.finished)
        after += self._lifted[key] + pod.workload.demand
        if standing.snapshot.settings.gpus(after - holding.workload.demand):
            return False
        self._lifted[key] += pod.workload.demand
        return True


def _slim(status: Status) -> Status:
    """Without what the pod's own status already says, so that its changes cause no write."""
    counts = dict.fromkeys(("pending", "running", "succeeded", "failed", "generation"), 0)
    return status.but(
        conditions=(), queuejobstate="", isdispatched=False, charged={}, notice="", **counts
    )
