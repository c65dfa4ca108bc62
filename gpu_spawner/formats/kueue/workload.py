"""Work under Kueue: what we submit, and the Workloads in which Kueue says how that stands."""

import re
from dataclasses import dataclass, replace

import msgspec

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import (
    PodSet,
    Queueing,
    Request,
    Submitter,
    Workload,
    demand_of,
)
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.formats.appwrapper.pod_counts import count_of
from gpu_spawner.formats.appwrapper.pod_templates import Part
from gpu_spawner.formats.appwrapper.wrapper import AWAY, CONFIRMATION
from gpu_spawner.formats.k8s.pod import PODS, PodObject, user_named_in
from gpu_spawner.formats.kind import (
    Condition,
    Fields,
    Json,
    Kind,
    Meta,
    Object,
    Resource,
    clamped,
    seconds,
    texts,
    without_blanks,
)
from gpu_spawner.formats.kueue.configuration import KUEUE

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
_UNCOVERED = re.compile(r"resource (\S+) unavailable in ClusterQueue")
# How Kueue's message ends if somebody else deactivated a Workload. Otherwise it gives its cause.
_DEACTIVATED = "The workload is deactivated"


class KueueStatus(Fields):
    phase: str = ""
    conditions: list[Condition] = []

    def condition(self, type_: str) -> Condition:
        return next((found for found in self.conditions if found.type == type_), Condition())


@dataclass(frozen=True, slots=True)
class KueueWorkload:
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
    ended_at: float = 0  # when it finished or was evicted
    away: bool = False  # we have deactivated it until its submitter is back

    @property
    def uncovered(self) -> list[str]:
        """The resources that Kueue says its ClusterQueue lacks."""
        return _UNCOVERED.findall(self.message)


def away_patch(away: bool) -> Json:
    """Return a patch for a Workload. Kueue skips an inactive one, which keeps its age."""
    annotations = {CONFIRMATION: AWAY if away else "true"}
    return {"metadata": {"annotations": annotations}, "spec": {"active": not away}}


class _WorkloadSpec(Fields):
    queue_name: str = ""
    priority: int = 0
    active: bool = True


class _Workload(Object):
    spec: _WorkloadSpec = msgspec.field(default_factory=_WorkloadSpec)
    status: KueueStatus = msgspec.field(default_factory=KueueStatus)


def _read_workload(workload: _Workload) -> KueueWorkload:
    meta, spec, status = workload.metadata, workload.spec, workload.status
    reserved, admitted, evicted = map(status.condition, ("QuotaReserved", "Admitted", "Evicted"))
    away = meta.annotation(CONFIRMATION) == AWAY and not spec.active
    is_back = CONFIRMATION in meta.annotations and spec.active
    # Kueue records our deactivation as an eviction, though nothing ran, and never clears that.
    if (away or is_back) and evicted.message.endswith(_DEACTIVATED):
        evicted = Condition()
    ends = (one for one in (evicted, status.condition("Finished")) if one.true)
    owner = meta.label("kueue.x-k8s.io/job-uid") or "".join(
        o.uid for o in meta.owner_references[:1]
    )
    return KueueWorkload(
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
        eviction=eviction(evicted).cause if evicted.type else None,
        eviction_message=evicted.message,
        ended_at=min((seconds(one.last_transition_time) for one in ends), default=0),
        away=away,
    )


def _outcome(reserved: Condition) -> Outcome:
    """Return why it is not admitted. Without a feature gate, only the message says."""
    message = reserved.message
    if reserved.reason in ("Inadmissible", "Misconfigured"):
        return Outcome.INVALID
    # The message has a part for each flavor. If any flavor could hold it later, it only waits.
    if "insufficient unused quota" in message:
        return Outcome.WAITS_FOR_QUOTA
    if reserved.reason == "ExceedsMaxQuota" or "> maximum capacity" in message:
        return Outcome.OVER_QUOTA
    if reserved.reason == "NoMatchingFlavor" or any(words in message for words in _MISMATCHES):
        return Outcome.INVALID
    return Outcome.WAITS_FOR_QUOTA


def eviction(condition: Condition) -> Ending:
    """Return the ending in a Workload's `Evicted`, or in a pod's `TerminationTarget`."""
    reason, message = condition.reason, condition.message
    if "Preempted" in f"{reason} {message}":
        return Ending(Cause.RECLAIMED, detail=message)
    if "MaximumExecutionTime" in reason or "maximum execution time" in message:
        return Ending(Cause.TIME_LIMIT, detail=message)
    return Ending(Cause.EVICTED, detail=message)


class _Pending(Object):
    position_in_cluster_queue: int = 0


class _PendingList(Fields):
    items: list[_Pending] = []


def pending_path(namespace: str, queue: str) -> list[str]:
    return Resource(f"visibility.{KUEUE}", "LocalQueue").path(namespace, queue, "pendingworkloads")


def read_positions(body: bytes) -> dict[str, int]:
    """Return each Workload's place, from 1, from an answer of the visibility API."""
    pending = msgspec.json.decode(body, type=_PendingList).items
    return {one.metadata.name: one.position_in_cluster_queue + 1 for one in pending}


WORKLOADS = Kind(
    Resource(KUEUE, "Workload"), _Workload, _read_workload, optional=True, narrows=True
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
    eviction: Ending | None = None  # Kueue marks a plain pod with this before it deletes it


def _workload(meta: Meta, pod_sets: list[PodSet]) -> Workload:
    limit = meta.label(TIME_LIMIT_LABEL)
    return Workload(
        namespace=meta.namespace or "default",
        name=meta.label(REQUEST_LABEL) or meta.name,
        request=Request(
            tuple(pod_sets),
            demand_of(pod_sets),
            time_limit=clamped(float(limit)) if limit.isdecimal() else None,
        ),
        submitter=Submitter(user_named_in(meta), texts(meta.labels)),
        queueing=Queueing(created=seconds(meta.creation_timestamp)),
        uid=meta.uid,
    )


class _Component(Fields):
    template: Json = {}


class _WrapperSpec(Fields):
    components: list[_Component] = []


class _Wrapper(Object):
    spec: _WrapperSpec = msgspec.field(default_factory=_WrapperSpec)
    status: KueueStatus = msgspec.field(default_factory=KueueStatus)


def _read_wrapper(wrapper: _Wrapper) -> Submitted:
    components = wrapper.spec.components
    pod_sets = [
        replace(pods.first, item=str(template.get("kind")))
        for index, template in enumerate(without_blanks(c.template) for c in components)
        # Kueue does the charging, so what we cannot count is no fault.
        for pods in count_of(Part(template, f"spec.components[{index}].template")).pods
    ]
    status, unhealthy = wrapper.status, wrapper.status.condition("Unhealthy")
    detail = f"{unhealthy.reason}: {unhealthy.message}" if unhealthy.true else ""
    workload = _workload(wrapper.metadata, pod_sets)
    return Submitted(
        wrapper.metadata, workload, status.phase, detail, status.condition("PodsReady").true
    )


def _read_pod(pod: PodObject) -> Submitted:
    workload = _workload(pod.metadata, [replace(pod.spec.pod_set(), item="Pod")])
    marks = (one for one in pod.status.conditions if one.type == "TerminationTarget" and one.true)
    evicted = next((eviction(one) for one in marks if "WorkloadEvicted" in one.reason), None)
    return Submitted(pod.metadata, workload, pod.status.phase, pod=PODS.read(pod), eviction=evicted)


_WRAPPER = Resource("workload.codeflare.dev/v1beta2", "AppWrapper")
KUEUE_WRAPPERS = Kind(
    _WRAPPER, _Wrapper, _read_wrapper, label=REQUEST_LABEL, optional=True, narrows=True
)
KUEUE_PODS = Kind(
    PODS.resource, PodObject, _read_pod, label=REQUEST_LABEL, optional=True, narrows=True
)
