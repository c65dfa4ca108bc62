"""Nodes."""

from sys import intern

import msgspec

from gpu_spawner.core.model import constraints
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpus import withdrawn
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


def leaving_patch(leaving: bool) -> Json:
    """Return a patch to cordon or uncordon a node. The annotation marks the cordon as ours."""
    return {
        "metadata": {"annotations": {LEAVING: "true" if leaving else None}},
        "spec": {"unschedulable": leaving},
    }


NODES = Kind(Resource("v1", "Node", namespaced=False), _Node, _read)
