"""DRA's claims: reading ResourceClaims and their templates, and giving a pod its GPUs by one."""

import json
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated, Literal

import msgspec

from gpu_spawner.core.fit.dra_inventory import Inventory
from gpu_spawner.core.model.dra import MODEL_LABEL, Claim, DeviceRequest, Requests
from gpu_spawner.core.model.gpus import MODEL_LABELS
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.state.dra import with_own_claims
from gpu_spawner.formats.k8s.dra_devices import API, DeviceSelector, read_filter, write_equality
from gpu_spawner.formats.k8s.pod_edits import containers, gpus_of, model_in, set_gpus
from gpu_spawner.formats.kind import MAX_INT, Fields, FormatError, Json, Kind, Object, Resource

# The scheduler makes such a claim for a pod's limits, and those are counted already.
_FOR_LIMITS = "resource.kubernetes.io/extended-resource-claim"
_NAME = "gpu-spawner"  # of the claim in a pod, and the start of its template's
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


RESOURCE_CLAIMS = Kind(Resource(API, "ResourceClaim"), _Claim, _read_claim, optional=True)
CLAIM_TEMPLATES = Kind(
    Resource(API, "ResourceClaimTemplate"), _Template, _read_template, optional=True
)


@dataclass(frozen=True, slots=True)
class GpuSource:
    """Where a pod gets the GPUs in its limits: by a claim from `template`, or else as limits."""

    template: Json | None = None
    picks_model: bool = False  # the template does, so the pod need not select a node for it

    def give(self, spec: Json, settings: Settings) -> None:
        if not self.template:
            return
        for container in containers(spec):
            if gpus_of(container, settings):
                set_gpus(container, {}, settings)
                resources = container["resources"]
                resources["claims"] = [*(resources.get("claims") or ()), {"name": _NAME}]
        ours = {"name": _NAME, "resourceClaimTemplateName": self.template["metadata"]["name"]}
        spec["resourceClaims"] = [*(spec.get("resourceClaims") or ()), ours]
        if self.picks_model:
            selector = spec["nodeSelector"]
            spec["nodeSelector"] = {k: v for k, v in selector.items() if k not in MODEL_LABELS}

    def with_template(self, workload: Workload) -> Workload:
        """Return the workload of such a pod, so that it is judged before the template exists."""
        made = [CLAIM_TEMPLATES.from_json(self.template)] if self.template else []
        return with_own_claims(workload, {}, {template.name: template for template in made})


def gpu_sources(spec: Json, settings: Settings, inventory: Inventory) -> list[GpuSource]:
    """Return the sources that a pod could use: limits, then a claim if a node needs one."""
    asked = [pair for one in containers(spec) for pair in gpus_of(one, settings).items()]
    model = model_in(spec)
    found = inventory.request_for(asked[0][0], model) if len(asked) == 1 else None
    if not found:
        return [GpuSource()]
    (resource, count), (device_class, device) = asked[0], found
    picks_model = bool(model) and device.model == model
    facts = [device.model_key] if picks_model else []
    if resource.startswith("nvidia.com/mig-"):
        facts.append(f"attributes/{device.id[0]}/profile")
    tests = [write_equality(fact, device.facts[fact]) for fact in facts if fact in device.facts]
    claim = GpuSource(_template(device_class, count, tests), picks_model)
    # No node really has that label, so limits with it would never be scheduled.
    return [claim] if MODEL_LABEL in (spec.get("nodeSelector") or ()) else [GpuSource(), claim]


def _template(device_class: str, count: int, expressions: list[str]) -> Json:
    """Return a template that is named for its content, so pods that ask alike share one."""
    exactly = {
        "deviceClassName": device_class,
        "count": count,
        "selectors": [{"cel": {"expression": expression}} for expression in expressions],
    }
    digest = sha256(json.dumps(exactly).encode()).hexdigest()[:10]
    spec = {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}}}
    return CLAIM_TEMPLATES.resource.manifest({"name": f"{_NAME}-{count}-{digest}"}, spec=spec)
