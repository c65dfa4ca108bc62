"""Each pod's use of its GPUs, built up from samples as they arrive. It reads no clock.

Only an unbroken run of samples that show no work counts as idle time. A GPU about which nothing
was recorded for a while may have been working.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean

from gpu_spawner.telemetry.prometheus import Series
from gpu_spawner.telemetry.queries import Reading, Source, source_of

RECENT_MINUTES = 30
# Below 1%, which is the least that GPU_UTIL can show, and above the profiler's noise at rest.
_LEAST_WORK = 0.005
# Samples are missing once this many scrapes in a row have brought none.
_SCRAPES_MISSED = 2
_SLACK_SECONDS = 2
_LONGEST_SILENCE = 150


Chart = tuple[float | None, ...]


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


@dataclass(frozen=True, slots=True)
class _Track:
    """What is kept of one series."""

    source: Source
    time: float = 0  # of the latest sample
    value: float = 0
    spacing: float = 0  # between the last two samples
    quiet_since: float = 0  # the last sample that showed work, or that ended a silence
    minutes: Mapping[int, tuple[float, int]] = field(default_factory=dict)  # a sum and a count

    def after(self, samples: Iterable[tuple[float, str]]) -> "_Track":
        time, value, spacing, quiet_since = self.time, self.value, self.spacing, self.quiet_since
        minutes, is_busy = dict(self.minutes), self.source.reading is Reading.BUSY
        for at, text in samples:
            if at <= time or not 0 <= (number := float(text) * self.source.scale) < math.inf:
                continue
            value = min(number, 1) if is_busy else number
            if value >= _LEAST_WORK or at - time > _longest_silence(spacing):
                quiet_since = at
            time, spacing = at, at - time if time else 0
            if is_busy:
                total, count = minutes.get(_minute(at), (0, 0))
                minutes[_minute(at)] = total + value, count + 1
        oldest = _minute(time) - RECENT_MINUTES
        minutes = {minute: sums for minute, sums in minutes.items() if minute > oldest}
        return replace(
            self, time=time, value=value, spacing=spacing, quiet_since=quiet_since, minutes=minutes
        )

    def is_current(self, now: float) -> bool:
        return now - self.time <= _longest_silence(self.spacing)


_Tracks = dict[frozenset[tuple[str, str]], _Track]


@dataclass(frozen=True, slots=True)
class Uses:
    """All pods' use, up to the time `until`. It is never changed: `after` returns its successor."""

    until: float = 0
    _pods: Mapping[str, _Tracks] = field(default_factory=dict)

    def after(self, answer: Iterable[Series], until: float) -> "Uses":
        """With these samples too. Those that it already has are skipped."""
        forgotten = until - RECENT_MINUTES * 60
        pods = {
            pod: kept
            for pod, tracks in self._pods.items()
            if (kept := {key: track for key, track in tracks.items() if track.time > forgotten})
        }
        for series in answer:
            if source := source_of(series.metric):
                tracks, key = pods.setdefault(source.pod, {}), frozenset(series.metric.items())
                tracks[key] = (tracks.get(key) or _Track(source)).after(series.values)
        return Uses(until, pods)

    def of(self, pod: str, since: float = 0, gpus: int = 1) -> Use | None:
        """None unless there are current samples. `pod` is its namespace/name.

        Samples from before `since` are those of an earlier pod of the same name.
        """
        tracks = [one for one in self._pods.get(pod, {}).values() if one.time > since]
        current = [one for one in tracks if one.is_current(self.until)]
        busy = _by_device(current, Reading.BUSY)
        # Two shares of one card are one device, so ask for no more devices than were ever seen.
        if not busy or len(busy) < min(gpus, len(_by_device(tracks, Reading.BUSY))):
            return None
        work = [one for one in tracks if one.source.reading is Reading.BUSY]
        used, free = (
            _by_device(current, reading).values()
            for reading in (Reading.MEMORY_USED, Reading.MEMORY_FREE)
        )
        at_work = fmean(value >= _LEAST_WORK for value in busy.values())
        return Use(
            busy=fmean(busy.values()),
            at_work=at_work,
            memory_used=round(sum(used)) if used else None,
            memory_total=round(sum(used) + sum(free)) if used and free else None,
            idle_since=None if at_work else max(since, *(one.quiet_since for one in work)),
            as_of=min(one.time for one in work if one.is_current(self.until)),
            chart=partial(_recent, work, since, self.until),
        )


def together(uses: Sequence[Use]) -> Use:
    """The use of a workload that has several pods."""
    if len(uses) == 1:
        return uses[0]
    minutes = zip(*(use.recent for use in uses), strict=True)
    known = [[busy for busy in minute if busy is not None] for minute in minutes]
    at_work = fmean(use.at_work for use in uses)
    return Use(
        busy=fmean(use.busy for use in uses),
        at_work=at_work,
        memory_used=_total([use.memory_used for use in uses]),
        memory_total=_total([use.memory_total for use in uses]),
        idle_since=None if at_work else max(use.idle_since or 0 for use in uses),
        as_of=min(use.as_of for use in uses),
        chart=lambda: tuple(fmean(minute) if minute else None for minute in known),
    )


def _total(amounts: list[int | None]) -> int | None:
    return None if None in amounts else sum(filter(None, amounts))


def _longest_silence(spacing: float) -> float:
    """It follows the series' own scrape interval, so that a site need not tell us that."""
    return min((_SCRAPES_MISSED + 1) * spacing + _SLACK_SECONDS, _LONGEST_SILENCE)


def _minute(time: float) -> int:
    return int(time // 60)


def _by_device(tracks: list[_Track], reading: Reading) -> dict[tuple[str, ...], float]:
    """The highest value for each GPU, which may be in two metrics, or be scraped twice."""
    wanted = (one for one in tracks if one.source.reading is reading)
    return {one.source.device: one.value for one in sorted(wanted, key=lambda one: one.value)}


def _recent(tracks: list[_Track], since: float, now: float) -> Chart:
    means: dict[int, dict[tuple[str, ...], float]] = {}
    for track in tracks:
        for minute, (total, count) in track.minutes.items():
            if minute >= _minute(since):
                devices, device = means.setdefault(minute, {}), track.source.device
                devices[device] = max(total / count, devices.get(device, 0))
    minutes = range(_minute(now) - RECENT_MINUTES + 1, _minute(now) + 1)
    return tuple(fmean(means[one].values()) if one in means else None for one in minutes)
