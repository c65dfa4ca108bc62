"""The scale plan: which nodes must be added for pods that fit no present one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from gpu_spawner.core.fit.room import Room, Spot, copies
from gpu_spawner.core.model.cluster import INSTANCE_TYPE, Pool
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.scaling.pool_nodes import node_for


@dataclass(frozen=True, slots=True)
class _Coming:
    pool: Pool
    free: Resources
    new: bool = False  # this plan is the first to ask for it


@dataclass(slots=True)
class Plan:
    """Where one workload's pods go, once some nodes have been added."""

    spots: list[Spot]  # on present nodes
    coming: list[_Coming]  # every node on its way, once this plan's pods are on them
    pools: dict[str, Pool] = field(default_factory=dict)  # those that it waits for
    boarded: list[Spot] = field(default_factory=list)  # on those, with a pool's key as the node

    @property
    def autoscaled(self) -> bool:
        """Whether the plan rests on autoscalers alone, which act only once the pods exist."""
        return not any(pool.ours for pool in self.pools.values())

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted(pool.name for pool in self.pools.values()))

    @property
    def purchases(self) -> Counter[str]:
        return Counter(node.pool.key for node in self.coming if node.new)


class Growth:
    """The nodes that are on their way, and the room that each pool has left to grow."""

    def __init__(self, pools: Sequence[Pool], settings: Settings) -> None:
        self._pools = sorted(pools, key=lambda pool: (pool.template.size, pool.key))
        self._templates = {pool.key: pool.template for pool in pools}
        self._settings = settings
        self._coming: list[_Coming] = []
        self.headroom: Counter[str] = Counter()

    @classmethod
    def at(cls, now: float, pools: Sequence[Pool], settings: Settings) -> Self:
        growth = cls(pools, settings)
        for pool in growth._pools:
            growth.headroom[pool.key] = pool.headroom(now)
            node = _Coming(pool, pool.template.allocatable)
            growth._coming += [node] * pool.arriving(now, settings.machine_timeout)
        return growth

    @classmethod
    def at_best(cls, pools: Sequence[Pool], settings: Settings) -> Self:
        """Return the growth that is possible with every pool able to reach its maximum."""
        growth = cls(pools, settings)
        for pool in pools:
            growth.headroom[pool.key] = max(pool.maximum, pool.size) - pool.size + pool.missing
        return growth

    def plan(self, room: Room, pod_sets: Sequence[PodSet]) -> Plan | None:
        """Use present nodes first, then arriving ones, then the fewest and smallest new ones."""
        if not self._pools:
            return None
        largest_first = sorted(pod_sets, key=lambda pods: pods.requests.size(), reverse=True)
        spots, left_over = room.fill(largest_first)
        plan = Plan(spots, list(self._coming))
        for pod_set, count in left_over:
            suitable = [pool for pool in self._pools if self._suits(pod_set, pool)]
            able = [pool for pool in suitable if not self._wastes_gpus(pod_set, pool)]
            # A pod without GPUs buys no GPU machine, but may share those of its own workload.
            shared = [pool for pool in suitable if pool.key in plan.pools]
            count = _place_on_coming(plan, pod_set, count, able + shared, first=0)
            while count:
                headroom = self.headroom - plan.purchases
                needs = {p.key: -(-count // self._copies(pod_set, p)) for p in able}
                pool = min(
                    (pool for pool in able if headroom[pool.key]),
                    key=lambda pool: (self._is_doubtful(pod_set, pool), needs[pool.key]),
                    default=None,
                )
                if pool is None:
                    return None
                # Add one node at a time, so that the last few pods can go on a smaller machine.
                plan.coming.append(_Coming(pool, self._templates[pool.key].allocatable, new=True))
                count = _place_on_coming(plan, pod_set, count, able, first=len(plan.coming) - 1)
        return plan

    def can_add(self, pool: Pool) -> bool:
        return bool(self.headroom[pool.key]) or any(n.pool is pool for n in self._coming)

    def commit(self, plan: Plan) -> None:
        self.headroom -= plan.purchases
        self._coming = [replace(node, new=False) if node.new else node for node in plan.coming]

    def _copies(self, pod_set: PodSet, pool: Pool) -> int:
        return copies(pod_set.requests, self._templates[pool.key].allocatable)

    def _wastes_gpus(self, pod_set: PodSet, pool: Pool) -> bool:
        gpus = self._settings.gpus
        return bool(gpus(self._templates[pool.key].allocatable)) and not gpus(pod_set.requests)

    def _suits(self, pod_set: PodSet, pool: Pool) -> bool:
        node, placement = self._templates[pool.key], pod_set.placement
        if pool.ours and pod_set.instance_type not in ("", node.labels.get(INSTANCE_TYPE)):
            return False
        return self._copies(pod_set, pool) > 0 and (
            node.accepts(placement) or node_for(pool, [placement]).accepts(placement)
        )

    def _is_doubtful(self, pod_set: PodSet, pool: Pool) -> bool:
        """Return whether the pool suits only if a label that is not known yet turns out right."""
        return not self._templates[pool.key].accepts(pod_set.placement)


def _place_on_coming(plan: Plan, pod_set: PodSet, count: int, able: list[Pool], first: int) -> int:
    """Put pods on the coming nodes from `first` on, and return how many are left."""
    keys = {pool.key for pool in able}
    for index in range(first, len(plan.coming)):
        node = plan.coming[index]
        if node.pool.key in keys and (fit := min(count, copies(pod_set.requests, node.free))):
            plan.coming[index] = replace(node, free=node.free - pod_set.requests * fit)
            plan.pools[node.pool.key] = node.pool
            plan.boarded.append(Spot(node.pool.key, pod_set.requests * fit))
            count -= fit
    return count
