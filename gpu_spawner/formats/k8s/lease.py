"""A dispatcher's Lease: who leads, which namespaces it serves, what it may do, and how it is."""

import time
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import datetime
from enum import StrEnum
from functools import partial

import msgspec

from gpu_spawner.core.model.settings import covers
from gpu_spawner.core.quota.validity import Allows, OwnNamespace
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.kind import Fields, Json, Kind, Object, Resource, micro_time, seconds

NAME = "gpu-spawner"
DURATION = 15
_MAX_DURATION = 60
_MAX_CLOCK_SKEW = 3600
LABEL = "gpu-spawner/dispatcher"
_NAMESPACES = "gpu-spawner/namespaces"
_RECLAIM = "gpu-spawner/reclaim"
_SCALE_UP = "gpu-spawner/scale-up"
_OWN_NAMESPACE = "gpu-spawner/own-namespace"
_CONDITION = "gpu-spawner/condition"
_SINCE = "gpu-spawner/condition-since"


@dataclass(frozen=True, slots=True)
class DispatcherScope:
    """The namespaces that a dispatcher serves, and what it may do there."""

    namespaces: tuple[str, ...] = ("*",)  # patterns
    reclaim: bool = False
    scale_up: bool = False
    own_namespace: OwnNamespace | None = None  # a Lease does not list its credentials
    sets_model_affinity: bool = True
    chooses_source: bool = True
    shares_fairly: bool = True
    limits_batch: bool = True
    keeps_budgets: bool = True

    def serves(self, namespace: str) -> bool:
        return any(covers(pattern, namespace) for pattern in self.namespaces)

    def over(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, **{one.name: getattr(self, one.name) for one in fields(self)})

    def overlaps(self, other: "DispatcherScope") -> bool:
        return any(map(self.serves, other.namespaces)) or any(map(other.serves, self.namespaces))


class Condition(StrEnum):
    WORKING = ""
    STARTING = "starting"  # the leader has yet to finish its first pass
    FAILING = "failing"  # its passes raise exceptions
    STUCK = "stuck"  # a pass does not end
    CRASHING = "crashing"  # a leader died while it was starting


@dataclass(frozen=True, slots=True)
class Health:
    """How the leader is. A fault stays, whoever holds the Lease, until a pass is finished."""

    condition: Condition = Condition.WORKING
    since: float = 0  # no pass has finished since then

    @property
    def faulty(self) -> bool:
        return self.condition not in (Condition.WORKING, Condition.STARTING)


@dataclass(frozen=True, slots=True)
class Lease:
    namespace: str
    holder: str
    renewed: float
    duration: float
    scope: DispatcherScope
    version: str = ""
    health: Health = Health()

    def live(self, now: float) -> bool:
        return bool(self.holder) and now < self.renewed + self.duration

    def manifest(self) -> Json:
        annotations = {
            _NAMESPACES: ",".join(self.scope.namespaces),
            _RECLAIM: str(self.scope.reclaim).lower(),
            _SCALE_UP: str(self.scope.scale_up).lower(),
        }
        if own := self.scope.own_namespace:
            annotations[_OWN_NAMESPACE] = own.allows.value
        if self.health.condition:
            annotations[_CONDITION] = self.health.condition.value
            annotations[_SINCE] = micro_time(self.health.since)
        meta = {"name": NAME, "namespace": self.namespace, "resourceVersion": self.version}
        spec = {
            "holderIdentity": self.holder,
            "renewTime": micro_time(self.renewed),
            "leaseDurationSeconds": int(self.duration),
        }
        marks = {"labels": {LABEL: "true"}, "annotations": annotations}
        return _LEASE.manifest(meta | marks, spec=spec)


class _Spec(Fields):
    holder_identity: str = ""
    renew_time: datetime | None = None
    lease_duration_seconds: int = 0


class _Lease(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)


def _read(name: str, lease: _Lease) -> Lease | None:
    meta, spec = lease.metadata, lease.spec
    if meta.name != name:
        return None
    allows = next((one for one in Allows if one == meta.annotation(_OWN_NAMESPACE)), None)
    scope = DispatcherScope(
        namespaces=tuple((meta.annotation(_NAMESPACES) or "*").split(",")),
        reclaim=meta.annotation(_RECLAIM) == "true",
        scale_up=meta.annotation(_SCALE_UP) == "true",
        own_namespace=OwnNamespace(meta.namespace, allows) if allows else None,
    )
    # Neither number may keep a Lease alive long after its holder has gone.
    renewed = seconds(spec.renew_time)
    timing = (
        renewed if 0 < renewed < time.time() + _MAX_CLOCK_SKEW else 0,
        min(max(spec.lease_duration_seconds, 0), _MAX_DURATION),
    )
    health = _health(meta.annotation(_CONDITION), meta.annotation(_SINCE))
    version = str(meta.resource_version)
    return Lease(meta.namespace, spec.holder_identity, *timing, scope, version, health)


def _health(condition: str, since: str) -> Health:
    """Return the health in these annotations. One that cannot be read counts as working."""
    with suppress(ValueError, OverflowError):
        at = seconds(datetime.fromisoformat(since))
        if condition and 0 < at < time.time() + _MAX_CLOCK_SKEW:
            return Health(Condition(condition), at)
    return Health()


_LEASE = Resource("coordination.k8s.io/v1", "Lease")
LEASES = Kind(_LEASE, _Lease, partial(_read, NAME), label=LABEL)


def leases_named(name: str) -> Kind[Lease]:
    """Return the kind for the Leases with which another controller elects its leader."""
    return Kind(
        _LEASE, _Lease, partial(_read, name), selector=f"metadata.name={name}", optional=True
    )
