"""ResourceClaims and ResourceClaimTemplates."""

from typing import Annotated, Literal

import msgspec

from gpu_spawner.core.model.device import Claim, DeviceRequest, Requests
from gpu_spawner.formats.bounds import MAX_INT
from gpu_spawner.formats.k8s.device_class import API
from gpu_spawner.formats.k8s.device_selector import DeviceSelector, read_filter
from gpu_spawner.formats.kind import Fields, FormatError, Json, Kind, Object, Resource

# The scheduler makes such a claim for a pod's limits, and those are counted already.
_FOR_LIMITS = "resource.kubernetes.io/extended-resource-claim"
_AT_MOST_32 = msgspec.Meta(max_length=32)  # as in the API


class _Choice(Fields):
    device_class_name: str
    allocation_mode: Literal["ExactCount", "All"] = "ExactCount"
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_INT)] = 1
    selectors: Annotated[list[DeviceSelector], _AT_MOST_32] = []
    admin_access: bool = False
    tolerations: list[Json] = []
    capacity: Json = {}

    def read(self, constrained: bool) -> DeviceRequest:
        return DeviceRequest(
            self.device_class_name,
            None if self.allocation_mode == "All" else self.count or 1,
            read_filter(self.selectors),
            plain=not (constrained or self.admin_access or self.tolerations or self.capacity),
        )


class _Request(Fields):
    exactly: _Choice | None = None
    first_available: Annotated[list[_Choice], _AT_MOST_32] = []


class _Devices(Fields):
    requests: Annotated[list[_Request], _AT_MOST_32] = []
    constraints: list[Json] = []


class _Spec(Fields):
    devices: _Devices = msgspec.field(default_factory=_Devices)

    def read(self, where: str) -> Requests:
        found = []
        for index, request in enumerate(self.devices.requests):
            if not (choices := [request.exactly] if request.exactly else request.first_available):
                raise FormatError(
                    f"{where}.devices.requests[{index}]: write exactly or firstAvailable in it."
                )
            found.append(tuple(one.read(bool(self.devices.constraints)) for one in choices))
        return tuple(found)


class _Result(Fields):
    driver: str
    pool: str
    device: str
    admin_access: bool = False


class _Results(Fields):
    results: list[_Result] = []


class _Allocation(Fields):
    devices: _Results = msgspec.field(default_factory=_Results)


class _Status(Fields):
    allocation: _Allocation = msgspec.field(default_factory=_Allocation)


class _Claim(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


class _TemplateSpec(Fields):
    spec: _Spec = msgspec.field(default_factory=_Spec)


class _Template(Object):
    spec: _TemplateSpec = msgspec.field(default_factory=_TemplateSpec)


def _read_claim(claim: _Claim) -> Claim:
    meta = claim.metadata
    results = () if _FOR_LIMITS in meta.annotations else claim.status.allocation.devices.results
    # Admin access, which monitoring uses, leaves a device free for others.
    taken = tuple((one.driver, one.pool, one.device) for one in results if not one.admin_access)
    return Claim(meta.namespace or "default", meta.name, claim.spec.read("spec"), taken)


def _read_template(template: _Template) -> Claim:
    meta = template.metadata
    return Claim(meta.namespace or "default", meta.name, template.spec.spec.read("spec.spec"))


RESOURCE_CLAIMS = Kind(
    Resource(API, "ResourceClaim", "resourceclaims"), _Claim, _read_claim, optional=True
)
CLAIM_TEMPLATES = Kind(
    Resource(API, "ResourceClaimTemplate", "resourceclaimtemplates"),
    _Template,
    _read_template,
    optional=True,
)
