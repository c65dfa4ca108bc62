"""The warning before a time limit, which an admin who shortens one cannot cut into."""

import math

_WARNING = 10 * 60


def warning_before(limit: float, shortened: bool = False) -> float:
    """How long before the end of such a limit its user is warned."""
    return _WARNING if shortened else min(_WARNING, limit / 2)


def allowed_change(asked: int, limit: float, left: float) -> int:
    """How many of these seconds may be added to a limit. Negative ones are taken off."""
    return max(asked, min(0, math.ceil(warning_before(limit) - left)))
