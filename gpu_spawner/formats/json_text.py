"""JSON from the API server, where an object or annotation may nest deeper than Python can recurse.

One such object must not make a whole list unreadable, and so stop everybody's queue.
"""

import re
from typing import TypeVar

import msgspec

from gpu_spawner.formats.kind import MAX_NESTING

T = TypeVar("T")

_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}]')


def decode(text: str | bytes | msgspec.Raw, into: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=into)
    except RecursionError:
        # Cut it off at twice the limit. That can be decoded, yet is still too deep to be accepted,
        # so the object is reported as too deep and not read with parts missing.
        return msgspec.json.decode(pruned(text, 2 * MAX_NESTING), type=into)


def pruned(text: str | bytes | msgspec.Raw, levels: int) -> bytes:
    """With `null` in place of whatever lies more than this many levels deep."""
    whole, kept = text.encode() if isinstance(text, str) else bytes(text), []
    depth = start = 0
    for token in _STRING_OR_BRACKET.finditer(whole):
        if token[0] in b"[{":
            depth += 1
            if depth == levels + 1:
                kept += [whole[start : token.start()], b"null"]
        elif token[0] in b"]}":
            if depth == levels + 1:
                start = token.end()
            depth -= 1
    return b"".join([*kept, whole[start:]])
