"""Quota by model: the flavors that a workload has, and what it is charged in each.

Quota is charged before kube-scheduler picks a node. So where a team has a quota on some models, its
work is given a model affinity as it is admitted: to one of those models, or to any but those.
A budget on a model works in the same way.
"""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from gpu_spawner.core.fit.pod_defaults import as_created, model_insisted_on
from gpu_spawner.core.model.cluster import Node, Pod
from gpu_spawner.core.model.dra import by_card, cards_on
from gpu_spawner.core.model.gpus import NODE_LABELS, GpuNeed, names_on
from gpu_spawner.core.model.resources import BY_MODEL, NOTHING, Resources, model_of
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.scheduling.state.snapshot import Snapshot

# Each flavor costs a verdict. With more than this, all of a workload's pods get the same model.
_MOST_FLAVORS = 64

# The quotas that one card counts against. There are several where a tree has more than one name
# for it, such as a cloud's and a driver's, and none for a card that has no quota.
Quotas = tuple[str, ...]
# Pods are grouped by the model that their own selector names, so that one workload may use several.
ModelAffinity = tuple[tuple[str, Quotas], ...]


def named_model(pod_set: PodSet) -> str:
    """Return the model that the pods' own selector insists on, or ""."""
    return model_insisted_on(pod_set.placement, NODE_LABELS)


def known_cards(snapshot: Snapshot) -> set[frozenset[str]]:
    """Return all the names of each kind of card that a node or a pool has."""
    return {frozenset(names) for _, names in _cards_by_node(snapshot)}


def _nodes(snapshot: Snapshot) -> tuple[Node, ...]:
    return (*snapshot.nodes, *(pool.template for pool in snapshot.growable))


def _cards_by_node(snapshot: Snapshot) -> Iterator[tuple[Node, set[str]]]:
    for node in _nodes(snapshot):
        for resource in snapshot.settings.gpus(node.in_service().allocatable):
            for labels in cards_on(node.labels, resource).values():
                yield node, names_on(labels, resource)


def _among(limited: Iterable[str], names: Container[str]) -> Quotas:
    return tuple(model for model in limited if model.lower() in names)


def model_affinities(
    workload: Workload, limited: Sequence[str], cards: Iterable[Container[str]], snapshot: Snapshot
) -> Iterator[ModelAffinity]:
    """Yield the affinity of each of the workload's flavors. `limited` models have a quota."""
    settings = snapshot.settings
    if not settings.gpus(workload.request.demand):
        return
    asking = (pods for pods in workload.request.pod_sets if settings.gpus(pods.requests))
    held = [pods for pods in asking if pods.takes_affinity]
    if not (groups := sorted(set(map(named_model, held)))):
        yield (("", ()),)
        return
    known = {_among(limited, names) for names in cards}
    unseen = set(limited).difference(*known)
    choices = sorted({(), *known, *(_among(limited, {model.lower()}) for model in unseen)})
    mixed = len(choices) ** len(groups) <= _MOST_FLAVORS
    mixes = product(choices, repeat=len(groups)) if mixed else ([c] * len(groups) for c in choices)
    # A verdict weeds out the flavors that pods cannot run in, but it does not see an empty set.
    later = [(named_model(p), _within_reach(p, limited, snapshot)) for p in held if not p.count]
    every = [tuple(zip(groups, mix, strict=True)) for mix in mixes]
    usable = [one for one in every if all(dict(one)[group] in reach for group, reach in later)]
    yield from usable or every


def empty_sets(workload: Workload) -> tuple[PodSet, ...]:
    """Return the pod sets that start empty, such as a RayCluster's workers that scale from zero."""
    return tuple(pods for pods in workload.request.pod_sets if not pods.count)


def with_model_affinity(
    workload: Workload, model_affinity: ModelAffinity, limited: Quotas, snapshot: Snapshot
) -> Workload:
    """Return the workload held to these models, with their quota in its demand."""
    chosen, pod_sets, settings = dict(model_affinity), [], snapshot.settings
    gpus: Counter[Quotas] = Counter()
    for pods in workload.request.pod_sets:
        if (count := settings.gpu_count(pods.requests)) and pods.takes_affinity:
            quotas = chosen[named_model(pods)]
            gpus[quotas] += count * pods.count
            pods = _held(pods, quotas, limited, snapshot)
        elif count:
            gpus[_any_of(pods, limited, snapshot)] += count * pods.count
        pod_sets.append(pods)
    charge = Resources()
    # Pods that its controller may add later could be of any of its groups.
    later = max(0, settings.gpu_count(workload.request.demand) - gpus.total())
    # GPUs that are in no one pod's requests, such as those of a shared claim, take no affinity.
    reached = gpus or {_any_of(pods, limited, snapshot) for pods in workload.request.pod_sets}
    for model in set().union(*reached):
        charge[BY_MODEL + model] = later + sum(n for one, n in gpus.items() if model in one)
    return workload.with_request(pod_sets=tuple(pod_sets), demand=workload.request.demand + charge)


def _held(pods: PodSet, quotas: Quotas, limited: Quotas, snapshot: Snapshot) -> PodSet:
    never = tuple(model for model in limited if model not in quotas)
    need = replace(pods.need, only=quotas[0] if quotas else "", never=never)
    if snapshot.may_grow_unseen and not (quotas or need.models) and (own := named_model(pods)):
        # Otherwise its affinity would list the models that we know, and not the one that it names.
        known = any(own in node.labels.values() for node in _nodes(snapshot))
        need = need if known else replace(need, models=(own,))
    return replace(pods, need=need)


def _within_reach(pods: PodSet, limited: Sequence[str], snapshot: Snapshot) -> set[Quotas]:
    """Return the quotas of each kind of card that these pods could land on with no affinity."""
    placement = as_created(pods, snapshot.settings).placement
    cards = _cards_by_node(snapshot)
    found = [names for node, names in cards if placement.selects(node.name, node.labels)]
    if named := pods.need.models or tuple(filter(None, (named_model(pods),))):
        found = found or [{name.lower()} for name in named]
    elif snapshot.may_grow_unseen:
        found += (set(), *({model.lower()} for model in limited))
    return {_among(limited, names) for names in found}


def _any_of(pods: PodSet, limited: Quotas, snapshot: Snapshot) -> Quotas:
    """Return every quota that pods which take no affinity could use. They are charged for all."""
    return tuple(sorted(set().union(*_within_reach(pods, limited, snapshot))))


def without_model_affinity(workload: Workload) -> Workload:
    """Return the workload as it is when it goes back to the line."""
    request = workload.request
    pod_sets = tuple(
        replace(p, need=GpuNeed(p.need.models, p.need.memory)) for p in request.pod_sets
    )
    demand = Resources({name: n for name, n in request.demand.items() if not model_of(name)})
    return workload.with_request(pod_sets=pod_sets, demand=demand)


def names_a_model(pod_set: PodSet) -> bool:
    return bool(pod_set.need.models or named_model(pod_set))


def could_mean(pod_set: PodSet) -> bool:
    """Return whether the models that pods name agree with their affinity, going by name alone."""
    need = pod_set.need
    named = need.models or filter(None, (named_model(pod_set),))
    answers = [need.allows({name.lower()}) for name in named]
    return any(answers) or not answers


def charged_by_node(pods: Iterable[Pod], snapshot: Snapshot) -> Resources:
    """Return what bound pods use of each model that has a quota, with an affinity or without."""
    if not (limited := snapshot.limited_models):
        return NOTHING
    charge = Resources()
    for pod in pods:
        if not (node := snapshot.nodes_by_name.get(pod.node)):
            continue
        for resource in snapshot.settings.gpus(pod.requests):
            for labels, count in by_card(node.labels, resource, pod.requests):
                for model in _among(limited, names_on(labels, resource)):
                    charge[BY_MODEL + model] += count
    return charge.positive()
