"""Wait for a condition rather than for a length of time."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.02


def eventually(condition: Callable[[], T | None], timeout: float = 30) -> T:
    """Return the first truthy result of `condition()`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise _timed_out(condition, timeout, result)
        time.sleep(_POLL_SECONDS)
    return result


async def soon(condition: Callable[[], Awaitable[T | None] | T | None], timeout: float = 30) -> T:  # noqa: ASYNC109
    """Like `eventually`, but lets the event loop run. `condition` may be async."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if time.monotonic() > deadline:
            raise _timed_out(condition, timeout, result)
        await asyncio.sleep(_POLL_SECONDS)


def _timed_out(condition: Callable[[], object], timeout: float, last: object) -> AssertionError:
    try:
        source = inspect.getsource(condition).strip()
    except (OSError, TypeError):
        source = repr(condition)
    return AssertionError(f"Still {last!r} after {timeout:g} s: {source}")
