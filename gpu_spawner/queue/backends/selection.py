"""Which back end serves a namespace."""

import logging
import time
from typing import Any

from gpu_spawner.core.model.verdict import Fault, Outcome, Verdict
from gpu_spawner.core.scheduling.scheduling_pass import Line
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
from gpu_spawner.queue.backends.base import Backend, Judge
from gpu_spawner.queue.backends.builtin import Builtin
from gpu_spawner.queue.backends.kueue import Kueue
from gpu_spawner.queue.backends.mcad import Mcad
from gpu_spawner.queue.backends.wrappers import Wrappers
from gpu_spawner.queue.records import QueueError, Request
from gpu_spawner.queue.worker import Worker

log = logging.getLogger(__name__)

_PROBES_LAST = 60
_QUEUE_KINDS: tuple[Kind[Any], ...] = (WRAPPERS, LATER_WRAPPERS, LOCAL_QUEUES, WORKLOADS)
_DECIDING_KINDS = (*_QUEUE_KINDS, KUEUE_WRAPPERS, SETTINGS)
_TO_INSTALL = {
    "builtin": "Run `gpu-spawner crds | kubectl apply -f -`, where no MCAD is installed",
    "mcad": "Install MCAD",
    "kueue": "Install Kueue, with version v1beta2 of its API",
}


async def crd_is_ours(client: Client) -> bool:
    # Discovery shows a CRD's categories to everyone, who may not be able to read the CRD itself.
    listed = await _discovered(client, WRAPPERS)
    return any(crds.CATEGORY in found.get("categories", ()) for found in listed)


async def _discovered(client: Client, kind: Kind[Any]) -> list[Json]:
    """Return the resources in this kind's version of its group."""
    try:
        return await client.resources(kind.resource.api_version)
    except ApiError as error:
        if error.status == 404:
            return []
        raise


class Undecided(Backend):
    """The API server has not said which back ends it has. Work waits, rather than go unqueued."""

    name = "undecided"
    queues = True

    async def submit(self, request: Request) -> None:
        raise ApiError(0, "the API server did not say which queue it has")


class Unavailable(Undecided):
    """The settings name a back end that cannot be used. That is no way round the queue either."""

    async def submit(self, request: Request) -> None:
        named = self.cluster.settings.backend
        raise QueueError(
            f'The back end "{named}" is not installed, or these credentials may not use it.'
        )


class Unpermitted(Backend):
    """A queue is installed, and our account may not use it. Nor is that a way round it."""

    name = Undecided.name
    queues = True

    def __init__(self, cluster: Cluster, worker: Worker, user: str, namespace: str) -> None:
        super().__init__(cluster, worker)
        prefix, _, account = user.rpartition(":")
        entry = f"serviceAccount: {account}" if "serviceaccount" in prefix else f"user: {user}"
        fix = (
            f"If it is a hub's, give `{entry}` in that hub's entry of `hubs` in the gpu-spawner "
            f"chart."
        )
        own = credentials.pod_namespace()
        # In a hub's pod, a command's default is the queue's namespace, where no hub needs rights.
        if namespace == cluster.client.namespace and own not in ("", namespace):
            fix = f"That is the queue's own. For this pod's, give `--namespace {own}`."
        self.refusal = (
            f"The account {user} may not use the GPU queue in namespace {namespace}. {fix}"
        )

    def judge_on(self, line: Line) -> Judge:
        return lambda _: Verdict(Outcome.INVALID, Fault(self.refusal))


class Selection:
    """Holds one of each back end, and chooses among them by what is installed and permitted."""

    def __init__(self, cluster: Cluster, worker: Worker) -> None:
        self._cluster, self._worker = cluster, worker
        self.kueue = Kueue(cluster, worker, KUEUE_WRAPPERS)
        self._kueue_pods = Kueue(cluster, worker, KUEUE_PODS)
        self._builtin = Builtin(cluster, worker)
        self._mcad = Mcad(cluster, worker, WRAPPERS)
        self._later_mcad = Mcad(cluster, worker, LATER_WRAPPERS)
        self.none, self._undecided = Backend(cluster, worker), Undecided(cluster, worker)
        self._unavailable = Unavailable(cluster, worker)
        self._unpermitted: dict[str, Unpermitted] = {}  # by namespace, like the next two
        self._allowed: dict[str, dict[Resource, bool]] = {}
        self._chosen: dict[str, Backend] = {}
        self._ours: bool | None = None  # whether the v1beta1 CRD is ours, once that is known
        self._probed: tuple[float, State | None] = (0, None)
        self._logged = ""

    @property
    def all(self) -> list[Backend]:
        """Each back end that may hold work, which can be from before a switch."""
        v1beta1 = self._mcad if self._ours is False else self._builtin
        return [v1beta1, self._later_mcad, self.kueue, self._kueue_pods]

    async def refresh(self) -> None:
        """Ask again whose the CRD is, if that is due. Raise ApiError if there is no answer."""
        state = self._cluster.watch(WRAPPERS).state
        if time.monotonic() > self._probed[0] or state is not self._probed[1]:
            self._ours = await crd_is_ours(self._cluster.client)
            self._allowed, self._probed = {}, (time.monotonic() + _PROBES_LAST, state)

    async def choose(self, namespace: str) -> Backend:
        """Return the first back end that we have the permissions to use."""
        try:
            await self.refresh()
            if self.unsure:
                raise ApiError(0, "a cache is stale")
            chosen, why = await self._first_usable(namespace)
        except ApiError:
            known = self._chosen.get(namespace)
            return known if known and known.queues else self._undecided
        # With a namespace for each user, saying it for each would say the same a thousand times.
        if (choice := f"{chosen.title}, because {why}") != self._logged:
            level = logging.ERROR if chosen.refusal else logging.INFO
            log.log(level, "Namespace %s uses %s.", namespace, choice)
            self._logged = choice
        self._chosen[namespace] = chosen
        return chosen

    def last(self, namespace: str) -> Backend:
        """Return what `choose` last chose, with no API call."""
        return self._chosen.get(namespace, self._undecided)

    @property
    def unsure(self) -> bool:
        """Whether we cannot tell at present which back ends are installed."""
        return self._ours is None or any(map(self._cluster.stale, _DECIDING_KINDS))

    def candidates(self, namespace: str) -> list[tuple[Kueue | Wrappers, str]]:
        """Return the back ends whose APIs we can read, best first, each with the reason for it."""
        setting = self._cluster.settings.backend
        found: list[tuple[Kueue | Wrappers, str]] = []
        has_kueue = self._served(LOCAL_QUEUES) and self._served(WORKLOADS)
        if has_kueue and (setting == "kueue" or self.kueue.teams(namespace)):
            found += ((one, "it has a LocalQueue") for one in (self.kueue, self._kueue_pods))
        if self._ours:
            found.append((self._builtin, "the AppWrapper CRD is ours"))
        foreign = [self._later_mcad] if self._ours else [self._mcad, self._later_mcad]
        found += ((backend, "the AppWrapper CRD is not ours") for backend in foreign)
        return [
            (backend, reason if setting == "auto" else "the setting `backend` names it")
            for backend, reason in found
            if self._served(backend.kind) and setting in ("auto", backend.name)
        ]

    def for_pods(self, namespace: str) -> Backend:
        """Return the back end for pods that others create, with no API call."""
        named = {"builtin": self._builtin, "mcad": self._mcad, "kueue": self._kueue_pods}
        if (setting := self._cluster.settings.backend) != "auto":
            return named[setting]
        if self.unsure:
            return self._undecided
        # Being forbidden to read our queue is no way round it.
        unlisted = self._builtin if self._ours else self.none
        return next((backend for backend, _ in self.candidates(namespace)), unlisted)

    def unmet(self, namespace: str) -> str:
        """Return what is missing for the back end that the settings name."""
        setting = self._cluster.settings.backend
        if setting == "auto" or self.unsure or self.candidates(namespace):
            return ""
        return (
            f'The setting backend is "{setting}", but its APIs are not served, or may not be read. '
            f"{_TO_INSTALL[setting]}, and grant the permissions in docs/back-ends.md."
        )

    async def _first_usable(self, namespace: str) -> tuple[Backend, str]:
        """Return the back end to use, and the reason for it."""
        candidates = self.candidates(namespace)
        for backend, reason in candidates:
            if await self._may_create(backend.kind.resource, namespace):
                return backend, reason
        if candidates or await self._has_unreadable_queue():
            self._allowed.pop(namespace, None)  # so that rights count as soon as they are granted
            if not (unpermitted := self._unpermitted.get(namespace)):
                user = await self._cluster.client.username()
                unpermitted = Unpermitted(self._cluster, self._worker, user, namespace)
                self._unpermitted[namespace] = unpermitted
            return unpermitted, f"of missing rights. {unpermitted.refusal.removesuffix('.')}"
        if self._cluster.settings.backend != "auto":
            return self._unavailable, "the one that the setting `backend` names is not installed"
        return self.none, "no back end is installed for it"

    async def _has_unreadable_queue(self) -> bool:
        # Kueue or MCAD may be there only for others, unless we were told where our chart is.
        kinds: tuple[Kind[Any], ...] = (WRAPPERS,) if self._ours else ()
        if credentials.named_namespace():
            kinds = _QUEUE_KINDS
        for kind in kinds:
            is_forbidden = self._cluster.watch(kind).state is State.FORBIDDEN
            if is_forbidden and await _discovered(self._cluster.client, kind):
                return True
        return False

    def _served(self, kind: Kind[Any]) -> bool:
        return self._cluster.watch(kind).state is State.CURRENT

    async def _may_create(self, resource: Resource, namespace: str) -> bool:
        allowed = self._allowed.setdefault(namespace, {})
        if resource not in allowed:
            allowed[resource] = await self._cluster.client.may("create", resource, namespace)
        return allowed[resource]
