"""The different pods that could meet a need, since one pod can ask for only one kind of device."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpu_spawner.core.model.gpu_model import NVIDIA, GpuModel
from gpu_spawner.core.model.gpu_need import ANY_GPU, GpuNeed


@dataclass(frozen=True, slots=True)
class Candidate:
    """One model, or else a resource name alone and what its GPUs must be like."""

    model: GpuModel = field(default_factory=GpuModel)
    need: GpuNeed = ANY_GPU


def for_any(models: Sequence[GpuModel], from_dra: Sequence[str]) -> list[Candidate]:
    """A resource name alone will do, with no node selector.

    The exception is a resource that means a whole GPU on some nodes and part of one on others:
    each model is then tried.
    """
    divided = {m.resource for m in models if m.shared or (m.slice and m.resource == NVIDIA)}
    found = [m if m.resource in divided else GpuModel(m.resource) for m in models]
    found += map(GpuModel, from_dra)
    return list(map(Candidate, dict.fromkeys(found))) or [Candidate()]


def for_need(models: Sequence[GpuModel], need: GpuNeed, count: int) -> list[Candidate]:
    """One for each resource name under which some of these models meet the need."""
    met = [model for model in named(models, need) if GpuNeed(memory=need.memory).met_by(model)]
    # Several shares of a card are not several GPUs.
    usable = [model for model in met if count == 1 or not model.shared]
    if len(need.models) == 1 or not usable:
        return list(map(Candidate, met))
    found = []
    for resource in dict.fromkeys(model.resource for model in usable):
        ids = tuple(model.id for model in usable if model.resource == resource)
        if ids == (resource,):
            found.append(Candidate(GpuModel(resource)))
        else:
            listed = ids if need.models or usable != met else ()
            found.append(Candidate(GpuModel(resource), replace(need, models=listed)))
    return found


def named(models: Sequence[GpuModel], need: GpuNeed) -> list[GpuModel]:
    return [model for model in models if not need.models or model.id in need.models]
