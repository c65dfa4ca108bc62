"""The node labels by which a pod asks for a model of GPU.

A model is named by the most exact label that its nodes have, which is usually one that feature
discovery writes after they boot. An autoscaler has never heard of that label, so it adds no machine
for a pod that selects on it.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from gpu_spawner.core.model.constraints import NODE_NAME, Requirement, Selector
from gpu_spawner.core.model.dra import MODEL_LABEL, cards_on
from gpu_spawner.core.model.gpu_catalog import (
    GKE_PARTITION,
    GKE_STRATEGY,
    INSTANCE_TYPE,
    KNOWN_BEFORE_BOOT,
    MEMORY_UNITS,
    reported_above,
)
from gpu_spawner.core.model.gpus import (
    NODE_LABELS,
    GpuModel,
    GpuNeed,
    facts_of,
    labels_read,
    model_on,
    names_on,
)
from gpu_spawner.core.scheduling.state.snapshot import MANAGED_POOL_LABELS, Snapshot

_Labels = Mapping[str, str]
_Term = tuple[Requirement, ...]

_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?")

# We add labels under this prefix to our own record of a node, so no pod can select on them.
_OURS = "gpu-spawner/"
# A term with no requirements matches no node, and this one matches all.
_ANY_NODE = (Requirement(MODEL_LABEL, "DoesNotExist"),)


class _Group(NamedTuple):
    """Nodes and pools whose labels say the same of their GPUs."""

    model: GpuModel
    labels: _Labels  # of one of them
    nodes: list[str]


class ModelLabels:
    """Turns models into selectors. `flavor_labels` are those that the back end chooses by."""

    def __init__(self, snapshot: Snapshot, flavor_labels: Collection[str] = ()) -> None:
        self._flavor_labels = flavor_labels
        groups: dict[object, _Group] = {}
        pools = [pool for pool in snapshot.growable if pool.maximum]
        for node in (*snapshot.nodes, *(pool.template for pool in pools)):
            for resource in snapshot.settings.gpus(node.in_service().allocatable):
                for labels in cards_on(node.labels, resource).values():
                    if (key := (resource, facts_of(labels, resource))) not in groups:
                        groups[key] = _Group(model_on(labels, resource), labels, [])
                    if node.name in snapshot.nodes_by_name:
                        groups[key].nodes.append(node.name)
        self._groups = sorted(groups.values(), key=lambda one: bool(one.model.instance_type))
        self._by_id: dict[str, list[_Group]] = {}
        for group in self._groups:
            self._by_id.setdefault(group.model.id, []).append(group)
        self._models = {key: alike[0].model for key, alike in self._by_id.items()}
        self._stated = {label for pool in pools for label in pool.shape.labels.items()}
        self._selectors = {key: self._choose(model) for key, model in self._models.items()}

    def selector(self, model: GpuModel, present: _Labels) -> dict[str, str]:
        """Return what to add to a pod's node selector. Nothing `present` there is overridden."""
        chosen = self._selectors.get(model.id)
        if chosen and all(present.get(key, value) == value for key, value in chosen.items()):
            return chosen | _real(model.variant)
        return _own_labels(model) if model.name and not self._has_several_labels(model) else {}

    def affinity(self, model: GpuModel) -> Selector | None:
        """Return what else a pod needs to get this model, which a node selector cannot say."""
        if not (wanted := self._by_id.get(model.id)):
            return None
        selected = self.selector(model, {}).items()
        terms = [self._absent(model)]
        if model.name and not selected:
            terms = [term for group in wanted for term in self._terms(group)]
        unwanted = [
            group
            for group in self._of(model.resource)
            if selected <= group.labels.items() and _differs(group.model, wanted[0].model)
        ]
        found = tuple(dict.fromkeys(_narrowed(term, wanted, unwanted) for term in terms))
        return Selector(found) if all(found) else None

    def selector_for(self, need: GpuNeed, resource: str) -> Selector:
        """Return a selector for the nodes whose GPUs meet the need."""
        met = [group for group in self._of(resource) if need.met_on(group.labels, resource)]
        unmet = [group for group in self._of(resource) if group not in met]
        all_named = met and all(group.model.name for group in met)
        if not (need.models or need.memory or need.only or (need.never and all_named)):
            # A GPU with no name can be told only by what it is not, as can one that is yet to come.
            return Selector((_narrowed(_none_of(need.never), met, unmet) or _ANY_NODE,))
        terms: list[_Term] = []
        too_small = [group for group in unmet if not need.is_enough(group.model)]
        for group in met:
            unwanted = [
                *too_small,
                *(one for one in unmet if not _may_become(one.model, group.model)),
            ]
            terms += (_narrowed(term, met, unwanted) or _ANY_NODE for term in self._terms(group))
        # A pool at zero that we cannot see may have a model that no node shows.
        named = (name for name in need.models or (need.only,) if need.allows({name.lower()}))
        unseen = _label_values(name for name in named if not self.meant_by(name))
        if unseen and not need.memory:
            for label in NODE_LABELS:
                terms.append(_narrowed((Requirement(label, "In", unseen),), met, too_small))
        return Selector(tuple(dict.fromkeys(terms or _as_labels(need))))

    def _of(self, resource: str) -> Iterator[_Group]:
        return (group for group in self._groups if group.model.resource == resource)

    def _terms(self, group: _Group) -> Iterator[_Term]:
        model = group.model
        if model.label == MODEL_LABEL:
            yield from ((Requirement(NODE_NAME, "In", (node,)),) for node in group.nodes)
            return
        chosen = self._selectors[model.id] or _own_labels(model)
        if not model.name:
            chosen = _real((k, v) for k, v in group.labels.items() if MEMORY_UNITS.get(k))
        yield (*Selector.of_labels(chosen | _real(model.variant)).terms[0], *self._absent(model))

    def _has_several_labels(self, model: GpuModel) -> bool:
        """Return whether no one label marks all the model's nodes, as with two instance types."""
        alike = (group.model for group in self._by_id.get(model.id, ()))
        return len({(m.label, m.instance_type) for m in alike if m.label != MODEL_LABEL}) > 1

    def _absent(self, model: GpuModel) -> _Term:
        """Rule out GKE's nodes that share or cut up a card of this name, as `model` does not."""
        alike = (other for other in self._models.values() if other.name == model.name)
        marks = {key for other in alike for key, _ in other.variant} - dict(model.variant).keys()
        keys = marks.intersection((GKE_PARTITION, GKE_STRATEGY)) if model.name else ()
        return tuple(Requirement(key, "DoesNotExist") for key in sorted(keys))

    def meant_by(self, name: str) -> GpuModel | None:
        """Return the one model that goes by this name, which may be what its cloud calls it.

        That is the only name that a pool has until its first node has booted.
        """
        found = [self._models[name]] if name in self._models else self.going_by(name)
        return found[0] if len(found) == 1 else None

    def going_by(self, name: str) -> list[GpuModel]:
        """Return the models that have this among their names: the whole ones, if there are any."""
        found = [
            self._models[key]
            for key, alike in self._by_id.items()
            if any(name.lower() in names_on(one.labels, one.model.resource) for one in alike)
        ]
        return [model for model in found if model.whole] or found

    def _choose(self, model: GpuModel) -> dict[str, str]:
        """Return labels that are known before boot and pick out the same GPUs, if there are any."""
        stated = (model.label, model.name) in self._stated
        if not model.name or stated or model.label in self._flavor_labels:
            return {}
        nodes = [group.labels for group in self._by_id[model.id]]
        others = [one.labels for one in self._groups if _is_surely_another(model, one.model)]
        for wanted in _candidates(model, nodes[0]):
            if all(_matches(wanted, nodes)) and not any(_matches(wanted, others)):
                return wanted
        return {}


def _own_labels(model: GpuModel) -> dict[str, str]:
    return {model.label: model.instance_type or model.name} | _real(model.variant)


def _real(labels: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {key: value for key, value in labels if not key.startswith(_OURS)}


def _narrowed(term: _Term, wanted: Collection[_Group], unwanted: Iterable[_Group]) -> _Term:
    """Return the term with what keeps it off the unwanted nodes: a label, or else their names."""
    for model, labels, nodes in unwanted:
        if not all(one.holds("", labels) for one in term):
            continue
        stated = _real((key, labels[key]) for key in labels_read(model.resource) if key in labels)
        telling = (
            (Requirement(key, "NotIn", (value,)),)
            for key, value in stated.items()
            if all(group.labels.get(key) != value for group in wanted)
        )
        term += next(telling, ()) or tuple(Requirement(NODE_NAME, "NotIn", (n,)) for n in nodes)
    return tuple(dict.fromkeys(term))


def _none_of(names: Iterable[str]) -> _Term:
    values = _label_values(names)
    return tuple(Requirement(label, "NotIn", values) for label in NODE_LABELS if values)


def _label_values(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(_LABEL_VALUE.fullmatch, names))))


def _as_labels(need: GpuNeed) -> Iterator[_Term]:
    """Yield what a new node's labels would have to say, for a need that no known node meets."""
    names = _label_values((need.only,) if need.only else need.models)
    which: list[_Term] = [(Requirement(label, "In", names),) for label in NODE_LABELS if names]
    never, least = _none_of(need.never), (str(reported_above(need.memory)),)
    in_mebibytes = (
        "nvidia.com/gpu.memory",
        *(key for keys in KNOWN_BEFORE_BOOT for key in keys[1:]),
    )
    memory: list[_Term] = [(Requirement(key, "Gt", least),) for key in in_mebibytes if need.memory]
    if (need.models or need.only) and not which:
        yield (Requirement(MODEL_LABEL, "Exists"),)  # no node can have such a name
        return
    yield from ((*one, *size, *never) for one in which or [()] for size in memory or [()])


def _differs(model: GpuModel, other: GpuModel) -> bool:
    """Return whether one is more of a GPU than the other. With no name, any size will do."""
    sizes = {one.memory for one in (model, other) if one.name and one.memory}
    is_divided_alike = (model.shared, model.slice) == (other.shared, other.slice)
    return not is_divided_alike or (len(sizes) > 1 and model.id != other.id)


def _may_become(model: GpuModel, other: GpuModel) -> bool:
    """Return whether a node of one model may have just booted, and be about to show the other."""
    return bool(other.name) and model.name != other.name and not _differs(model, other)


def _is_surely_another(model: GpuModel, other: GpuModel) -> bool:
    """Return whether two models differ, though an unlabelled node may go by its cloud's name."""
    if other.name == model.name or other.resource != model.resource:
        return False
    return other.label == model.label or (other.whole, other.shared) != (model.whole, model.shared)


def _candidates(model: GpuModel, labels: _Labels) -> Iterator[dict[str, str]]:
    for keys in KNOWN_BEFORE_BOOT:
        if model.label == keys[0]:
            return
        if keys[0] in labels:
            yield {key: labels[key] for key in keys if key in labels}
    # AKS and EKS's node groups have no such label, but an instance type has only one model.
    if INSTANCE_TYPE in labels and not labels.keys().isdisjoint(MANAGED_POOL_LABELS):
        yield {INSTANCE_TYPE: labels[INSTANCE_TYPE]}


def _matches(wanted: _Labels, nodes: Iterable[_Labels]) -> Iterator[bool]:
    return (wanted.items() <= labels.items() for labels in nodes)
