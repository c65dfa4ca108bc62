"""GPU pods that wait behind our scheduling gate. Each is a workload of its own."""

from copy import deepcopy
from dataclasses import dataclass, replace

import msgspec

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.resources import Resources, model_of
from gpu_spawner.core.model.workload import Submitter, own_workload
from gpu_spawner.formats.appwrapper.pod_templates import place_gpu_pod
from gpu_spawner.formats.appwrapper.status import PENDING, RUNNING, Status
from gpu_spawner.formats.appwrapper.wrapper import CONFIRMATION, Wrapper, as_recorded
from gpu_spawner.formats.k8s.pod import (
    GATE,
    GATED_LABEL,
    PODS,
    TEAMS_ANNOTATION,
    PodObject,
    membership,
)
from gpu_spawner.formats.kind import Json, Kind, decode_json, seconds

# A pod's own status has no room for ours, so it is kept here, as a wrapper's would be.
STATUS_ANNOTATION = "gpu-spawner/status"
_CLOCK_SKEW = 60


@dataclass(frozen=True, slots=True)
class GatedPod(Wrapper):
    gates: tuple[str, ...] = ()
    # Set for a pod of a wrapper's Job or Deployment, whose quota that wrapper already holds.
    parent: Membership | None = None

    def lifts_gate(self, status: Status) -> bool:
        return status.canrun and GATE in self.gates

    def patch(self, status: Status, spec: Json) -> Json:
        """Record the status and, if it admits the pod, place it and lift the gate in that write.

        `spec` is the pod's, as the API server has it. It is read only to place the pod.
        """
        annotations = {
            STATUS_ANNOTATION: msgspec.json.encode(status).decode(),
            TEAMS_ANNOTATION: status.teams,
        }
        patch: Json = {
            "metadata": {"resourceVersion": self.meta.resource_version, "annotations": annotations}
        }
        if self.lifts_gate(status):
            patch["spec"] = {"schedulingGates": [{"name": g} for g in self.gates if g != GATE]}
            if spec:
                place_gpu_pod(spec := deepcopy(spec), status)
                patch["spec"]["affinity"] = spec.get("affinity")
        return patch


def _while_waiting(status: Status) -> Status:
    """Return only the fields that the dispatcher writes for a pod that waits."""
    if status.canrun or status.state != PENDING:
        return Status()
    return Status(
        state=PENDING,
        reason=status.reason,
        message=status.message,
        team=status.team,
        totalgpu=status.totalgpu,
        controllerfirsttimestamp=status.controllerfirsttimestamp,
        max_size_node=status.max_size_node,
        reclaiming=status.reclaiming,
    )


def _read(pod: PodObject) -> GatedPod | None:
    meta = pod.metadata
    gates = tuple(gate.name for gate in pod.spec.scheduling_gates)
    member = membership(meta)
    parent = member if member and member.workload != own_workload(meta.name) else None
    if pod.status.phase in ("Succeeded", "Failed") or (parent and GATE not in gates):
        return None
    try:
        status = decode_json(meta.annotation(STATUS_ANNOTATION) or "{}", Status)
    except msgspec.DecodeError:
        status = Status()
    # We never write these for a pod, and each would move it up the line or change its charge.
    status = status.but(
        systempriority=0, offered_at=None, away=False, terms=None, objects=(), controls=None
    ).in_range(max(0, seconds(meta.creation_timestamp) - _CLOCK_SKEW))
    # A tenant can forge the annotation, so the gate decides: a pod that has it is waiting, and a
    # pod without it is charged.
    status = _while_waiting(status) if GATE in gates else status.but(state=RUNNING, canrun=True)
    pod_set = pod.spec.pod_set(made=pod.status.made_claims)
    # Nobody is asked to confirm a pod's start, whatever its annotations say.
    meta.annotations.pop(CONFIRMATION, None)
    recorded = as_recorded(meta, status)
    by_model = Resources({name: n for name, n in recorded.request.demand.items() if model_of(name)})
    charged = recorded.request.demand if pod_set.device_claims else by_model
    workload = replace(
        recorded.with_request(pod_sets=(pod_set,), demand=pod_set.requests.at_least(charged)),
        name=own_workload(meta.name),
        # The admin sets a namespace's team. A pod's own labels are the tenant's to choose.
        submitter=Submitter(requeues=recorded.submitter.requeues),
        exists=True,
    )
    if workload.phase.admitted and not workload.admission.admitted_at:
        workload = workload.with_admission(admitted_at=workload.queueing.created)
    return GatedPod(workload, meta, status, gates=gates, parent=parent)


GATED_PODS = Kind(PODS.resource, PodObject, _read, label=GATED_LABEL)
