"""The settings that `gpu-spawner doctor` finds to have no effect under Kueue or MCAD."""

from collections.abc import Iterator

from gpu_spawner.core.model.resources import BY_MODEL
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.kube.hub_reports import HubReport
from gpu_spawner.queue.backends.base import Backend


def warnings(snapshot: Snapshot, backend: Backend, hubs: list[HubReport]) -> Iterator[str]:
    if backend.name in ("kueue", "mcad"):
        for what in _needing_our_dispatcher(snapshot, hubs):
            yield (
                f"{what} is ignored under {backend.title}. Remove it, or set `backend: builtin`."
            )


def _needing_our_dispatcher(snapshot: Snapshot, hubs: list[HubReport]) -> Iterator[str]:
    if snapshot.settings.model_order:
        yield "The setting `modelOrder`"
    for model in sorted(snapshot.forest.models):
        yield f"The quota on {BY_MODEL}{model}"
    for trait in sorted({trait for hub in hubs for trait in hub.ignored}):
        yield f"The hub's `GPUSpawner.{trait}`"
