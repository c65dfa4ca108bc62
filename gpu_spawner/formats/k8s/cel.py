"""Evaluating a DRA selector, in CEL with the quantities and versions that Kubernetes adds to it.

Both of those are integers here, which compare as they do.
"""

import operator
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from gpu_spawner.core.model.dra import DRIVER, Device, Value
from gpu_spawner.core.model.resources import MEMORY, parse_amount

if TYPE_CHECKING:
    from cel_expr_python.cel import Env, Expression

_VERSION = re.compile(r"([0-9]{1,6})\.([0-9]{1,6})\.([0-9]{1,6})")
_BASE = 10**6  # of a version's three numbers
_MACRO = re.compile(r"\b(?:all|exists|exists_one|map|filter|bind|optMap|optFlatMap)\b")
_BUILDS_TEXT = re.compile(r"\b(?:replace|join|format|split)\b")
# With one of these, an expression may read a fact that it does not name.
_READS_ANY = re.compile(
    r"\b(?:all|exists|exists_one|map|filter|size)\b|[+\\{]"
    r"|\b(?:lowerAscii|upperAscii|substring|charAt|trim|reverse|string)\("
)
_QUOTED = re.compile(r"""["']([\w.-]+)["']""")


def version(text: str) -> int | None:
    """Return a version as a number, or None if it has more to it, as a pre-release has."""
    found = _VERSION.fullmatch(text)
    return (int(found[1]) * _BASE + int(found[2])) * _BASE + int(found[3]) if found else None


def evaluate(expression: str, device: Device) -> bool | None:
    """Return whether a selector matches a device, or None if it fails or is beyond us."""
    facts = device.facts
    return _evaluate(expression, *[(one, facts[one]) for one in _read(expression, *facts)])


@lru_cache(maxsize=4096)
def _read(expression: str, *facts: str) -> list[str]:
    """Return the facts that it may read. Without the others, devices of a model share an answer."""
    reads_any = _READS_ANY.search(expression)
    return [fact for fact in facts if reads_any or fact.rpartition("/")[2] in expression]


@lru_cache(maxsize=16384)
def _evaluate(expression: str, *facts: tuple[str, Value]) -> bool | None:
    if not (program := _compiled(expression)):
        return None
    # Kubernetes has an empty map for a domain that a device lacks.
    domains, parts = _QUOTED.findall(expression), ("attributes", "capacity")
    device: dict[str, Any] = {part: {domain: {} for domain in domains} for part in parts}
    for fact, value in facts:
        if fact == DRIVER:
            device[DRIVER] = value
        else:
            part, domain, name = fact.split("/", 2)
            device[part].setdefault(domain, {})[name] = value
    try:
        answer = program.eval(data={"device": device}).value()
    except RuntimeError:  # such as a loop that runs too long, or a result of no Python type
        return None
    return answer if isinstance(answer, bool) else None


@lru_cache(maxsize=1024)
def _compiled(expression: str) -> "Expression | None":
    try:
        return None if _is_costly(expression) else _environment().compile(expression)
    except RuntimeError:
        return None


def _is_costly(expression: str) -> bool:
    """A wrapper's own template has not yet met the API server's limit on cost."""
    macros, patterns = len(_MACRO.findall(expression)), expression.count("matches")
    return bool(
        len(expression) > (1024 if macros or patterns else 10240)
        or macros > 2
        or (macros and expression.count("+") > 4)
        or _BUILDS_TEXT.search(expression)
        # Counted repeats and Unicode classes make a short pattern slow to compile.
        or (patterns and (patterns > 4 or re.search(r"\{|\\[pP]", expression)))
    )


@cache
def _environment() -> "Env":
    # Only a cluster that has DRA devices pays for these imports.
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

    number, text, truth = cel.Type.INT, cel.Type.STRING, cel.Type.BOOL

    def declare(name: str, impl: Callable[..., Any], gives: Any, *takes: Any) -> cel.FunctionDecl:
        is_method = takes[0] == number
        return cel.FunctionDecl(name, [cel.Overload(name, gives, takes, is_method, impl)])

    functions = [
        declare("quantity", lambda written: parse_amount(MEMORY, written), number, text),
        declare("semver", version, number, text),
        declare("compareTo", lambda a, b: (a > b) - (a < b), number, number, number),
        declare("isGreaterThan", operator.gt, truth, number, number),
        declare("isLessThan", operator.lt, truth, number, number),
        declare("add", operator.add, number, number, number),
        declare("sub", operator.sub, number, number, number),
        declare("asInteger", int, number, number),
        declare("asApproximateFloat", float, cel.Type.DOUBLE, number),
        declare("major", lambda one: one // _BASE**2, number, number),
        declare("minor", lambda one: one // _BASE % _BASE, number, number),
        declare("patch", lambda one: one % _BASE, number, number),
    ]
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    return cel.NewEnv(
        variables={"device": cel.Type.DYN}, functions=functions, extensions=extensions
    )
