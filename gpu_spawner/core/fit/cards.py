"""GPUs sorted into the kinds that reservations can tell apart."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpu_model import names_on
from gpu_spawner.core.model.settings import Settings

ANY_MODEL = ""


class Card(NamedTuple):
    resource: str
    models: frozenset[str]  # those of the reserved models that it counts as, in lower case


Cards = Mapping[tuple[str, str], Card]  # by node and resource


def cards_on(nodes: Iterable[Node], settings: Settings, models: frozenset[str]) -> Cards:
    return {
        (node.name, resource): card_on(node, resource, models)
        for node in nodes
        for resource in settings.gpus(node.in_service().allocatable)
    }


def card_on(node: Node, resource: str, models: frozenset[str]) -> Card:
    return Card(resource, models & {ANY_MODEL, *names_on(node.labels, resource)})
