"""Quota by model: the ways in which work can be held to a model, and what it is charged for each.

Quota is charged before the scheduler picks a node. So where a team has a quota on some models, its
work is pinned as it is admitted: to one of those models, or to any but those.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from gpu_spawner.core.fit.as_created import model_insisted_on
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.gpu_model import NODE_LABELS, names_on
from gpu_spawner.core.model.resources import BY_MODEL, NOTHING, Resources, model_of
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.scheduling.snapshot import Snapshot

# Each way costs a verdict. With more than this, all of a workload's pods get the same model.
_MOST_WAYS = 64

# The model for each group of pods, or "" for any that has no quota. Pods are grouped by the model
# that their own selector names, so that one workload may use several models.
Pins = tuple[tuple[str, str], ...]


def group_of(pod_set: PodSet) -> str:
    return model_insisted_on(pod_set.placement, NODE_LABELS)


def ways_to_pin(workload: Workload, limited: Sequence[str], settings: Settings) -> Iterator[Pins]:
    groups = sorted({group_of(pods) for pods in workload.pod_sets if settings.gpus(pods.requests)})
    if not (groups and limited):
        return
    models = ("", *limited)
    mixed = len(models) ** len(groups) <= _MOST_WAYS
    ways = product(models, repeat=len(groups)) if mixed else ([m] * len(groups) for m in models)
    yield from (tuple(zip(groups, way, strict=True)) for way in ways)


def pinned(
    workload: Workload, pins: Pins, limited: tuple[str, ...], settings: Settings
) -> Workload:
    """The workload held to these models, with their quota in its demand."""
    chosen, pod_sets = dict(pins), []
    gpus: Counter[str] = Counter()
    for pods in workload.pod_sets:
        if count := settings.gpu_count(pods.requests):
            model = chosen[group_of(pods)]
            gpus[model] += count * pods.count
            pods = replace(
                pods, need=replace(pods.need, only=model, never=() if model else limited)
            )
        pod_sets.append(pods)
    # Pods that its controller may add later could be of any of its groups.
    later = max(0, settings.gpu_count(workload.demand) - gpus.total())
    charge = Resources({BY_MODEL + model: count + later for model, count in gpus.items() if model})
    return replace(workload, pod_sets=tuple(pod_sets), demand=workload.demand + charge)


def unpinned(workload: Workload) -> Workload:
    """As it is when it goes back to the line."""
    pod_sets = (replace(p, need=replace(p.need, only="", never=())) for p in workload.pod_sets)
    demand = Resources({name: n for name, n in workload.demand.items() if not model_of(name)})
    return replace(workload, pod_sets=tuple(pod_sets), demand=demand)


def could_mean(pod_set: PodSet) -> bool:
    """Whether a pinned pod's own words leave room for its pin, with no node to check that on."""
    need = pod_set.need
    named = need.models or filter(None, (group_of(pod_set),))
    answers = [need.allows({name.lower()}) for name in named]
    return any(answers) or not answers


def charged_by_node(pods: Iterable[Pod], snapshot: Snapshot) -> Resources:
    """What pods use of each model that has a quota. This covers work that was never pinned."""
    if not (limited := snapshot.forest.models):
        return NOTHING
    charge = Resources()
    for pod in pods:
        if not (node := snapshot.nodes_by_name.get(pod.node)):
            continue
        for resource, count in snapshot.settings.gpus(pod.requests).items():
            names = names_on(node.labels, resource)
            for model in limited:
                if model.lower() in names:
                    charge[BY_MODEL + model] += count
    return charge
