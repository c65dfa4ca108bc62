"""Pods, and the labels and annotations that say whose work each is."""

from sys import intern
from urllib.parse import unquote

import msgspec

from gpu_spawner.core.model.cluster import Membership, Mounts, Pod, Rejection, Teams
from gpu_spawner.core.model.workload import own_workload
from gpu_spawner.formats.k8s.pod_spec import VOLUME_LABELS, PodSpec
from gpu_spawner.formats.kind import Condition, Fields, Kind, Meta, Object, Resource, seconds

WRAPPER_LABEL = "appwrapper.mcad.ibm.com"
JOB_LABEL = "gpu-spawner/job"  # on a job's wrapper and pod, with its id
GATE = "gpu-spawner/quota"
GATED_LABEL = "gpu-spawner/gated"  # it stays when the gate is lifted
# These let the ledger charge a pod that outlives its wrapper.
UID_ANNOTATION = "gpu-spawner/wrapper-uid"
ITEM_ANNOTATION = "gpu-spawner/item"
TEAMS_ANNOTATION = "gpu-spawner/teams"
SPARE_ANNOTATION = "gpu-spawner/spare"
USER = "gpu-spawner/user"
HUB_USER = "hub.jupyter.org/username"  # KubeSpawner's, which a hub has always written
_LONGEST_MESSAGE = 1000
_ESCAPES = str.maketrans({"%": "%25", ",": "%2C"})


class _MadeClaim(Fields):
    name: str = ""
    resource_claim_name: str = ""


class _Status(Fields):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    conditions: list[Condition] = []
    resource_claim_statuses: list[_MadeClaim] = []

    @property
    def made_claims(self) -> dict[str, str]:
        return {one.name: one.resource_claim_name for one in self.resource_claim_statuses}


class PodObject(Object):
    spec: PodSpec = msgspec.field(default_factory=PodSpec)
    status: _Status = msgspec.field(default_factory=_Status)


def _read(pod: PodObject) -> Pod:
    meta, spec = pod.metadata, pod.spec
    seeking = not spec.node_name and not spec.scheduling_gates and pod.status.phase == "Pending"
    conditions = pod.status.conditions if seeking else []
    refusal = next((c for c in conditions if c.reason == "Unschedulable"), None)
    return Pod(
        namespace=intern(meta.namespace or "default"),
        name=meta.name,
        requests=spec.requests("spec"),
        node=intern(spec.node_name),
        phase=intern(pod.status.phase),
        priority=spec.priority or 0,
        # A pod behind our gate holds no quota yet, so it does not count as a member.
        member=None
        if any(gate.name == GATE for gate in spec.scheduling_gates)
        else membership(meta),
        resident=any(owner.kind in ("DaemonSet", "Node") for owner in meta.owner_references),
        terminating=meta.deletion_timestamp is not None,
        gone_by=seconds(meta.deletion_timestamp),
        placement=spec.placement() if seeking else None,
        uid=meta.uid if seeking else "",
        unschedulable=(refusal.message or refusal.reason) if refusal else "",
        unschedulable_since=seconds(refusal.last_transition_time) if refusal else 0,
        rejection=_rejection(pod) if pod.status.phase == "Failed" else None,
        device_claims=spec.device_claims(pod.status.made_claims) if spec.resource_claims else (),
        mounts=_mounts(meta, spec) if spec.volumes and (spec.node_name or seeking) else None,
    )


def _mounts(meta: Meta, spec: PodSpec) -> Mounts | None:
    if not (claims := spec.claims()):
        return None
    tolerations = tuple(one.read() for one in spec.tolerations)
    labelled = any(key.startswith(VOLUME_LABELS) for key in meta.labels)
    return Mounts(claims, user_named_in(meta), meta.label(JOB_LABEL), tolerations, labelled)


def _rejection(pod: PodObject) -> Rejection | None:
    reason, message = pod.status.reason, pod.status.message
    # Older kubelets do not begin the message with these words.
    rejected = message.startswith("Pod was rejected") or reason == "UnexpectedAdmissionError"
    return Rejection(pod.spec.node_name, reason, message[:_LONGEST_MESSAGE]) if rejected else None


def membership(meta: Meta) -> Membership | None:
    if WRAPPER_LABEL not in meta.labels and GATED_LABEL not in meta.labels:
        return None
    teams = read_teams(meta.annotation(TEAMS_ANNOTATION))
    if WRAPPER_LABEL not in meta.labels:
        return Membership(own_workload(meta.name), meta.uid, teams=teams)
    return Membership(
        workload=meta.label(WRAPPER_LABEL),
        uid=meta.annotation(UID_ANNOTATION),
        item=meta.annotation(ITEM_ANNOTATION),
        spare=meta.annotation(SPARE_ANNOTATION) == "true",
        teams=teams,
    )


def user_named_in(meta: Meta) -> str:
    return meta.annotation(USER).strip() or meta.annotation(HUB_USER)


def read_teams(pairs: str) -> Teams:
    split = (pair.partition("=") for pair in pairs.split(",") if pair)
    return tuple((tree, unquote(leaf)) for tree, _, leaf in split)


def write_teams(teams: Teams) -> str:
    """Return `tree=leaf` pairs, escaped, since a team's name may have a comma in it."""
    return ",".join(f"{tree}={leaf.translate(_ESCAPES)}" for tree, leaf in teams)


PODS = Kind(Resource("v1", "Pod"), PodObject, _read)
