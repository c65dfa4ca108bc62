"""DRA's devices: the selectors and classes that choose them, and the slices that list them."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from sys import intern

import msgspec

from gpu_spawner.core.fit.dra_inventory import KNOWN_CLASSES
from gpu_spawner.core.model.dra import (
    DRIVER,
    Comparison,
    Device,
    DeviceClass,
    DeviceFilter,
    Slice,
    Value,
)
from gpu_spawner.core.model.resources import MEMORY, parse_amount
from gpu_spawner.formats.kind import Fields, Json, Kind, Object, Resource, amounts

API = "resource.k8s.io/v1"
_MODEL_ATTRIBUTES = ("productName", "model")  # NVIDIA's and AMD's; Intel's

# Of CEL, we read comparisons that are joined by &&.
_TEXT = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_FACT = rf"device\.(?P<part>attributes|capacity)\[(?P<domain>{_TEXT})\]\.(?P<name>\w+)"
_OPERATOR = r"\s*(?P<operator>==|!=|>=|<=|>|<)\s*"
_PLAIN = re.compile(
    rf"(?:device\.driver|{_FACT}){_OPERATOR}(?P<value>{_TEXT}|true|false|0|[1-9][0-9]{{0,17}})"
)
_AMOUNT = re.compile(rf"{_FACT}\.compareTo\(quantity\((?P<value>{_TEXT})\)\){_OPERATOR}0")
_QUOTED = re.compile(_TEXT)
_CALL = re.compile(r"compareTo\(quantity\(\)\)")


class _Cel(Fields):
    expression: str = ""


class DeviceSelector(Fields):
    cel: _Cel = msgspec.field(default_factory=_Cel)


def read_filter(selectors: Iterable[DeviceSelector]) -> DeviceFilter:
    comparisons, unread = [], []
    for expression in (selector.cel.expression for selector in selectors):
        # With any of these, && may not be the outermost operator, and no part need hold by itself.
        nested = re.search(r"[|?(/]", _CALL.sub("", _QUOTED.sub("", expression)))
        for part in [expression] if nested else expression.split("&&"):
            if comparison := _comparison(part.strip()):
                comparisons.append(comparison)
            else:
                unread.append(part)
    return DeviceFilter(tuple(comparisons), " && ".join(unread))


def write_equality(fact: str, value: Value) -> str:
    part, domain, name = fact.split("/")
    return f"device.{part}[{json.dumps(domain)}].{name} == {json.dumps(value)}"


def _comparison(written: str) -> Comparison | None:
    if (found := _AMOUNT.fullmatch(written)) and found["part"] == "capacity":
        with suppress(ValueError):
            amount = parse_amount(MEMORY, found["value"][1:-1])
            return Comparison(_fact(found), found["operator"], amount)
    elif (found := _PLAIN.fullmatch(written)) and found["part"] != "capacity":
        text = found["value"]
        value = text[1:-1] if text[0] in "'\"" else json.loads(text)
        return Comparison(_fact(found), found["operator"], value)
    return None


def _fact(found: re.Match[str]) -> str:
    return f"{found['part']}/{found['domain'][1:-1]}/{found['name']}" if found["part"] else DRIVER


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


class _SliceSpec(Fields):
    driver: str = ""
    node_name: str = ""
    pool: _Pool = msgspec.field(default_factory=_Pool)
    devices: list[_Device] = []


class _Slice(Object):
    spec: _SliceSpec = msgspec.field(default_factory=_SliceSpec)


def _read_resource_slice(found: _Slice) -> Slice:
    spec = found.spec
    devices = (_device(one, spec, f"spec.devices[{at}]") for at, one in enumerate(spec.devices))
    pool = spec.pool
    return Slice(
        (spec.driver, pool.name), pool.generation, tuple(devices), pool.resource_slice_count
    )


def _device(device: _Device, spec: _SliceSpec, where: str) -> Device:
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
