"""A start's `start_timeout`, in which time in line does not count."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal

_NEVER = 365 * 86400


class StartDeadline:
    def __init__(self, spawner: SpawnerBase) -> None:
        self._spawner = spawner
        self._seconds = spawner.start_timeout
        self._timeout: asyncio.Timeout | None = None
        self._interruption: Refusal | None = None

    def take_over(self) -> None:
        """Hide `start_timeout` from the hub, so that `enforced` can enforce it instead.

        The hub reads it once, before we know whether this server must wait in line.
        """
        self._seconds, self._spawner.start_timeout = self._spawner.start_timeout, _NEVER

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        self._spawner.start_timeout = self._seconds
        try:
            async with asyncio.timeout(self._seconds) as self._timeout:
                yield
        except TimeoutError as error:
            if self._interruption:
                raise self._interruption from None
            raise TimeoutError(str(error) or f"No server after {self._seconds} s.") from error
        finally:
            self._timeout = None

    def suspend(self) -> None:
        self._set(None)

    def begin_again(self) -> None:
        self._set(asyncio.get_running_loop().time() + self._seconds)

    def interrupt(self, refusal: Refusal) -> bool:
        """Expire now, with this refusal. Returns False if the start is not under way."""
        if self._timeout is None or self._interruption:
            return False
        self._set(0)
        self._interruption = refusal
        return True

    def _set(self, when: float | None) -> None:
        if self._timeout and not (self._timeout.expired() or self._interruption):
            self._timeout.reschedule(when)
