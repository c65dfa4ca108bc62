"""Everything that a decision may look at, as of one moment."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpu_spawner.core.fit.dra_inventory import takes_limits
from gpu_spawner.core.fit.pod_defaults import as_created
from gpu_spawner.core.model.budget import Budget
from gpu_spawner.core.model.cluster import Node, Pod, Pool, PriorityClass
from gpu_spawner.core.model.constraints import ANY_NODE, Volume
from gpu_spawner.core.model.dra import ROOM_ONLY
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.model.resources import NOTHING
from gpu_spawner.core.model.settings import Settings, covers
from gpu_spawner.core.model.verdict import Obstacle, VolumeElsewhere
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.quota.ledger import NamespaceQuota
from gpu_spawner.core.quota.owner import RecentUse
from gpu_spawner.core.quota.tree import Forest
from gpu_spawner.core.quota.validity import OwnNamespace
from gpu_spawner.core.scheduling.state.dra import ResolvedClaims, ResourceClaims

# A node with one of these labels is in a managed pool. An autoscaler may grow that pool, and there
# may be other pools at zero that no node shows.
MANAGED_POOL_LABELS = (
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "eks.amazonaws.com/compute-type",
    "alpha.eksctl.io/nodegroup-name",
    "kubernetes.azure.com/agentpool",
    "karpenter.sh/nodepool",
    "kops.k8s.io/instancegroup",
    "doks.digitalocean.com/node-pool",
    "magnum.openstack.org/nodegroup",
)
# Each vendor's DRA driver, whose DeviceClass has its name, runs on the nodes with this label.
_DRIVER_ON = {
    "nvidia.com/gpu.present": "gpu.nvidia.com",
    "feature.node.kubernetes.io/pci-10de.present": "gpu.nvidia.com",
    "feature.node.kubernetes.io/amd-gpu": "gpu.amd.com",
    "intel.feature.node.kubernetes.io/gpu": "gpu.intel.com",
}


@dataclass(frozen=True)
class Snapshot:
    nodes: Sequence[Node] = ()
    pods: Sequence[Pod] = ()
    workloads: Sequence[Workload] = ()
    forest: Forest = field(default_factory=Forest)
    namespace_quotas: Sequence[NamespaceQuota] = ()
    settings: Settings = field(default_factory=Settings)
    volumes: Mapping[tuple[str, str], Volume] = field(default_factory=dict)  # by namespace, claim
    # The CSI drivers that attach nothing to a node, or None if that cannot be read.
    attachless_drivers: frozenset[str] | None = frozenset()
    priority_classes: Sequence[PriorityClass] = ()
    dra_resources: frozenset[str] = frozenset()  # that a class supplies, from devices unseen
    claims: ResourceClaims = field(default_factory=ResourceClaims)
    resolved_claims: ResolvedClaims = field(default_factory=ResolvedClaims)  # as in those lists
    pools: Sequence[Pool] = ()
    autoscaler: bool = False
    recent_use: RecentUse = field(default_factory=RecentUse)
    reservations: Sequence[Reservation] = ()  # those that have been accepted, oldest first
    budgets: Sequence[Budget] = ()  # by name, with those that have ended or have a fault
    # What the dispatcher may do, and in which namespaces.
    reclaim: bool = False
    scale_up: bool = False
    sets_model_affinity: bool = True  # without that, there can be no quota by model
    chooses_source: bool = True  # whether it may give a pod a DRA claim in place of a limit
    shares_fairly: bool = True  # whether it heeds `fair_share_half_life`
    limits_batch: bool = True  # whether it heeds the time limits for batch work
    keeps_budgets: bool = True
    namespaces: tuple[str, ...] = ("*",)  # patterns
    own_namespace: OwnNamespace | None = None
    capacity_unseen: str = ""  # why nodes or pods cannot be trusted
    quota_unseen: str = ""  # why the ledger cannot be
    budgets_unseen: str = ""  # why there may be budgets that are not listed
    # Why something that can usually be read cannot be just now. Unlike a lack of permission this
    # will pass, so work waits for it: all work, or only that which fits no node.
    outage: str = ""
    pools_outage: str = ""

    @property
    def half_life(self) -> float:
        """Fair share's half-life, or 0 where the line does not go by fair share."""
        return self.settings.fair_share_half_life if self.shares_fairly else 0

    @cached_property
    def default_batch_limit(self) -> int:
        """Seconds that batch work which names no time limit may run, or 0 for no end."""
        limits = self.settings.batch_time_limit, self.settings.max_batch_time_limit
        return int(min(filter(None, limits), default=0)) if self.limits_batch else 0

    @cached_property
    def may_grow_unseen(self) -> bool:
        """Whether nodes may appear from a pool that we know nothing about."""
        return not self.settings.pools_complete and (
            self.autoscaler
            or bool(self.settings.pools)
            or any(not node.labels.keys().isdisjoint(MANAGED_POOL_LABELS) for node in self.nodes)
        )

    @cached_property
    def reserving_teams(self) -> frozenset[str]:
        return frozenset(one.team for one in self.reservations if one.team)

    @cached_property
    def budgets_by_team(self) -> Mapping[str, Sequence[Budget]]:
        found: dict[str, list[Budget]] = {}
        for one in self.budgets if self.keeps_budgets else ():
            found.setdefault(one.team, []).append(one)
        return found

    @cached_property
    def budget_scopes(self) -> Sequence[object]:
        """All that decides which budgets and accounts a workload is charged to."""
        return [(one.name, one.scope) for one in self.budgets if self.keeps_budgets]

    def budgeted_models(self, teams: Iterable[str]) -> tuple[str, ...]:
        budgets = (one for team in teams for one in self.budgets_by_team.get(team, ()))
        return tuple(sorted({one.model for one in budgets if one.model}))

    @cached_property
    def limited_models(self) -> frozenset[str]:
        """The GPU models that have a quota or a budget of their own."""
        return self.forest.models.union(self.budgeted_models(self.budgets_by_team))

    @cached_property
    def nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def growable(self) -> list[Pool]:
        """The pools that something will grow when there is need."""
        return [pool for pool in self.pools if not pool.fault and (self.scale_up or not pool.ours)]

    @cached_property
    def limited_namespaces(self) -> frozenset[str]:
        """The namespaces that have a ResourceQuota."""
        return frozenset(quota.namespace for quota in self.namespace_quotas)

    def with_claims(self, claims: ResourceClaims) -> "Snapshot":
        """Return this snapshot with the devices of ResourceClaims counted in pods and workloads."""
        if claims.inventory.classes:
            gpus = self.settings.gpus
            empty = (pool for pool in self.pools if pool.maximum and not (pool.ours or pool.nodes))
            grows = any(gpus(pool.template.allocatable) for pool in empty)
            signs = [key for key, name in _DRIVER_ON.items() if name in claims.inventory.classes]
            marked = (n for n in self.nodes if any(n.labels.get(key) == "true" for key in signs))
            silent = (node.name for node in marked if not gpus(node.in_service().allocatable))
            claims = replace(claims, may_grow=grows, silent_node=min(silent, default=""))
        found = claims.resolve(self.pods, self.workloads)
        pods, workloads = self.pods, self.workloads
        if found.pods:
            pods = [*(pod for pod in pods if not pod.device_claims), *found.pods.values()]
        if found.workloads:
            workloads = [found.workloads.get(one.key, one) for one in workloads]
        return replace(self, pods=pods, workloads=workloads, claims=claims, resolved_claims=found)

    def serves(self, namespace: str) -> bool:
        return any(covers(pattern, namespace) for pattern in self.namespaces)

    def with_volume_claim(self, obstacle: Obstacle | None, workload: Workload) -> Obstacle | None:
        """Return `obstacle` naming the workload's PersistentVolumeClaim, which `resolve` drops."""
        if not isinstance(obstacle, VolumeElsewhere) or obstacle.claim:
            return obstacle
        claims = (claim for pod_set in workload.request.pod_sets for claim in pod_set.claims)
        volumes = filter(None, (self.volumes.get((workload.namespace, one)) for one in claims))
        return replace(obstacle, claim=next(v.claim for v in volumes if v.place == obstacle.place))

    def resolve(self, namespace: str, pod_sets: Sequence[PodSet]) -> tuple[PodSet, ...]:
        """Return `pod_sets` with their priority classes and volumes looked up.

        Whatever does not bear on where they fit is left out, a claim's name included. That makes
        many users' pods equal, so that they are judged once.
        """
        return tuple(self._resolve(namespace, pod_set) for pod_set in pod_sets if pod_set.count)

    def _resolve(self, namespace: str, pod_set: PodSet) -> PodSet:
        pod_set = as_created(pod_set, self.settings)
        priority, preempts = pod_set.priority, pod_set.preempts
        if priority is None:
            name = pod_set.priority_class
            found = (c for c in self.priority_classes if (c.name == name if name else c.default))
            priority_class = next(found, PriorityClass("", 0))
            priority, preempts = priority_class.value, preempts and priority_class.preempts
        bound = (self.volumes.get((namespace, claim)) for claim in pod_set.claims)
        volumes = (
            *(one for one in pod_set.placement.volumes if one.node),
            *(Volume("", one.reach) for one in bound if one and one.reach is not ANY_NODE),
        )
        placement = pod_set.placement
        if volumes != placement.volumes:
            placement = replace(placement, volumes=volumes)
        for resource in sorted(self.claims.inventory.resources):
            if pod_set.requests[resource] > (pod_set.claimed or NOTHING)[resource]:
                selectors = (*placement.selectors, takes_limits(resource))
                placement = replace(placement, selectors=selectors)
        if pod_set.claimed and placement.needs:
            kinds = tuple(name for name in pod_set.requests if name.startswith(ROOM_ONLY))
            placement = replace(placement, kinds=kinds)
        return PodSet(
            pod_set.requests,
            pod_set.count,
            placement,
            priority,
            preempts=preempts,
            instance_type=pod_set.instance_type,
            room_unseen=pod_set.room_unseen,
            need=pod_set.need,
            takes_affinity=pod_set.takes_affinity,
        )
