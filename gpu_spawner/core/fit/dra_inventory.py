"""The GPUs that DRA drivers publish, put in the terms of a device plugin.

A node's devices become an amount of a resource such as nvidia.com/gpu, so room and quota need no
second arithmetic. What keeps claims and limits to their own nodes is a label and a selector.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from gpu_spawner.core.fit.nodes import SHAPES_REMEMBERED
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.constraints import NODE_NAME, Requirement, Selector
from gpu_spawner.core.model.dra import (
    MEMORY_LABEL,
    MODEL_LABEL,
    Device,
    DeviceClass,
    DeviceId,
    DeviceRequest,
    Requests,
    Slice,
)
from gpu_spawner.core.model.resources import NOTHING, Resources

KNOWN_CLASSES = {
    "gpu.nvidia.com": "nvidia.com/gpu",
    "gpu.amd.com": "amd.com/gpu",
    "gpu.intel.com": "gpu.intel.com/i915",
}
# A resource's name follows this in a label, whose value says how pods get it on that node.
_GIVEN_BY = "gpu-spawner/given-by/"
_CLAIMS, _EITHER = "claims", "either"


@dataclass(frozen=True, slots=True)
class Need:
    """What a pod's ResourceClaims come to, as amounts and node selectors."""

    amounts: Resources = NOTHING
    selectors: tuple[Selector, ...] = ()
    unsure: bool = False  # only the scheduler can tell whether there is room
    uncounted: str = ""  # why the amounts are not known
    unmet: bool = False  # no node publishes so many of these devices

    def __add__(self, other: "Need") -> "Need":
        return Need(
            self.amounts + other.amounts,
            tuple(dict.fromkeys((*self.selectors, *other.selectors))),
            self.unsure or other.unsure,
            self.uncounted or other.uncounted,
            self.unmet or other.unmet,
        )


def takes_limits(resource: str) -> Selector:
    """Return a selector for the nodes on which a container's limit can get this resource."""
    return Selector(((Requirement(_GIVEN_BY + resource, "NotIn", (_CLAIMS,)),),))


class Inventory:
    """The devices on each node, until a class or slice changes. `named` is `deviceClasses`."""

    def __init__(
        self,
        classes: Iterable[DeviceClass] = (),
        slices: Sequence[Slice] = (),
        named: Iterable[tuple[str, str]] = (),
    ) -> None:
        self.classes = {one.name: one for one in classes}
        extended = {c.name: c.extended_resource for c in self.classes.values()}
        self._named = {name: resource for name, resource in extended.items() if resource}
        self.served_as_limits = set(self._named.values())
        self._named |= named
        devices = map(self._with_resource, _current_devices(slices))
        self._devices = {device.id: device for device in devices if device.resource}
        self.pools = frozenset(one.pool for one in slices)
        self._on_node: dict[str, list[Device]] = {}
        for device in filter(_is_room, self._devices.values()):
            self._on_node.setdefault(device.node, []).append(device)
        self._totals = Counter((d.node, d.resource) for on in self._on_node.values() for d in on)
        self.resources = frozenset(resource for _, resource in self._totals)
        self._equipped: dict[str, tuple[Node, Node]] = {}
        self.need = lru_cache(SHAPES_REMEMBERED)(self._need)
        self.request_for = lru_cache(SHAPES_REMEMBERED)(self._request_for)

    def equip(self, node: Node) -> Node:
        """Return the node with its devices among its resources."""
        if node.name not in self._on_node:
            return node
        known = self._equipped.get(node.name)
        if not known or known[0] is not node:
            known = self._equipped[node.name] = node, self._equip(node)
        return known[1]

    def held(self, allocated: Iterable[DeviceId]) -> tuple[str, Resources]:
        """Return the node that these devices are on, and the room that they take there."""
        found = (self._devices.get(one) for one in allocated)
        taken = [device for device in found if device and _is_room(device) and device.healthy]
        amounts = Resources()
        for device in taken:
            amounts[device.resource] += 1
        return taken[0].node if taken else "", amounts

    def _with_resource(self, device: Device) -> Device:
        for name, resource in self._named.items():
            if name in self.classes and _selects(self.classes[name], device):
                return replace(device, resource=resource)
        return device

    def _equip(self, node: Node) -> Node:
        devices, labels = self._on_node[node.name], dict(node.labels)
        # Where a device plugin runs too, it offers the same cards, so its count stands.
        added = [device for device in devices if not node.allocatable[device.resource]]
        for resource in {device.resource for device in devices}:
            either = node.allocatable[resource] or resource in self.served_as_limits
            labels[_GIVEN_BY + resource] = _EITHER if either else _CLAIMS
        if model := _one_model(devices):
            labels |= {MODEL_LABEL: model, MEMORY_LABEL: str(max(d.memory for d in devices))}
        healthy = Resources(Counter(d.resource for d in added if d.healthy))
        unhealthy = Resources(Counter(d.resource for d in added if not d.healthy))
        others = {r: n for r, n in node.unhealthy.items() if not (healthy[r] or unhealthy[r])}
        return replace(
            node,
            allocatable=node.allocatable + healthy,
            unhealthy=Resources(others) + unhealthy,
            labels=labels,
        )

    def _request_for(self, resource: str, model: str) -> tuple[str, Device] | None:
        """Return the class through which to claim a resource, and a device: of `model`, if any."""
        devices = [d for on in self._on_node.values() for d in on if d.resource == resource]
        example = next((device for device in devices if model and device.model == model), None)

        def merit(one: DeviceClass) -> tuple[int, bool, bool]:
            reach = sum(_selects(one, device) for device in devices)
            return reach, one.name in self._named, one.name in KNOWN_CLASSES

        best = max(sorted(self.classes.values(), key=lambda c: c.name), key=merit, default=None)
        return (best.name, example or devices[0]) if best and merit(best)[0] else None

    def _need(self, requests: Requests) -> Need:
        return sum((reduce(_either, map(self._need_of, choices)) for choices in requests), Need())

    def _need_of(self, request: DeviceRequest) -> Need:
        name = request.device_class
        if not (device_class := self.classes.get(name)):
            return Need(uncounted=f'there is no DeviceClass "{name}". Create it, or name another.')
        of_class = [device for device in self._devices.values() if _selects(device_class, device)]
        matches = [device for device in of_class if request.filter.may_match(device)]
        resources = sorted({device.resource for device in matches or of_class})
        if not resources:
            return self._without_devices(device_class, request)
        on_node = Counter(device.node for device in matches)
        count = request.count or max(on_node.values(), default=1)
        amounts = Resources(dict.fromkeys(resources, count))
        sure = (
            request.plain
            and not (request.filter.unread or device_class.filter.unread)
            and len(resources) == 1
            and all(map(_is_room, matches))
            # A count of a node's free devices says nothing of which ones they are.
            and all(n == self._totals[node, resources[0]] for node, n in on_node.items())
            and (request.count or len(set(on_node.values())) <= 1)
        )
        if not sure:
            return Need(amounts, unsure=True)
        unmet = count > max(on_node.values(), default=0)
        return Need(amounts, (self._selector(resources[0], set(on_node)),), unmet=unmet)

    def _without_devices(self, device_class: DeviceClass, request: DeviceRequest) -> Need:
        """Return the need for a class that has no devices.

        Its driver may be restarting or its pool at zero. Or it may not be for GPUs at all.
        """
        name, written = device_class.name, device_class.filter
        resource = self._named.get(name) or KNOWN_CLASSES.get(name)
        if resource and request.count:
            return Need(Resources({resource: request.count}), unsure=True)
        words = " ".join(f"{one.fact} {one.value}" for one in written.comparisons)
        if resource or any(one in words or _mentions(written.unread, one) for one in KNOWN_CLASSES):
            return Need(uncounted=f'no ResourceSlice has a device of class "{name}" yet.')
        return Need()

    def _selector(self, resource: str, nodes: set[str]) -> Selector:
        """Select these nodes, if possible without names, so that a pool's next one matches too."""
        term = [Requirement(_GIVEN_BY + resource, "Exists")]
        models = {n: _one_model(self._on_node[n]) for n, r in self._totals if r == resource}
        wanted = {models[node] for node in nodes}
        if nodes == models.keys():
            return Selector((tuple(term),))
        if "" not in wanted and nodes == {node for node in models if models[node] in wanted}:
            term.append(Requirement(MODEL_LABEL, "In", tuple(sorted(wanted))))
        else:
            term.append(Requirement(NODE_NAME, "In", tuple(sorted(nodes))))
        return Selector((tuple(term),))


def _current_devices(slices: Sequence[Slice]) -> list[Device]:
    """Return each pool's devices. Its last generation stands until the new one is whole."""
    arrived = Counter((one.pool, one.generation) for one in slices)

    def merit(one: Slice) -> tuple[bool, int]:
        return arrived[one.pool, one.generation] >= one.count, one.generation

    newest = {one.pool: one.generation for one in sorted(slices, key=merit)}
    return [d for one in slices if one.generation == newest[one.pool] for d in one.devices]


def _selects(device_class: DeviceClass, device: Device) -> bool:
    """Return whether a class has a device. A selector that we cannot evaluate is taken to be about
    the drivers that it names."""
    written = device_class.filter
    concerned = not written.unread or written.comparisons or _mentions(written.unread, device.id[0])
    return bool(concerned) and written.may_match(device)


def _mentions(selector: str, driver: str) -> bool:
    """Return whether CEL names a driver, in full or as in `device.driver.startsWith('gpu.')`."""
    starts = re.findall(r"""driver\.startsWith\(\s*["'](.*?)["']""", selector)
    return driver in selector or driver.startswith(tuple(starts))


def _is_room(device: Device) -> bool:
    return bool(device.node) and device.countable


def _one_model(devices: Iterable[Device]) -> str:
    models = {device.model for device in devices}
    return models.pop() if len(models) == 1 else ""


def _either(one: Need, other: Need) -> Need:
    """Return the need of a choice between two. The scheduler chooses, so the larger is charged."""
    amounts = one.amounts.at_least(other.amounts)
    return Need(amounts, unsure=bool(amounts), uncounted=one.uncounted or other.uncounted)


# Most snapshots follow a change to something else, and share the inventory of the last.
inventory_of = lru_cache(maxsize=2)(Inventory)
