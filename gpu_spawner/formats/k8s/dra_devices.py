"""DRA's devices: the selectors and classes that choose them, and the slices that list them."""

import json
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from hashlib import sha256
from sys import intern

import msgspec

from gpu_spawner.core.fit.dra_inventory import KNOWN_CLASSES
from gpu_spawner.core.model.dra import (
    DRIVER,
    Device,
    DeviceClass,
    DeviceFilter,
    Narrowing,
    Slice,
    Value,
)
from gpu_spawner.formats.k8s.cel import evaluate, version
from gpu_spawner.formats.kind import Fields, Json, Kind, Object, Resource, amounts

API = "resource.k8s.io/v1"
_MODEL_ATTRIBUTES = ("productName", "model")  # NVIDIA's and AMD's; Intel's


class _Cel(Fields):
    expression: str = ""


class DeviceSelector(Fields):
    cel: _Cel = msgspec.field(default_factory=_Cel)


def read_filter(selectors: Iterable[DeviceSelector]) -> DeviceFilter:
    return DeviceFilter(tuple(selector.cel.expression for selector in selectors), evaluate)


def write_equality(fact: str, value: Value) -> str:
    if fact == DRIVER:
        return f"device.driver == {json.dumps(value)}"
    part, domain, name = fact.split("/")
    return f"device.{part}[{json.dumps(domain)}].{name} == {json.dumps(value)}"


def narrowed(template: Json, narrowings: Iterable[Narrowing]) -> Json:
    """Return a copy of a ResourceClaimTemplate with these selectors, named for its content."""
    spec, count = deepcopy(template["spec"]), 0
    added = {one.request: one.expression for one in narrowings}
    for index, request in enumerate(spec["spec"].get("devices", {}).get("requests", ())):
        if index in added and (exactly := request.get("exactly")):
            ours = {"cel": {"expression": added[index]}}
            exactly["selectors"] = [*exactly.get("selectors", ()), ours]
            count += exactly.get("count", 1)
    digest = sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:10]
    return template | {"metadata": {"name": f"gpu-spawner-{count}-{digest}"}, "spec": spec}


class _ClassSpec(Fields):
    selectors: list[DeviceSelector] = []
    extended_resource_name: str = ""


class _DeviceClass(Object):
    spec: _ClassSpec = msgspec.field(default_factory=_ClassSpec)


def _read_device_class(found: _DeviceClass) -> DeviceClass:
    spec = found.spec
    return DeviceClass(
        found.metadata.name, read_filter(spec.selectors), spec.extended_resource_name
    )


DEVICE_CLASSES = Kind(
    Resource(API, "DeviceClass", namespaced=False),
    _DeviceClass,
    _read_device_class,
)


class _Attribute(Fields):
    string: str | None = None
    number: int | None = msgspec.field(default=None, name="int")
    flag: bool | None = msgspec.field(default=None, name="bool")
    version: str = ""


class _Capacity(Fields):
    value: str | int | float = 0


class _Taint(Fields):
    effect: str = ""


class _Counters(Fields):
    name: str = ""  # where a slice defines them
    counter_set: str = ""  # where a device consumes them
    counters: dict[str, _Capacity] = {}

    def read(self, where: str) -> Mapping[str, int]:
        return amounts({name: one.value for name, one in self.counters.items()}, where)


class _Device(Fields):
    name: str
    node_name: str = ""
    attributes: dict[str, _Attribute] = {}
    capacity: dict[str, _Capacity] = {}
    taints: list[_Taint] = []
    consumes_counters: list[_Counters] = []
    allow_multiple_allocations: bool = False


class _Pool(Fields):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class _SliceSpec(Fields):
    driver: str = ""
    node_name: str = ""
    pool: _Pool = msgspec.field(default_factory=_Pool)
    devices: list[_Device] = []
    shared_counters: list[_Counters] = []


class _Slice(Object):
    spec: _SliceSpec = msgspec.field(default_factory=_SliceSpec)


def _read_resource_slice(found: _Slice) -> Slice:
    spec = found.spec
    devices = (_device(one, spec, f"spec.devices[{at}]") for at, one in enumerate(spec.devices))
    pool = spec.pool
    return Slice(
        (spec.driver, pool.name),
        pool.generation,
        tuple(devices),
        pool.resource_slice_count,
        {one.name: one.read("spec.sharedCounters") for one in spec.shared_counters},
        spec.node_name,
    )


def with_withdrawn(known: Iterable[Slice], deleted: Slice) -> list[Slice]:
    """Return the withdrawn slices with one more, less those of its pool that it succeeds."""

    def content(one: Slice) -> list[object]:
        return [*one.counters, *(device.id for device in one.devices)]

    def stands(one: Slice) -> bool:
        return one.generation == deleted.generation and content(one) != content(deleted)

    kept = (one for one in known if one.pool != deleted.pool or stands(one))
    return [*kept, replace(deleted, withdrawn=True)]


def _device(device: _Device, spec: _SliceSpec, where: str) -> Device:
    def fact(part: str, name: str) -> str:
        """A name with no domain is in its driver's."""
        return intern(f"{part}/{name}" if "/" in name else f"{part}/{spec.driver}/{name}")

    facts: dict[str, Value] = {DRIVER: spec.driver}
    for name, attribute in device.attributes.items():
        for value in (
            attribute.string,
            attribute.number,
            attribute.flag,
            version(attribute.version),
        ):
            if value is not None:
                facts[fact("attributes", name)] = value
    written = {fact("capacity", name): one.value for name, one in device.capacity.items()}
    capacity = amounts(written, where)
    own = {name: facts.get(fact("attributes", name)) for name in ("type", "profile", "driver")}
    models = (fact("attributes", name) for name in _MODEL_ATTRIBUTES)
    model_key = next((key for key in models if key in facts), "")
    model = "".join(c for c in str(facts.get(model_key, "")) if c.isalnum() or c in " -_.")
    marks = [DRIVER, *(fact("attributes", name) for name in own if own[name] is not None)]
    # A card may also be listed for passing through to a VM, or be part of a larger device.
    other_form = own["type"] == "vfio" or len(device.consumes_counters) > 1
    card = device.consumes_counters[0] if device.consumes_counters else _Counters()

    def selector(*names: str) -> str:
        return intern(" && ".join(write_equality(name, facts[name]) for name in names if name))

    return Device(
        id=(spec.driver, spec.pool.name, device.name),
        node=device.node_name or spec.node_name,
        facts={**facts, **capacity},
        resource=_resource(spec.driver, own),
        model_key=model_key,
        model=intern("-".join(model.split())),
        memory=capacity[fact("capacity", "memory")] >> 20,
        healthy=not any(taint.effect in ("NoSchedule", "NoExecute") for taint in device.taints),
        countable=not (other_form or device.allow_multiple_allocations),
        counter_set=card.counter_set,
        consumes=card.read(f"{where}.consumesCounters"),
        resource_selector=selector(*marks),
        model_selector=selector(*marks, model_key),
    )


def _resource(driver: str, attributes: Mapping[str, Value | None]) -> str:
    """Return a device's resource name. These vendors name their driver and main class alike."""
    if driver == "gpu.nvidia.com" and attributes["type"] == "mig":
        return f"nvidia.com/mig-{attributes['profile']}".replace("+", ".")
    if driver == "gpu.intel.com" and attributes["driver"] == "xe":
        return "gpu.intel.com/xe"
    return KNOWN_CLASSES.get(driver, "")


RESOURCE_SLICES = Kind(
    Resource(API, "ResourceSlice", namespaced=False),
    _Slice,
    _read_resource_slice,
    optional=True,
)
