"""Where a new request would join the line, and who would be ahead of it there."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.state import ClusterState, Waiter


class Entry(NamedTuple):
    """Newcomers with equal entries have the same work ahead of them."""

    priority: float = -math.inf  # it passes all work below this
    replaces: str = ""  # the key of its own earlier request, which is not ahead of it


AT_THE_END = Entry()


def joining(newcomer: Workload, state: ClusterState) -> Entry:
    waiting = [waiter.workload for waiter in state.waiting]
    passes = any(workload.priority < newcomer.priority for workload in waiting)
    again = any(workload.key == newcomer.key for workload in waiting)
    return Entry(newcomer.priority if passes else -math.inf, newcomer.key if again else "")


def ahead_of(entry: Entry, state: ClusterState, published: Mapping[str, int]) -> list[Waiter]:
    """In the published order, and then those that have come since it was published."""
    ahead = (
        waiter
        for waiter in state.served
        if waiter.workload.key != entry.replaces and waiter.workload.priority >= entry.priority
    )
    return sorted(ahead, key=lambda waiter: published.get(waiter.workload.key, math.inf))
