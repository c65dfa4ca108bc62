"""Which GPU nodes to use first, so that scarce models and whole nodes stay free."""

from typing import NamedTuple

from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpu_model import model_on
from gpu_spawner.core.model.settings import Settings


class Worth(NamedTuple):
    """What a node's GPUs are worth to the work that comes next. The least is used first."""

    position: int  # of its model in `modelOrder`. Those that are not listed come last
    memory: int  # MiB. Nobody can ask for a GPU by a memory that is not known, so that counts as 0
    gpus: int


def worth_of(node: Node, resource: str, settings: Settings) -> Worth:
    model = model_on(node.labels, resource)
    order = [name.lower() for name in settings.model_order]
    listed = (order.index(name) for name in (model.id.lower(), model.name.lower()) if name in order)
    return Worth(next(listed, len(order)), model.memory, node.allocatable[resource])
