"""GPU pods that are a run by themselves, because no request of our queue stands for them.

These are notebooks on a cluster with no queue, model servers under Kueue or MCAD, and the pods of
AppWrappers that others submit to Kueue. Each sort is watched by its label.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.gpus import model_on
from gpu_spawner.core.model.resources import CPU, MEMORY, is_extended
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import (
    Phase,
    Queueing,
    Request,
    Submitter,
    Workload,
    demand_of,
    own_workload,
)
from gpu_spawner.core.quota.owner import owner_of
from gpu_spawner.core.scheduling.endings import Cause
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.gated_pod import GatedPod
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.k8s.pod import (
    GATED_LABEL,
    HUB_USER,
    PODS,
    WRAPPER_LABEL,
    PodObject,
    user_named_in,
)
from gpu_spawner.formats.kind import Condition, Kind, Meta, seconds, texts
from gpu_spawner.formats.kserve.inference_service import MESH_LABEL, SERVICE_LABEL
from gpu_spawner.formats.kserve.llm_inference_service import PART_OF, PART_OF_LABEL
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL, REQUEST_LABEL, KueueWorkload, Submitted
from gpu_spawner.history.observations import Observation
from gpu_spawner.history.schema import End, Run, RunKind
from gpu_spawner.queue.backends.base import Submission
from gpu_spawner.queue.records import State

# WAS GPU pods that are a run by themselves, because no request of our queue stands for them.
# WAS These are notebooks on a cluster with no queue, model servers under Kueue or MCAD, and the pods of
# WAS AppWrappers that others submit to Kueue. Each sort is watched by its label.
_SORTS = {
    HUB_USER: RunKind.NOTEBOOK,
    SERVICE_LABEL: RunKind.MODEL,
    MESH_LABEL: RunKind.MODEL,
    f"{PART_OF_LABEL}={PART_OF}": RunKind.MODEL,
    "workload.codeflare.dev/appwrapper": RunKind.WRAPPER,
}


@dataclass(frozen=True, slots=True)
class LonePod:
    kind: RunKind
    meta: Meta
    workload: Workload
    node: str
    phase: str
    placed_at: float
    unready_at: float  # for a pod that has finished, when it did


def _read(kind: RunKind, pod: PodObject) -> LonePod | None:
    meta, pods = pod.metadata, pod.spec.pod_set(made=pod.status.made_claims)
    queued = not meta.labels.keys().isdisjoint((WRAPPER_LABEL, GATED_LABEL, REQUEST_LABEL))
    if queued or not (pods.device_claims or any(map(is_extended, pods.requests))):
        return None
    workload = Workload(
        meta.namespace,
        own_workload(meta.name),
        Request((pods,), pods.requests),
        # A model server is its team's, as it is behind our own gate.
        Submitter("" if kind is RunKind.MODEL else user_named_in(meta), texts(meta.labels)),
        queueing=Queueing(created=seconds(meta.creation_timestamp)),
        uid=meta.uid,
        exists=True,
    )
    conditions = {one.type: one for one in pod.status.conditions}
    placed, ready = (
        seconds(conditions.get(name, Condition()).last_transition_time)
        for name in ("PodScheduled", "Ready")
    )
    node, phase = pod.spec.node_name, pod.status.phase
    return LonePod(kind, meta, workload, node, phase, placed or workload.queueing.created, ready)


LONE_PODS = tuple(
    Kind(PODS.resource, PodObject, partial(_read, kind), label=label, optional=True, narrows=True)
    for label, kind in _SORTS.items()
)


# WAS What the cluster's records say of a piece of work, whichever back end has it.
_CAUSES: dict[str, str] = {
    **dict.fromkeys(Cause, End.FAILED),
    **{outcome.value: End.REFUSED for outcome in Outcome if outcome.refused},
    Cause.COMPLETED: End.FINISHED,
    Cause.ITEM_DELETED: End.STOPPED,
    Cause.TIME_LIMIT: End.TIME_LIMIT,
    Cause.RECLAIMED: End.RECLAIMED,
    Cause.RESERVED: End.RESERVED,
    Cause.MAINTENANCE: End.MAINTENANCE,
    Cause.EVICTED: End.EVICTED,
    Cause.REJECTED: End.REFUSED,
}
_POD_ENDINGS = {"Succeeded": End.FINISHED, "Failed": End.FAILED}


@dataclass(frozen=True, slots=True)
class Queued:
    submission: Submission
    status: Status | None  # None under Kueue

    @property
    def meta(self) -> Meta:
        return self.submission.meta


Work = Queued | GatedPod | LonePod


class View:
    """It holds no cache, so it may be used in another thread."""

    def __init__(
        self,
        snapshot: Snapshot,
        admissions: Iterable[KueueWorkload],
        kueue_pods: Iterable[Submitted],
    ) -> None:
        self._snapshot, self.settings = snapshot, snapshot.settings
        self._admissions = {one.owner_uid: one for one in admissions}
        self._pods: dict[str, list[Pod]] = {}
        owned = [(pod.owner, pod) for pod in snapshot.pods if pod.member]
        for owner, pod in (*owned, *((one.workload.key, one.pod) for one in kueue_pods if one.pod)):
            if pod.node and not pod.finished and self._may_have_gpus(pod):
                self._pods.setdefault(owner, []).append(pod)

    def pods_of(self, work: Work) -> Sequence[Pod]:
        """Those that hold its GPUs now."""
        if isinstance(work, LonePod):
            pod = Pod(work.meta.namespace, work.meta.name, work.workload.request.demand, work.node)
            return [pod] if work.node and work.phase not in _POD_ENDINGS else []
        workload = work.submission.workload if isinstance(work, Queued) else work.workload
        pods = self._pods.get(workload.key, ())
        return [pod for pod in pods if not pod.member or pod.member.uid in ("", workload.uid)]

    def sighting(self, work: Work, at: float) -> Observation | None:
        """None for work that has no GPUs."""
        if isinstance(work, Queued):
            kind = RunKind.NOTEBOOK if work.meta.annotation(HUB_USER) else RunKind.WRAPPER
            seen = self._asked(kind, work.submission.workload, work, at)
            return seen and self._submission(seen, work)
        if isinstance(work, GatedPod):
            seen = None if work.parent else self._asked(RunKind.MODEL, work.workload, work, at)
            return seen and self._gated(seen, work)
        seen = self._asked(work.kind, work.workload, work, at)
        return seen and _lone(seen, work)

    def capacity(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for node in self._snapshot.nodes:
            for resource, count in self.settings.gpus(node.in_service().allocatable).items():
                counts[model_on(node.labels, resource).id] += count
        return dict(counts)

    def _may_have_gpus(self, pod: Pod) -> bool:
        return bool(pod.device_claims or self.settings.gpus(pod.requests))

    def _asked(
        self, kind: RunKind, workload: Workload, work: Work, at: float
    ) -> Observation | None:
        workload = self._snapshot.claims.counted(workload)
        demand = workload.request.demand.at_least(demand_of(workload.request.pod_sets))
        if not (gpus := self.settings.gpus(demand)):
            return None
        resource = max(gpus, key=gpus.__getitem__)
        models = (model for pods in workload.request.pod_sets for model in pods.need.models)
        run = Run(
            id=workload.uid,
            kind=kind,
            name=f"{workload.namespace}/{workload.object_name}",
            user=workload.submitter.user,
            team=self._team(workload),
            gpus=sum(gpus.values()),
            submitted=min(workload.queueing.created, at),
            last_seen=at,
            model=self._model(self.pods_of(work), resource),
            models="|".join(dict.fromkeys(models)),
            cpu=demand[CPU],
            memory=demand[MEMORY],
        )
        return Observation(run, resource=resource)

    def _team(self, workload: Workload) -> str:
        owner = owner_of(workload, self._snapshot.forest, self.settings)
        return workload.submitter.labels.get(QUEUE_LABEL) or owner.team

    def _model(self, pods: Sequence[Pod], resource: str) -> str:
        """Work that spans several models is put down to the one that most of its pods have."""
        nodes = filter(None, (self._snapshot.nodes_by_name.get(pod.node) for pod in pods))
        models = sorted(model_on(node.labels, resource).id for node in nodes)
        return max(models, key=models.count, default="")

    def _submission(self, seen: Observation, work: Queued) -> Observation:
        workload, progress, status = work.submission.workload, work.submission.progress, work.status
        state, cause = progress.state, _CAUSES.get(progress.reason, "")
        ran, admitted, stamp = (
            state in (State.RUNNING, State.COMPLETED),
            workload.admission.admitted_at,
            0.0,
        )
        if status:
            ran |= status.placed or bool(status.startedat or _when(status, "Running"))
            # MCAD has only its conditions.
            admitted = admitted or _when(status, "Dispatched")
            cause, stamp = cause or _CAUSES.get(status.reason, ""), _when(status, status.state)
        elif admission := self._admissions.get(workload.uid):
            ran |= state is State.FAILED and bool(admitted)
            if admission.evicted and admission.eviction:
                cause = cause or _CAUSES[admission.eviction]
            elif admission.outcome and admission.outcome.refused:
                cause = cause or End.REFUSED
            stamp = admission.ended_at
        in_line = state is State.WAITING or workload.phase.in_line
        run = replace(
            seen.run,
            started=(admitted or workload.queueing.created) if ran and not in_line else None,
            model=seen.run.model or (status.gpumodel.partition(",")[0] if status else ""),
        )
        if state is State.CANCELLED:
            run = replace(run, ending=cause or End.STOPPED)
        elif state.final:
            ending = End.FINISHED if state is State.COMPLETED else cause or End.FAILED
            run = replace(run, ending=ending, ended=min(stamp, seen.at) or None)
        return replace(seen, run=run, in_line=in_line and not state.final, cause=cause)

    def _gated(self, seen: Observation, pod: GatedPod) -> Observation:
        workload, cause = pod.workload, _CAUSES.get(pod.status.reason, "")
        started = (
            (workload.admission.admitted_at or workload.queueing.created)
            if self.pods_of(pod)
            else None
        )
        ending = (cause or End.STOPPED) if workload.phase is Phase.ENDED else ""
        return replace(seen, run=replace(seen.run, started=started, ending=ending), cause=cause)


def _lone(seen: Observation, pod: LonePod) -> Observation:
    ending = _POD_ENDINGS.get(pod.phase, "")
    run = replace(
        seen.run,
        started=pod.placed_at if pod.node else None,
        ended=min(pod.unready_at, seen.at) or None if ending else None,
        ending=End.STOPPED if pod.meta.deletion_timestamp else ending,
    )
    return replace(seen, run=run)


def _when(status: Status, condition: str) -> float:
    """When it last came to be in this condition, or 0. MCAD keeps one for each time."""
    times = (one.last_transition_micro_time for one in status.conditions if one.type == condition)
    return max(map(_stamp, times), default=0)


def _stamp(text: str) -> float:
    try:
        return seconds(datetime.fromisoformat(text))
    except (ValueError, OverflowError):
        return 0
