"""Which nodes a pod may use, whatever room they have: taints, selectors and affinity."""

from collections.abc import Mapping
from dataclasses import dataclass

NODE_NAME = "metadata.name"


@dataclass(frozen=True, slots=True)
class Taint:
    key: str
    value: str = ""
    effect: str = "NoSchedule"

    @property
    def passes(self) -> bool:
        """Whether it marks a state that the node is expected to leave, such as a cordon."""
        return self.key.startswith(("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"))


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
        try:
            difference = int(value or "") - int(self.values[0])
        except (ValueError, IndexError):
            return False
        return difference > 0 if self.operator == "Gt" else difference < 0


@dataclass(frozen=True, slots=True)
class Selector:
    """Matches a node that meets every requirement of any one term. An empty term matches none."""

    terms: tuple[tuple[Requirement, ...], ...]

    @classmethod
    def of_labels(cls, labels: Mapping[str, str]) -> "Selector":
        return cls((tuple(Requirement(key, "In", (value,)) for key, value in labels.items()),))

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return any(
            term and all(requirement.holds(name, labels) for requirement in term)
            for term in self.terms
        )


@dataclass(frozen=True, slots=True)
class Volume:
    """A bound claim that only some nodes can mount."""

    claim: str
    reach: Selector

    @property
    def place(self) -> str:
        """Its zone, or its node if it is a local disk."""
        named = [need for term in self.reach.terms for need in term if need.operator == "In"]
        zones = [need for need in named if need.key.endswith("zone")]
        return " or ".join(sorted({value for need in zones or named for value in need.values}))


@dataclass(frozen=True, slots=True)
class Placement:
    tolerations: tuple[Toleration, ...] = ()
    selectors: tuple[Selector, ...] = ()
    volumes: tuple[Volume, ...] = ()

    def untolerated(self, taints: tuple[Taint, ...]) -> Taint | None:
        for taint in taints:
            if taint.effect != "PreferNoSchedule" and not any(
                toleration.tolerates(taint) for toleration in self.tolerations
            ):
                return taint
        return None

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        return all(selector.matches(name, labels) for selector in self.selectors)

    def unreachable(self, name: str, labels: Mapping[str, str]) -> Volume | None:
        return next((v for v in self.volumes if not v.reach.matches(name, labels)), None)
