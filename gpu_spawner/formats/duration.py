"""Lengths of time, written as Kubernetes writes them."""

import re

from gpu_spawner.formats.bounds import MAX_INT

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([smhd])\s*"


def parse_duration(value: object) -> float:
    """Seconds, from a number of them or from text such as `90s`, `30m` or `1h30m`."""
    written = str(value).strip().lower()
    if written[-1:].isdecimal():
        written += "s"
    if not re.fullmatch(f"(?:{_PART})+", written):
        raise ValueError(f'"{value}" is not a length of time. Write one such as 90s, 30m or 8h.')
    found = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, written))
    if found > MAX_INT:
        raise ValueError(f'"{value}" is too long. Write at most {MAX_INT // 86400}d.')
    return found


def parse_change(value: object) -> int:
    """Whole seconds to add to a time, from such as `2h` or `+2h`, or to take off, from `-30m`."""
    written = str(value).strip()
    sign = -1 if written.startswith("-") else 1
    if not (found := round(parse_duration(re.sub(r"^[+-](?=[0-9])", "", written)))):
        raise ValueError(f'"{value}" changes nothing. Write a change such as 2h or -30m.')
    return sign * found
