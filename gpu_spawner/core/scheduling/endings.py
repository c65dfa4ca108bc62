"""When admitted work is over, or must go back to the queue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from gpu_spawner.core.model.cluster import Pod, Rejection
from gpu_spawner.core.model.resources import PODS, Resources, is_extended, total
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Item, Workload

# The pods of these kinds are sure to carry our labels. Another kind's pods may be running without
# our being able to tell.
_POD_OWNERS = ("Job", "Deployment", "StatefulSet", "Service", "ConfigMap")


class ItemState(Enum):
    ACTIVE = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    GONE = auto()


class Cause(StrEnum):
    """Why a run ends. The values are stored in statuses and in the history."""

    COMPLETED = "completed"
    ITEM_FAILED = "item-failed"
    ITEM_DELETED = "item-deleted"
    TIME_LIMIT = "time-limit"
    UNSCHEDULABLE = "unschedulable"
    TOO_FEW_PODS = "too-few-pods"
    NOT_CREATED = "not-created"
    REJECTED = "rejected"
    RECLAIMED = "reclaimed"
    PREEMPTED = "preempted"  # it is spare work
    RESERVED = "reserved"
    MAINTENANCE = "maintenance"
    USER_DELETED = "user-deleted"
    OUTGROWN = "outgrown"
    OVER_BUDGET = "over-budget"
    EVICTED = "evicted"  # by another queue, for a reason of its own

    @property
    def makes_way(self) -> bool:
        """Whether the work is stopped for something else, through no fault of its own."""
        return self in (self.RECLAIMED, self.PREEMPTED, self.RESERVED, self.MAINTENANCE)

    @property
    def requeues(self) -> bool:
        return self.makes_way or self in (
            self.UNSCHEDULABLE,
            self.TOO_FEW_PODS,
            self.NOT_CREATED,
            self.OUTGROWN,
        )


@dataclass(frozen=True, slots=True)
class Ending:
    cause: Cause
    at: float = 0  # it takes effect then, unless something changes first
    detail: str = ""
    rejection: Rejection | None = None  # of one of the failed item's pods


def item_state(item: Item, conditions: frozenset[str] | None) -> ItemState:
    """Return an item's state from its true conditions, in lower case. None means it is absent."""
    if conditions is None:
        return ItemState.SUCCEEDED if item.cleans_up else ItemState.GONE
    if "failed" in conditions:
        return ItemState.FAILED
    done = any(wanted in found for wanted in item.done_when for found in conditions)
    succeeded = done or not conditions.isdisjoint({"complete", "succeeded"})
    return ItemState.SUCCEEDED if succeeded else ItemState.ACTIVE


def outgrows(item: Item, largest: Resources | None) -> bool:
    """Return whether an object that can now take `largest` (None: any amount) has outgrown `item`.

    CPU and memory are not compared, because admission webhooks add to them unasked. Nor is the
    number of pods of another project's kind, whose controller may add pods that need no device.
    """
    if item.largest is None or largest is None:
        return item.largest is not None
    own_kind = item.api_version in ("apps/v1", "batch/v1")
    return any(
        amount > item.largest[name]
        for name, amount in largest.items()
        if is_extended(name) or (name == PODS and own_kind)
    )


def _has_extra_workers(item: Item, pods: Sequence[Pod]) -> bool:
    """Return whether a Dask cluster runs on more devices than it was admitted with.

    Dask's client scales a worker group that the operator made, so only the pods show this.
    """
    if not (item.largest and item.api_version.startswith("kubernetes.dask.org/")):
        return False
    own = (pod for pod in pods if pod.member and pod.member.item == item.key)
    running = total(pod.requests for pod in own if pod.phase == "Running" and not pod.terminating)
    return any(running[name] > most for name, most in item.largest.items() if is_extended(name))


def next_ending(
    workload: Workload,
    pods: Sequence[Pod],
    items: Mapping[str, ItemState],
    settings: Settings,
    contested: bool = False,
) -> Ending | None:
    """Return the first thing that ends this run of `workload`, now or later."""
    for key, state in items.items():
        if state is ItemState.FAILED:
            own = (pod for pod in pods if pod.member and pod.member.item == key)
            rejection = next((pod.rejection for pod in own if pod.rejection), None)
            return Ending(Cause.ITEM_FAILED, detail=key, rejection=rejection)
        if state is ItemState.GONE:
            return Ending(Cause.ITEM_DELETED, detail=key)
    request = workload.request
    finite = [item for item in request.items if item.finite]
    if finite and all(items.get(item.key) is ItemState.SUCCEEDED for item in finite):
        return Ending(Cause.COMPLETED)
    if grown := next((item for item in request.items if _has_extra_workers(item, pods)), None):
        return Ending(Cause.OUTGROWN, detail=grown.key)

    endings, admitted_at = [], workload.admission.admitted_at
    if request.time_limit:
        endings.append(Ending(Cause.TIME_LIMIT, admitted_at + request.time_limit))
    without_room = workload.admission.without_room
    patience = settings.machine_timeout if without_room else settings.unschedulable_timeout
    # A pod that competes with unmanaged pods is left pending. A new pod would be behind them all
    # in the scheduler's own queue.
    for pod in () if contested else pods:
        if pod.unschedulable:
            deadline = max(pod.unschedulable_since, admitted_at) + patience
            endings.append(Ending(Cause.UNSCHEDULABLE, deadline, pod.unschedulable))
    expects_pods = any(pod_set.count for pod_set in request.pod_sets)
    if expects_pods and not pods and all(item.kind in _POD_OWNERS for item in request.items):
        endings.append(Ending(Cause.TOO_FEW_PODS, admitted_at + patience, "0"))
    healthy = sum(pod.phase in ("Running", "Succeeded") for pod in pods)
    if healthy < request.min_available:
        deadline = admitted_at + request.start_within
        endings.append(Ending(Cause.TOO_FEW_PODS, deadline, str(healthy)))
    return min(endings, key=lambda ending: ending.at, default=None)
