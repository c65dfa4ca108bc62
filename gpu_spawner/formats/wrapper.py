"""AppWrappers, version v1beta1."""

import math
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gpu_spawner.core.resources import POD_SLOT, Resources, total
from gpu_spawner.core.workload import Item, Phase, PodSet, Workload
from gpu_spawner.formats import templates
from gpu_spawner.formats.kind import (
    Fields,
    FormatError,
    Json,
    Kind,
    Meta,
    Object,
    Resource,
    convert,
    seconds,
    texts,
    without_blanks,
)
from gpu_spawner.formats.pod import read_teams
from gpu_spawner.formats.pod_spec import Requirements
from gpu_spawner.formats.wrapper_status import COMPLETED, FAILED, PENDING, Status

REQUEUE = "gpu-spawner/requeue"
# Present on work that may start only while its submitter is there. The value is the last
# invitation (status.invitedat) that the submitter has answered.
ATTENDED = "gpu-spawner/attended"
AWAY = "away"  # as its value: the submitter is known not to be there

MAX_ITEMS = 100
MAX_POD_SETS = 100
_MAX_NAME = 63  # it is the value of a label on every pod


class _PodResources(Requirements):
    replicas: int = 1


class _Item(Fields):
    generictemplate: Json = {}
    custompodresources: list[_PodResources] = []
    completionstatus: str = ""


class _Items(Fields):
    items: list[_Item] = msgspec.field(default=[], name="GenericItems")
    legacy: list[Any] = msgspec.field(default=[], name="Items")


class Requeuing(Fields):
    time_in_seconds: int = 300
    max_time_in_seconds: int = 0
    growth_type: str = "exponential"
    max_num_requeuings: int = 0

    def allowance(self, requeues: int) -> int:
        """How long `minAvailable` pods may take to start, after this many attempts."""
        growth = {"exponential": 1 << min(requeues, 20), "linear": requeues + 1}
        allowed = self.time_in_seconds * growth.get(self.growth_type, 1)
        return min(allowed, self.max_time_in_seconds or allowed)


class _Duration(Fields):
    limit: int = 0


class _Scheduling(Fields):
    min_available: int = 0
    requeuing: Requeuing = msgspec.field(default_factory=Requeuing)
    dispatch_duration: _Duration = msgspec.field(default_factory=_Duration)


class _Spec(Fields):
    priority: int = 0
    resources: _Items = msgspec.field(default_factory=_Items)
    scheduling_spec: _Scheduling = msgspec.field(default_factory=_Scheduling)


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
        return self.workload.fault

    @property
    def may_requeue(self) -> bool:
        return self.meta.annotation(REQUEUE).strip().lower() != "false"

    @property
    def attended(self) -> bool:
        return ATTENDED in self.meta.annotations

    @property
    def invitation(self) -> str:
        return _invitation(self.status)

    @property
    def answered(self) -> bool:
        return _answered(self.meta, self.status)

    def with_status(self, status: Status) -> Json:
        """For the status subresource, which ignores everything else."""
        meta, resource = self.meta, WRAPPERS.resource
        return {
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "metadata": {
                "namespace": meta.namespace,
                "name": meta.name,
                "resourceVersion": meta.resource_version,
            },
            "spec": {"resources": {}},
            "status": status.to_json(),
        }

    def objects(self) -> list[Json]:
        return msgspec.json.decode(self.manifests, type=list[Json])


def _invitation(status: Status) -> str:
    return status.invitedat.isoformat() if status.invitedat else ""


def _answered(meta: Meta, status: Status) -> bool:
    return bool(status.invitedat) and meta.annotation(ATTENDED) == _invitation(status)


def _read(wrapper: _Wrapper) -> Wrapper:
    meta, status = wrapper.metadata, wrapper.status
    meta.namespace = meta.namespace or "default"
    # It repeats the whole spec, and the cache holds every wrapper.
    meta.annotations.pop("kubectl.kubernetes.io/last-applied-configuration", None)
    workload = as_recorded(meta, status)
    try:
        spec = convert(wrapper.spec, _Spec, "spec")
        workload = _as_specified(workload, spec, status)
    except FormatError as error:
        return Wrapper(replace(workload, fault=str(error)), meta, status)
    manifests = msgspec.json.encode([item.generictemplate for item in spec.resources.items])
    limit = spec.scheduling_spec.requeuing.max_num_requeuings
    return Wrapper(workload, meta, status, manifests, limit)


def as_recorded(meta: Meta, status: Status) -> Workload:
    away = meta.annotation(ATTENDED) == AWAY
    phase = Phase.ADMITTED
    if status.state in (COMPLETED, FAILED, "Deleted") or meta.deletion_timestamp:
        phase = Phase.ENDED
    elif status.state in ("", PENDING) and not status.canrun:
        phase = Phase.WAITING
    return Workload(
        namespace=meta.namespace,
        name=meta.name,
        uid=meta.uid,
        labels=texts(meta.labels),
        demand=Resources(status.charged if phase is Phase.ADMITTED else {}),
        created=seconds(meta.creation_timestamp),
        first_seen=seconds(status.controllerfirsttimestamp),
        phase=phase,
        teams=read_teams(status.teams),
        admitted_at=seconds(status.admittedat),
        released=status.released,
        # The objects of its last run must go before the next can be created.
        not_before=math.inf if status.objects else seconds(status.notbefore),
        invited=bool(status.invitedat) and not (status.absent or away),
        absent=away or (status.absent and not _answered(meta, status)),
        was_evicted=status.evicted,
        reclaiming=status.reclaiming,
        evict_at=seconds(status.evictat) or None,
    )


def _as_specified(workload: Workload, spec: _Spec, status: Status) -> Workload:
    if len(workload.name) > _MAX_NAME:
        raise FormatError(f"metadata.name is too long. Use at most {_MAX_NAME} characters.")
    if spec.resources.legacy:
        raise FormatError("spec.resources.Items is not supported. Use GenericItems.")
    if not 0 < len(spec.resources.items) <= MAX_ITEMS:
        raise FormatError(f"spec.resources.GenericItems must list 1 to {MAX_ITEMS} objects.")
    items: list[Item] = []
    pod_sets: list[PodSet] = []
    demand = Resources()
    # InstaScale's label: an instance type for each set of pods, by item and then by entry.
    ordered = workload.labels.get("orderedinstance", "").split("_")
    for index, entry in enumerate(spec.resources.items):
        where = f"spec.resources.GenericItems[{index}]"
        item = _item(entry, f"{where}.generictemplate")
        if any(item.key == other.key for other in items):
            raise FormatError(f"{where}: {item.key} is listed twice. Rename one.")
        pods, needs = _pods(entry, where)
        items.append(item)
        for position, pod_set in enumerate(pods, index):
            instance_type = "".join(ordered[position : position + 1])
            pod_sets.append(replace(pod_set, item=item.key, instance_type=instance_type))
        demand += needs
    _check_size(pod_sets)
    scheduling = spec.scheduling_spec
    return replace(
        workload,
        items=tuple(items),
        pod_sets=tuple(pod_sets),
        # Editing the spec of admitted work changes nothing that runs, so it changes no charge.
        demand=workload.demand or demand.positive(),
        priority=int(status.systempriority) if status.admittedat else spec.priority,
        time_limit=scheduling.dispatch_duration.limit or None,
        min_available=scheduling.min_available,
        start_within=scheduling.requeuing.allowance(status.requeues),
    )


def _check_size(pod_sets: list[PodSet]) -> None:
    """Each pass of the dispatcher tries to place them all, and everybody waits for that pass."""
    if len(pod_sets) > MAX_POD_SETS:
        raise FormatError(
            f"spec.resources.GenericItems has {len(pod_sets):,} pod templates and "
            f"custompodresources entries. Use at most {MAX_POD_SETS}, with replicas for the rest."
        )
    if (pods := sum(pod_set.count for pod_set in pod_sets)) > templates.MAX_REPLICAS:
        raise FormatError(
            f"spec.resources.GenericItems has {pods:,} pods in all. Use at most "
            f"{templates.MAX_REPLICAS:,}, or split it into several wrappers."
        )


class _Manifest(Object, kw_only=True):
    api_version: str
    kind: str
    spec: Json = {}


def _item(entry: _Item, where: str) -> Item:
    manifest = convert(entry.generictemplate, _Manifest, where)
    if not manifest.metadata.name:
        raise FormatError(f"{where}.metadata.name is missing. Name the object.")
    conditions = (word.strip().lower() for word in entry.completionstatus.split(","))
    return Item(
        api_version=manifest.api_version,
        kind=manifest.kind,
        name=manifest.metadata.name,
        namespace=manifest.metadata.namespace,
        done_when=tuple(filter(None, conditions)),
        cleans_up="ttlSecondsAfterFinished" in manifest.spec,
    )


def _pods(entry: _Item, where: str) -> tuple[list[PodSet], Resources]:
    """An item's pods and demand: the larger of what it declares and what its templates show."""
    shown = templates.pod_sets(entry.generictemplate, f"{where}.generictemplate")
    declared = []
    for index, pods in enumerate(entry.custompodresources):
        path = f"{where}.custompodresources[{index}]"
        # MCAD reads a zero request as "use the limit".
        requests = {**pods.limited(path).positive(), **pods.requested(path).positive()}
        count = templates.replicas(pods.replicas, f"{path}.replicas")
        declared.append(PodSet(Resources({**requests, **POD_SLOT}), count))
    demand = _demand(shown).at_least(_demand(declared))
    if not shown:
        return declared, demand
    if len(shown) == 1 and sum(pods.count for pods in declared) >= shown[0].count > 0:
        one = shown[0]
        shown = [
            replace(one, requests=one.requests.at_least(pods.requests), count=pods.count)
            for pods in declared
        ]
    return shown, demand


def _demand(pod_sets: list[PodSet]) -> Resources:
    return total(pod_set.requests * pod_set.count for pod_set in pod_sets)


def _salvage(document: Json, _: str) -> Wrapper:
    """Another controller may have left a status in a form that we do not know."""
    state = str(without_blanks(document).get("status", {}).get("state", ""))
    return WRAPPERS.from_json({**document, "status": {"state": state}})


WRAPPERS: Kind[Wrapper] = Kind(
    Resource("mcad.ibm.com/v1beta1", "AppWrapper", "appwrappers"), _Wrapper, _read, _salvage
)
# MCAD's later releases kept the format and changed the group.
LATER_WRAPPERS = replace(
    WRAPPERS,
    resource=replace(WRAPPERS.resource, api_version="workload.codeflare.dev/v1beta1"),
    optional=True,
)
