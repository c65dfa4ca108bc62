"""Nodes."""

import re
from collections.abc import Iterator, Mapping
from sys import intern

import msgspec

from gpu_spawner.core.model import constraints
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpu_catalog import COUNT_LABELS, GIB
from gpu_spawner.core.model.gpus import (
    NVIDIA,
    SHARED_LABEL,
    SIZE_LABEL,
    feature,
    is_known_gpu,
    model_on,
    withdrawn,
)
from gpu_spawner.core.model.resources import Resources, is_extended
from gpu_spawner.formats.kind import (
    Condition,
    Fields,
    Json,
    Kind,
    Object,
    Quantities,
    Resource,
    Scalar,
    amounts,
    seconds,
    text,
)

LEAVING = "gpu-spawner/leaving"

_INTEL = "gpu.intel.com/"
_INTEL_COUNT = re.compile(r"gpu\.intel\.com/device-id\..+\.count")
_AMD_SIZE = re.compile(r"(?:beta\.)?amd\.com/gpu\.vram\.(\d{1,4})G")


class Taint(Fields):
    key: str
    value: Scalar = ""
    effect: str = "NoSchedule"

    def read(self) -> constraints.Taint:
        return constraints.Taint(self.key, text(self.value), self.effect)


class _Spec(Fields):
    taints: list[Taint] = []
    unschedulable: bool = False


class _Status(Fields):
    capacity: Quantities = {}
    allocatable: Quantities | None = None
    conditions: list[Condition] = []


class _Node(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


def _read(node: _Node) -> Node:
    status = node.status
    capacity = amounts(status.capacity, "status.capacity")
    allocatable = capacity
    if status.allocatable is not None:
        allocatable = amounts(status.allocatable, "status.allocatable")
    taints = [taint.read() for taint in node.spec.taints]
    if node.spec.unschedulable:
        taints.append(constraints.CORDON)
    if any(condition.type == "Ready" and not condition.true for condition in status.conditions):
        taints.append(constraints.NOT_READY)
    labels = {intern(key): intern(text(value)) for key, value in node.metadata.labels.items()}
    labels |= dict(_inferred(capacity.at_least(allocatable), labels))
    away = withdrawn(capacity.at_least(allocatable), labels)
    withheld = (capacity - allocatable).positive() | {name: n or 1 for name, n in away.items()}
    return Node(
        name=intern(node.metadata.name),
        allocatable=allocatable,
        labels=labels,
        taints=tuple(dict.fromkeys(taints)),
        unhealthy=Resources({name: n for name, n in withheld.items() if is_extended(name)}),
        uncounted=tuple(name for name, count in away.items() if count is None),
        created=seconds(node.metadata.creation_timestamp),
        machine=node.metadata.annotation("machine.openshift.io/machine"),
        leaving=node.spec.unschedulable and LEAVING in node.metadata.annotations,
    )


def _inferred(capacity: Resources, labels: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield labels for what a node shows of its GPUs, but states in no one label's value."""
    gpus = {name: count for name, count in capacity.items() if is_known_gpu(name)}
    for resource, listed in gpus.items():
        cards = size = 0
        if resource.startswith(_INTEL):
            # One node may have cards under both of Intel's drivers, and its labels count them all.
            listed = sum(count for name, count in gpus.items() if name.startswith(_INTEL))
            cards = _intel_cards(labels)
            size = cards and _number(labels.get(f"{_INTEL}memory.max", "")) // cards >> 20
        elif resource.startswith("amd.com/"):
            # Cards of several sizes are counted in the keys, and a pod may be given the smallest.
            sizes = filter(None, map(_AMD_SIZE.fullmatch, labels))
            size = GIB * min((int(found[1]) for found in sizes), default=0)
        elif resource == NVIDIA:
            cards = _nvidia_cards(labels, listed)
        if size:
            yield SIZE_LABEL + resource, str(size)
        if 0 < cards < listed and model_on(labels, resource).whole:
            yield SHARED_LABEL + resource, "true"


def _intel_cards(labels: Mapping[str, str]) -> int:
    """Return how many Intel GPUs the labels count, or 0. No label says that they are shared."""
    # A list that outgrows a label goes on in `gpu-numbers2`, after a Z. `cards` is just cut short.
    parts = (labels.get(f"{_INTEL}gpu-numbers{part}", "") for part in ("", *"23456789"))
    numbers = "".join(part.removeprefix("Z") for part in parts)
    return (
        len(re.findall(r"[^.]+", numbers or labels.get(f"{_INTEL}cards", "")))
        or _number(labels.get(f"{_INTEL}device.count", ""))
        or sum(_number(count) for key, count in labels.items() if _INTEL_COUNT.fullmatch(key))
    )


def _nvidia_cards(labels: Mapping[str, str], listed: int) -> int:
    """Return how many NVIDIA GPUs the labels count, or 0 if they may have missed some."""
    if cards := max(_number(labels.get(key, "")) for key in COUNT_LABELS):
        return cards
    if feature(labels, NVIDIA, "sharing-strategy") == "none":
        return 0
    # Feature discovery counts only one of a node's models, so a few more may be whole cards too.
    cards = _number(feature(labels, NVIDIA, "count"))
    return cards if cards and listed >= 4 * cards and listed % cards == 0 else 0


def _number(written: str) -> int:
    return int(written) if written.isdecimal() and len(written) < 20 else 0


def leaving_patch(leaving: bool) -> Json:
    """Return a patch to cordon or uncordon a node. The annotation marks the cordon as ours."""
    return {
        "metadata": {"annotations": {LEAVING: "true" if leaving else None}},
        "spec": {"unschedulable": leaving},
    }


NODES = Kind(Resource("v1", "Node", namespaced=False), _Node, _read)
