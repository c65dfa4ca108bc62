"""Steering a pod to the nodes where we expect it, without ever holding it back."""

from collections.abc import Sequence

from gpu_spawner.core.model.constraints import NODE_NAME
from gpu_spawner.formats.kind import Json


def prefer(spec: Json, nodes: Sequence[str]) -> None:
    for name in nodes:
        affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        preferred = affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
        field = {"key": NODE_NAME, "operator": "In", "values": [name]}
        preferred.append({"weight": 100, "preference": {"matchFields": [field]}})
