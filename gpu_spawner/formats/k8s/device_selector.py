"""The CEL selectors of DeviceClasses and claims, as far as they are comparisons joined by &&."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from gpu_spawner.core.model.device import DRIVER, Comparison, DeviceFilter, Value
from gpu_spawner.core.model.quantity import parse_amount
from gpu_spawner.core.model.resources import MEMORY
from gpu_spawner.formats.kind import Fields

_TEXT = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_FACT = rf"device\.(?P<part>attributes|capacity)\[(?P<domain>{_TEXT})\]\.(?P<name>\w+)"
_OPERATOR = r"\s*(?P<operator>==|!=|>=|<=|>|<)\s*"
_PLAIN = re.compile(
    rf"(?:device\.driver|{_FACT}){_OPERATOR}(?P<value>{_TEXT}|true|false|0|[1-9][0-9]{{0,17}})"
)
_AMOUNT = re.compile(rf"{_FACT}\.compareTo\(quantity\((?P<value>{_TEXT})\)\){_OPERATOR}0")
_QUOTED = re.compile(_TEXT)
_CALL = re.compile(r"compareTo\(quantity\(\)\)")


class _Cel(Fields):
    expression: str = ""


class DeviceSelector(Fields):
    cel: _Cel = msgspec.field(default_factory=_Cel)


def read_filter(selectors: Iterable[DeviceSelector]) -> DeviceFilter:
    comparisons, unread = [], []
    for expression in (selector.cel.expression for selector in selectors):
        # With any of these, && may not be the outermost operator, and no part need hold by itself.
        nested = re.search(r"[|?(/]", _CALL.sub("", _QUOTED.sub("", expression)))
        for part in [expression] if nested else expression.split("&&"):
            if comparison := _comparison(part.strip()):
                comparisons.append(comparison)
            else:
                unread.append(part)
    return DeviceFilter(tuple(comparisons), " && ".join(unread))


def write_equality(fact: str, value: Value) -> str:
    part, domain, name = fact.split("/")
    return f"device.{part}[{json.dumps(domain)}].{name} == {json.dumps(value)}"


def _comparison(written: str) -> Comparison | None:
    if (found := _AMOUNT.fullmatch(written)) and found["part"] == "capacity":
        with suppress(ValueError):
            amount = parse_amount(MEMORY, found["value"][1:-1])
            return Comparison(_fact(found), found["operator"], amount)
    elif (found := _PLAIN.fullmatch(written)) and found["part"] != "capacity":
        text = found["value"]
        value = text[1:-1] if text[0] in "'\"" else json.loads(text)
        return Comparison(_fact(found), found["operator"], value)
    return None


def _fact(found: re.Match[str]) -> str:
    return f"{found['part']}/{found['domain'][1:-1]}/{found['name']}" if found["part"] else DRIVER
