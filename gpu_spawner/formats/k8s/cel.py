"""Evaluating a DRA selector, in CEL with the quantities and versions that Kubernetes adds to it.

A quantity is an integer here, and a version is a list of three, so both compare as they should.
"""

import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gpu_spawner.core.model.dra import DRIVER, Device, Value
from gpu_spawner.core.model.resources import MEMORY, parse_amount

_VERSION = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})")
_LOOP = re.compile(r"\b(?:all|exists|exists_one|existsOne|map|filter)\s*\(")
# A wrapper's template has not been through the API server's limit on cost. So what could take long,
# or use up the parser's stack, is left to the scheduler.
_MOST_LOOPS, _MOST_TOKENS = 2, 200
_TOKEN = re.compile(r"""'[^'\\\n]*'|"[^"\\\n]*"|\w+|\S""")


def version(text: str) -> tuple[int, ...] | None:
    """Return a version's numbers, or None if it has more to it, as a pre-release has."""
    found = _VERSION.fullmatch(text)
    return tuple(map(int, found.groups())) if found else None


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "quantity": lambda text: parse_amount(MEMORY, text),
    "semver": lambda text: list(version(text) or ()) or None,
    "compareTo": lambda one, other: (one > other) - (one < other),
    "isGreaterThan": operator.gt,
    "isLessThan": operator.lt,
    "add": operator.add,
    "sub": operator.sub,
    "asInteger": int,
    "asApproximateFloat": float,
    "major": operator.itemgetter(0),
    "minor": operator.itemgetter(1),
    "patch": operator.itemgetter(2),
    "lowerAscii": str.lower,
    "upperAscii": str.upper,
}


def evaluate(expression: str, device: Device) -> bool | None:
    """Return whether a selector matches a device, or None if it fails or is beyond us."""
    # Leaving out what it does not name, such as a UUID, lets devices of a model share one answer.
    reads_all = _reads_all(expression)
    facts = (
        (fact, value)
        for fact, value in device.facts.items()
        if reads_all or fact.rpartition("/")[2] in expression
    )
    return _evaluate(expression, *facts)


@lru_cache(maxsize=1024)
def _reads_all(expression: str) -> bool:
    return bool(_LOOP.search(expression) or re.search(r"size\s*\(|[+\\{]", expression))


@lru_cache(maxsize=16384)
def _evaluate(expression: str, *facts: tuple[str, Value]) -> bool | None:
    tokens = _TOKEN.findall(expression)
    if len(tokens) > _MOST_TOKENS or len(_LOOP.findall(expression)) > _MOST_LOOPS:
        return None
    # Only a cluster with DRA pays for this import.
    import cel

    # Kubernetes has an empty map for a domain that a device lacks.
    domains = [token[1:-1] for token in tokens if token[0] in "'\""]
    device: dict[str, Any] = {part: {one: {} for one in domains} for part in ("attributes", "capacity")}
    for fact, value in facts:
        if fact == DRIVER:
            device[DRIVER] = value
        else:
            part, domain, name = fact.split("/", 2)
            device[part].setdefault(domain, {})[name] = value
    try:
        answer = cel.evaluate(expression, cel.Context({"device": device}, _FUNCTIONS))
    except Exception:
        return None
    return answer if isinstance(answer, bool) else None
