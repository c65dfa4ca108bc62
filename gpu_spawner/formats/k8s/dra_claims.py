"""DRA's claims: reading ResourceClaims and their templates, and giving a pod its GPUs by one."""

import json
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated, Literal

import msgspec

from gpu_spawner.core.fit.dra_inventory import Inventory, takes_limits
from gpu_spawner.core.model.dra import MODEL_LABEL, Claim, DeviceRequest, Requests
from gpu_spawner.core.model.gpus import MODEL_LABELS
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import GpuClaim, Workload
from gpu_spawner.core.scheduling.flavors.sources import claim_for
from gpu_spawner.core.scheduling.state.dra import with_own_claims
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.k8s.dra_devices import API, DeviceSelector, read_filter, write_equality
from gpu_spawner.formats.k8s.pod_edits import containers, gpus_of, model_in, set_gpus
from gpu_spawner.formats.k8s.pod_spec import USER_SCHEDULER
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
    """Where a pod gets the GPUs in its limits: by this claim, or else as limits."""

    claim: GpuClaim | None = None

    @property
    def template(self) -> Json | None:
        return _template(self.claim) if self.claim else None

    def give(self, spec: Json, settings: Settings) -> None:
        if not self.claim:
            return
        for container in containers(spec):
            if gpus_of(container, settings):
                set_gpus(container, {}, settings)
                resources = container["resources"]
                resources["claims"] = [*(resources.get("claims") or ()), {"name": _NAME}]
        name = _template(self.claim)["metadata"]["name"]
        ours = {"name": _NAME, "resourceClaimTemplateName": name}
        spec["resourceClaims"] = [*(spec.get("resourceClaims") or ()), ours]
        if self.claim.picks_model:
            selector = spec["nodeSelector"]
            spec["nodeSelector"] = {k: v for k, v in selector.items() if k not in MODEL_LABELS}

    def with_template(self, workload: Workload) -> Workload:
        """Return the workload of such a pod, so that it is judged before the template exists."""
        made = [CLAIM_TEMPLATES.from_json(self.template)] if self.template else []
        return with_own_claims(workload, {}, {template.name: template for template in made})


def gpu_sources(spec: Json, snapshot: Snapshot) -> list[GpuSource]:
    """Return the sources that a pod could use. The first is to be taken if verdicts tie."""
    asked = [pair for one in containers(spec) for pair in gpus_of(one, snapshot.settings).items()]
    inventory = snapshot.claims.inventory
    if not (claim := len(asked) == 1 and claim_for(*asked[0], model_in(spec), inventory)):
        return [GpuSource()]
    # No node really has that label, so limits with it would never be scheduled.
    if MODEL_LABEL in (spec.get("nodeSelector") or ()):
        return [GpuSource(claim)]
    # While something cannot be read, both are `unknown`. A driver's devices at least exist.
    resource = asked[0][0]
    having = (node for node in snapshot.nodes if node.in_service().allocatable[resource])
    has_plugin = any(takes_limits(resource).matches(node.name, node.labels) for node in having)
    return [GpuSource(), GpuSource(claim)] if has_plugin else [GpuSource(claim), GpuSource()]


def leave_user_scheduler(spec: Json, settings: Settings, inventory: Inventory) -> None:
    """Zero to JupyterHub's scheduler cannot allocate devices, and binds a pod without them."""
    from_dra = inventory.served_as_limits
    limits = (gpus_of(container, settings) for container in containers(spec))
    needs_dra = spec.get("resourceClaims") or any(map(from_dra.intersection, limits))
    if needs_dra and (spec.get("schedulerName") or "").endswith(USER_SCHEDULER):
        del spec["schedulerName"]


def _template(claim: GpuClaim) -> Json:
    """Return a template that is named for its content, so pods that ask alike share one."""
    exactly = {
        "deviceClassName": claim.device_class,
        "count": claim.count,
        "selectors": [{"cel": {"expression": write_equality(*fact)}} for fact in claim.facts],
    }
    digest = sha256(json.dumps(exactly).encode()).hexdigest()[:10]
    spec = {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}}}
    return CLAIM_TEMPLATES.resource.manifest({"name": f"{_NAME}-{claim.count}-{digest}"}, spec=spec)
