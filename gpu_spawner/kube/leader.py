"""Leader election on a Lease, with a deadline that the leader checks before each write."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpu_spawner.formats.k8s.lease import (
    DURATION,
    LEASES,
    NAME,
    Condition,
    DispatcherScope,
    Health,
    Lease,
)
from gpu_spawner.kube.client import ApiError, Client, retry_on_conflict
from gpu_spawner.kube.cluster import next_change

log = logging.getLogger(__name__)

# Dispatchers with the same value in this variable are run one after another, never together.
SUPERVISOR = "GPU_SPAWNER_SUPERVISOR"

# A leader stops writing this long after its last renewal, well before a standby may start.
_DEADLINE = 10
_RENEW_EVERY = 2
_LOOK_EVERY = 0.5


class NotLeader(Exception):
    pass


class Election:
    def __init__(self, client: Client, scope: DispatcherScope) -> None:
        self._client = client
        supervisor = os.environ.get(SUPERVISOR) or secrets.token_hex(4)
        # Any other holder whose name begins like this has died, so its Lease need not run out.
        self._lineage = f"{socket.gethostname()}-{supervisor}-"
        identity = self._lineage + secrets.token_hex(4)
        self._lease = Lease(client.namespace, identity, 0, DURATION, scope)
        self._valid_until = 0.0
        self.health = Health()
        self._reported = asyncio.Event()

    def report(self, health: Health) -> None:
        """Put this on the Lease, without waiting for the next renewal."""
        if health != self.health:
            self.health = health
            self._reported.set()

    def check(self) -> None:
        if _clock() >= self._valid_until:
            raise NotLeader

    async def run(self, lead: Callable[[Client, str], Coroutine[Any, Any, None]]) -> None:
        """Run `lead` for as long as we hold the Lease, and again each time that we win it back."""
        while True:
            await self._acquire()
            log.info("Leading as %s", self._lease.holder)
            try:
                async with asyncio.TaskGroup() as term:
                    term.create_task(self._keep_renewing())
                    term.create_task(lead(self._client.guarded(self.check), self._lease.holder))
            except* NotLeader:
                log.warning("The Lease was not renewed in time. Standing by.")
            finally:
                await self._release()

    async def _acquire(self) -> None:
        # Expiry is timed on our own clock from the last change seen, as client-go does it.
        seen, since, said = "", _clock(), ""
        while True:
            try:
                held = await self._read()
                if held and held.version != seen:
                    seen, since = held.version, _clock()
                taken = held and held.holder and not held.holder.startswith(self._lineage)
                if not (held and taken) or _clock() > since + held.duration:
                    self.health = self._inherited(held)
                    return await self._write(held.version if held else "")
                state = f"Standing by: {held.holder} leads."
            except ApiError as error:
                state = f"Cannot take the Lease: {error.message}"
            if state != said:
                log.info("%s", said := state)
            await asyncio.sleep(_LOOK_EVERY)

    def _inherited(self, held: Lease | None) -> Health:
        """Return the health to start with, so leaders that fail in turn never look well."""
        if held and held.health.faulty:
            return held.health
        died = held and held.holder not in ("", self._lease.holder)
        if held and died and held.health.condition is Condition.STARTING:
            return replace(held.health, condition=Condition.CRASHING)
        return Health(Condition.STARTING, time.time())

    async def _keep_renewing(self) -> None:
        while True:
            await next_change(self._reported, _RENEW_EVERY)
            self.check()
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(self._valid_until - _clock()):
                    await self._renew()

    async def _renew(self) -> None:
        try:
            await self._write(self._lease.version)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            # A renewal whose answer was lost leaves the Lease ours, at a version we never saw.
            held = await self._read()
            if not held or held.holder != self._lease.holder:
                raise NotLeader from None
            await self._write(held.version)

    async def _release(self) -> None:
        self._valid_until = 0
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                await self._clear_holder()

    @retry_on_conflict  # a renewal that was on its way when the term ended may get there first
    async def _clear_holder(self) -> None:
        if (held := await self._read()) and held.holder == self._lease.holder:
            released = replace(held, holder="", health=self.health)
            await self._client.replace(LEASES.resource, released.manifest())

    async def _read(self) -> Lease | None:
        found = await self._client.get(LEASES.resource, self._lease.namespace, NAME)
        return LEASES.from_json(found) if found else None

    async def _write(self, version: str) -> None:
        started = _clock()
        renewed = replace(self._lease, renewed=time.time(), version=version, health=self.health)
        write = self._client.replace if version else self._client.create
        self._lease = LEASES.from_json(await write(LEASES.resource, renewed.manifest()))
        self._valid_until = started + _DEADLINE


def _clock() -> float:
    """Return a time that, unlike the monotonic clock's, goes on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
