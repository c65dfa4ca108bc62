"""Which GPUs a request would have taken, in terms that still mean something on other nodes.

A request can say so by an annotation, a node selector, an affinity or a claim. A replay has none of
those, so each is turned into the models that it allowed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

from gpu_spawner.core.fit.pod_defaults import model_insisted_on
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.constraints import Placement, Selector
from gpu_spawner.core.model.dra import ROOM_ONLY, DeviceKind, cards_on
from gpu_spawner.core.model.gpu_catalog import MODEL_LABELS
from gpu_spawner.core.model.gpus import GpuModel, GpuNeed, model_on
from gpu_spawner.core.model.resources import MEMORY, parse_amount
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.wrapper import GPU_MEMORY
from gpu_spawner.formats.kind import Meta

_MIB = 2**20


class _Card(NamedTuple):
    model: GpuModel
    kind: str  # under which a claim takes its room, on a node of several models


class Demands:
    """Reads requests against one snapshot's nodes and pools."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._allowed = cache(self._find_allowed)

    def gpu_pods(self, workload: Workload) -> list[PodSet]:
        """Return its pods that have GPUs, without any claim that the dispatcher has given them."""
        pod_sets = (pods.as_written or pods for pods in workload.request.pod_sets if pods.count)
        return [pods for pods in pod_sets if self._snapshot.settings.gpus(pods.requests)]

    def models(self, pod_sets: Iterable[PodSet], memory: int) -> list[str]:
        """Return the models that would do for some of these pods, or none if any would."""
        each = [self._models_for(pods, memory) for pods in pod_sets]
        return list(dict.fromkeys(name for names in each for name in names)) if all(each) else []

    def likely_gpus(self, pod_sets: Iterable[PodSet], given: list[str]) -> Counter[str]:
        """Return GPUs by model for pods that were never seen. `given` has the models, if known."""
        counts = Counter[str]()
        for pods in pod_sets:
            asked = self._models_for(pods, 0)
            models = [one for one in given if one in asked] or given or asked
            if not (given or len(asked) == 1):
                return Counter()
            gpus = self._snapshot.settings.gpu_count(pods.requests) * pods.count
            counts.update(dict.fromkeys(models, max(1, gpus // len(models))))
        return counts

    def _models_for(self, pods: PodSet, memory: int) -> tuple[str, ...]:
        selectors, need = pods.placement.selectors, pods.need
        if not selectors:
            return need.models
        kinds = frozenset(name for name in pods.requests if name.startswith(ROOM_ONLY))
        resources = tuple(self._snapshot.settings.gpus(pods.requests))
        return self._allowed(selectors, kinds, resources, GpuNeed(need.models, memory))

    def _find_allowed(
        self,
        selectors: tuple[Selector, ...],
        kinds: frozenset[str],
        resources: tuple[str, ...],
        need: GpuNeed,
    ) -> tuple[str, ...]:
        placement = Placement(selectors=selectors)
        cards = [card for card in self._nodes if card.model.resource in resources]
        enough = [card for card in cards if self._meets(need, card)]
        held = [card for card in enough if card.kind in kinds]
        allowed = {
            card.model.id
            for card in held or enough
            if any(placement.selects(node.name, node.labels) for node in self._nodes[card])
        }
        if allowed and allowed != {card.model.id for card in enough}:
            return tuple(sorted(allowed))
        # They rule out no model that is here, but one that they name would rule out a new one.
        # A least memory is written as a selector too, and a new model might meet it.
        if need.models or need.memory:
            return need.models
        if allowed and _names_a_model(selectors, (card.model.label for card in cards)):
            return tuple(sorted(allowed))
        return tuple(filter(None, [model_insisted_on(placement)]))

    def _meets(self, need: GpuNeed, card: _Card) -> bool:
        resource, labels = card.model.resource, self._nodes[card][0].labels
        return need.met_by(card.model) or (not card.kind and need.met_on(labels, resource))

    @cached_property
    def _nodes(self) -> Mapping[_Card, list[Node]]:
        found: dict[_Card, list[Node]] = {}
        for node in (*self._snapshot.nodes, *(pool.template for pool in self._snapshot.pools)):
            for card in self._cards_on(node):
                found.setdefault(card, []).append(node)
        return found

    def _cards_on(self, node: Node) -> Iterator[_Card]:
        for resource in self._snapshot.settings.gpus(node.in_service().allocatable):
            for name, labels in cards_on(node.labels, resource).items():
                kind = DeviceKind(resource, name).counted_as if name else ""
                yield _Card(model_on(labels, resource), kind)


def least_memory(pod_sets: Iterable[PodSet], meta: Meta) -> int:
    """Return the least MiB that each GPU must have. Under Kueue, only an annotation says."""
    with suppress(ValueError):
        if written := meta.annotation(GPU_MEMORY).strip():
            return parse_amount(MEMORY, written) // _MIB
    return max((pods.need.memory for pods in pod_sets), default=0)


def _names_a_model(selectors: Iterable[Selector], labels: Iterable[str]) -> bool:
    naming = {*MODEL_LABELS, *labels}
    requirements = (one for selector in selectors for term in selector.terms for one in term)
    return any(one.operator == "In" and one.key in naming for one in requirements)
