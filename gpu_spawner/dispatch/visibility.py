"""Whether the dispatcher sees enough of the cluster to admit anything."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.snapshot import KINDS
from gpu_spawner.kube.cache import State
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.selection import crd_is_ours

log = logging.getLogger(__name__)

RETRY = 2
_LEDGER: tuple[Kind[Any], ...] = (WRAPPERS, PODS, GATED_PODS)


class Visibility:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._denied: set[Kind[Any]] = set()
        self._ours: bool | None = None

    async def is_blind(self) -> bool:
        if any(self._cluster.trouble(kind) for kind in _LEDGER):
            return True
        return not await self._owns_the_crd() or await self._refused_in_passing()

    async def _owns_the_crd(self) -> bool:
        """Where it is another controller's, that one admits these wrappers, and two never may."""
        if self._cluster.watch(WRAPPERS).state is not State.CURRENT:
            self._ours = None
            return False
        while self._ours is None:
            try:
                self._ours = await crd_is_ours(self._cluster.client)
            except ApiError:
                await asyncio.sleep(RETRY)
            if self._ours is False:
                log.warning(
                    "The AppWrapper CRD is not ours, so admission is left to its own controller."
                )
        return self._ours

    async def _refused_in_passing(self) -> bool:
        """Whether a kind was refused that we may in fact read.

        An API server that is starting refuses everyone for a moment. Taking that for a lack of
        permission would admit the whole line unchecked, until the cache tried again.
        """
        refused = {kind for kind in KINDS if self._cluster.watch(kind).state is State.FORBIDDEN}
        self._denied &= refused
        may = self._cluster.client.may
        for kind in refused - self._denied:
            with suppress(ApiError):
                if not (await may("list", kind.resource) and await may("watch", kind.resource)):
                    self._denied.add(kind)
        return refused != self._denied
