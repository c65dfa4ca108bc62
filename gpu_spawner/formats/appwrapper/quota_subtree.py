"""QuotaSubtrees, each of which holds some nodes of a quota tree."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gpu_spawner.core.model.resources import CPU, NOTHING, Resources
from gpu_spawner.core.quota.tree import CpuUnit, QuotaNode
from gpu_spawner.formats.kind import (
    Fields,
    FormatError,
    Json,
    Kind,
    Object,
    Quantities,
    Resource,
    Scalar,
    amounts,
    convert,
    text,
)

TREE_LABEL = "tree"
CPU_UNIT = "gpu-spawner/cpu-unit"
# In the status: the `tree` and the `parent` that it had when it was last part of a whole tree.
LAST_VALID = "lastValid"

_UNITS = {"cores": CpuUnit.QUANTITY, "millicores": CpuUnit.MILLICORES}


class _Quotas(Fields):
    hard_limit: bool = False
    requests: dict[str, Any] = {}


class _Child(Fields):
    name: Scalar = ""
    quotas: _Quotas = msgspec.field(default_factory=_Quotas)


class _Spec(Fields):
    parent: Scalar = ""
    children: list[_Child] = []


class _Subtree(Object):
    api_version: str = "ibm.com/v1"
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: Json = {}


@dataclass(frozen=True, slots=True)
class Subtree:
    namespace: str
    name: str
    nodes: tuple[QuotaNode, ...]
    message: str = ""  # what its status says now

    @property
    def fault(self) -> str:
        return next((node.fault for node in self.nodes if node.fault), "")


def _read(subtree: _Subtree) -> Subtree:
    meta = subtree.metadata
    children = subtree.spec.children if meta.label(TREE_LABEL) else []
    nodes = tuple(_node(subtree, index, child) for index, child in enumerate(children))
    return Subtree(meta.namespace, meta.name, nodes, subtree.status.get("message", ""))


def _node(subtree: _Subtree, index: int, child: _Child) -> QuotaNode:
    meta, requests = subtree.metadata, child.quotas.requests
    node = QuotaNode(
        name=text(child.name).strip(),
        amounts=Resources(dict.fromkeys(requests, 0)),
        parent=text(subtree.spec.parent).strip(),
        hard=child.quotas.hard_limit,
        tree=meta.label(TREE_LABEL),
        source=meta.key,
        last_parent=_last_parent(subtree.status, meta.label(TREE_LABEL)),
    )
    where = f"spec.children[{index}].quotas.requests"
    try:
        if not node.name:
            raise FormatError(f"spec.children[{index}].name is missing. Name the quota node.")
        unit = _cpu_unit(meta.annotation(CPU_UNIT))
        quantities = convert(requests, Quantities, where)
        bare = str(quantities.get(CPU, "")).strip().removesuffix(".0").isdecimal()
        if bare and unit == "millicores":
            quantities[CPU] = f"{str(quantities[CPU]).strip()}m"
        cpu_unit = _UNITS.get(unit)
        if not unit and CPU in quantities:
            ambiguous = bare and subtree.api_version == "ibm.com/v1"
            cpu_unit = CpuUnit.BARE if ambiguous else CpuUnit.QUANTITY
        return replace(node, amounts=amounts(quantities, where), cpu_unit=cpu_unit)
    except FormatError as error:
        return replace(node, fault=f"QuotaSubtree {meta.key}: {error}")


def _last_parent(status: object, tree: str) -> str | None:
    last = status.get(LAST_VALID) if isinstance(status, dict) else None
    valid_here = isinstance(last, dict) and last.get("tree") == tree
    return str(last.get("parent", "")) if last and valid_here else None


def _cpu_unit(annotation: str) -> str:
    unit = annotation.strip().lower()
    if unit and unit not in _UNITS:
        raise FormatError(f'annotation {CPU_UNIT}: "{annotation}" is neither cores nor millicores.')
    return unit


def _salvage(document: Json, fault: str) -> Subtree:
    """Keep an unreadable subtree's tree in being: with no tree, nothing would be limited."""
    meta = convert(document, Object).metadata
    tree, fault = meta.label(TREE_LABEL), f"QuotaSubtree {meta.key}: {fault}"
    last_parent = _last_parent(document.get("status"), tree)
    node = QuotaNode("", NOTHING, tree=tree, source=meta.key, fault=fault, last_parent=last_parent)
    return Subtree(meta.namespace, meta.name, (node,) if tree else ())


QUOTA_SUBTREES = Kind(Resource("ibm.com/v1", "QuotaSubtree"), _Subtree, _read, _salvage)
# MCAD's later releases kept the format and changed the group.
LATER_SUBTREES = (
    QUOTA_SUBTREES.also_in("quota.codeflare.dev/v1alpha1"),
    QUOTA_SUBTREES.also_in("quota.codeflare.dev/v1"),
)
