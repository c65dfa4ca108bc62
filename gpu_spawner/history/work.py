"""What the cluster says of a piece of work, as an observation that is alike for every back end."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.dra import by_card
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
from gpu_spawner.core.scheduling.endings import Cause
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.gated_pod import GatedPod
from gpu_spawner.formats.jobs import JOB_LABEL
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
from gpu_spawner.formats.kueue.workload import REQUEST_LABEL, KueueWorkload, Submitted
from gpu_spawner.history.demands import Demands, least_memory
from gpu_spawner.history.observations import Observation, Stop
from gpu_spawner.history.schema import End, Run, RunKind, model_text
from gpu_spawner.history.stops import Stops, limit_warning_due, team_of, when
from gpu_spawner.queue.backends.base import Submission
from gpu_spawner.queue.records import State

_CAUSES: dict[str, str] = {
    **dict.fromkeys(Cause, End.FAILED),
    **{outcome.value: End.REFUSED for outcome in Outcome if outcome.refused},
    Cause.USER_DELETED: End.GAVE_UP,
    Cause.COMPLETED: End.FINISHED,
    Cause.ITEM_DELETED: End.STOPPED,
    Cause.TIME_LIMIT: End.TIME_LIMIT,
    Cause.OVER_BUDGET: End.OVER_BUDGET,
    Cause.RECLAIMED: End.RECLAIMED,
    Cause.RESERVED: End.RESERVED,
    Cause.MAINTENANCE: End.MAINTENANCE,
    Cause.EVICTED: End.EVICTED,
    Cause.PREEMPTED: End.EVICTED,
    Cause.REJECTED: End.REFUSED,
}
_POD_ENDINGS = {"Succeeded": End.FINISHED, "Failed": End.FAILED}
_KIND_BY_LABEL = {
    HUB_USER: RunKind.NOTEBOOK,
    SERVICE_LABEL: RunKind.MODEL,
    MESH_LABEL: RunKind.MODEL,
    f"{PART_OF_LABEL}={PART_OF}": RunKind.MODEL,
    "workload.codeflare.dev/appwrapper": RunKind.WRAPPER,
}


@dataclass(frozen=True, slots=True)
class LonePod:
    """A GPU pod that is a run by itself, because no request of our queue stands for it.

    These are notebooks on a cluster with no queue, model servers under Kueue or MCAD, and the pods
    of AppWrappers that others submit to Kueue. Each sort is watched by its label.
    """

    kind: RunKind
    meta: Meta
    workload: Workload
    node: str
    phase: str
    placed_at: float
    unready_at: float  # for a pod that has finished, when it did


def _read_lone_pod(kind: RunKind, pod: PodObject) -> LonePod | None:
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
    Kind(
        PODS.resource,
        PodObject,
        partial(_read_lone_pod, kind),
        label=label,
        optional=True,
        narrows=True,
    )
    for label, kind in _KIND_BY_LABEL.items()
)


Work = Submission | GatedPod | LonePod


class View:
    """The cluster at one moment. It holds no cache, so it may be used in another thread."""

    def __init__(
        self,
        snapshot: Snapshot,
        kueue_workloads: Iterable[KueueWorkload],
        kueue_pods: Iterable[Submitted],
        present: Iterable[Work] = (),
    ) -> None:
        self._snapshot, self.settings = snapshot, snapshot.settings
        self._kueue_workloads = {one.owner_uid: one for one in kueue_workloads}
        self._demands = Demands(snapshot)
        submitted = (work.workload for work in present if isinstance(work, Submission))
        self._stops = Stops(snapshot, submitted, self._kueue_workloads.values())
        self._pods: dict[str, list[Pod]] = {}
        gpus = self.settings.gpus
        owned = [(pod.owner, pod) for pod in snapshot.pods if pod.member]
        for owner, pod in (*owned, *((one.workload.key, one.pod) for one in kueue_pods if one.pod)):
            if pod.node and not pod.finished and (pod.device_claims or gpus(pod.requests)):
                self._pods.setdefault(owner, []).append(pod)

    def pods_of(self, work: Work) -> Sequence[Pod]:
        """Return the pods that hold this work's GPUs now."""
        if isinstance(work, LonePod):
            pod = Pod(work.meta.namespace, work.meta.name, work.workload.request.demand, work.node)
            return [pod] if work.node and work.phase not in _POD_ENDINGS else []
        pods = self._pods.get(work.workload.key, ())
        return [pod for pod in pods if not pod.member or pod.member.uid in ("", work.workload.uid)]

    def observe(self, work: Work, at: float) -> Observation | None:
        """Return the state of this work, or None if it has no GPUs or is part of other work."""
        if isinstance(work, Submission):
            kind = RunKind.NOTEBOOK if work.meta.annotation(HUB_USER) else RunKind.WRAPPER
            seen = self._request(RunKind.JOB if work.meta.label(JOB_LABEL) else kind, work, at)
            return seen and self._submission(seen, work)
        if isinstance(work, GatedPod):
            seen = None if work.parent else self._request(RunKind.MODEL, work, at)
            return seen and self._gated(seen, work)
        seen = self._request(work.kind, work, at)
        return seen and _lone(seen, work)

    def capacity(self) -> dict[str, int]:
        """Return how many GPUs of each model there are."""
        counts: Counter[str] = Counter()
        for node in self._snapshot.nodes:
            amounts = node.in_service().allocatable
            for resource in self.settings.gpus(amounts):
                for labels, count in by_card(node.labels, resource, amounts):
                    counts[model_on(labels, resource).id] += count
        return dict(counts)

    def _request(self, kind: RunKind, work: Work, at: float) -> Observation | None:
        """Return what the work asks for and whose it is, with nothing of its progress yet."""
        workload = self._snapshot.claims.counted(work.workload)
        demand = workload.request.demand.at_least(demand_of(workload.request.pod_sets))
        if not (gpus := self.settings.gpus(demand)):
            return None
        resource, request = max(gpus, key=gpus.__getitem__), workload.request
        pod_sets = self._demands.gpu_pods(workload)
        gpu_memory = least_memory(pod_sets, work.meta)
        in_kueue = self._kueue_workloads.get(workload.uid)
        run = Run(
            id=workload.uid,
            kind=kind,
            name=f"{workload.namespace}/{workload.object_name}",
            user=workload.submitter.user,
            team=team_of(workload, self._snapshot),
            gpus=sum(gpus.values()),
            submitted=min(workload.queueing.created, at),
            last_seen=at,
            model=self._model(self.pods_of(work), resource),
            models="|".join(self._demands.models(pod_sets, gpu_memory)),
            cpu=demand[CPU],
            memory=demand[MEMORY],
            resource=resource,
            gpu_memory=gpu_memory,
            whole_cards=any(pods.need.whole for pods in request.pod_sets),
            pods=sum(pods.count for pods in pod_sets) or 1,
            priority=-in_kueue.rank[0] if in_kueue else request.priority,
            asked_time_limit=request.time_limit,
            time_limit=request.time_limit,
            spare=request.spare,
        )
        wrapper = work.wrapper if isinstance(work, Submission) else None
        given = wrapper.status.gpumodel.split(",") if wrapper and wrapper.status.gpumodel else []
        likely = "" if run.model else model_text(self._demands.likely_gpus(pod_sets, given))
        return Observation(run, resource=likely or resource)

    def _model(self, pods: Sequence[Pod], usual: str) -> str:
        """Return the GPUs that these pods have. A claim that is not counted yet is of `usual`."""
        counts: Counter[str] = Counter()
        for pod in pods:
            if node := self._snapshot.nodes_by_name.get(pod.node):
                for resource in self.settings.gpus(pod.requests) or (usual,):
                    for labels, count in by_card(node.labels, resource, pod.requests):
                        if count or labels is node.labels:
                            counts[model_on(labels, resource).id] += count or 1
        return model_text(counts)

    def _submission(self, seen: Observation, work: Submission) -> Observation:
        workload, status = work.workload, work.wrapper.status if work.wrapper else None
        state, cause = work.progress.state, _CAUSES.get(work.progress.reason, "")
        ran = state in (State.RUNNING, State.COMPLETED)
        admitted, ended, stop, requeue = workload.admission.admitted_at, 0.0, Stop(cause), None
        if status:
            ran |= status.placed or bool(status.startedat or when(status, "Running"))
            # MCAD has only its conditions.
            admitted = admitted or when(status, "Dispatched")
            cause, ended = cause or _CAUSES.get(status.reason, ""), when(status, status.state)
            stop, requeue = self._stops.of_wrapper(cause, status), self._stops.last_requeue(status)
        elif in_kueue := self._kueue_workloads.get(workload.uid):
            ran |= state is State.FAILED and bool(admitted)
            if in_kueue.evicted and in_kueue.eviction:
                cause = cause or _CAUSES[in_kueue.eviction]
            elif in_kueue.outcome and in_kueue.outcome.refused:
                cause = cause or End.REFUSED
            ended, stop = in_kueue.ended_at, self._stops.under_kueue(cause, in_kueue)
        in_line = state is State.WAITING or workload.phase.in_line
        started = (admitted or workload.queueing.created) if ran and not in_line else None
        run = replace(seen.run, started=started)
        if status and status.terms and (cut := status.terms.budget or status.terms.until):
            run = replace(run, asked_time_limit=cut.asked or None)
        if state is State.CANCELLED:
            run = replace(run, ending=cause or End.STOPPED)
        elif state.final:
            ending = End.FINISHED if state is State.COMPLETED else cause or End.FAILED
            run = replace(run, ending=ending, ended=min(ended, seen.at) or None)
        if run.kind is RunKind.NOTEBOOK:
            seen = replace(seen, warning_due=limit_warning_due(workload, run.team, self.settings))
        in_line &= not state.final
        return replace(seen, run=run, in_line=in_line, cause=cause, stop=stop, requeue=requeue)

    def _gated(self, seen: Observation, pod: GatedPod) -> Observation:
        workload, cause = pod.workload, _CAUSES.get(pod.status.reason, "")
        admitted = workload.admission.admitted_at or workload.queueing.created
        return replace(seen, cause=cause, stop=self._stops.of_wrapper(cause, pod.status)).with_run(
            started=admitted if self.pods_of(pod) else None,
            ending=(cause or End.STOPPED) if workload.phase is Phase.ENDED else "",
        )


def _lone(seen: Observation, pod: LonePod) -> Observation:
    ending = _POD_ENDINGS.get(pod.phase, "")
    return seen.with_run(
        started=pod.placed_at if pod.node else None,
        ended=min(pod.unready_at, seen.at) or None if ending else None,
        ending=End.STOPPED if pod.meta.deletion_timestamp else ending,
    )
