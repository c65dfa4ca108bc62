"""Kubernetes quantities, to and from integer amounts."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from gpu_spawner.core.model.resources import CPU, is_extended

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


@lru_cache(maxsize=4096, typed=True)
def parse_amount(resource: str, quantity: str | int | float) -> int:
    """The amount that `quantity` stands for, rounded up as kube-scheduler rounds it."""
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
    """The shortest usual quantity that stands for exactly `amount`."""
    if resource == CPU:
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if not is_bytes(resource) or amount == 0:
        return str(amount)
    units = {**_BINARY, **{suffix: int(_DECIMAL[suffix]) for suffix in ["", *"kMGTPE"]}}
    exact = (f"{amount // size}{suffix}" for suffix, size in units.items() if amount % size == 0)
    return min(exact, key=len)


def is_bytes(resource: str) -> bool:
    return resource.endswith(("memory", "storage")) or resource.startswith("hugepages-")
