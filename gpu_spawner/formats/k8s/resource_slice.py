"""ResourceSlices, and what NVIDIA's, AMD's and Intel's drivers write in them."""

from collections.abc import Mapping
from sys import intern

import msgspec

from gpu_spawner.core.fit.inventory import KNOWN_CLASSES
from gpu_spawner.core.model.device import DRIVER, Device, Slice, Value
from gpu_spawner.formats.k8s.device_class import API
from gpu_spawner.formats.kind import Fields, Json, Kind, Object, Resource, amounts

_MODEL_ATTRIBUTES = ("productName", "model")  # NVIDIA's and AMD's; Intel's


class _Attribute(Fields):
    string: str | None = None
    number: int | None = msgspec.field(default=None, name="int")
    flag: bool | None = msgspec.field(default=None, name="bool")


class _Capacity(Fields):
    value: str | int | float = 0


class _Taint(Fields):
    effect: str = ""


class _Device(Fields):
    name: str
    node_name: str = ""
    attributes: dict[str, _Attribute] = {}
    capacity: dict[str, _Capacity] = {}
    taints: list[_Taint] = []
    consumes_counters: list[Json] = []
    allow_multiple_allocations: bool = False


class _Pool(Fields):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class _Spec(Fields):
    driver: str = ""
    node_name: str = ""
    pool: _Pool = msgspec.field(default_factory=_Pool)
    devices: list[_Device] = []


class _Slice(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)


def _read(found: _Slice) -> Slice:
    spec = found.spec
    devices = (_device(one, spec, f"spec.devices[{at}]") for at, one in enumerate(spec.devices))
    pool = spec.pool
    return Slice(
        (spec.driver, pool.name), pool.generation, tuple(devices), pool.resource_slice_count
    )


def _device(device: _Device, spec: _Spec, where: str) -> Device:
    def fact(part: str, name: str) -> str:
        """A name with no domain is in its driver's."""
        return intern(f"{part}/{name}" if "/" in name else f"{part}/{spec.driver}/{name}")

    facts: dict[str, Value] = {DRIVER: spec.driver}
    for name, attribute in device.attributes.items():
        for value in (attribute.string, attribute.number, attribute.flag):
            if value is not None:
                facts[fact("attributes", name)] = value
    written = {fact("capacity", name): one.value for name, one in device.capacity.items()}
    capacity = amounts(written, where)
    own = {name: facts.get(fact("attributes", name)) for name in ("type", "profile", "driver")}
    models = (fact("attributes", name) for name in _MODEL_ATTRIBUTES)
    # A card may also be listed for passing through to a VM, and in each way that it could be cut.
    partition = own["type"] in ("mig", "amdgpu-partition")
    other_form = own["type"] == "vfio" or (partition and bool(device.consumes_counters))
    return Device(
        id=(spec.driver, spec.pool.name, device.name),
        node=device.node_name or spec.node_name,
        facts={**facts, **capacity},
        resource=_resource(spec.driver, own),
        model_key=next((key for key in models if key in facts), ""),
        memory=capacity[fact("capacity", "memory")] >> 20,
        healthy=not any(taint.effect in ("NoSchedule", "NoExecute") for taint in device.taints),
        countable=not (other_form or device.allow_multiple_allocations),
    )


def _resource(driver: str, attributes: Mapping[str, Value | None]) -> str:
    """Each of these vendors gives its driver and its main class the same name."""
    if driver == "gpu.nvidia.com" and attributes["type"] == "mig":
        return f"nvidia.com/mig-{attributes['profile']}".replace("+", ".")
    if driver == "gpu.intel.com" and attributes["driver"] == "xe":
        return "gpu.intel.com/xe"
    return KNOWN_CLASSES.get(driver, "")


RESOURCE_SLICES = Kind(
    Resource(API, "ResourceSlice", "resourceslices", namespaced=False), _Slice, _read, optional=True
)
