"""Dynamic Resource Allocation: devices, their classes, and claims to them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

# No real node has these. We add them to our own record of one, from its ResourceSlices.
MODEL_LABEL = "gpu-spawner/device-model"
MEMORY_LABEL = "gpu-spawner/device-memory"  # MiB
# On a node of several models, a resource's name follows this, and the value is "model:MiB,...".
MODELS_LABEL = "gpu-spawner/device-models/"
# Nor has any node a selector's text under this label, by which a claim says that nothing matches.
UNMATCHED = "gpu-spawner/unmatched"
# With a class's name after it, this is a resource name that asks for devices of that class.
CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"
DRIVER = "driver"

# Amounts with this prefix take room and no quota. They have no "/", so none is taken for a device.
ROOM_ONLY = "dra:"
CARD_PARTS = ROOM_ONLY + "parts"  # what the partitions of one card share
WHOLE_CARD = 1_000_000

DeviceId = tuple[str, str, str]  # driver, pool, name
Value = str | int | bool
Labels = Mapping[str, str]


class DeviceKind(NamedTuple):
    """The devices of one resource: those of one model, or else all."""

    resource: str = ""
    model: str = ""

    @property
    def counted_as(self) -> str:
        """The name under which a node's amounts have them."""
        by_model = f"{ROOM_ONLY}{self.resource.replace('/', ':')}:{self.model}"
        return by_model if self.model else self.resource


ANY_KIND = DeviceKind()


class Narrowing(NamedTuple):
    """A selector that is added to one request of a template, to hold it to one kind of device."""

    template: str
    request: int
    expression: str


@dataclass(frozen=True, slots=True)
class Device:
    id: DeviceId
    node: str  # empty if it is not local to one
    # By DRIVER, "attributes/<domain>/<name>" or "capacity/<domain>/<name>".
    facts: Mapping[str, Value] = field(default_factory=dict)
    resource: str = ""  # the name that its vendor's device plugin gives it, if it is a GPU
    model_key: str = ""  # the fact that names its model
    model: str = ""  # as a node's label spells it, so that it has one name in a mixed cluster
    memory: int = 0  # MiB
    healthy: bool = True
    countable: bool = True  # false if it can be shared, or is another form of some other device
    counter_set: str = ""  # that it shares with the other ways of cutting up its card
    consumes: Mapping[str, int] = field(default_factory=dict)  # of those counters
    resource_selector: str = ""  # CEL for the devices of its resource
    model_selector: str = ""  # and for those of its model among them


@dataclass(frozen=True, slots=True, eq=False)
class Slice:
    """A ResourceSlice. Comparing by identity makes it cheap to notice that none has changed."""

    pool: tuple[str, str]  # driver, name
    generation: int
    devices: tuple[Device, ...]
    count: int = 1  # of the slices that make up this generation
    counters: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by counter set
    node: str = ""
    withdrawn: bool = False  # it has been deleted, and its node has not


@dataclass(frozen=True, slots=True)
class DeviceFilter:
    """A list of CEL selectors, all of which must hold."""

    expressions: tuple[str, ...] = ()
    # Returns whether an expression holds for a device, or None if it cannot be evaluated.
    evaluate: Callable[[str, Device], bool | None] = field(default=lambda *_: None, compare=False)
    facts: tuple[tuple[str, Value], ...] = ()  # in a claim of our own, which needs no CEL

    @property
    def text(self) -> str:
        facts = (f"{fact} == {value!r}" for fact, value in self.facts)
        return " && ".join(" ".join(one.split()) for one in (*self.expressions, *facts))

    def matches(self, device: Device) -> bool | None:
        answers = [self.evaluate(one, device) for one in self.expressions]
        answers += (device.facts.get(fact) == value for fact, value in self.facts)
        return False if False in answers else None if None in answers else True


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


def cards_on(labels: Labels, resource: str) -> dict[str, Labels]:
    """Return labels that describe each model on a node: its own, under "", unless it has several.

    Feature discovery labels a node of several models after just one of them.
    """
    if not (listed := labels.get(MODELS_LABEL + resource)):
        return {"": labels}
    cards = (one.split(":") for one in listed.split(","))
    return {model: {MODEL_LABEL: model, MEMORY_LABEL: memory} for model, memory in cards}


def by_card(
    labels: Labels, resource: str, amounts: Mapping[str, int]
) -> Iterator[tuple[Labels, int]]:
    """Yield the labels of each model on a node, and how many of `amounts` are of that model."""
    cards, count = cards_on(labels, resource), amounts.get(resource, 0)
    for model, own in cards.items():
        of_model = amounts.get(DeviceKind(resource, model).counted_as, 0)
        yield own, count if len(cards) == 1 else min(count, of_model)
