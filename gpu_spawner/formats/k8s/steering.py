"""Steering a pod to the nodes where we expect it, without ever holding it back."""

from collections.abc import Sequence

from gpu_spawner.core.model.constraints import NODE_NAME
from gpu_spawner.formats.kind import Json


def prefer(spec: Json, nodes: Sequence[str]) -> None:
    for name in nodes:
        _add_term(spec, "In", [name])


def avoid(spec: Json, nodes: Sequence[str]) -> None:
    _add_term(spec, "NotIn", nodes)


def _add_term(spec: Json, operator: str, nodes: Sequence[str]) -> None:
    """The API server allows one name in each field, and all the fields of a term must match."""
    fields = [{"key": NODE_NAME, "operator": operator, "values": [name]} for name in nodes]
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    preferred = affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
    preferred.append({"weight": 100, "preference": {"matchFields": fields}})
