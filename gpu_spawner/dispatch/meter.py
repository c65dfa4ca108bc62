"""Keeping fair share's sums: in memory at each pass, and in the cluster at the next lull."""

import logging
import math
import time
from dataclasses import replace

from gpu_spawner.core.model.recent_use import RecentUse
from gpu_spawner.core.scheduling.line import Line
from gpu_spawner.core.scheduling.order.metering import rates_differ
from gpu_spawner.formats import recent_use
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.kube.feed import Update

log = logging.getLogger(__name__)

# Sums change with time alone, and the order with them, so the line is looked at this often.
_REORDER_EVERY = 60
_RETRY = 2


class Meter:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._stored = self._latest = RecentUse()
        self._complaint = ""

    def stamp(self, update: Update) -> Update:
        """The update as if all that we have counted were on record already."""
        # A record that we did not write is the last leader's, or an admin's reset.
        if (stored := update.snapshot.recent_use) != self._stored:
            self._stored = self._latest = stored
        if self._latest is self._stored:
            return update
        return replace(update, snapshot=replace(update.snapshot, recent_use=self._latest))

    def note(self, line: Line) -> None:
        if line.state.snapshot.half_life or self._latest.by_consumer:
            current = line.recent_use
            if rates_differ(current, self._latest):
                self._latest = current

    async def keep(self, line: Line) -> float:
        """Write the record if it has changed. The result is when the next full pass is due."""
        if self._latest is not self._stored and not await self._write():
            return time.time() + (_REORDER_EVERY if self._complaint else _RETRY)
        return (
            line.now + _REORDER_EVERY
            if line.state.snapshot.half_life and line.held_up
            else math.inf
        )

    async def _write(self) -> bool:
        client, cache = self._cluster.client, self._cluster.watch(recent_use.RECENT_USE)
        # To write what we cannot read would wipe out the last leader's sums.
        if cache.trouble:
            self._complain(cache.trouble)
            return False
        manifest = recent_use.manifest(client.namespace, self._latest)
        try:
            written = await config_map.write(client, manifest)
        except ApiError as error:
            if not error.transient:
                self._complain(error.advice)
            return False
        cache.assume(written)
        self._stored = self._latest = recent_use.RECENT_USE.from_json(written)
        self._complaint = ""
        return True

    def _complain(self, why: str) -> None:
        if why != self._complaint:
            log.warning("Fair share's sums will not outlast this dispatcher: %s", why)
        self._complaint = why
