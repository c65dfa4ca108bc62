"""How many GPUs of each model there are, and how many are free."""

from dataclasses import dataclass, replace

from gpu_spawner.core.model.dra import MODEL_LABEL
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
    """Each model with how many are free for a pod of this priority: whole GPUs, smallest first."""
    snapshot = allocations.snapshot
    free = allocations.room.free(PodSet(Resources(), priority=priority))
    counts: dict[GpuModel, list[tuple[int, int, int]]] = {}
    for node in snapshot.nodes:
        at_best = node.in_service()
        for resource, count in snapshot.settings.gpus(at_best.allocatable).items():
            spare = max(0, free[node.name].get(resource, 0)) if at_best.taints == node.taints else 0
            most = count
            if node.uncounted:
                most = allocations.vacant.room.nodes[node.name].allocatable[resource]
            counts.setdefault(model_on(node.labels, resource), []).append((most, count, spare))
    found: dict[str, Availability] = {}
    for model, nodes in counts.items():
        offer = found.get(model.id) or Availability(model)
        found[model.id] = replace(
            offer,
            total=offer.total + sum(count for _, count, _ in nodes),
            free=offer.free + sum(spare for _, _, spare in nodes),
            # A label that nodes really have serves both for limits and for claims.
            model=model if offer.model.label == MODEL_LABEL else offer.model,
            # A second share of a time-sliced GPU is no more GPU than the first.
            most=max(offer.most, 1 if model.shared else max(nodes)[0]),
        )
    for pool in snapshot.growable:
        template = pool.template
        for resource, count in snapshot.settings.gpus(template.allocatable).items():
            model = model_on(template.labels, resource)
            offer = found.get(model.id) or Availability(model)
            if pool.maximum:
                found[model.id] = replace(
                    offer,
                    most=max(offer.most, 1 if model.shared else count),
                    grows=offer.grows or allocations.growth.can_add(pool),
                )
    return sorted(found.values(), key=_whole_and_small_first)


def _whole_and_small_first(offer: Availability) -> tuple[bool, int, GpuModel]:
    model = offer.model
    return not model.whole, model.memory, model
