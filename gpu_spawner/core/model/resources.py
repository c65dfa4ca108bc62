"""Amounts of resources, and the Kubernetes quantities that spell them.

CPU is in millicores, and everything else in whole units.
"""

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache

CPU = "cpu"
MEMORY = "memory"
PODS = "pods"
BY_MODEL = "gpu-model/"  # and then a model's id. Quota counts it, but no pod or node has it.

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_DECIMAL = {
    suffix: Fraction(1000) ** power
    for power, suffix in enumerate(["n", "u", "m", "", "k", "M", "G", "T", "P", "E"], -3)
}
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:[0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40}))"
    r"(?:[eE](?P<exponent>[+-]?0{0,9}[0-9]{1,3})|(?P<suffix>[KMGTPE]i|[numkMGTPE]?))"
)
# Kubernetes caps an amount at what an int64 holds.
_LARGEST = 2**63 - 1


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
        """Return the larger amount of each resource."""
        return Resources({name: max(self[name], other[name]) for name in {**self, **other}})

    def positive(self) -> "Resources":
        return Resources({name: amount for name, amount in self.items() if amount > 0})

    def size(self) -> tuple[int, int, int]:
        """Return a sort key for nodes and pods, in which devices outweigh CPU and memory."""
        devices = sum(amount for name, amount in self.items() if is_extended(name))
        return devices, self[CPU], self[MEMORY]

    def scarcest_first(self) -> list[str]:
        """Return the names in the order that a shortage is worth reporting: devices first."""
        return sorted(
            self, key=lambda name: (not is_extended(name), name == PODS, model_of(name), name)
        )


NOTHING = Resources()
POD_SLOT = Resources({PODS: 1})


def total(amounts: Iterable[Resources]) -> Resources:
    return sum(amounts, NOTHING)


def is_extended(resource: str) -> bool:
    """Return whether a device plugin supplies this resource, as opposed to the kubelet itself."""
    return "/" in resource


def model_of(resource: str) -> str:
    """Return the GPU model that a quota on this resource limits, or "" for any other resource."""
    return resource.removeprefix(BY_MODEL) if resource.startswith(BY_MODEL) else ""


@lru_cache(maxsize=4096, typed=True)
def parse_amount(resource: str, quantity: str | int | float) -> int:
    """Return the amount that `quantity` stands for, rounded up as kube-scheduler rounds it."""
    match = _QUANTITY.fullmatch(str(quantity).strip())
    if not match:
        raise ValueError(f'"{quantity}" is not a quantity. Write one such as 2, 500m or 4Gi.')
    value = Fraction(match["number"])
    if match["exponent"]:
        value *= Fraction(10) ** int(match["exponent"])
    else:
        value *= _BINARY.get(match["suffix"]) or _DECIMAL[match["suffix"]]
    if value < 0:
        raise ValueError(f'"{quantity}" is negative. Write 0 or more.')
    if is_extended(resource) and value.denominator != 1:
        raise ValueError(f'"{quantity}" is not a whole number. Devices cannot be split.')
    return min(math.ceil(value * 1000 if resource == CPU else value), _LARGEST)


def format_amount(resource: str, amount: int) -> str:
    """Return the shortest usual quantity that stands for exactly `amount`."""
    if resource == CPU:
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if not _is_bytes(resource) or amount == 0:
        return str(amount)
    units = {**_BINARY, **{suffix: int(_DECIMAL[suffix]) for suffix in ["", *"kMGTPE"]}}
    exact = (f"{amount // size}{suffix}" for suffix, size in units.items() if amount % size == 0)
    return min(exact, key=len)


def _is_bytes(resource: str) -> bool:
    return resource.endswith(("memory", "storage")) or resource.startswith("hugepages-")
