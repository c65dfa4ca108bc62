"""What is added to a GPU pod before the scheduler sees it: tolerations, and the GPUs that it
needs."""

from collections.abc import Iterable
from dataclasses import replace

from gpu_spawner.core.model.constraints import Placement, Toleration
from gpu_spawner.core.model.gpus import ANY_GPU, MODEL_LABELS, NVIDIA
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet

# HAMi's scheduler counts these itself, for each card. No node needs to list them.
_COUNTED_ELSEWHERE = ("/gpumem", "/gpumem-percentage", "/gpucores", "nvidia.com/priority")


def as_created(pod_set: PodSet, settings: Settings) -> PodSet:
    """Return the pods as the scheduler will judge them, which is not quite as they were written."""
    placement, requests = pod_set.placement, pod_set.requests
    if added := missing_tolerations(pod_set, settings):
        placement = replace(placement, tolerations=(*placement.tolerations, *added))
        pod_set = replace(pod_set, placement=placement)
    # With no count of GPUs beside them, HAMi would hand out a card that no quota is charged for.
    if not settings.gpus(requests):
        return replace(pod_set, need=ANY_GPU) if pod_set.need else pod_set
    if pod_set.need:
        needs = tuple((resource, pod_set.need) for resource in settings.gpus(requests))
        pod_set = replace(pod_set, placement=replace(placement, needs=needs))
    counted = {name: n for name, n in requests.items() if not name.endswith(_COUNTED_ELSEWHERE)}
    return pod_set if counted == requests else replace(pod_set, requests=Resources(counted))


def missing_tolerations(pod_set: PodSet, settings: Settings) -> list[Toleration]:
    """Return the tolerations that every pod with these GPUs is given, less those that it has."""
    placement = pod_set.placement
    due = dict.fromkeys(
        toleration
        for resource in settings.gpus(pod_set.requests)
        for toleration in tolerations_for(settings, resource, model_insisted_on(placement))
    )
    return [toleration for toleration in due if toleration not in placement.tolerations]


def tolerations_for(settings: Settings, resource: str, model: str = "") -> list[Toleration]:
    """Return what lets a pod onto the nodes with this GPU, of `model` or else of any."""
    keys = [resource, NVIDIA] if resource.startswith("nvidia.com/") else [resource]
    found = [Toleration(key, "Exists", effect="NoSchedule") for key in keys]
    for name, tolerations in settings.tolerations.items():
        if name in ("*", model, resource) or not (model or "/" in name):
            found += tolerations
    return list(dict.fromkeys(found))


def model_insisted_on(placement: Placement, labels: Iterable[str] = MODEL_LABELS) -> str:
    """Return the one GPU model that a pod's own selectors require, or ""."""
    required = {
        need.key: need.values[0]
        for selector in placement.selectors
        if len(selector.terms) == 1
        for need in selector.terms[0]
        if need.operator == "In" and len(need.values) == 1
    }
    return next((required[label] for label in labels if label in required), "")
