"""AppWrappers, version v1beta1."""

import math
from dataclasses import dataclass, replace

import msgspec

from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.formats.appwrapper.need import read_need, with_need
from gpu_spawner.formats.appwrapper.spec import as_specified, read_spec
from gpu_spawner.formats.appwrapper.status import COMPLETED, FAILED, PENDING, Status
from gpu_spawner.formats.bounds import clamped
from gpu_spawner.formats.k8s.pod import read_teams
from gpu_spawner.formats.kind import (
    FormatError,
    Json,
    Kind,
    Meta,
    Object,
    Resource,
    seconds,
    texts,
    without_blanks,
)
from gpu_spawner.formats.user import user_named_in

REQUEUE = "gpu-spawner/requeue"
# Present on work that may start only while its submitter is there. The value is the last
# invitation (status.invitedat) that the submitter has answered.
ATTENDED = "gpu-spawner/attended"
AWAY = "away"  # as its value: the submitter is known not to be there
# Each new value asks for more time, and is answered in status.extension.
EXTEND = "gpu-spawner/extend"
_LONGEST_REQUEST = 64
# Present while a person, and not a program, is to say whether attended work starts. The value is
# how many seconds they need. Such work is never admitted: its submitter removes this first.
HOLD = "gpu-spawner/hold"
# Anybody who can write a wrapper can ask for a hold, and the GPUs are idle while it lasts.
LONGEST_HOLD = 15 * 60
MOST_TURNS = 10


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
        if self.status.terms:
            return self.status.terms.requeue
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

    @property
    def open_request(self) -> str:
        """Its request for more time, if that is still to be answered."""
        request, answer = self.meta.annotation(EXTEND)[:_LONGEST_REQUEST], self.status.extension
        return "" if answer and answer.request == request else request

    @property
    def wanted(self) -> bool:
        """Whether somebody is known to be waiting for it."""
        return self.answered or not self.attended or bool(self.workload.hold)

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


def _hold(meta: Meta, status: Status) -> int:
    asked = meta.annotation(HOLD).strip()
    there = ATTENDED in meta.annotations and meta.annotation(ATTENDED) != AWAY
    valid = there and asked.isdecimal() and status.missed < MOST_TURNS
    return int(min(float(asked), LONGEST_HOLD)) if valid else 0


def _read(wrapper: _Wrapper) -> Wrapper:
    meta, status = wrapper.metadata, wrapper.status.in_range()
    meta.namespace = meta.namespace or "default"
    # This annotation repeats the whole spec, which would double the memory of the cache.
    meta.annotations.pop("kubectl.kubernetes.io/last-applied-configuration", None)
    found = _as_written(as_recorded(meta, status), wrapper, status)
    if status.controls:
        found = replace(found, workload=status.controls.applied_to(found.workload))
    if not (terms := status.terms):
        return found
    return replace(
        found, workload=terms.applied_to(found.workload), max_requeues=terms.max_requeues
    )


def _as_written(workload: Workload, wrapper: _Wrapper, status: Status) -> Wrapper:
    try:
        spec = read_spec(wrapper.spec)
        workload = as_specified(workload, spec, status)
        # An edit after admission changes nothing, so a mistake in one is no fault.
        if workload.phase is Phase.WAITING and (need := read_need(wrapper.metadata)):
            workload = with_need(workload, need)
    except FormatError as error:
        return Wrapper(replace(workload, fault=str(error)), wrapper.metadata, status)
    manifests = msgspec.json.encode([item.generictemplate for item in spec.resources.items])
    limit = clamped(spec.scheduling_spec.requeuing.max_num_requeuings)
    return Wrapper(workload, wrapper.metadata, status, manifests, limit)


def as_recorded(meta: Meta, status: Status) -> Workload:
    away, version = meta.annotation(ATTENDED) == AWAY, str(meta.resource_version)
    phase = Phase.ADMITTED
    if status.state in (COMPLETED, FAILED, "Deleted") or meta.deletion_timestamp:
        phase = Phase.ENDED
    elif status.state in ("", PENDING) and not status.canrun:
        phase = Phase.WAITING
    return Workload(
        namespace=meta.namespace,
        name=meta.name,
        uid=meta.uid,
        user=user_named_in(meta) if status.user is None else status.user,
        labels=texts(meta.labels),
        demand=Resources(status.charged if phase is Phase.ADMITTED else {}),
        priority=int(status.systempriority) if status.admittedat else 0,
        created=seconds(meta.creation_timestamp),
        first_seen=seconds(status.controllerfirsttimestamp),
        arrival=int(version) if version.isdecimal() and not status.controllerfirsttimestamp else 0,
        phase=phase,
        teams=read_teams(status.teams),
        admitted_at=seconds(status.startedat or status.admittedat),
        ungated=status.released,
        started=status.placed or bool(status.startedat),
        ceiling=status.ceiling,
        # The objects of its last run must go before the next can be created.
        not_before=math.inf if status.objects else seconds(status.notbefore),
        invited=bool(status.invitedat) and not (status.absent or away),
        absent=away or (status.absent and not _answered(meta, status)),
        hold=_hold(meta, status) if phase is Phase.WAITING else 0,
        was_evicted=status.evicted,
        reclaiming=status.reclaiming,
        evict_at=seconds(status.evictat) or None,
        evict_for=status.reason if status.evictat else "",
    )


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
