"""AppWrappers, version v1beta1: their annotations, their phase, and the objects that they made."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.core.model.resources import (
    MEMORY,
    Resources,
    format_amount,
    is_extended,
    parse_amount,
)
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import (
    Admission,
    Item,
    Phase,
    Queueing,
    Request,
    Submitter,
    Workload,
)
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.formats.appwrapper import pod_counts, pod_templates
from gpu_spawner.formats.appwrapper.pod_templates import Part
from gpu_spawner.formats.appwrapper.spec import as_specified, read_spec
from gpu_spawner.formats.appwrapper.status import COMPLETED, FAILED, PENDING, Status
from gpu_spawner.formats.k8s.pod import (
    SPARE_ANNOTATION,
    TEAMS_ANNOTATION,
    UID_ANNOTATION,
    WRAPPER_LABEL,
    read_teams,
    user_named_in,
)
from gpu_spawner.formats.kind import (
    MAX_INT,
    Condition,
    Fields,
    FormatError,
    Json,
    Kind,
    Meta,
    Object,
    Resource,
    clamped,
    convert,
    seconds,
    texts,
    without_blanks,
)

REQUEUE = "gpu-spawner/requeue"
# "true" on work whose time limit is only a default. A budget gives it less if it must.
FLEXIBLE = "gpu-spawner/flexible-limit"
# Present on work that starts only once its submitter confirms. The value is the last offer
# (`Wrapper.offer_id`) that the submitter has answered.
CONFIRMATION = "gpu-spawner/attended"
AWAY = "away"  # as its value: the submitter is known not to be there
# Each new value asks for more time, and is answered in status.extension.
EXTEND = "gpu-spawner/extend"
_LONGEST_REQUEST = 64
# Present while a person, and not a program, is to confirm the start. The value is
# how many seconds they need. Such work is never admitted: its submitter removes this first.
HOLD = "gpu-spawner/hold"
# Anybody who can write a wrapper can ask for a hold, and the GPUs are idle while it lasts.
LONGEST_HOLD = 15 * 60
MOST_OFFERS = 10
# These two say which GPUs would do.
GPU_MEMORY = "gpu-spawner/gpu-memory"
GPU_MODEL = "gpu-spawner/gpu-model"

_MIB = 2**20
_MOST_MODELS = 32
_LONGEST_TEAM = 512
# A Volcano Job and a DaskJob say that they have ended in one word, and not by a condition.
_PHASES = {"Completed": "complete", "Successful": "complete", "Failed": "failed"}


class _Wrapper(Object):
    spec: Json = {}
    status: Status = msgspec.field(default_factory=Status)


@dataclass(frozen=True, slots=True)
class Wrapper:
    workload: Workload
    meta: Meta
    status: Status
    manifests: bytes = b"[]"  # JSON, which is far smaller than dicts and is seldom needed
    max_requeues: int = 0

    @property
    def fault(self) -> str:
        return self.workload.request.fault

    @property
    def offer_id(self) -> str:
        return _offer_id(self.status)

    @property
    def answered(self) -> bool:
        return _answered(self.meta, self.status)

    @property
    def open_request(self) -> str:
        """Its request for more time, if that is still to be answered."""
        request, answer = self.meta.annotation(EXTEND)[:_LONGEST_REQUEST], self.status.extension
        return "" if answer and answer.request == request else request

    def with_status(self, status: Status) -> Json:
        """Return a manifest for the status subresource, which ignores all but the status."""
        meta = self.meta.for_update
        return WRAPPERS.resource.manifest(meta, spec={"resources": {}}, status=status.to_json())

    def objects(self) -> list[Json]:
        return msgspec.json.decode(self.manifests, type=list[Json])


def _offer_id(status: Status) -> str:
    return status.offered_at.isoformat() if status.offered_at else ""


def _answered(meta: Meta, status: Status) -> bool:
    return bool(status.offered_at) and meta.annotation(CONFIRMATION) == _offer_id(status)


def _offer_hold(meta: Meta, status: Status) -> int:
    """Return the seconds for which the next offer is to be held for a person, or 0."""
    asked = meta.annotation(HOLD).strip()
    there = CONFIRMATION in meta.annotations and meta.annotation(CONFIRMATION) != AWAY
    valid = there and asked.isdecimal() and status.missed < MOST_OFFERS
    return int(min(float(asked), LONGEST_HOLD)) if valid else 0


def phase_of(meta: Meta, status: Status) -> Phase:
    """Return the phase, which a status stores as several fields. Only this combines them."""
    if status.state in (COMPLETED, FAILED, "Deleted") or meta.deletion_timestamp:
        return Phase.ENDED
    if status.canrun or status.state not in ("", PENDING):
        if status.placed or status.startedat:
            return Phase.RUNNING
        return Phase.UNSCHEDULED if status.released else Phase.STARTING
    if status.controls and status.controls.held_since:
        return Phase.HELD
    answered, hold = _answered(meta, status), _offer_hold(meta, status)
    if meta.annotation(CONFIRMATION) == AWAY or (status.away and not answered):
        return Phase.MISSED_OFFER if hold else Phase.AWAY
    if status.reclaiming:
        return Phase.PREEMPTING
    wanted = answered or hold or CONFIRMATION not in meta.annotations
    if status.reason == Outcome.NEEDS_SCALE_UP and wanted:
        return Phase.PROVISIONING
    # A submitter is also asked before a node is bought or work is evicted, but then has no room.
    has_room = status.offered_at and (status.nodes or status.held_until) and not status.away
    return Phase.OFFERED if has_room else Phase.WAITING


def _read(wrapper: _Wrapper) -> Wrapper:
    meta, status = wrapper.metadata, wrapper.status.in_range()
    meta.namespace = meta.namespace or "default"
    # This annotation repeats the whole spec, which would double the memory of the cache.
    meta.annotations.pop("kubectl.kubernetes.io/last-applied-configuration", None)
    workload, manifests, max_requeues = as_recorded(meta, status), [], 0
    try:
        spec = read_spec(wrapper.spec)
        workload = as_specified(workload, spec, status)
        # An edit after admission changes nothing, so a mistake in one is no fault.
        if workload.phase.in_line and (need := _read_need(meta)):
            workload = _with_need(workload, need)
        manifests = [item.generictemplate for item in spec.resources.items]
        max_requeues = clamped(spec.scheduling_spec.requeuing.max_num_requeuings)
    except FormatError as error:
        workload = workload.with_request(fault=str(error))
    # From its admission on, only its terms say so.
    if workload.phase.in_line and meta.annotation(SPARE_ANNOTATION).strip().lower() == "true":
        workload = workload.with_request(spare=True)
    if meta.annotation(FLEXIBLE).strip().lower() == "true":
        workload = workload.with_request(flexible=True)
    if status.controls:
        workload = status.controls.applied_to(workload)
    if status.terms:
        unedited = workload.request.items if 0 < meta.generation == status.generation else ()
        workload, max_requeues = status.terms.applied_to(workload), status.terms.max_requeues
        items = tuple(_recounted(item, unedited) for item in workload.request.items)
        workload = workload.with_request(items=items)
    return Wrapper(workload, meta, status, msgspec.json.encode(manifests), max_requeues)


def _recounted(admitted: Item, unedited: Sequence[Item]) -> Item:
    """Return the item with room for all that we count in the spec that was admitted.

    The release that admitted it may have counted less, and then the object has not grown.
    """
    now = next((item for item in unedited if item.key == admitted.key), admitted)
    if admitted.largest is None or now.largest is None:
        return replace(admitted, largest=None)
    return replace(admitted, largest=admitted.largest.at_least(now.largest))


def _labels(meta: Meta) -> dict[str, str]:
    """Return its labels. A team whose name no label can hold is in an annotation of that key."""
    team = meta.annotation(TEAM_LABEL).strip()[:_LONGEST_TEAM]
    return texts(meta.labels) | ({TEAM_LABEL: team} if team else {})


def as_recorded(meta: Meta, status: Status) -> Workload:
    """Return the workload as far as its metadata and status describe it, without its spec."""
    phase, version = phase_of(meta, status), str(meta.resource_version)
    first_seen = seconds(status.controllerfirsttimestamp)
    return Workload(
        meta.namespace,
        meta.name,
        Request(
            demand=Resources(status.charged if phase.admitted else {}),
            priority=int(status.systempriority) if status.admittedat else 0,
        ),
        Submitter(
            user=user_named_in(meta) if status.user is None else status.user,
            labels=_labels(meta),
            needs_confirmation=CONFIRMATION in meta.annotations,
            offer_hold=_offer_hold(meta, status)
            if phase.in_line and phase is not Phase.HELD
            else 0,
            requeues=meta.annotation(REQUEUE).strip().lower() != "false",
        ),
        phase,
        Queueing(
            created=seconds(meta.creation_timestamp),
            first_seen=first_seen,
            arrival=int(version) if version.isdecimal() and not first_seen else 0,
            # The objects of its last run must go before the next can be created.
            not_before=math.inf if status.objects else seconds(status.notbefore),
            requeued_at=seconds(status.requeuedat),
            was_evicted=status.evicted,
            forfeited=status.forfeited,
            max_size_node=status.max_size_node,
        ),
        Admission(
            teams=read_teams(status.teams),
            offered_at=seconds(status.offered_at),
            offer_held=bool(status.held_until),
            nodes=status.nodes,
            admitted_at=seconds(status.startedat or status.admittedat),
            without_room=status.released,
            evict_at=seconds(status.evictat) or None,
            evict_for=status.reason if status.evictat else "",
        ),
        meta.uid,
    )


def _read_need(meta: Meta) -> GpuNeed:
    names = (name.strip() for name in meta.annotation(GPU_MODEL).replace("|", ",").split(","))
    models = tuple(dict.fromkeys(filter(None, names)))
    if len(models) > _MOST_MODELS:
        raise FormatError(
            f"annotation {GPU_MODEL} is too long. Name at most {_MOST_MODELS} models."
        )
    return GpuNeed(models, _gpu_memory(meta.annotation(GPU_MEMORY).strip()))


def _with_need(workload: Workload, need: GpuNeed) -> Workload:
    for pods in workload.request.pod_sets:
        if not pods.takes_affinity and any(map(is_extended, pods.requests)):
            raise FormatError(
                f"annotation {GPU_MODEL if need.models else GPU_MEMORY} cannot apply to "
                f"{pods.item}, which has no pod template. Remove it, and select nodes there."
            )
    return workload.with_request(
        pod_sets=tuple(replace(pods, need=need) for pods in workload.request.pod_sets)
    )


def _gpu_memory(written: str) -> int:
    try:
        amount = parse_amount(MEMORY, written or 0)
    except ValueError:
        amount = -1
    # A bare 40 is forty bytes, which would let any GPU do.
    if amount and not _MIB <= amount <= MAX_INT * _MIB:
        raise FormatError(
            f'annotation {GPU_MEMORY}: "{written[:40]}" is not an amount of GPU memory. '
            f"Write one such as 40Gi."
        )
    return math.ceil(amount / _MIB)


def annotations_for(need: GpuNeed) -> dict[str, str]:
    memory = format_amount(MEMORY, need.memory * _MIB) if need.memory else ""
    found = {GPU_MODEL: ",".join(need.models), GPU_MEMORY: memory}
    return {key: value for key, value in found.items() if value}


def _salvage(document: Json, _: str) -> Wrapper:
    """Keep a wrapper whose status another controller left in a form that we do not know."""
    state = str(without_blanks(document).get("status", {}).get("state", ""))
    return WRAPPERS.from_json({**document, "status": {"state": state}})


WRAPPERS: Kind[Wrapper] = Kind(
    Resource("mcad.ibm.com/v1beta1", "AppWrapper"), _Wrapper, _read, _salvage
)
# MCAD's later releases kept the format and changed the group.
LATER_WRAPPERS = WRAPPERS.also_in("workload.codeflare.dev/v1beta1")


class _ItemStatus(Fields):
    conditions: list[Condition] = []
    state: Any = None
    job_status: Any = None


class _Item(Object):
    spec: Any = None
    status: _ItemStatus = msgspec.field(default_factory=_ItemStatus)


@dataclass(frozen=True, slots=True)
class CreatedObject:
    """Any object that a wrapper created, reduced to its owner, its conditions and its size."""

    owner: str  # its wrapper's key
    wrapper_uid: str
    conditions: frozenset[str]  # the types of those that are true, in lower case
    # The most that its pods can now take. None if an edit has left it without a limit, or has
    # taken our marks off its pods.
    largest: Resources | None


def _read_created(resource: Resource, item: _Item) -> CreatedObject:
    meta, state = item.metadata, item.status.state
    true = {found.type.lower() for found in item.status.conditions if found.true}
    if resource.group == "batch.volcano.sh" and isinstance(state, dict):
        true.add(_PHASES.get(str(state.get("phase")), ""))
    elif (resource.group, resource.kind) == pod_counts.DASK_JOB:
        true.add(_PHASES.get(str(item.status.job_status), ""))
    manifest = {"apiVersion": resource.api_version, "kind": resource.kind, "spec": item.spec}
    largest = None
    with suppress(FormatError):
        largest = _largest(Part(without_blanks(manifest)), meta)
    owner = f"{meta.namespace}/{meta.label(WRAPPER_LABEL)}"
    return CreatedObject(owner, meta.annotation(UID_ANNOTATION), frozenset(true - {""}), largest)


def _largest(manifest: Part, meta: Meta) -> Resources | None:
    counted = pod_counts.count_of(manifest)
    if not counted.exact or pod_templates.confinement(manifest):
        return None
    # Only Kubernetes' own kinds are sure to keep the metadata of their pod templates.
    if pod_templates.size_field(manifest.fields):
        pods = convert((manifest / "spec" / "template").fields, Object).metadata
        if _marks(pods) != _marks(meta):
            return None
    return counted.largest


def _marks(meta: Meta) -> tuple[str, ...]:
    return meta.label(WRAPPER_LABEL), *map(meta.annotation, (UID_ANNOTATION, TEAMS_ANNOTATION))


def item_kind(resource: Resource) -> Kind[CreatedObject]:
    return Kind(resource, _Item, lambda item: _read_created(resource, item), label=WRAPPER_LABEL)
