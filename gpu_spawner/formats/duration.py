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
