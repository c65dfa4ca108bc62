"""The GPUs that DRA drivers publish, put in the terms of a device plugin.

A node's devices become an amount of a resource such as nvidia.com/gpu, so room and quota need no
second arithmetic. What keeps claims and limits to their own nodes is a label and a selector.

Two more amounts say what that count cannot: how many of the devices are of each model, and how
much is left of the cards that can be cut up on demand.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from operator import attrgetter
from typing import TypeVar

from gpu_spawner.core.fit.nodes import SHAPES_REMEMBERED
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.constraints import NODE_NAME, Requirement, Selector
from gpu_spawner.core.model.dra import (
    ANY_KIND,
    CARD_PARTS,
    MEMORY_LABEL,
    MODEL_LABEL,
    MODELS_LABEL,
    UNMATCHED,
    WHOLE_CARD,
    Device,
    DeviceClass,
    DeviceId,
    DeviceKind,
    DeviceRequest,
    Narrowing,
    Requests,
    Slice,
)
from gpu_spawner.core.model.resources import NOTHING, Resources, total

KNOWN_CLASSES = {
    "gpu.nvidia.com": "nvidia.com/gpu",
    "gpu.amd.com": "amd.com/gpu",
    "gpu.intel.com": "gpu.intel.com/i915",
}
# A resource's name follows this in a label, whose value says how pods get it on that node.
_GIVEN_BY = "gpu-spawner/given-by/"
_CLAIMS, _EITHER = "claims", "either"

K = TypeVar("K")
_Card = tuple[str, str, str]  # driver, pool, counter set


@dataclass(frozen=True, slots=True)
class Need:
    """What a pod's ResourceClaims come to, as amounts and node selectors."""

    amounts: Resources = NOTHING
    selectors: tuple[Selector, ...] = ()
    unsure: bool = False  # only the scheduler can tell whether there is room
    uncounted: str = ""  # why the amounts are not known
    unmet: bool = False  # no node publishes so many of these devices
    room: Resources = NOTHING  # what they take beside `amounts`, and are not charged for
    kinds: tuple[DeviceKind, ...] = ()  # that they could be held to
    narrowed: tuple[Narrowing, ...] = ()  # what holds them to one
    surplus: Resources = NOTHING  # the part of `amounts` that is there as it may get any of several

    @property
    def devices(self) -> Resources:
        """As many devices as it will get, of one of the resources that they may be."""
        return (self.amounts - self.surplus).positive()

    def __add__(self, other: "Need") -> "Need":
        if self is NO_NEED or other is NO_NEED:
            return other if self is NO_NEED else self
        return Need(
            self.amounts + other.amounts,
            tuple(dict.fromkeys((*self.selectors, *other.selectors))),
            self.unsure or other.unsure,
            self.uncounted or other.uncounted,
            self.unmet or other.unmet,
            self.room + other.room,
            tuple(dict.fromkeys((*self.kinds, *other.kinds))),
            (*self.narrowed, *other.narrowed),
            self.surplus + other.surplus,
        )


NO_NEED = Need()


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
        current = _current_slices(slices)
        self._counters = {(*s.pool, name): s.counters[name] for s in current for name in s.counters}
        devices = (self._as_counted(device, one) for one in current for device in one.devices)
        self._devices = {device.id: device for device in devices if device.resource}
        self.pools = frozenset(one.pool for one in slices)
        room = [device for device in self._devices.values() if _is_room(device)]
        self._on_node = _grouped(room, attrgetter("node"))
        self._on_card = _grouped((one for one in room if one.counter_set), _card_of)
        self._parts = {k: n for card in self._on_card for k, n in self._parts_of(card).items()}
        self._sizes = Counter((d.node, kind) for d in room for kind in _kinds_of(d))
        self._totals = Counter((device.node, device.resource) for device in room)
        self.listed = Resources(Counter(device.resource for device in room))
        self.resources = frozenset(self.listed)
        # The models that some node has beside another of the same resource.
        self._mixed = {k for (at, k), n in self._sizes.items() if n < self._totals[at, k.resource]}
        self._of_class = cache(self._find_class)
        self._matches = lru_cache(SHAPES_REMEMBERED)(self._find_matches)
        self.has_counters = bool(self._on_card)
        self._left = lru_cache(SHAPES_REMEMBERED)(self._left_on)
        self._equipped: dict[str, tuple[Node, Node]] = {}
        self.held = lru_cache(len(self._devices))(self._held)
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

    def _held(self, allocated: tuple[DeviceId, ...]) -> tuple[str, Resources]:
        """Return the node that these devices are on, and the room that they take there."""
        found = [device for device in map(self._devices.get, allocated) if device and device.node]
        taken = (device for device in found if device.countable and device.healthy)
        return found[0].node if found else "", total(map(self._taken_by, taken))

    def overlaps(self, allocations: Mapping[K, Sequence[DeviceId]]) -> dict[K, Resources]:
        """Return the other devices that each allocation puts out of use, by using their counters.

        A device that several of them overlap is put down to the first.
        """
        found: dict[K, Resources] = {}
        taken: dict[_Card, tuple[DeviceId, ...]] = {}
        for key, allocated in allocations.items():
            for device in filter(None, map(self._devices.get, allocated)):
                if (card := _card_of(device)) in self._on_card:
                    before = taken.get(card, ())
                    after = taken[card] = (*before, device.id)
                    lost = self._left(card, before) - self._left(card, after)
                    lost -= self.held((device.id,))[1]
                    found[key] = found.get(key, NOTHING) + lost.positive()
        return found

    def _as_counted(self, device: Device, listed_in: Slice) -> Device:
        if listed_in.withdrawn:
            device = replace(device, healthy=False)
        if device.counter_set and _card_of(device) not in self._counters:
            device = replace(device, countable=False)
        for name, resource in self._named.items():
            if name in self.classes and _selects(self.classes[name], device):
                return replace(device, resource=resource)
        return device

    def _parts_of(self, card: _Card) -> dict[DeviceId, int]:
        """Return each device's part of its card, by the counter that most of them consume."""
        devices, whole = self._on_card[card], self._counters[card]
        users = Counter(name for one in devices for name, n in one.consumes.items() if n)
        name = max(whole, key=lambda name: (users[name], name == "memory"), default="")
        size = whole.get(name) or 1
        return {one.id: WHOLE_CARD * one.consumes.get(name, 0) // size for one in devices}

    def _taken_by(self, device: Device) -> Resources:
        taken = Resources(dict.fromkeys(_kinds_of(device).values(), 1))
        if device.id in self._parts:
            taken[CARD_PARTS] = self._parts[device.id]
        return taken

    def _at_once(self, devices: Iterable[Device], beside: Sequence[DeviceId] = ()) -> Resources:
        """Return how many of each kind could be allocated together, as their counters allow."""
        used: dict[tuple[_Card, str], Resources] = {}
        taken = total(Resources(self._devices[one].consumes) for one in beside)
        found = Resources()
        for device in devices:
            if device.counter_set:
                key = _card_of(device), device.resource
                after = used.get(key, taken) + Resources(device.consumes)
                whole = self._counters[key[0]]
                if device.id in beside or any(after[n] > whole.get(n, 0) for n in device.consumes):
                    continue
                used[key] = after
            for name in _kinds_of(device).values():
                found[name] += 1
        return found

    def _left_on(self, card: _Card, taken: tuple[DeviceId, ...]) -> Resources:
        return self._at_once((one for one in self._on_card[card] if one.healthy), taken)

    def _equip(self, node: Node) -> Node:
        # Where a device plugin runs too, it offers the same cards, so its count stands.
        plugin = node.allocatable.positive()
        devices = [d for d in self._on_node[node.name] if d.healthy or not plugin[d.resource]]
        labels, model = dict(node.labels), _one_model(devices)
        if model:
            labels |= {MODEL_LABEL: model, MEMORY_LABEL: str(max(d.memory for d in devices))}
        for resource, own in _grouped(devices, attrgetter("resource")).items():
            either = plugin[resource] or resource in self.served_as_limits
            labels[_GIVEN_BY + resource] = _EITHER if either else _CLAIMS
            if not model and all(device.model for device in own):
                models = _grouped(own, attrgetter("model")).items()
                cards = (f"{name}:{min(d.memory for d in alike)}" for name, alike in models)
                labels[MODELS_LABEL + resource] = ",".join(cards)
        listed = Resources({r: n for r, n in self._at_once(devices).items() if not plugin[r]})
        healthy = self._at_once(device for device in devices if device.healthy)
        offered = Resources({name: healthy[name] for name in listed}).positive()
        cards_here = {_card_of(one) if one.counter_set else one.id for one in devices}
        others = Resources({r: n for r, n in node.unhealthy.items() if not listed[r]})
        parts = Resources({CARD_PARTS: WHOLE_CARD * len(cards_here)})
        return replace(
            node,
            allocatable=node.allocatable + offered + parts,
            unhealthy=others + (listed - offered).positive(),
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

    def _need(self, requests: Requests, kind: DeviceKind = ANY_KIND, template: str = "") -> Need:
        """Return the need of a claim, with each request that can be held to `kind` held to it."""
        found = NO_NEED
        for index, choices in enumerate(requests):
            need = reduce(_either, map(self._need_of, choices))
            if kind in need.kinds:
                devices = [d for d in self._matches(choices[0])[0] if kind in _kinds_of(d)]
                narrowing = Narrowing(template, index, _selector_of(kind, devices[0]))
                need = replace(self._sure(kind, devices, choices[0].count), narrowed=(narrowing,))
            found += need
        return found

    def _find_matches(self, request: DeviceRequest) -> tuple[list[Device], bool]:
        """Return the devices that may meet a request, and whether all of them surely do."""
        found, all_sure = [], True
        for device, is_sure in self._of_class(request.device_class):
            if (answer := request.filter.matches(device)) is not False:
                found.append(device)
                all_sure = all_sure and is_sure and bool(answer)
        return found, all_sure

    def _find_class(self, name: str) -> list[tuple[Device, bool]]:
        """Return the devices that a class may have, each with whether it surely does."""
        found = self.classes[name]
        answers = ((one, found.filter.matches(one)) for one in self._devices.values())
        return [(d, bool(yes)) for d, yes in answers if yes or (yes is None and _selects(found, d))]

    def _need_of(self, request: DeviceRequest) -> Need:
        name = request.device_class
        if not (device_class := self.classes.get(name)):
            return Need(uncounted=f'there is no DeviceClass "{name}". Create it, or name another.')
        if not (of_class := self._of_class(name)):
            return self._without_devices(device_class, request)
        matches, sure = self._matches(request)
        on_node = Counter(device.node for device in matches)
        most = max(on_node.values(), default=0)
        count, is_seen = request.count or most or 1, all(map(_is_room, matches))
        sure = sure and is_seen and request.plain
        sure = sure and bool(request.count or len(set(on_node.values())) <= 1)
        kinds = self._kinds_among(matches) if sure else {}
        for kind, devices in kinds.items():
            if len(devices) == len(matches):
                # It need not be held to a model, though on a node of several it can be.
                models = [one for one in kinds if one != kind and request.count]
                return replace(self._sure(kind, devices, count), kinds=tuple(models))
        if is_seen and count > most:
            amounts = Resources({(matches[0] if matches else of_class[0][0]).resource: count})
            asked = f"{count} of class {name}, {request.filter.text}".removesuffix(", ")
            unmatched = Selector(((Requirement(UNMATCHED, "In", (asked,)),),))
            return Need(amounts, (unmatched,), unmet=True)
        # The scheduler chooses, so each resource is charged the most that it could give of it.
        sizes = Counter((device.node, device.resource) for device in matches)
        amounts = Resources()
        for (_, resource), size in sizes.items():
            amounts[resource] = max(amounts[resource], min(count, size) if is_seen else count)
        surplus = (
            (amounts - Resources({matches[0].resource: count})) if len(amounts) > 1 else NOTHING
        )
        open_to = tuple(kinds) if request.count else ()
        return Need(amounts, unsure=True, kinds=open_to, surplus=surplus)

    def _kinds_among(self, matches: list[Device]) -> dict[DeviceKind, list[Device]]:
        """Return the kinds that these devices are made up of, smallest first, if they are.

        A count of a node's free devices says nothing of which ones they are, so a kind is of use
        only if all of a node's devices of that kind are among them.
        """
        found: dict[DeviceKind, list[Device]] = {}
        resources = _grouped(sorted(matches, key=attrgetter("memory")), attrgetter("resource"))
        for resource, devices in resources.items():
            models = _grouped(devices, lambda one: DeviceKind(one.resource, one.model))
            if self._is_all(DeviceKind(resource), devices):
                mixed = {kind: alike for kind, alike in models.items() if kind in self._mixed}
                found |= {**mixed, DeviceKind(resource): devices}
            elif all(self._is_all(kind, alike) for kind, alike in models.items()):
                found |= models
            else:
                return {}
        # A selector must tell each from the others, which it cannot where a setting names them.
        selectors = [{_selector_of(kind, one) for one in found[kind]} for kind in found]
        distinct = len(set().union(*selectors)) == sum(map(len, selectors)) == len(found)
        return found if distinct else {k: v for k, v in found.items() if len(v) == len(matches)}

    def _is_all(self, kind: DeviceKind, devices: list[Device]) -> bool:
        on_node = Counter(device.node for device in devices)
        return all(count == self._sizes[node, kind] for node, count in on_node.items())

    def _sure(self, kind: DeviceKind, devices: list[Device], count: int | None) -> Need:
        """Return the need for some of these devices, which are all of a kind on their nodes."""
        on_node, count = Counter(device.node for device in devices), count or 1
        room = Resources({kind.counted_as: 1} if kind in self._mixed else {})
        if parts := [self._parts[device.id] for device in devices if device.id in self._parts]:
            room[CARD_PARTS] = min(parts)
        selector = self._selector(kind.resource, set(on_node))
        amounts, unmet = Resources({kind.resource: count}), count > max(on_node.values())
        return Need(amounts, (selector,), unmet=unmet, room=room * count)

    def _without_devices(self, device_class: DeviceClass, request: DeviceRequest) -> Need:
        """Return the need for a class that has no devices.

        Its driver may be restarting or its pool at zero. Or it may not be for GPUs at all.
        """
        name, written = device_class.name, device_class.filter
        resource = self._named.get(name) or KNOWN_CLASSES.get(name)
        if resource and request.count:
            return Need(Resources({resource: request.count}), unsure=True)
        if resource or any(_mentions(written.text, one) for one in KNOWN_CLASSES):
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


def _current_slices(slices: Sequence[Slice]) -> list[Slice]:
    """Return each pool's slices. Its last generation stands until the new one is whole."""
    edition = attrgetter("pool", "withdrawn", "generation")
    arrived = Counter(map(edition, slices))

    def merit(one: Slice) -> tuple[bool, bool, int]:
        return arrived[edition(one)] >= one.count, not one.withdrawn, one.generation

    newest = {one.pool: edition(one) for one in sorted(slices, key=merit)}
    return [one for one in slices if edition(one) == newest[one.pool]]


def _selects(device_class: DeviceClass, device: Device) -> bool:
    """Return whether a class has a device. A selector that we cannot evaluate is taken to be about
    the drivers that it names."""
    answer = device_class.filter.matches(device)
    return _mentions(device_class.filter.text, device.id[0]) if answer is None else answer


def _mentions(selector: str, driver: str) -> bool:
    """Return whether CEL names a driver, in full or as in `device.driver.startsWith('gpu.')`."""
    starts = re.findall(r"""driver\.startsWith\(\s*["'](.*?)["']""", selector)
    return driver in selector or driver.startswith(tuple(starts))


def _is_room(device: Device) -> bool:
    return bool(device.node) and device.countable


def _card_of(device: Device) -> _Card:
    return device.id[0], device.id[1], device.counter_set


@lru_cache(SHAPES_REMEMBERED)
def _kinds(resource: str, model: str) -> Mapping[DeviceKind, str]:
    return {one: one.counted_as for one in (DeviceKind(resource), DeviceKind(resource, model))}


def _kinds_of(device: Device) -> Mapping[DeviceKind, str]:
    """Return the kinds that a device is of, each with the name under which it is counted."""
    return _kinds(device.resource, device.model)


def _selector_of(kind: DeviceKind, device: Device) -> str:
    return device.model_selector if kind.model else device.resource_selector


def _grouped(devices: Iterable[Device], key: Callable[[Device], K]) -> dict[K, list[Device]]:
    groups: dict[K, list[Device]] = {}
    for device in devices:
        groups.setdefault(key(device), []).append(device)
    return groups


def _one_model(devices: Iterable[Device]) -> str:
    models = {device.model for device in devices}
    return models.pop() if len(models) == 1 else ""


def _either(one: Need, other: Need) -> Need:
    """Return the need of a choice between two. The scheduler chooses, so the larger is charged."""
    amounts, uncounted = one.amounts.at_least(other.amounts), one.uncounted or other.uncounted
    if one.unmet and other.unmet:
        return replace(other, kinds=())
    larger = max(one.devices, other.devices, key=lambda devices: sum(devices.values()))
    surplus = amounts - larger if len(amounts) > 1 else NOTHING
    return Need(amounts, unsure=bool(amounts), uncounted=uncounted, surplus=surplus)


# Most snapshots follow a change to something else, and share the inventory of the last.
inventory_of = lru_cache(maxsize=2)(Inventory)
