"""What an admin sets up in Kueue: its queues, cohorts and flavors, and its controller."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from gpu_spawner.core.quota.cohorts import Flavor, Member, Share
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.formats import yaml_text
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, ConfigMap
from gpu_spawner.formats.k8s.lease import leases_named
from gpu_spawner.formats.k8s.node import Taint
from gpu_spawner.formats.k8s.pod_spec import Toleration
from gpu_spawner.formats.kind import (
    Condition,
    Fields,
    Kind,
    Object,
    Resource,
    Scalar,
    amounts,
    convert,
    texts,
)

KUEUE = "kueue.x-k8s.io/v1beta2"
# The names that Kueue's manifests and its chart give.
KUEUE_NAMESPACE = "kueue-system"
KUEUE_LEASE = "c1f6bfd2.kueue.x-k8s.io"
KUEUE_LEASES = leases_named(KUEUE_LEASE)
_CONFIG_MAP = "kueue-manager-config"
_FILE = "controller_manager_config.yaml"

R = TypeVar("R")
_Quantity = str | int | float


class _Amount(Fields):
    name: str
    nominal_quota: _Quantity = 0
    borrowing_limit: _Quantity | None = None
    lending_limit: _Quantity | None = None
    total: _Quantity = 0

    def of(self, quantity: _Quantity) -> int:
        return amounts({self.name: quantity}, "resources")[self.name]

    def share(self) -> Share:
        limits = (
            None if q is None else self.of(q) for q in (self.borrowing_limit, self.lending_limit)
        )
        return Share(self.of(self.nominal_quota), *limits)


class _FlavorAmounts(Fields):
    name: str
    resources: list[_Amount] = []


class _Group(Fields):
    covered_resources: list[str] = []
    flavors: list[_FlavorAmounts] = []


class _Spec(Fields):
    cluster_queue: str = ""
    cohort_name: str = ""
    parent_name: str = ""
    stop_policy: str = "None"
    resource_groups: list[_Group] = []
    node_labels: dict[str, Scalar] = {}
    node_taints: list[Taint] = []
    tolerations: list[Toleration] = []


class _Status(Fields):
    conditions: list[Condition] = []
    flavors_reservation: list[_FlavorAmounts] = []


class _Object(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    def stopped(self, kind: str) -> str:
        """Return why the queue takes no work, if so. One with no status yet is not stopped."""
        name = f"{kind} {self.metadata.key}"
        if self.spec.stop_policy != "None":
            return f"{name} is stopped. Set its spec.stopPolicy to None."
        inactive = (c for c in self.status.conditions if c.type == "Active" and not c.true)
        return next((f"{name} is not active: {found.message}" for found in inactive), "")


@dataclass(frozen=True, slots=True)
class LocalQueue:
    namespace: str
    name: str
    cluster_queue: str
    stopped: str
    has_status: bool
    group: str = ""  # the hub group that it is for, where no LocalQueue could have that name


def _local_queue(found: _Object) -> LocalQueue:
    meta = found.metadata
    return LocalQueue(
        meta.namespace,
        meta.name,
        found.spec.cluster_queue,
        found.stopped("LocalQueue"),
        bool(found.status.conditions),
        meta.annotation(TEAM_LABEL),
    )


def _member(found: _Object) -> Member:
    groups = found.spec.resource_groups
    return Member(
        name=found.metadata.name,
        parent=found.spec.cohort_name or found.spec.parent_name,
        shares={
            (f.name, one.name): one.share()
            for g in groups
            for f in g.flavors
            for one in f.resources
        },
        groups=tuple(
            (frozenset(g.covered_resources), tuple(f.name for f in g.flavors)) for g in groups
        ),
        used={
            (f.name, one.name): one.of(one.total)
            for f in found.status.flavors_reservation
            for one in f.resources
        },
        stopped=found.stopped("ClusterQueue"),
    )


def _flavor(found: _Object) -> Flavor:
    spec = found.spec
    taints, tolerations = (t.read() for t in spec.node_taints), (t.read() for t in spec.tolerations)
    return Flavor(found.metadata.name, texts(spec.node_labels), tuple(taints), tuple(tolerations))


def _cluster_wide(kind: str, read: Callable[[_Object], R]) -> Kind[R]:
    return Kind(Resource(KUEUE, kind, namespaced=False), _Object, read, optional=True)


LOCAL_QUEUES = Kind(
    Resource(KUEUE, "LocalQueue"), _Object, _local_queue, optional=True, narrows=True
)
CLUSTER_QUEUES = _cluster_wide("ClusterQueue", _member)
COHORTS = _cluster_wide("Cohort", _member)
FLAVORS = _cluster_wide("ResourceFlavor", _flavor)


class _Transformation(Fields):
    input: str = ""
    strategy: str = "Retain"


class _Resources(Fields):
    quota_check_strategy: str = ""
    exclude_resource_prefixes: list[str] = []
    transformations: list[_Transformation] = []


class _Configuration(Fields):
    resources: _Resources = msgspec.field(default_factory=_Resources)


@dataclass(frozen=True, slots=True)
class KueueConfig:
    ignores_undeclared: bool
    excluded_prefixes: tuple[str, ...]
    replaced: frozenset[str]  # the resources that it charges as others

    def must_cover(self, resource: str) -> bool:
        """Whether Kueue refuses a request for this resource to a ClusterQueue that lacks it."""
        is_left_out = resource in self.replaced or resource.startswith(self.excluded_prefixes)
        return not (self.ignores_undeclared or is_left_out)


def _read_config(found: ConfigMap) -> KueueConfig | None:
    if _FILE not in found.data:
        return None
    resources = convert(yaml_text.load(found.data[_FILE]), _Configuration, _FILE).resources
    return KueueConfig(
        resources.quota_check_strategy == "IgnoreUndeclared",
        tuple(resources.exclude_resource_prefixes),
        frozenset(one.input for one in resources.transformations if one.strategy == "Replace"),
    )


KUEUE_CONFIGS = Kind(CONFIG_MAPS, ConfigMap, _read_config, name=_CONFIG_MAP, optional=True)
