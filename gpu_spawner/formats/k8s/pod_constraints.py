"""What constrains a pod: volumes and their drivers, ResourceQuotas and PriorityClasses."""

import msgspec

from gpu_spawner.core.model.cluster import PriorityClass
from gpu_spawner.core.model.constraints import ANY_NODE, Access, Requirement, Selector, Volume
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


class _Csi(Fields):
    driver: str = ""


class _VolumeSpec(Fields):
    access_modes: list[str] = []
    csi: _Csi | None = None
    # The other sources that are attached to a node. NFS, CephFS and host paths are only mounted.
    aws_elastic_block_store: Fields | None = None
    azure_disk: Fields | None = None
    cinder: Fields | None = None
    fc: Fields | None = None
    gce_persistent_disk: Fields | None = None
    iscsi: Fields | None = None
    rbd: Fields | None = None
    vsphere_volume: Fields | None = None
    claim_ref: _ClaimRef | None = None
    node_affinity: _Affinity = msgspec.field(default_factory=_Affinity)


class _VolumeStatus(Fields):
    phase: str = "Bound"


class _Volume(Object):
    spec: _VolumeSpec = msgspec.field(default_factory=_VolumeSpec)
    status: _VolumeStatus = msgspec.field(default_factory=_VolumeStatus)


def _read_volume(volume: _Volume) -> tuple[tuple[str, str], Volume] | None:
    """Return it with its claim's namespace and name, if it has a claim."""
    spec, claim = volume.spec, volume.spec.claim_ref
    # A released volume still names its old claim, which may since have been made again elsewhere.
    if not claim or volume.status.phase in ("Released", "Failed"):
        return None
    found = Volume(claim.name, _reach(volume), _access(spec), spec.csi.driver if spec.csi else "")
    return (claim.namespace, claim.name), found


def _reach(volume: _Volume) -> Selector:
    if required := volume.spec.node_affinity.required:
        return required.read()
    if zones := volume.metadata.label(_ZONE) or volume.metadata.label(_OLD_ZONE):
        named = tuple(
            (Requirement(key, "In", tuple(zones.split("__"))),) for key in (_ZONE, _OLD_ZONE)
        )
        zoneless = (Requirement(_ZONE, "DoesNotExist"), Requirement(_OLD_ZONE, "DoesNotExist"))
        return Selector((*named, zoneless))
    return ANY_NODE


def _access(spec: _VolumeSpec) -> Access:
    """kube-scheduler enforces ReadWriteOncePod. ReadWriteOnce is enforced only by attaching."""
    if "ReadWriteOncePod" in spec.access_modes:
        return Access.ONE_POD
    in_cloud = spec.aws_elastic_block_store or spec.azure_disk or spec.gce_persistent_disk
    on_site = spec.cinder or spec.fc or spec.iscsi or spec.rbd or spec.vsphere_volume
    is_attached = spec.csi or in_cloud or on_site
    is_once = set(spec.access_modes) == {"ReadWriteOnce"}
    return Access.ONE_NODE if is_attached and is_once else Access.MANY_NODES


VOLUMES = Kind(Resource("v1", "PersistentVolume", namespaced=False), _Volume, _read_volume)


class _DriverSpec(Fields):
    attach_required: bool = True


class _Driver(Object):
    spec: _DriverSpec = msgspec.field(default_factory=_DriverSpec)


def _read_attachless(driver: _Driver) -> str | None:
    return None if driver.spec.attach_required else driver.metadata.name


ATTACHLESS_DRIVERS = Kind(
    Resource("storage.k8s.io/v1", "CSIDriver", namespaced=False), _Driver, _read_attachless
)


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
