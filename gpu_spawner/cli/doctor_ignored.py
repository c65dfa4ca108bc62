"""The settings that `gpu-spawner doctor` finds to have no effect, or less, on this back end."""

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
    elif snapshot.settings.fair_share_half_life and not snapshot.settings.trusted_user_namespaces:
        yield (
            "Nothing checks a wrapper's user, so authors who share a namespace can pass each "
            "other, and fair share treats them as one user against everybody else. "
            "Set `fairShareHalfLife` through the "
            "chart, which has users checked, or list the namespaces whose authors you trust in "
            "`trustedUserNamespaces`."
        )


def _needing_our_dispatcher(snapshot: Snapshot, hubs: list[HubReport]) -> Iterator[str]:
    if snapshot.settings.model_order:
        yield "The setting `modelOrder`"
    if snapshot.settings.fair_share_half_life:
        yield "The setting `fairShareHalfLife`"
    if snapshot.settings.batch_time_limit:
        yield "The setting `batchTimeLimit`"
    if snapshot.settings.max_batch_time_limit:
        yield "The setting `maxBatchTimeLimit`"
    for model in sorted(snapshot.forest.models):
        yield f"The quota on {BY_MODEL}{model}"
    for trait in sorted({trait for hub in hubs for trait in hub.ignored}):
        yield f"The hub's `GPUSpawner.{trait}`"
