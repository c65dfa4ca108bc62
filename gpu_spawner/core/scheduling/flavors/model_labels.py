"""The node labels by which a pod asks for a model of GPU.

A model is named by the most exact label that its nodes have, which is usually one that feature
discovery writes after they boot. An autoscaler has never heard of that label, so it adds no machine
for a pod that selects on it.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from gpu_spawner.core.model.cluster import INSTANCE_TYPE
from gpu_spawner.core.model.constraints import NODE_NAME, Requirement, Selector
from gpu_spawner.core.model.dra import MODEL_LABEL
from gpu_spawner.core.model.gpus import (
    MEMORY_LABELS,
    MODEL_LABELS,
    NODE_LABELS,
    NVIDIA,
    GpuModel,
    GpuNeed,
    labels_to_avoid,
    model_on,
)
from gpu_spawner.core.scheduling.state.snapshot import MANAGED_POOL_LABELS, Snapshot

_Labels = Mapping[str, str]
_Term = tuple[Requirement, ...]

_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?")

# What each provisioner knows of a machine's GPUs before it starts one. AWS has one name for the
# A100s of 40 GB and of 80 GB, so the memory goes with the name.
_KNOWN_BEFORE_BOOT = (
    ("cloud.google.com/gke-accelerator",),
    ("eks.amazonaws.com/instance-gpu-name", "eks.amazonaws.com/instance-gpu-memory"),
    ("karpenter.k8s.aws/instance-gpu-name", "karpenter.k8s.aws/instance-gpu-memory"),
    ("karpenter.azure.com/sku-gpu-name",),
    ("k8s.amazonaws.com/accelerator",),
)


class ModelLabels:
    """Turns models into selectors. `flavor_labels` are those that the back end chooses by."""

    def __init__(self, snapshot: Snapshot, flavor_labels: Collection[str] = ()) -> None:
        self._flavor_labels = flavor_labels
        self._models: dict[str, GpuModel] = {}
        self._nodes: dict[str, list[_Labels]] = {}  # both by the model's id
        self._unlabelled: dict[str, list[str]] = {}  # nodes whose model only their devices show
        pools = [pool for pool in snapshot.growable if pool.maximum]
        for node in (*snapshot.nodes, *(pool.template for pool in pools)):
            for resource in snapshot.settings.gpus(node.in_service().allocatable):
                model = model_on(node.labels, resource)
                self._models.setdefault(model.id, model)
                self._nodes.setdefault(model.id, []).append(node.labels)
                if model.label == MODEL_LABEL:
                    self._unlabelled.setdefault(model.id, []).append(node.name)
        self._stated = {label for pool in pools for label in pool.shape.labels.items()}
        self._selectors = {key: self._choose(model) for key, model in self._models.items()}
        self._other_names = {key: self._names(model) for key, model in self._models.items()}

    def selector(self, model: GpuModel, present: _Labels) -> dict[str, str]:
        """Return what to add to a pod's node selector. Nothing `present` there is overridden."""
        chosen = self._selectors.get(model.id)
        if chosen and all(present.get(key, value) == value for key, value in chosen.items()):
            return chosen | dict(model.variant)
        return {model.label: model.name} | dict(model.variant) if model.name else {}

    def selector_for(self, need: GpuNeed, resource: str) -> Selector:
        """Return a selector for the nodes whose GPUs meet the need."""
        models = [model for model in self._models.values() if model.resource == resource]
        met = [m for m in models if need.met_on(self._nodes[m.id][0], resource)]
        if not (need.models or need.memory or need.only) and not (met and all(m.name for m in met)):
            # A GPU with no name can be told only by what it is not.
            others = [model for model in models if model not in met]
            return Selector((self._none_of(others, need.never),))
        terms = [term for model in met if model.name for term in self._terms(model)]
        # A pool at zero that we cannot see may have a model that no node shows.
        named = (name for name in need.models or (need.only,) if need.allows({name.lower()}))
        unseen = _label_values(name for name in named if not self.meant_by(name))
        if unseen and not need.memory:
            terms += ((Requirement(label, "In", unseen),) for label in NODE_LABELS)
        return Selector(tuple(terms or _as_labels(need)))

    def _terms(self, model: GpuModel) -> Iterator[_Term]:
        if nodes := self._unlabelled.get(model.id):
            yield from ((Requirement(NODE_NAME, "In", (node,)),) for node in nodes)
        if len(nodes or ()) < len(self._nodes[model.id]):
            labelled = model.label != MODEL_LABEL
            chosen = self.selector(model, {}) if labelled else {NODE_LABELS[0]: model.name}
            absent = (Requirement(label, "DoesNotExist") for label in self.avoided(model))
            yield (*Selector.of_labels(chosen).terms[0], *absent)

    def _none_of(self, models: Iterable[GpuModel], names: Iterable[str]) -> _Term:
        models = list(models)
        values = _label_values((*names, *(model.name for model in models)))
        nodes = (node for model in models for node in self._unlabelled.get(model.id, ()))
        return (
            *(Requirement(label, "NotIn", values) for label in NODE_LABELS if values),
            *(Requirement(NODE_NAME, "NotIn", (node,)) for node in nodes),
        ) or (Requirement(MODEL_LABEL, "DoesNotExist"),)

    def avoided(self, model: GpuModel) -> list[str]:
        """Return the labels that a node must lack, which a node selector cannot say."""
        return labels_to_avoid(model, self._models.values()) if model.name else []

    def meant_by(self, name: str) -> GpuModel | None:
        """Return the one model that goes by this name, which may be what its cloud calls it.

        That is the only name that a pool has until its first node has booted.
        """
        if name in self._models:
            return self._models[name]
        found = [key for key, names in self._other_names.items() if name.lower() in names]
        found = [key for key in found if not self._models[key].variant] or found
        return self._models[found[0]] if len(found) == 1 else None

    def _names(self, model: GpuModel) -> set[str]:
        if model.resource != NVIDIA or not model.name:
            return set()
        nodes = self._nodes[model.id]
        cards = {labels[key] for labels in nodes for key in MODEL_LABELS if key in labels}
        return {name.lower() for card in cards for name in (card, replace(model, name=card).id)}

    def _choose(self, model: GpuModel) -> dict[str, str]:
        """Return labels that are known before boot and pick out the same GPUs, if there are any."""
        stated = (model.label, model.name) in self._stated
        if not model.name or stated or model.label in self._flavor_labels:
            return {}
        nodes = self._nodes[model.id]
        others = [
            labels
            for other in self._models.values()
            if _is_surely_another(model, other)
            for labels in self._nodes[other.id]
        ]
        for wanted in _candidates(model, nodes[0]):
            if all(_matches(wanted, nodes)) and not any(_matches(wanted, others)):
                return wanted
        return {}


def _label_values(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(_LABEL_VALUE.fullmatch, names))))


def _as_labels(need: GpuNeed) -> Iterator[_Term]:
    """Yield what a new node's labels would have to say, for a need that no known node meets."""
    names = _label_values((need.only,) if need.only else need.models)
    which: list[_Term] = [(Requirement(label, "In", names),) for label in NODE_LABELS if names]
    others = _label_values(need.never)
    never = tuple(Requirement(label, "NotIn", others) for label in NODE_LABELS if others)
    # Half a GiB less will do, as it does in `GpuNeed`.
    least = (str(max(0, need.memory - 512)),)
    memory: list[_Term] = [
        (Requirement(label, "Gt", least),) for label in MEMORY_LABELS if need.memory
    ]
    if (need.models or need.only) and not which:
        yield (Requirement(MODEL_LABEL, "Exists"),)  # no node can have such a name
        return
    yield from ((*one, *size, *never) for one in which or [()] for size in memory or [()])


def _is_surely_another(model: GpuModel, other: GpuModel) -> bool:
    """Return whether two models differ, though an unlabelled node may go by its cloud's name."""
    if other.name == model.name or other.resource != model.resource:
        return False
    return other.label == model.label or (other.whole, other.shared) != (model.whole, model.shared)


def _candidates(model: GpuModel, labels: _Labels) -> Iterator[dict[str, str]]:
    for keys in _KNOWN_BEFORE_BOOT:
        if model.label == keys[0]:
            return
        if keys[0] in labels:
            yield {key: labels[key] for key in keys if key in labels}
    # AKS and EKS's node groups name no model, but an instance type has only one.
    if INSTANCE_TYPE in labels and not labels.keys().isdisjoint(MANAGED_POOL_LABELS):
        yield {INSTANCE_TYPE: labels[INSTANCE_TYPE]}


def _matches(wanted: _Labels, nodes: Iterable[_Labels]) -> Iterator[bool]:
    return (wanted.items() <= labels.items() for labels in nodes)
