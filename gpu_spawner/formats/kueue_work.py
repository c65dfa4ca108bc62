"""Work under Kueue: what we submit, and the Workload in which Kueue says how it stands."""

from dataclasses import dataclass, replace

import msgspec

from gpu_spawner.core.cluster import Pod
from gpu_spawner.core.lifecycle import Cause
from gpu_spawner.core.resources import total
from gpu_spawner.core.verdict import Outcome
from gpu_spawner.core.workload import PodSet, Workload
from gpu_spawner.formats import templates
from gpu_spawner.formats.kind import (
    Condition,
    Fields,
    Json,
    Kind,
    Meta,
    Object,
    Resource,
    seconds,
    texts,
    without_blanks,
)
from gpu_spawner.formats.kueue_quota import KUEUE
from gpu_spawner.formats.pod import PODS, PodObject

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
ADMISSION_GATE = "kueue.x-k8s.io/admission"
TIME_LIMIT_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"
# On all that we submit and on its pods, so that these can be watched apart from everybody else's.
REQUEST_LABEL = "gpu-spawner/request"
WRAPPER_SETTING = "workload.codeflare.dev.appwrapper/"

# What Kueue says of work that its queue will never take, however much quota comes free.
_MISMATCHES = (
    "unavailable in ClusterQueue",
    "untolerated taint",
    "doesn't match node affinity",
    "doesn't match ClusterQueue selector",
)


@dataclass(frozen=True, slots=True)
class Submitted:
    """A v1beta2 AppWrapper, or a pod."""

    meta: Meta
    workload: Workload
    phase: str
    detail: str = ""  # why it failed
    pods_ran: bool = False
    pod: Pod | None = None


def _workload(meta: Meta, pod_sets: list[PodSet]) -> Workload:
    limit = meta.label(TIME_LIMIT_LABEL)
    return Workload(
        namespace=meta.namespace or "default",
        name=meta.label(REQUEST_LABEL) or meta.name,
        pod_sets=tuple(pod_sets),
        demand=total(pods.requests * pods.count for pods in pod_sets),
        uid=meta.uid,
        labels=texts(meta.labels),
        created=seconds(meta.creation_timestamp),
        time_limit=int(limit) if limit.isdecimal() else None,
    )


class _Component(Fields):
    template: Json = {}


class _WrapperSpec(Fields):
    components: list[_Component] = []


class _Status(Fields):
    phase: str = ""
    conditions: list[Condition] = []

    def condition(self, type_: str) -> Condition:
        return next((found for found in self.conditions if found.type == type_), Condition())


class _Wrapper(Object):
    spec: _WrapperSpec = msgspec.field(default_factory=_WrapperSpec)
    status: _Status = msgspec.field(default_factory=_Status)


def _read_wrapper(wrapper: _Wrapper) -> Submitted:
    components = wrapper.spec.components
    pod_sets = [
        replace(pod_set, item=str(template.get("kind")))
        for index, template in enumerate(without_blanks(c.template) for c in components)
        for pod_set in templates.pod_sets(template, f"spec.components[{index}].template")
    ]
    status, unhealthy = wrapper.status, wrapper.status.condition("Unhealthy")
    detail = f"{unhealthy.reason}: {unhealthy.message}" if unhealthy.true else ""
    workload = _workload(wrapper.metadata, pod_sets)
    return Submitted(
        wrapper.metadata, workload, status.phase, detail, status.condition("PodsReady").true
    )


def _read_pod(pod: PodObject) -> Submitted:
    workload = _workload(pod.metadata, [replace(pod.spec.pod_set(), item="Pod")])
    return Submitted(pod.metadata, workload, pod.status.phase, pod=PODS.read(pod))


@dataclass(frozen=True, slots=True)
class Admission:
    """A Workload, as far as it bears on the object that owns it."""

    namespace: str
    name: str
    owner_uid: str
    queue: str
    rank: tuple[int, float, str]
    admitted_at: float  # 0 until it is admitted
    reserved: bool
    finished: bool
    active: bool  # Kueue does not requeue one that is not
    evicted: bool  # and not admitted again since
    outcome: Outcome | None  # why it is not admitted
    message: str
    eviction: Cause | None  # that it has suffered, now or before
    eviction_message: str


class _WorkloadSpec(Fields):
    queue_name: str = ""
    priority: int = 0
    active: bool = True


class _Workload(Object):
    spec: _WorkloadSpec = msgspec.field(default_factory=_WorkloadSpec)
    status: _Status = msgspec.field(default_factory=_Status)


def _read_workload(workload: _Workload) -> Admission:
    meta, spec, status = workload.metadata, workload.spec, workload.status
    reserved, admitted, evicted = map(status.condition, ("QuotaReserved", "Admitted", "Evicted"))
    owner = meta.label("kueue.x-k8s.io/job-uid") or "".join(
        o.uid for o in meta.owner_references[:1]
    )
    return Admission(
        namespace=meta.namespace,
        name=meta.name,
        owner_uid=owner,
        queue=spec.queue_name,
        rank=(-spec.priority, seconds(meta.creation_timestamp), meta.name),
        admitted_at=seconds(admitted.last_transition_time) if admitted.true else 0,
        reserved=reserved.true,
        finished=status.condition("Finished").true,
        active=spec.active,
        evicted=evicted.true,
        outcome=_outcome(reserved) if reserved.type and not reserved.true else None,
        message=reserved.message,
        eviction=_eviction(evicted) if evicted.type else None,
        eviction_message=evicted.message,
    )


def _outcome(reserved: Condition) -> Outcome:
    """Unless a feature gate is on, the reason is only "Pending", and the message must be read."""
    message = reserved.message
    if reserved.reason in ("Inadmissible", "Misconfigured"):
        return Outcome.INVALID
    # With several flavors, one that could hold it later outweighs those that never could.
    if "insufficient unused quota" in message:
        return Outcome.WAITS_FOR_QUOTA
    if reserved.reason == "ExceedsMaxQuota" or "> maximum capacity" in message:
        return Outcome.OVER_QUOTA
    if reserved.reason == "NoMatchingFlavor" or any(words in message for words in _MISMATCHES):
        return Outcome.INVALID
    return Outcome.WAITS_FOR_QUOTA


def _eviction(evicted: Condition) -> Cause:
    if "Preempted" in f"{evicted.reason} {evicted.message}":
        return Cause.RECLAIMED
    if "MaximumExecutionTime" in evicted.reason or "maximum execution time" in evicted.message:
        return Cause.TIME_LIMIT
    return Cause.EVICTED


class _Pending(Object):
    position_in_cluster_queue: int = 0


class _PendingList(Fields):
    items: list[_Pending] = []


def pending_path(namespace: str, queue: str) -> list[str]:
    return Resource(f"visibility.{KUEUE}", "LocalQueue", "localqueues").path(
        namespace, queue, "pendingworkloads"
    )


def read_positions(body: bytes) -> dict[str, int]:
    """From the visibility API: each Workload's place, from 1."""
    pending = msgspec.json.decode(body, type=_PendingList).items
    return {one.metadata.name: one.position_in_cluster_queue + 1 for one in pending}


_WRAPPER = Resource("workload.codeflare.dev/v1beta2", "AppWrapper", "appwrappers")
KUEUE_WRAPPERS = Kind(
    _WRAPPER, _Wrapper, _read_wrapper, label=REQUEST_LABEL, optional=True, narrows=True
)
KUEUE_PODS = Kind(
    PODS.resource, PodObject, _read_pod, label=REQUEST_LABEL, optional=True, narrows=True
)
WORKLOADS = Kind(
    Resource(KUEUE, "Workload", "workloads"), _Workload, _read_workload, optional=True, narrows=True
)
