"""Amounts of resources: CPU in millicores, everything else in whole units."""

from collections.abc import Iterable

CPU = "cpu"
MEMORY = "memory"
PODS = "pods"
BY_MODEL = "gpu-model/"  # and then a model's id. Quota counts it, but no pod or node has it.


class Resources(dict[str, int]):
    """Amounts by resource name, with 0 for any other name. Never changed once built."""

    __slots__ = ()

    def __missing__(self, resource: str) -> int:
        return 0

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __add__(self, other: "Resources") -> "Resources":
        summed = Resources(self)
        for name, amount in other.items():
            summed[name] = summed.get(name, 0) + amount
        return summed

    def __sub__(self, other: "Resources") -> "Resources":
        return self + other * -1

    def __mul__(self, count: int) -> "Resources":
        return Resources({name: amount * count for name, amount in self.items()})

    def at_least(self, other: "Resources") -> "Resources":
        """The larger amount of each resource."""
        return Resources({name: max(self[name], other[name]) for name in {**self, **other}})

    def positive(self) -> "Resources":
        return Resources({name: amount for name, amount in self.items() if amount > 0})

    def size(self) -> tuple[int, int, int]:
        """An order for nodes and pods, in which devices outweigh CPU and memory."""
        devices = sum(amount for name, amount in self.items() if is_extended(name))
        return devices, self[CPU], self[MEMORY]

    def scarcest_first(self) -> list[str]:
        """The names in the order that a shortage is worth reporting: devices before the rest."""
        return sorted(
            self, key=lambda name: (not is_extended(name), name == PODS, model_of(name), name)
        )


NOTHING = Resources()
POD_SLOT = Resources({PODS: 1})


def total(amounts: Iterable[Resources]) -> Resources:
    return sum(amounts, NOTHING)


def is_extended(resource: str) -> bool:
    """Whether a device plugin supplies it, as opposed to the kubelet itself."""
    return "/" in resource


def model_of(resource: str) -> str:
    """The model that a quota on this resource limits, or nothing for any other resource."""
    return resource.removeprefix(BY_MODEL) if resource.startswith(BY_MODEL) else ""
