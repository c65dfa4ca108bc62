"""The objects that constrain a pod: PersistentVolumes, ResourceQuotas and PriorityClasses."""

import msgspec

from gpu_spawner.core.model.cluster import PriorityClass
from gpu_spawner.core.model.constraints import Requirement, Selector, Volume
from gpu_spawner.core.model.resources import Resources, is_extended
from gpu_spawner.core.quota.ledger import NamespaceQuota, counted_as
from gpu_spawner.formats.k8s.pod_spec import NodeSelector
from gpu_spawner.formats.kind import Fields, Json, Kind, Object, Quantities, Resource, amounts

_ZONE = "topology.kubernetes.io/zone"
_OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"


class _ClaimRef(Fields):
    namespace: str = "default"
    name: str = ""


class _Affinity(Fields):
    required: NodeSelector | None = None


class _VolumeSpec(Fields):
    claim_ref: _ClaimRef | None = None
    node_affinity: _Affinity = msgspec.field(default_factory=_Affinity)


class _VolumeStatus(Fields):
    phase: str = "Bound"


class _Volume(Object):
    spec: _VolumeSpec = msgspec.field(default_factory=_VolumeSpec)
    status: _VolumeStatus = msgspec.field(default_factory=_VolumeStatus)


def _read_volume(volume: _Volume) -> tuple[str, Volume] | None:
    """Return its claim's namespace and the nodes that can mount it, unless any node can."""
    claim, required = volume.spec.claim_ref, volume.spec.node_affinity.required
    # A released volume still names its old claim, which may since have been made again elsewhere.
    if not claim or volume.status.phase in ("Released", "Failed"):
        return None
    if required:
        return claim.namespace, Volume(claim.name, required.read())
    if zones := volume.metadata.label(_ZONE) or volume.metadata.label(_OLD_ZONE):
        named = tuple(
            (Requirement(key, "In", tuple(zones.split("__"))),) for key in (_ZONE, _OLD_ZONE)
        )
        zoneless = (Requirement(_ZONE, "DoesNotExist"), Requirement(_OLD_ZONE, "DoesNotExist"))
        return claim.namespace, Volume(claim.name, Selector((*named, zoneless)))
    return None


VOLUMES = Kind(Resource("v1", "PersistentVolume", namespaced=False), _Volume, _read_volume)


class _QuotaSpec(Fields):
    hard: Quantities = {}
    scopes: list[str] = []
    scope_selector: Json = {}


class _QuotaStatus(Fields):
    used: Quantities = {}


class _ResourceQuota(Object):
    spec: _QuotaSpec = msgspec.field(default_factory=_QuotaSpec)
    status: _QuotaStatus = msgspec.field(default_factory=_QuotaStatus)


def _read_resource_quota(quota: _ResourceQuota) -> NamespaceQuota | None:
    # A scoped quota may not cover the pod. If it does, the API server says so at creation.
    if quota.spec.scopes or quota.spec.scope_selector:
        return None
    hard, used = _by_key(quota.spec.hard, "spec.hard"), _by_key(quota.status.used, "status.used")
    return NamespaceQuota(quota.metadata.namespace or "default", quota.metadata.name, hard, used)


def _by_key(quantities: Quantities, where: str) -> Resources:
    found = {}
    for key, quantity in quantities.items():
        resource = counted_as(key).removeprefix("limits.")
        # Kubernetes accepts other keys for a device, but enforces only this one.
        if key.startswith("requests.") or not is_extended(resource):
            found[key] = amounts({resource: quantity}, where)[resource]
    return Resources(found)


RESOURCE_QUOTAS = Kind(Resource("v1", "ResourceQuota"), _ResourceQuota, _read_resource_quota)


class _PriorityClass(Object):
    value: int = 0
    preemption_policy: str = ""
    global_default: bool = False


def _read_priority_class(found: _PriorityClass) -> PriorityClass:
    preempts = found.preemption_policy != "Never"
    return PriorityClass(found.metadata.name, found.value, preempts, found.global_default)


PRIORITY_CLASSES = Kind(
    Resource("scheduling.k8s.io/v1", "PriorityClass", namespaced=False),
    _PriorityClass,
    _read_priority_class,
)
