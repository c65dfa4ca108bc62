"""All that an admin should be told about the quota trees of one cluster."""

from gpu_spawner.core.model.gpu_model import model_on, names_on
from gpu_spawner.core.model.resources import BY_MODEL
from gpu_spawner.core.quota import audit
from gpu_spawner.core.quota.tree import Problem
from gpu_spawner.core.scheduling.snapshot import Snapshot


def quota_problems(snapshot: Snapshot) -> list[Problem]:
    problems, supplied = list(snapshot.forest.problems), _supplied(snapshot)
    for tree in snapshot.forest.trees.values():
        problems += audit.overcommitted(tree)
        if supplied:
            problems += audit.unsupplied(tree, supplied)
    return problems


def _supplied(snapshot: Snapshot) -> set[str] | None:
    """Every resource that a node has or may come to have, if that can be known."""
    nodes = [*snapshot.nodes, *(pool.template for pool in snapshot.pools)]
    unread_pools = "pools" in snapshot.settings.faults or any(pool.fault for pool in snapshot.pools)
    if not nodes or unread_pools or snapshot.capacity_unseen or snapshot.may_grow_unseen:
        return None
    advertised = {resource for node in nodes for resource in (*node.allocatable, *node.unhealthy)}
    models: dict[str, str] = {}  # by its name in lower case
    for node in nodes if snapshot.forest.models else ():
        for resource in snapshot.settings.gpus(node.in_service().allocatable):
            model = model_on(node.labels, resource)
            models = {name: name for name in names_on(node.labels, resource)} | models
            models[model.id.lower()] = model.id
    return advertised | snapshot.dra_resources | {BY_MODEL + name for name in models.values()}
