"""Our own dispatcher."""

from contextlib import suppress

from gpu_spawner.formats.appwrapper.wrapper import ATTENDED, Wrapper
from gpu_spawner.formats.k8s.lease import LEASES
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue.backends.base import Ticket
from gpu_spawner.queue.backends.wrappers import Wrappers
from gpu_spawner.queue.progress import Progress, State

NO_DISPATCHER = Progress(
    State.WAITING,
    "no-dispatcher",
    "No dispatcher serves this namespace. Start `gpu-spawner dispatcher`.",
    "The queue is not running, so your server will wait until it is. Tell your hub's admin.",
)


class Builtin(Wrappers):
    name = "builtin"
    title = "the built-in dispatcher"
    estimates = True

    def stalled(self, namespace: str) -> bool:
        return not (self.cluster.trouble(LEASES) or self.cluster.dispatcher(namespace))

    async def progress(self, ticket: Ticket) -> Progress:
        if ticket.progress.state is not State.WAITING:
            return ticket.progress
        wrapper, namespace = self._cache.records[ticket.meta.key], ticket.meta.namespace
        if wrapper.invitation and not wrapper.answered:
            await self._answer(wrapper)
        if self.stalled(namespace):
            return NO_DISPATCHER
        # That status is from before its submitter came back, and is about to be replaced.
        progress = Progress(State.WAITING) if wrapper.status.absent else ticket.progress
        return self.in_line(self.forecast.followed(namespace), ticket.workload, progress)

    async def _answer(self, wrapper: Wrapper) -> None:
        """Tell the dispatcher that we are here. If this fails, the next look tries again."""
        meta = wrapper.meta
        patch = {"metadata": {"uid": meta.uid, "annotations": {ATTENDED: wrapper.invitation}}}
        with suppress(ApiError):
            client = self.cluster.client
            self._cache.assume(
                await client.patch(self.kind.resource, meta.namespace, meta.name, patch)
            )
