"""Which nodes a pod may use, whatever room they have: taints, selectors and affinity."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from gpu_spawner.core.model.dra import DeviceKind, Narrowing, cards_on
from gpu_spawner.core.model.gpus import GpuNeed, allows_one_share
from gpu_spawner.core.model.resources import Resources

NODE_NAME = "metadata.name"

_PASSING_PREFIXES = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "node.cluster.x-k8s.io/uninitialized",
    "karpenter.sh/",
    "ToBeDeletedByClusterAutoscaler",
    "startup-taint.cluster-autoscaler.kubernetes.io/",
    "ignore-taint.cluster-autoscaler.kubernetes.io/",
    "status-taint.cluster-autoscaler.kubernetes.io/",
    "cloud.google.com/impending-node-termination",
    "NodeWithImpairedVolumes",
    "readiness.k8s.io/",
)
# Agents such as Cilium's, Istio's and EBS's keep pods off a node until they have started.
_PASSING_SUFFIX = "not-ready"
# Stricter than int(), which would read the label value "1_0" as 10.
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


@dataclass(frozen=True, slots=True)
class Taint:
    key: str
    value: str = ""
    effect: str = "NoSchedule"

    @property
    def passes(self) -> bool:
        """Whether it marks a state that the node is expected to leave, such as a cordon."""
        return self.key.startswith(_PASSING_PREFIXES) or self.key.endswith(_PASSING_SUFFIX)


CORDON = Taint("node.kubernetes.io/unschedulable")
NOT_READY = Taint("node.kubernetes.io/not-ready")


@dataclass(frozen=True, slots=True)
class Toleration:
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or self.value == taint.value)
        )


@dataclass(frozen=True, slots=True)
class Requirement:
    key: str  # a label, or NODE_NAME
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, name: str, labels: Mapping[str, str]) -> bool:
        value = name if self.key == NODE_NAME else labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        if value is None or len(self.values) != 1:
            return False
        if not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(self.values[0])):
            return False
        difference = int(value) - int(self.values[0])
        return difference > 0 if self.operator == "Gt" else difference < 0


@dataclass(frozen=True, slots=True)
class Selector:
    """Matches a node that meets every requirement of any one term. An empty term matches none."""

    terms: tuple[tuple[Requirement, ...], ...]

    @classmethod
    def of_labels(cls, labels: Mapping[str, str]) -> "Selector":
        return cls((tuple(Requirement(key, "In", (value,)) for key, value in labels.items()),))

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        for term in self.terms:
            for requirement in term:
                if not requirement.holds(name, labels):
                    break
            else:
                if term:
                    return True
        return False


ANY_NODE = Selector(((Requirement(NODE_NAME, "Exists"),),))


class Access(Enum):
    """Who can use a volume at one time. A volume may allow more than its access modes say."""

    MANY_NODES = auto()
    ONE_NODE = auto()
    ONE_POD = auto()


@dataclass(frozen=True, slots=True)
class Volume:
    """The volume of a PersistentVolumeClaim, and the nodes that can mount it."""

    claim: str
    reach: Selector = ANY_NODE
    access: Access = Access.MANY_NODES
    driver: str = ""  # its CSI driver
    node: str = ""  # where another pod has it attached, so that `reach` is that node alone

    @property
    def place(self) -> str:
        """The volume's zone, or its node if it is a local disk."""
        named = [need for term in self.reach.terms for need in term if need.operator == "In"]
        zones = [need for need in named if need.key.endswith("zone")]
        places = {value for need in zones or named for value in need.values if value}
        return " or ".join(sorted(places)) or "one part of the cluster"


@dataclass(frozen=True, slots=True)
class DeviceChoice:
    """What changes for a pod if its claims are held to one kind of device, of those they match."""

    kind: DeviceKind
    claimed: Resources
    change: Resources  # to its requests
    selectors: tuple[Selector, ...]
    narrowed: tuple[Narrowing, ...]
    room_unseen: bool


@dataclass(frozen=True, slots=True)
class Placement:
    """All of a pod's constraints on its node.

    The checks run for every node, and plain loops cost far less there than any() and all().
    """

    tolerations: tuple[Toleration, ...] = ()
    selectors: tuple[Selector, ...] = ()
    volumes: tuple[Volume, ...] = ()  # those that are attached to a node come first
    several: tuple[str, ...] = ()  # the devices of which one container asks for more than one
    needs: tuple[tuple[str, GpuNeed], ...] = ()  # by GPU resource
    choices: tuple[DeviceChoice, ...] = ()  # that its claims leave open
    narrowed: tuple[Narrowing, ...] = ()  # once one of those has been taken
    kinds: tuple[str, ...] = ()  # the models that its claims are held to, as they are counted

    @property
    def attached_to(self) -> str:
        """The node where one of its volumes is attached, if the pod must go there."""
        return self.volumes[0].node if self.volumes else ""

    def untolerated(self, taints: tuple[Taint, ...]) -> Taint | None:
        for taint in taints:
            for toleration in self.tolerations:
                if toleration.tolerates(taint):
                    break
            else:
                if taint.effect != "PreferNoSchedule":
                    return taint
        return None

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        for selector in self.selectors:
            if not selector.matches(name, labels):
                return False
        return not self.needs or self.has_needed_gpus(labels)

    def has_needed_gpus(self, labels: Mapping[str, str]) -> bool:
        """Return whether every GPU that the pod could be given on this node would do."""
        for resource, need in self.needs:
            cards = cards_on(labels, resource)
            held = [m for m in cards if DeviceKind(resource, m).counted_as in self.kinds]
            if not all(need.met_on(cards[model], resource) for model in held or cards):
                return False
        return True

    def unreachable(self, name: str, labels: Mapping[str, str]) -> Volume | None:
        for volume in self.volumes:
            if not volume.reach.matches(name, labels):
                return volume
        return None

    def overshared(self, labels: Mapping[str, str]) -> str:
        """Return a device of which the pod asks for several shares, where this node allows one."""
        for device in self.several:
            if allows_one_share(labels, device):
                return device
        return ""
