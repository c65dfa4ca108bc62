"""A dispatcher's Lease: who leads, which namespaces it serves, and what it may do."""

import time
from dataclasses import dataclass, fields, replace
from datetime import datetime

import msgspec

from gpu_spawner.core.model.own_namespace import Allows, OwnNamespace
from gpu_spawner.core.model.settings import covers
from gpu_spawner.core.scheduling.snapshot import Snapshot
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


@dataclass(frozen=True, slots=True)
class DispatcherScope:
    namespaces: tuple[str, ...] = ("*",)  # patterns
    reclaim: bool = False
    scale_up: bool = False
    own_namespace: OwnNamespace | None = None  # a Lease does not list its credentials
    pins_models: bool = True
    shares_fairly: bool = True
    limits_batch: bool = True

    def serves(self, namespace: str) -> bool:
        return any(covers(pattern, namespace) for pattern in self.namespaces)

    def over(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, **{one.name: getattr(self, one.name) for one in fields(self)})

    def overlaps(self, other: "DispatcherScope") -> bool:
        return any(map(self.serves, other.namespaces)) or any(map(other.serves, self.namespaces))


@dataclass(frozen=True, slots=True)
class Lease:
    namespace: str
    holder: str
    renewed: float
    duration: float
    scope: DispatcherScope
    version: str = ""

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
        return {
            "apiVersion": LEASES.resource.api_version,
            "kind": "Lease",
            "metadata": {
                "name": NAME,
                "namespace": self.namespace,
                "resourceVersion": self.version,
                "labels": {LABEL: "true"},
                "annotations": annotations,
            },
            "spec": {
                "holderIdentity": self.holder,
                "renewTime": micro_time(self.renewed),
                "leaseDurationSeconds": int(self.duration),
            },
        }


class _Spec(Fields):
    holder_identity: str = ""
    renew_time: datetime | None = None
    lease_duration_seconds: int = 0


class _Lease(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)


def _read(lease: _Lease) -> Lease | None:
    meta, spec = lease.metadata, lease.spec
    if meta.name != NAME:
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
    return Lease(meta.namespace, spec.holder_identity, *timing, scope, str(meta.resource_version))


LEASES = Kind(Resource("coordination.k8s.io/v1", "Lease", "leases"), _Lease, _read, label=LABEL)
