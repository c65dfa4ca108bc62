"""Dynamic Resource Allocation: devices, their classes, and claims to them."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field

# No real node has these. We add them to our own record of one, from its ResourceSlices.
MODEL_LABEL = "gpu-spawner/device-model"
MEMORY_LABEL = "gpu-spawner/device-memory"  # MiB
# With a class's name after it, this is a resource name that asks for devices of that class.
CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"
DRIVER = "driver"

DeviceId = tuple[str, str, str]  # driver, pool, name
Value = str | int | bool

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}


@dataclass(frozen=True, slots=True)
class Device:
    id: DeviceId
    node: str  # empty if it is not local to one
    # By DRIVER, "attributes/<domain>/<name>" or "capacity/<domain>/<name>".
    facts: Mapping[str, Value] = field(default_factory=dict)
    resource: str = ""  # the name that its vendor's device plugin gives it, if it is a GPU
    model_key: str = ""  # the fact that names its model
    memory: int = 0  # MiB
    healthy: bool = True
    countable: bool = True  # false if it can be shared, or is another form of some other device

    @property
    def model(self) -> str:
        """The model as a node's label spells it, so that it has one name in a mixed cluster."""
        written = str(self.facts.get(self.model_key, ""))
        return "-".join("".join(c for c in written if c.isalnum() or c in " -_.").split())


@dataclass(frozen=True, slots=True, eq=False)
class Slice:
    """A ResourceSlice. Comparing by identity makes it cheap to notice that none has changed."""

    pool: tuple[str, str]  # driver, name
    generation: int
    devices: tuple[Device, ...]
    count: int = 1  # of the slices that make up this generation


@dataclass(frozen=True, slots=True)
class Comparison:
    fact: str
    operator: str
    value: Value

    def holds(self, device: Device) -> bool:
        found = device.facts.get(self.fact)
        return type(found) is type(self.value) and _COMPARISONS[self.operator](found, self.value)


@dataclass(frozen=True, slots=True)
class DeviceFilter:
    """A list of CEL selectors, all of which must hold."""

    comparisons: tuple[Comparison, ...] = ()
    unread: str = ""  # the text of those that we cannot evaluate

    def may_match(self, device: Device) -> bool:
        return all(comparison.holds(device) for comparison in self.comparisons)


@dataclass(frozen=True, slots=True)
class DeviceClass:
    name: str
    filter: DeviceFilter = DeviceFilter()
    extended_resource: str = ""  # the scheduler serves limits of this name from the class


@dataclass(frozen=True, slots=True)
class DeviceRequest:
    device_class: str
    count: int | None = 1  # None for all that match on one node
    filter: DeviceFilter = DeviceFilter()
    plain: bool = True  # false with constraints, tolerations, admin access or part of a device


# Every entry is needed, and any one of an entry's choices will do.
Requests = tuple[tuple[DeviceRequest, ...], ...]


@dataclass(frozen=True, slots=True)
class Claim:
    """A ResourceClaim, or a ResourceClaimTemplate."""

    namespace: str
    name: str
    requests: Requests
    allocated: tuple[DeviceId, ...] = ()


@dataclass(frozen=True, slots=True)
class ClaimUse:
    """One of a pod's `resourceClaims`."""

    claim: str = ""  # with a template, this is known once the pod's own claim has been made
    template: str = ""
    requests: Requests | None = None  # if they come with the pod, and so need no looking up

    @property
    def shared(self) -> bool:
        """Whether other pods may name the same claim."""
        return bool(self.claim and not self.template)
