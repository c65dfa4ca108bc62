"""A pod's use of its GPUs, whichever source measured it, and the chart of its last minutes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from gpu_spawner.core.model.gpus import is_shared
from gpu_spawner.core.scheduling.state.snapshot import Snapshot

RECENT_MINUTES = 30
# Far above any GPU's memory. A driver gives a huge number where it has no value.
MOST_BYTES = 2**44


Chart = tuple[float | None, ...]
Minutes = Mapping[int, tuple[float, int]]  # the sum and the count of each minute's samples


class PodGpus(NamedTuple):
    """The GPUs that one pod was given, all of which a measurement has to cover."""

    gpus: int = 0  # 0 if that is unknown
    shared: bool = False  # whether several of them may be shares of one card


def gpus_by_pod(snapshot: Snapshot) -> dict[str, PodGpus]:
    """Return the GPUs of each running pod that has any."""
    labels, held = {node.name: node.labels for node in snapshot.nodes}, {}
    for pod in snapshot.pods:
        # A name with a slash is no pod's. It stands for a ResourceClaim that no queued pod counts.
        if pod.phase != "Running" or pod.terminating or "/" in pod.name:
            continue
        gpus = snapshot.settings.gpus(pod.requests)
        if pod.device_claims and not gpus:
            claimed = snapshot.claims.need(pod.namespace, pod.device_claims)
            gpus = snapshot.settings.gpus(claimed.amounts)
        if gpus:
            shared = any(is_shared(labels.get(pod.node, {}), resource) for resource in gpus)
            held[pod.key] = PodGpus(sum(gpus.values()), shared)
    return held


@dataclass(frozen=True)
class Use:
    busy: float  # from 0 to 1: the mean over the pod's GPUs
    at_work: float  # the share of its GPUs that do any work
    memory_used: int | None  # in bytes, for all its GPUs
    memory_total: int | None
    idle_since: float | None  # None while any of its GPUs is at work
    as_of: float  # nothing is known of the time after this
    # Most of the work is in the chart, and only the GPU page needs it.
    chart: Callable[[], Chart] = field(compare=False, repr=False)

    @cached_property
    def recent(self) -> Chart:
        """`busy` for each of the last minutes, oldest first."""
        return self.chart()


def combine_sources(scraped: Use, own: Use) -> Use:
    """Return Prometheus's figures, which no user can write, but idle only if both sources agree."""
    idle_since = scraped.idle_since and own.idle_since and max(scraped.idle_since, own.idle_since)
    return replace(scraped, idle_since=idle_since, as_of=min(scraped.as_of, own.as_of))


def combine_pods(uses: Sequence[Use]) -> Use:
    """Return the use of a workload that has several pods."""
    if len(uses) == 1:
        return uses[0]
    minutes = zip(*(use.recent for use in uses), strict=True)
    known = [[busy for busy in minute if busy is not None] for minute in minutes]
    at_work = fmean(use.at_work for use in uses)
    return Use(
        busy=fmean(use.busy for use in uses),
        at_work=at_work,
        memory_used=total([use.memory_used for use in uses]),
        memory_total=total([use.memory_total for use in uses]),
        idle_since=None if at_work else max(use.idle_since or 0 for use in uses),
        as_of=min(use.as_of for use in uses),
        chart=lambda: tuple(fmean(minute) if minute else None for minute in known),
    )


def total(amounts: list[int | None]) -> int | None:
    return None if None in amounts else sum(filter(None, amounts))


def _minute(time: float) -> int:
    return int(time // 60)


def add_to_minutes(minutes: Minutes, samples: Sequence[tuple[float, float]]) -> Minutes:
    """Return the minutes with these samples added, less those that no chart would show."""
    if not samples:
        return minutes
    sums = dict(minutes)
    for at, value in samples:
        so_far, count = sums.get(_minute(at), (0, 0))
        sums[_minute(at)] = so_far + value, count + 1
    oldest = _minute(samples[-1][0]) - RECENT_MINUTES
    return {minute: one for minute, one in sums.items() if minute > oldest}


def chart_of(series: Iterable[tuple[tuple[str, ...], Minutes]], since: float, now: float) -> Chart:
    """Return the mean activity in each recent minute. Each series is a device and its samples."""
    means: dict[int, dict[tuple[str, ...], float]] = {}
    for device, sums in series:
        for minute, (summed, count) in sums.items():
            if minute >= _minute(since):
                devices = means.setdefault(minute, {})
                devices[device] = max(summed / count, devices.get(device, 0))
    minutes = range(_minute(now) - RECENT_MINUTES + 1, _minute(now) + 1)
    return tuple(fmean(means[one].values()) if one in means else None for one in minutes)
