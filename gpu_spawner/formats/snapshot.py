"""Building the scheduler's snapshot from records, whether they come from caches or from files."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from gpu_spawner.core.fit.dra_inventory import inventory_of
from gpu_spawner.core.model.dra import Slice
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import RecentUse
from gpu_spawner.core.quota.tree import Forest, build_forest
from gpu_spawner.core.scaling.pool_nodes import populate, with_learning
from gpu_spawner.core.scheduling.state.dra import ResourceClaims
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS, GatedPod
from gpu_spawner.formats.appwrapper.quota_subtree import LATER_SUBTREES, QUOTA_SUBTREES
from gpu_spawner.formats.appwrapper.wrapper import LATER_WRAPPERS, WRAPPERS, Wrapper
from gpu_spawner.formats.budget import BUDGETS
from gpu_spawner.formats.dispatcher_state import LEARNED, RECENT_USE
from gpu_spawner.formats.k8s.dra_claims import CLAIM_TEMPLATES, RESOURCE_CLAIMS
from gpu_spawner.formats.k8s.dra_devices import DEVICE_CLASSES, RESOURCE_SLICES
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.k8s.pod_constraints import (
    ATTACHLESS_DRIVERS,
    PRIORITY_CLASSES,
    RESOURCE_QUOTAS,
    VOLUMES,
)
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.node_pools import AUTOSCALER_STATUS, KARPENTER_POOLS, MACHINE_APIS
from gpu_spawner.formats.reservation import RESERVATIONS, accepted
from gpu_spawner.formats.settings import SETTINGS

R = TypeVar("R")

# These say what else might run work that fits no node.
_POOL_KINDS: tuple[Kind[Any], ...] = (
    DEVICE_CLASSES,
    AUTOSCALER_STATUS,
    KARPENTER_POOLS,
    LEARNED,
    *(kind for api in MACHINE_APIS for kind in (api.pools, api.machines)),
)
_CLAIM_KINDS: tuple[Kind[Any], ...] = (RESOURCE_SLICES, RESOURCE_CLAIMS, CLAIM_TEMPLATES)
_OTHER_KINDS: tuple[Kind[Any], ...] = (
    NODES,
    PODS,
    WRAPPERS,
    LATER_WRAPPERS,
    GATED_PODS,
    QUOTA_SUBTREES,
    *LATER_SUBTREES,
    RESOURCE_QUOTAS,
    SETTINGS,
    VOLUMES,
    ATTACHLESS_DRIVERS,
    PRIORITY_CLASSES,
    RESERVATIONS,
    BUDGETS,
    *_CLAIM_KINDS,
)
KINDS = (*_OTHER_KINDS, *_POOL_KINDS, RECENT_USE)


class Source(Protocol):
    """Where records come from. The defaults are for a source that can always be read."""

    def records(self, kind: Kind[R]) -> Collection[R]: ...

    def trouble(self, kind: Kind[R]) -> str:
        """Return why the records of this kind cannot be trusted, or an empty string."""
        return ""

    def stale(self, kind: Kind[R]) -> bool:
        """Return whether the records cannot be read just now, as opposed to ever."""
        return False

    def absent(self, kind: Kind[R]) -> bool:
        """Return whether the cluster has no API for this kind."""
        return False

    def withdrawn(self) -> Collection[Slice]:
        """Return the ResourceSlices that were seen to go from nodes that are still there."""
        return ()


def settings_of(source: Source) -> Settings:
    return next(iter(source.records(SETTINGS)), Settings())


def wrapper_kind(source: Source) -> Kind[Wrapper]:
    """Return whichever of MCAD's two API groups for AppWrappers holds any objects."""
    return next(filter(source.records, (WRAPPERS, LATER_WRAPPERS)), WRAPPERS)


def queued_workload(wrapper: Wrapper | None) -> Workload | None:
    """Return its workload, or None for a gated pod that is part of a wrapper's workload."""
    of_a_wrapper = isinstance(wrapper, GatedPod) and wrapper.parent
    return wrapper.workload if wrapper and not of_a_wrapper else None


def claims_of(source: Source) -> ResourceClaims:
    if source.absent(DEVICE_CLASSES):
        return ResourceClaims(supported=False)
    # Devices would all look free if their claims could not be seen, so it is all or nothing.
    for kind in (DEVICE_CLASSES, *_CLAIM_KINDS):
        if source.trouble(kind) and not source.stale(kind):
            return ResourceClaims(unreadable=source.trouble(kind))
    classes = tuple(source.records(DEVICE_CLASSES))
    slices = (*source.records(RESOURCE_SLICES), *source.withdrawn())
    settings = settings_of(source)
    return ResourceClaims(
        inventory_of(classes, slices, settings.device_classes),
        {(one.namespace, one.name): one for one in source.records(RESOURCE_CLAIMS)},
        {(one.namespace, one.name): one for one in source.records(CLAIM_TEMPLATES)},
        settings.faults.get("deviceClasses", ""),
    )


def _quota(source: Source) -> tuple[Kind[Any], Forest]:
    """Return the quota trees, and which of MCAD's three versions of QuotaSubtree has them.

    A stray object in one version must not hide another's trees.
    """
    forests = [
        (kind, build_forest(node for subtree in source.records(kind) for node in subtree.nodes))
        for kind in filter(source.records, (QUOTA_SUBTREES, *LATER_SUBTREES))
    ]
    return max(forests, key=lambda one: bool(one[1].binding), default=(QUOTA_SUBTREES, Forest()))


def build_snapshot(source: Source) -> Snapshot:
    settings = settings_of(source)
    claims = claims_of(source)
    nodes = list(map(claims.inventory.equip, source.records(NODES)))
    pods = list(source.records(PODS))
    extended = frozenset(one.extended_resource for one in source.records(DEVICE_CLASSES))
    pool_objects = [found for api in MACHINE_APIS for found in source.records(api.pools)]
    machines = {m for api in MACHINE_APIS for m in source.records(api.machines)}
    ours = {found.pool.key: found.pool for found in pool_objects if found.pool}
    pools = populate([*ours.values(), *settings.pools], nodes, list(machines))
    signs = (source.records(AUTOSCALER_STATUS), source.records(KARPENTER_POOLS))
    wrappers = wrapper_kind(source)
    subtrees, forest = _quota(source)
    ours_admits = settings.backend in ("auto", "builtin")
    drivers_unread = source.trouble(ATTACHLESS_DRIVERS) and not source.stale(ATTACHLESS_DRIVERS)
    return Snapshot(
        nodes=nodes,
        pods=pods,
        pools=with_learning(pools, pods, next(iter(source.records(LEARNED)), {})),
        workloads=[
            *(wrapper.workload for wrapper in source.records(wrappers)),
            *filter(None, map(queued_workload, source.records(GATED_PODS))),
        ],
        forest=forest,
        namespace_quotas=list(source.records(RESOURCE_QUOTAS)),
        settings=settings,
        volumes=dict(source.records(VOLUMES)),
        attachless_drivers=None
        if drivers_unread
        else frozenset(source.records(ATTACHLESS_DRIVERS)),
        priority_classes=list(source.records(PRIORITY_CLASSES)),
        dra_resources=extended - claims.inventory.resources - {""},
        autoscaler=any(signs) or any(found.autoscaled and not found.pool for found in pool_objects),
        recent_use=next(iter(source.records(RECENT_USE)), RecentUse()),
        reservations=accepted(source.records(RESERVATIONS) if ours_admits else ()),
        budgets=sorted((one.budget for one in source.records(BUDGETS)), key=attrgetter("name")),
        keeps_budgets=ours_admits,
        budgets_unseen="" if source.stale(BUDGETS) else source.trouble(BUDGETS),
        outage=next(map(source.trouble, filter(source.stale, _OTHER_KINDS)), ""),
        pools_outage=next(map(source.trouble, filter(source.stale, _POOL_KINDS)), ""),
        capacity_unseen=source.trouble(NODES) or source.trouble(PODS),
        quota_unseen=(
            source.trouble(subtrees)
            or source.trouble(wrappers)
            or source.trouble(SETTINGS)
            # Without these rules any namespace could claim any team.
            or settings.faults.get("namespaces", "")
        ),
    ).with_claims(claims)
