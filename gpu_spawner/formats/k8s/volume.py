"""PersistentVolumes: which claim each is bound to, and which nodes can mount it."""

import msgspec

from gpu_spawner.core.model.constraints import Requirement, Selector, Volume
from gpu_spawner.formats.k8s.pod_spec import NodeSelector
from gpu_spawner.formats.kind import Fields, Kind, Object, Resource

_ZONE = "topology.kubernetes.io/zone"
_OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"


class _ClaimRef(Fields):
    namespace: str = "default"
    name: str = ""


class _Affinity(Fields):
    required: NodeSelector | None = None


class _Spec(Fields):
    claim_ref: _ClaimRef | None = None
    node_affinity: _Affinity = msgspec.field(default_factory=_Affinity)


class _Status(Fields):
    phase: str = "Bound"


class _Volume(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


def _read(volume: _Volume) -> tuple[str, Volume] | None:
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


VOLUMES = Kind(
    Resource("v1", "PersistentVolume", "persistentvolumes", namespaced=False), _Volume, _read
)
