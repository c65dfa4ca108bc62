"""The shared settings: whatever changes a verdict, so every process must agree on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from gpu_spawner.core.model.cluster import Pool
from gpu_spawner.core.model.constraints import Toleration
from gpu_spawner.core.model.gpus import MOST_GPUS, is_known_gpu

WORKLOAD_KINDS = frozenset(
    {
        "v1/Pod",
        "v1/Service",
        "v1/ConfigMap",
        "batch/v1/Job",
        "apps/v1/Deployment",
        "apps/v1/StatefulSet",
        "resource.k8s.io/v1/ResourceClaim",
        "resource.k8s.io/v1/ResourceClaimTemplate",
    }
)


@dataclass(frozen=True, slots=True)
class NamespaceRule:
    teams: tuple[str, ...] = ()  # empty allows any; the first is for work that names none
    max_priority: int | None = None


@dataclass(frozen=True, slots=True)
class Settings:
    backend: str = "auto"
    gpu_resources: tuple[str, ...] = ()
    tolerations: Mapping[str, tuple[Toleration, ...]] = field(default_factory=dict)
    runtime_class_name: str = ""
    device_classes: tuple[tuple[str, str], ...] = ()  # each with the resource that it stands for
    placement: str = "pack"
    model_order: tuple[str, ...] = ()  # the least valuable first
    pools: tuple[Pool, ...] = ()
    pools_complete: bool = False
    allowed_kinds: frozenset[str] = WORKLOAD_KINDS
    namespaces: Mapping[str, NamespaceRule] = field(default_factory=dict)
    # Whether a namespace that `namespaces` leaves out is held to its own team, as with the chart.
    strict_namespaces: bool = False
    hub_namespaces: tuple[str, ...] = ("*",)  # patterns. Elsewhere a hub's label means nothing
    strict_serving: bool = False
    dashboard_namespaces: tuple[str, ...] = ("redhat-ods-applications", "opendatahub")
    dispatcher_namespaces: tuple[str, ...] = ("gpu-spawner",)
    time_limit: float = 0
    team_time_limits: Mapping[str, float] = field(default_factory=dict)
    max_total_time: float = 0
    batch_time_limit: float = 0
    max_batch_time_limit: float = 0
    fair_share_half_life: float = 0  # 0 is off
    trusted_user_namespaces: tuple[str, ...] = ()  # patterns
    keep_room_after: float = 30 * 60
    unschedulable_timeout: float = 2 * 60
    machine_timeout: float = 15 * 60
    idle_node_timeout: float = 10 * 60
    faults: Mapping[str, str] = field(default_factory=dict)  # by the key that could not be read

    @property
    def fault(self) -> str:
        return " ".join(self.faults.values())

    @property
    def steers(self) -> bool:
        """Whether GPU pods are told which nodes to prefer."""
        return self.placement != "scheduler"

    @property
    def fair_share_patience(self) -> float:
        """How long work waits before recent use no longer keeps it from the front."""
        return min(max(4 * self.fair_share_half_life, self.keep_room_after), 24 * 3600)

    def is_gpu(self, resource: str) -> bool:
        return resource in self.gpu_resources or is_known_gpu(resource)

    def gpus(self, amounts: Mapping[str, int]) -> dict[str, int]:
        """Return the GPU resources among `amounts`, without those that are zero."""
        return {name: count for name, count in amounts.items() if count > 0 and self.is_gpu(name)}

    def gpu_count(self, amounts: Mapping[str, int]) -> int:
        return sum(self.gpus(amounts).values())

    def time_limit_for(self, team: str) -> int | None:
        """Return the seconds that a GPU server of this team may run, or None for no limit."""
        limits = self.team_time_limits.get(team or "default", self.time_limit), self.max_total_time
        return int(min(filter(None, limits), default=0)) or None

    def trusts_users_in(self, namespace: str) -> bool:
        """Return whether something sees to it that a wrapper there cannot name a false user."""
        return any(covers(pattern, namespace) for pattern in self.trusted_user_namespaces)

    def rule_for(self, namespace: str) -> NamespaceRule:
        return self.listed_rule(namespace) or NamespaceRule()

    def listed_rule(self, namespace: str) -> NamespaceRule | None:
        """Return the namespace's own rule, else that of the longest pattern that covers it."""
        if namespace in self.namespaces:
            return self.namespaces[namespace]
        patterns = [pattern for pattern in self.namespaces if covers(pattern, namespace)]
        return self.namespaces[max(patterns, key=len)] if patterns else None


def covers(pattern: str, namespace: str) -> bool:
    """Return whether a namespace matches a pattern, which is a name, or a prefix and then `*`."""
    return namespace.startswith(pattern[:-1]) if pattern.endswith("*") else namespace == pattern


class Mode(Enum):
    UNSET = auto()
    AUTODETECT = auto()
    HIDDEN = auto()
    LIMIT = auto()
    MEANINGLESS = auto()


@dataclass(frozen=True, slots=True)
class GpuSetting:
    """Open Data Hub's GPU setting: a limit on the count, `autodetect` or `hidden`."""

    mode: Mode
    gpu_limit: int = 0
    text: str = ""

    @classmethod
    def parse(cls, value: object) -> "GpuSetting":
        text = "" if value is None else str(value).strip()
        words = {"": Mode.UNSET, "autodetect": Mode.AUTODETECT, "hidden": Mode.HIDDEN}
        if mode := words.get(text.lower()):
            return cls(mode, text=text)
        count = parse_count(value)
        return cls(Mode.MEANINGLESS if count is None else Mode.LIMIT, count or 0, text)


def parse_count(value: object) -> int | None:
    """Return a whole number of GPUs from a number or its digits, or None."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip()
    digits = text.isascii() and text.isdecimal() and len(text) < 10
    return int(text) if digits and int(text) <= MOST_GPUS else None
