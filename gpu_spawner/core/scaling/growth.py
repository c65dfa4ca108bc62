"""The scale plan: which nodes must be added for pods that fit no present one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from gpu_spawner.core.fit.room import Room, Spot, Vacant, copies
from gpu_spawner.core.model.cluster import INSTANCE_TYPE, Node, Pool
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Phase, PodSet, Workload
from gpu_spawner.core.scaling.pool_nodes import node_as_learned, node_at_best, node_for

_NextNodes = Mapping[str, Node]  # by each pool's key


@dataclass(frozen=True, slots=True)
class _Coming:
    pool: Pool
    used: Resources = NOTHING
    new: bool = False  # this plan is the first to ask for it


@dataclass(slots=True)
class Plan:
    """Where one workload's pods go, once some nodes have been added."""

    spots: list[Spot]  # on present nodes
    coming: list[_Coming]  # every node on its way, once this plan's pods are on them
    pools: dict[str, Pool] = field(default_factory=dict)  # those that it waits for
    boarded: list[Spot] = field(default_factory=list)  # on those, with a pool's key as the node
    trials: tuple[Pool, ...] = ()  # those that we resize, and whose last nodes would not have done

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
    """The nodes that are on their way, and the room that each pool has left to grow.

    Make one with `at` or `at_best`. Only the first has `vacant`, to tell what could ever run.
    """

    def __init__(
        self, pools: Sequence[Pool], settings: Settings, vacant: Vacant | None = None
    ) -> None:
        self._learned = {pool.key: node_as_learned(pool) for pool in pools}
        self._pools = sorted(pools, key=lambda pool: (self._learned[pool.key].size, pool.key))
        self._settings, self._vacant = settings, vacant
        self._coming: list[_Coming] = []
        self.headroom: Counter[str] = Counter()
        self.on_trial: set[str] = set()  # the keys of the pools among committed plans' `trials`

    @classmethod
    def at(cls, now: float, pools: Sequence[Pool], settings: Settings, vacant: Vacant) -> Self:
        growth = cls(pools, settings, vacant)
        for pool in growth._pools:
            growth.headroom[pool.key] = pool.headroom(now)
            growth._coming += [_Coming(pool)] * pool.arriving(now, settings.machine_timeout)
        return growth

    @classmethod
    def at_best(cls, pools: Sequence[Pool], settings: Settings) -> Self:
        """Return the growth that is possible with every pool able to reach its maximum."""
        growth = cls(pools, settings)
        for pool in pools:
            growth.headroom[pool.key] = max(pool.maximum, pool.size) - pool.size + pool.missing
        return growth

    def plan(self, room: Room, pod_sets: Sequence[PodSet]) -> Plan | None:
        """Use present nodes first, then arriving ones, then the fewest and smallest new ones.

        Where nodes like the pools' last would not do, plan on the next being different.
        """
        if not self._pools:
            return None
        plan = self._plan(room, pod_sets, self._learned)
        hoped = None if plan else self._hoped_for(pod_sets)
        if hoped and (plan := self._plan(room, pod_sets, hoped)):
            plan.trials = tuple(pool for pool in plan.pools.values() if pool.ours and pool.learned)
        return plan

    def allows(self, plan: Plan, workload: Workload) -> bool:
        """Return False if the plan would try a pool that has had its chance with the workload.

        A pool is tried once for all that waits at the time, and after that for one at a time.
        """
        for pool in (pool for pool in plan.trials if pool.additions.tried):
            is_new = not 0 < workload.queueing.created <= pool.additions.tried
            is_under_way = workload.phase is Phase.PROVISIONING and not plan.purchases[pool.key]
            if not (is_under_way or (is_new and pool.key not in self.on_trial)):
                return False
        return True

    def can_add(self, pool: Pool) -> bool:
        return bool(self.headroom[pool.key]) or any(n.pool is pool for n in self._coming)

    def commit(self, plan: Plan) -> None:
        self.headroom -= plan.purchases
        self.on_trial.update(pool.key for pool in plan.trials)
        self._coming = [replace(node, new=False) if node.new else node for node in plan.coming]

    def _hoped_for(self, pod_sets: Sequence[PodSet]) -> _NextNodes | None:
        """Return the next nodes without what was learned against these pods, if that is anything.

        A taint is often one node's own. Room and labels seldom change, so they are doubted only
        for pods that would otherwise be refused.
        """
        if not any(pool.learned for pool in self._pools):
            return None
        nodes = {pool.key: node_as_learned(pool, tainted=False) for pool in self._pools}
        at_best = Growth.at_best(self._pools, self._settings)
        if not (self._vacant and at_best._plan(self._vacant.room, pod_sets, nodes)):
            placements = [pods.placement for pods in pod_sets]
            return {pool.key: node_at_best(pool, placements) for pool in self._pools}
        taints = tuple(taint for node in self._learned.values() for taint in node.taints)
        return nodes if any(pods.placement.untolerated(taints) for pods in pod_sets) else None

    def _plan(self, room: Room, pod_sets: Sequence[PodSet], nodes: _NextNodes) -> Plan | None:
        largest_first = sorted(pod_sets, key=lambda pods: pods.requests.size(), reverse=True)
        spots, left_over = room.fill(largest_first)
        plan, spare = Plan(spots, list(self._coming)), self._headroom_beside(spots)
        for pod_set, count in left_over:
            each = {key: copies(pod_set.requests, node.allocatable) for key, node in nodes.items()}
            suitable = [p for p in self._pools if each[p.key] and _suits(pod_set, p, nodes[p.key])]
            able = [pool for pool in suitable if not self._wastes_gpus(pod_set, nodes[pool.key])]
            # A pod without GPUs buys no GPU machine, but may share those of its own workload.
            shared = [pool for pool in suitable if pool.key in plan.pools]
            count = _board(plan, pod_set, count, {p.key: nodes[p.key] for p in able + shared})
            while count:
                headroom = spare - plan.purchases
                needs = {pool.key: -(-count // each[pool.key]) for pool in able}
                pool = min(
                    (pool for pool in able if headroom[pool.key]),
                    key=lambda pool: (self._doubt(pod_set, pool), needs[pool.key]),
                    default=None,
                )
                if pool is None:
                    return None
                # Add one node at a time, so that the last few pods can go on a smaller machine.
                plan.coming.append(_Coming(pool, new=True))
                count = _board(plan, pod_set, count, nodes, first=len(plan.coming) - 1)
        return plan

    def _headroom_beside(self, spots: Sequence[Spot]) -> Counter[str]:
        """Return each pool's headroom. At best, nodes that hold none of the pods are replaced."""
        if self._vacant:
            return self.headroom
        used = {spot.node for spot in spots}
        left = {p.key: p.maximum - sum(node.name in used for node in p.nodes) for p in self._pools}
        return self.headroom | Counter(left)

    def _wastes_gpus(self, pod_set: PodSet, node: Node) -> bool:
        gpus = self._settings.gpus
        return bool(gpus(node.allocatable)) and not gpus(pod_set.requests)

    def _doubt(self, pod_set: PodSet, pool: Pool) -> tuple[bool, float]:
        """Return a sort key: the pools known to suit first, then those least lately tried."""
        node = self._learned[pool.key]
        suits = node.accepts(pod_set.placement) and copies(pod_set.requests, node.allocatable)
        return (False, 0) if suits else (True, pool.additions.tried)


def _suits(pod_set: PodSet, pool: Pool, node: Node) -> bool:
    placement = pod_set.placement
    if pool.ours and pod_set.instance_type not in ("", node.labels.get(INSTANCE_TYPE)):
        return False
    return not placement.untolerated(node.taints) and (
        node.accepts(placement) or node_for(pool, [placement]).accepts(placement)
    )


def _board(plan: Plan, pod_set: PodSet, count: int, able: _NextNodes, first: int = 0) -> int:
    """Put pods on the coming nodes from `first` on, and return how many are left."""
    for index in range(first, len(plan.coming)):
        node = plan.coming[index]
        like = able.get(node.pool.key)
        if like and (fit := min(count, copies(pod_set.requests, like.allocatable, node.used))):
            plan.coming[index] = replace(node, used=node.used + pod_set.requests * fit)
            plan.pools[node.pool.key] = node.pool
            plan.boarded.append(Spot(node.pool.key, pod_set.requests * fit))
            count -= fit
    return count
