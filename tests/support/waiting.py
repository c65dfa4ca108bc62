"""Wait for a condition rather than for a length of time."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

#: How many seconds a wait may take. Only a test that fails waits so long, even on a busy machine.
PATIENCE = 60

# Each look takes CPU from the hub or the API server that the test is waiting for.
_FIRST_PAUSE, _GROWTH, _LONGEST_PAUSE = 0.02, 1.5, 0.3


def eventually(condition: Callable[[], T | None], timeout: float = PATIENCE) -> T:
    """Return the first truthy result of `condition()`."""
    __tracebackhide__ = True
    pauses = _pauses(until=time.monotonic() + timeout)
    while not (result := condition()):
        if (pause := next(pauses, None)) is None:
            raise _timed_out(condition, timeout, result)
        time.sleep(pause)
    return result


async def soon(
    condition: Callable[[], Awaitable[T | None] | T | None],
    timeout: float = PATIENCE,  # noqa: ASYNC109
) -> T:
    """Like `eventually`, but lets the event loop run. `condition` may be async."""
    __tracebackhide__ = True
    pauses = _pauses(until=time.monotonic() + timeout)
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if (pause := next(pauses, None)) is None:
            raise _timed_out(condition, timeout, result)
        await asyncio.sleep(pause)


def _pauses(until: float) -> Iterator[float]:
    pause = _FIRST_PAUSE
    while time.monotonic() < until:
        yield pause
        pause = min(pause * _GROWTH, _LONGEST_PAUSE)


def _timed_out(condition: Callable[[], object], timeout: float, last: object) -> AssertionError:
    try:
        source = inspect.getsource(condition).strip()
    except (OSError, TypeError):
        source = repr(condition)
    return AssertionError(f"Still {last!r} after {timeout:g} s: {source}")


async def until(updates, state, **fields):
    """The first progress in this state that has these values."""
    progress = None
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            async for progress in updates:
                if progress.state is state and all(
                    getattr(progress, field) == value for field, value in fields.items()
                ):
                    return progress
    raise AssertionError(f"never {state} with {fields}. The last was {progress}")
