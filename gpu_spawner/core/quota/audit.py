"""Quota that is valid, and is applied as written, but cannot do what its author meant."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Set

from gpu_spawner.core.model.quantity import format_amount
from gpu_spawner.core.model.resources import CPU, MEMORY, PODS, is_extended, model_of
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.quota.tree import Problem, Tree

# Every kubelet has these, even where a pool's definition or a file leaves them out.
_ON_EVERY_NODE = frozenset({CPU, MEMORY, PODS, "ephemeral-storage"})


def overcommitted(tree: Tree) -> Iterator[Problem]:
    """Each node that has less of a resource than its children are guaranteed in all."""
    promised: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for node in tree.nodes.values():
        if not node.fault:
            promised[node.parent].update(node.amounts)
    for parent in tree.nodes.values():
        for resource, amount in promised[parent.name].items():
            over = amount > parent.amounts[resource] and tree.counts(parent, resource)
            if over and not parent.fault:
                wanted, has = (
                    format_amount(resource, n) for n in (amount, parent.amounts[resource])
                )
                message = (
                    f'QuotaSubtree {parent.source}: the guarantees under "{parent.name}" add up to '
                    f"{wanted} {resource}, but it has {has}, so they cannot all be kept. "
                    f'Lower them, or raise "{parent.name}" to {wanted}.'
                )
                yield Problem(parent.source, message, warning=True)


def unsupplied(tree: Tree, supplied: Set[str]) -> Iterator[Problem]:
    """Each resource that the tree limits and that is not among all those that the cluster has."""
    known = supplied | _ON_EVERY_NODE
    models = {resource.lower() for resource in known if model_of(resource)}
    sources: dict[str, str] = {}
    for node in tree.nodes.values():
        for resource in sorted(node.amounts.keys() - known):
            if not (model_of(resource) and resource.lower() in models):
                sources.setdefault(resource, node.source)
    for resource, source in sources.items():
        alike = {one for one in known if bool(model_of(one)) == bool(model_of(resource))}
        devices = ", ".join(sorted(filter(is_extended, alike)))
        fix = f" Remove it, or use one of: {devices}." if devices else " Correct or remove it."
        message = (
            f'QuotaSubtree {source}: no node or pool has "{resource}", so the quota on it in tree '
            f'"{tree.name}" limits nothing.{suggest(resource, alike) or fix}'
        )
        yield Problem(source, message, warning=True)
