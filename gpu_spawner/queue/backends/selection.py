"""Which back end serves a namespace."""

import logging
import time
from typing import Any

from gpu_spawner.formats.appwrapper import crds
from gpu_spawner.formats.appwrapper.wrapper import LATER_WRAPPERS, WRAPPERS
from gpu_spawner.formats.kind import Json, Kind, Resource
from gpu_spawner.formats.kueue.configuration import LOCAL_QUEUES
from gpu_spawner.formats.kueue.workload import KUEUE_PODS, KUEUE_WRAPPERS, WORKLOADS
from gpu_spawner.formats.settings import SETTINGS
from gpu_spawner.kube import credentials
from gpu_spawner.kube.cache import State
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.backends.base import Backend, Unavailable, Undecided, Unpermitted
from gpu_spawner.queue.backends.builtin import Builtin
from gpu_spawner.queue.backends.kueue import Kueue
from gpu_spawner.queue.backends.mcad import Mcad
from gpu_spawner.queue.worker import Worker

log = logging.getLogger(__name__)

_PROBES_LAST = 60
_TO_INSTALL = {
    "builtin": "Run `gpu-spawner crds | kubectl apply -f -`, where no MCAD is installed",
    "mcad": "Install MCAD",
    "kueue": "Install Kueue, with version v1beta2 of its API",
}


async def crd_is_ours(client: Client) -> bool:
    """Discovery shows a CRD's categories to everyone, which reading the CRD itself would not."""
    listed = await _discovered(client, WRAPPERS)
    return any(crds.CATEGORY in found.get("categories", ()) for found in listed)


async def _discovered(client: Client, kind: Kind[Any]) -> list[Json]:
    """The resources in this kind's version of its group."""
    try:
        return await client.resources(kind.resource.api_version)
    except ApiError as error:
        if error.status == 404:
            return []
        raise


class Selection:
    def __init__(self, cluster: Cluster, worker: Worker) -> None:
        self._cluster, self._worker = cluster, worker
        self._kueue = [Kueue(cluster, worker, kind) for kind in (KUEUE_WRAPPERS, KUEUE_PODS)]
        self._builtin = Builtin(cluster, worker)
        self._mcad = [Mcad(cluster, worker, kind) for kind in (WRAPPERS, LATER_WRAPPERS)]
        self.none, self._undecided = Backend(cluster, worker), Undecided(cluster, worker)
        self._unavailable = Unavailable(cluster, worker)
        self._ours: bool | None = None
        self._allowed: dict[tuple[Resource, str], bool] = {}
        self._probed: tuple[float, State | None] = (0, None)
        self._chosen: dict[str, Backend] = {}
        self._said = self._user = ""

    @property
    def all(self) -> list[Backend]:
        """Each that may hold work, which can be from before a switch."""
        first = self._mcad[0] if self._ours is False else self._builtin
        return [first, self._mcad[1], *self._kueue]

    async def refresh(self) -> None:
        """Raises ApiError if the API server does not answer."""
        state = self._cluster.watch(WRAPPERS).state
        if time.monotonic() > self._probed[0] or state is not self._probed[1]:
            self._ours = await crd_is_ours(self._cluster.client)
            self._allowed, self._probed = {}, (time.monotonic() + _PROBES_LAST, state)

    async def choose(self, namespace: str) -> Backend:
        """The first back end that we have the permissions to use."""
        try:
            await self.refresh()
            if self.unsure:
                raise ApiError(0, "a cache is stale")
            chosen, why = await self._first_usable(namespace)
        except ApiError:
            known = self._chosen.get(namespace)
            return known if known and known.queues else self._undecided
        # With a namespace for each user, saying it for each would say the same a thousand times.
        if (news := f"{chosen.title}, because {why}") != self._said:
            level = logging.ERROR if chosen.refusal else logging.INFO
            log.log(level, "Namespace %s uses %s.", namespace, news)
            self._said = news
        self._chosen[namespace] = chosen
        return chosen

    def last(self, namespace: str) -> Backend:
        """What `choose` last chose. It makes no API call."""
        return self._chosen.get(namespace, self._undecided)

    @property
    def unsure(self) -> bool:
        kinds: tuple[Kind[Any], ...] = (
            WRAPPERS,
            LATER_WRAPPERS,
            LOCAL_QUEUES,
            WORKLOADS,
            KUEUE_WRAPPERS,
            SETTINGS,
        )
        return self._ours is None or any(self._cluster.stale(kind) for kind in kinds)

    def candidates(self, namespace: str) -> list[tuple[Kueue | Builtin | Mcad, str]]:
        """Those whose APIs we can read, in the order of preference, each with the reason for it."""
        setting = self._cluster.settings.backend
        found: list[tuple[Kueue | Builtin | Mcad, str]] = []
        if self._served(LOCAL_QUEUES) and self._served(WORKLOADS):
            queued = setting == "kueue" or self._kueue[0].teams(namespace)
            found += ((backend, "it has a LocalQueue") for backend in self._kueue if queued)
        if self._ours:
            found.append((self._builtin, "the AppWrapper CRD is ours"))
        foreign = self._mcad[1:] if self._ours else self._mcad
        found += ((backend, "the AppWrapper CRD is not ours") for backend in foreign)
        return [
            (backend, reason if setting == "auto" else "the setting `backend` names it")
            for backend, reason in found
            if self._served(backend.kind) and setting in ("auto", backend.name)
        ]

    def for_pods(self, namespace: str) -> Backend:
        """The back end for pods that others create. It makes no API call."""
        named = {"builtin": self._builtin, "mcad": self._mcad[0], "kueue": self._kueue[1]}
        if (setting := self._cluster.settings.backend) != "auto":
            return named[setting]
        if self.unsure:
            return self._undecided
        # Being forbidden to read our queue is no way round it.
        unlisted = self._builtin if self._ours else self.none
        return next((backend for backend, _ in self.candidates(namespace)), unlisted)

    def unmet(self, namespace: str) -> str:
        """What is missing for the back end that the settings name."""
        setting = self._cluster.settings.backend
        if setting == "auto" or self.unsure or self.candidates(namespace):
            return ""
        return (
            f'The setting backend is "{setting}", but its APIs are not served, or may not be read. '
            f"{_TO_INSTALL[setting]}, and grant the permissions in docs/back-ends.md."
        )

    async def _first_usable(self, namespace: str) -> tuple[Backend, str]:
        """With the reason for it."""
        candidates = self.candidates(namespace)
        for backend, reason in candidates:
            if await self._may_create(backend.kind.resource, namespace):
                return backend, reason
        if candidates or await self._has_unreadable_queue():
            self._allowed = {}  # so that the rights count as soon as they are granted
            self._user = self._user or await self._cluster.client.username()
            unpermitted = Unpermitted(self._cluster, self._worker, self._user, namespace)
            return unpermitted, f"of missing rights. {unpermitted.refusal.removesuffix('.')}"
        if self._cluster.settings.backend != "auto":
            return self._unavailable, "the one that the setting `backend` names is not installed"
        return self.none, "no back end is installed for it"

    async def _has_unreadable_queue(self) -> bool:
        """Kueue or MCAD may be there only for others, unless we were told where our chart is."""
        kinds: tuple[Kind[Any], ...] = (WRAPPERS,) if self._ours else ()
        if credentials.named_namespace():
            kinds = WRAPPERS, LATER_WRAPPERS, LOCAL_QUEUES, WORKLOADS
        for kind in kinds:
            is_forbidden = self._cluster.watch(kind).state is State.FORBIDDEN
            if is_forbidden and await _discovered(self._cluster.client, kind):
                return True
        return False

    def _served(self, kind: Kind[Any]) -> bool:
        return self._cluster.watch(kind).state is State.CURRENT

    async def _may_create(self, resource: Resource, namespace: str) -> bool:
        if (resource, namespace) not in self._allowed:
            self._allowed[resource, namespace] = await self._cluster.client.may(
                "create", resource, namespace
            )
        return self._allowed[resource, namespace]
