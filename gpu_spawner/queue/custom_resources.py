"""What reservations and budgets share, as objects that an admin makes in our namespace."""

import re
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from gpu_spawner.core.messages.phrases import capitalised
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.formats.kind import FormatError, Kind, Meta
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.queue.backends.base import Capability
from gpu_spawner.queue.client import Queue
from gpu_spawner.queue.records import QueueError

ANSWER_WITHIN = 10
_NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


class Refused(QueueError):
    """Raised for what cannot be done, as opposed to a cluster that cannot be reached."""


class NotFound(Refused):
    """Raised for a name that no such object has."""


class _Object(Protocol):
    @property
    def meta(self) -> Meta: ...


R = TypeVar("R", bound=_Object)


@dataclass(frozen=True)
class CustomResources(Generic[R]):
    """The objects of one optional kind, which only a back end with `capability` heeds."""

    kind: Kind[R]
    capability: Capability
    example: str  # of a name

    @property
    def _noun(self) -> str:
        return self.kind.resource.kind.lower()

    def check_name(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise FormatError(
                f'"{name}" cannot name a {self._noun}. Use up to 63 lower-case letters, digits and '
                f"dashes, such as {self.example}."
            )

    async def state(self, queue: Queue, namespace: str) -> ClusterState:
        """Return the state to check one against, or raise QueueError if none can be had here."""
        backend = await queue.selection.choose(namespace)
        if backend.lacks(self.capability):
            kind = self.kind.resource.kind
            raise Refused(f"{kind}s need the built-in queue, and {backend.title} is in use.")
        self._require_crd(queue)
        state = await backend.state(namespace)
        snapshot = state.snapshot
        if unseen := snapshot.outage or snapshot.capacity_unseen or snapshot.quota_unseen:
            raise QueueError(f"A {self._noun} cannot be checked now: {unseen}")
        return state

    def find(self, queue: Queue, name: str) -> R | None:
        key = f"{queue.cluster.client.namespace}/{name}"
        return queue.cluster.watch(self.kind).records.get(key)

    def get(self, queue: Queue, name: str) -> R:
        """Return the one of this name, or raise NotFound with the name that was probably meant."""
        self._require_crd(queue)
        if found := self.find(queue, name):
            return found
        names = (one.meta.name for one in queue.cluster.records(self.kind))
        hint = suggest(name, names) or " `gpu-spawner status` lists them."
        raise NotFound(f'There is no {self._noun} "{name}".{hint}')

    async def cancel(self, queue: Queue, name: str) -> None:
        found, client = self.get(queue, name), queue.cluster.client
        with queue.cluster.changes(lambda record: isinstance(record, type(found))) as changed:
            try:
                await client.delete(self.kind.resource, client.namespace, name, found.meta.uid)
            except ApiError as error:
                raise QueueError(error.advice) from error
            # So that whatever the caller asks next no longer counts it.
            if self.find(queue, name):
                await next_change(changed, ANSWER_WITHIN)

    def _require_crd(self, queue: Queue) -> None:
        if queue.cluster.absent(self.kind):
            raise QueueError(
                f"The {self.kind.resource.kind} CRD is missing. "
                f"Run `gpu-spawner crds | kubectl apply -f -`."
            )
        if trouble := queue.cluster.trouble(self.kind):
            raise QueueError(capitalised(trouble))
