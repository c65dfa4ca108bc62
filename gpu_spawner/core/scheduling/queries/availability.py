"""How many GPUs of each model there are, and how many are free."""

from dataclasses import dataclass, replace

from gpu_spawner.core.model.dra import MODEL_LABEL, by_card
from gpu_spawner.core.model.gpus import GpuModel, model_on
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.scheduling.admission.allocations import Allocations


@dataclass(frozen=True, slots=True)
class Availability:
    model: GpuModel
    total: int = 0
    free: int = 0
    most: int = 0  # that one pod can have
    grows: bool = False  # a new machine would bring more


def availability(allocations: Allocations, priority: int = 0) -> list[Availability]:
    """Return each model, as a pod of this priority sees it: whole GPUs first, smallest first."""
    snapshot = allocations.snapshot
    free = allocations.room.free(PodSet(Resources(), priority=priority))
    counts: dict[GpuModel, list[tuple[int, int, int]]] = {}
    for node in snapshot.nodes:
        at_best = node.in_service()
        largest = allocations.vacant.room.nodes[node.name] if node.uncounted else at_best
        left = free[node.name] if at_best.taints == node.taints else {}
        for resource in snapshot.settings.gpus(at_best.allocatable):
            amounts = largest.allocatable, at_best.allocatable, left
            cards = (by_card(node.labels, resource, one) for one in amounts)
            for (labels, most), (_, count), (_, spare) in zip(*cards, strict=True):
                figures = most, count, max(0, spare)
                counts.setdefault(model_on(labels, resource), []).append(figures)
    found: dict[str, Availability] = {}
    # Where cards of several sizes have one id, the largest says what memory can be asked for.
    for model, nodes in sorted(counts.items(), key=lambda one: -one[0].memory):
        known = found.get(model.id) or Availability(model)
        found[model.id] = replace(
            known,
            total=known.total + sum(count for _, count, _ in nodes),
            free=known.free + sum(spare for _, _, spare in nodes),
            # A label that nodes really have serves both for limits and for claims.
            model=model if known.model.label == MODEL_LABEL else known.model,
            # A second share of a time-sliced GPU is no more GPU than the first.
            most=max(known.most, 1 if model.shared else max(nodes)[0]),
        )
    for pool in (pool for pool in snapshot.growable if pool.maximum):
        template = pool.template
        for resource, count in snapshot.settings.gpus(template.allocatable).items():
            model = model_on(template.labels, resource)
            known = found.get(model.id) or Availability(model)
            most = max(known.most, 1 if model.shared else count)
            grows = known.grows or allocations.growth.can_add(pool)
            found[model.id] = replace(known, most=most, grows=grows)
    return sorted(found.values(), key=lambda a: (not a.model.whole, a.model.memory, a.model))
