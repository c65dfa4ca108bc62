"""Whether the API server is answering.

One that hangs keeps its connections open, so no watch fails and the cluster only looks quiet.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

# Longer than a dispatcher takes to renew its Lease, so that where one runs nothing need be asked.
_QUIET = 4
_ANSWER_WITHIN = 3
_LOOK_AGAIN = 0.5


class Pulse:
    """`ask` makes a cheap request. Its owner calls `heard` for every answer and watch event."""

    def __init__(self, ask: Callable[[], Awaitable[None]]) -> None:
        self._ask = ask
        self._heard_at = time.monotonic()
        self._silent_from = math.inf
        self._resumed_at = -math.inf
        self._asking: asyncio.Task[None] | None = None

    @property
    def silent(self) -> bool:
        """Whether it was asked, and has had its time to answer. This asks nothing itself."""
        return time.monotonic() >= self._silent_from

    def was_silent(self, within: float) -> bool:
        return self.silent or time.monotonic() < self._resumed_at + within

    def heard(self) -> None:
        self._heard_at = time.monotonic()
        if self.silent:
            self._resumed_at = self._heard_at
        self._silent_from = math.inf
        if self._asking is not asyncio.current_task():
            self.stop_asking()

    def stop_asking(self) -> None:
        if self._asking:
            self._asking.cancel()
            self._asking = None

    async def answering(self) -> bool:
        """If it has been quiet, ask it. All callers share one request."""
        now = time.monotonic()
        if self._silent_from == math.inf and now > self._heard_at + _QUIET:
            self._silent_from = now + _ANSWER_WITHIN
            self._asking = asyncio.create_task(self._ask_until_heard())
        if self._asking and now < self._silent_from < math.inf:
            await asyncio.wait([self._asking], timeout=self._silent_from - now)
        return self._silent_from == math.inf

    @asynccontextmanager
    async def unless_silent(self) -> AsyncIterator[None]:
        """Raise TimeoutError once it answers nobody. A request that is only slow may go on."""

        async def give_up_on_silence() -> None:
            while True:
                await asyncio.sleep(_LOOK_AGAIN)
                if not await self.answering():
                    return limit.reschedule(0)

        async with asyncio.timeout(None) as limit:
            watching = asyncio.create_task(give_up_on_silence())
            try:
                yield
            finally:
                watching.cancel()

    async def _ask_until_heard(self) -> None:
        await self._ask()
        while self._silent_from < math.inf:
            await asyncio.sleep(_LOOK_AGAIN)
            await self._ask()
