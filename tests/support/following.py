"""Following a request through the queue client."""

import asyncio
from contextlib import suppress

from tests.support.waiting import PATIENCE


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
