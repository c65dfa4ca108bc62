"""Suggesting the name that was probably meant."""

from collections.abc import Iterable
from difflib import get_close_matches
from heapq import nlargest
from itertools import pairwise

# Tenants write these names, and a close comparison takes far more than linear time in their length.
_LONGEST = 100
_COMPARED = 10


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that proposes the closest known name, with a space before it, or ""."""
    if len(name) > _LONGEST:
        return ""
    pairs = set(pairwise(name))

    def likeness(other: str) -> tuple[int, int, str]:
        return len(pairs.intersection(pairwise(other))), -abs(len(other) - len(name)), other

    likely = nlargest(_COMPARED, {one for one in known if len(one) <= _LONGEST}, key=likeness)
    close = get_close_matches(name, likely, n=1)
    return f' Did you mean "{close[0]}"?' if close else ""
