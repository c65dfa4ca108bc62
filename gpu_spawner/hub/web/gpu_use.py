"""The figures behind the GPU page's charts."""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

from gpu_spawner.hub.lifecycle import activity
from gpu_spawner.queue.work import Holder
from gpu_spawner.telemetry.use import Use, together


@dataclass(frozen=True, slots=True)
class HeldAndBusy:
    """In GPUs."""

    held: int
    busy: int
    idle: int
    mean: float | None  # the use of those that are measured, from 0 to 1

    @property
    def unknown(self) -> int:
        return self.held - self.busy - self.idle


def use_of(holder: Holder) -> Use | None:
    """None unless every one of its pods is measured."""
    uses = [activity.of(holder.namespace, pod) for pod in holder.pods]
    return together(list(filter(None, uses))) if uses and all(uses) else None


def held_and_busy(holders: Collection[tuple[Holder, Use | None]]) -> HeldAndBusy:
    measured = [(holder.gpus, use) for holder, use in holders if use and holder.gpus]
    counts = [gpus for gpus, _ in measured]
    busy = sum(round(gpus * use.at_work) for gpus, use in measured)
    return HeldAndBusy(
        held=sum(holder.gpus for holder, _ in holders),
        busy=busy,
        idle=sum(counts) - busy,
        mean=fmean([use.busy for _, use in measured], counts) if measured else None,
    )
