"""Each pod's use of its GPUs, read from Prometheus.

From the top down: the HTTP request, the queries and what their series mean, the use that is built
up from their samples, and the reader that polls. Only an unbroken run of samples that show no work
counts as idle time. A GPU about which nothing was recorded for a while may have been working.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import aiohttp
import msgspec
from yarl import URL

from gpu_spawner.kube.hub_reports import UseReport
from gpu_spawner.telemetry.use import (
    MOST_BYTES,
    RECENT_MINUTES,
    Minutes,
    Use,
    add_to_minutes,
    chart_of,
)
from gpu_spawner.threads import in_thread

TIMEOUT = 10
_LONGEST_ERROR = 300


class PrometheusError(Exception):
    """A failure to read Prometheus. Its text says what to do, and holds no password."""


class Series(msgspec.Struct, gc=False):
    metric: dict[str, str]
    values: list[tuple[float, str]]  # a time and a number, oldest first


class _Data(msgspec.Struct):
    result: list[Series]


class _Answer(msgspec.Struct):
    data: _Data | None = None
    error: str = ""


def address(url: str) -> URL:
    """Parse a URL, and raise ValueError for anything but a web address."""
    parsed = URL(url.strip())
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ValueError('it must be an address such as "http://prometheus.monitoring:9090"')
    return parsed


class Prometheus:
    """A client of Prometheus, or of anything that has its HTTP API."""

    def __init__(self, url: str, token_file: str = "", timeout: float = TIMEOUT) -> None:
        self._url = address(url)
        self._token_file = token_file
        self._timeout = timeout
        self.title = f"Prometheus at {self._url.with_user(None).with_query(None)}"

    async def samples(self, query: str, at: float) -> list[Series]:
        """Return the result of a query for a range vector, such as `up[5m]`."""
        form = {"query": query, "time": f"{at:.3f}", "timeout": f"{self._timeout:g}"}
        status, body = await self._post(form)
        try:
            answer = await in_thread(msgspec.json.decode, body, type=_Answer)
        except msgspec.DecodeError:
            answer = _Answer()
        if status == 200 and answer.data:
            return answer.data.result
        if status in (401, 403):
            problem = f"refuses the request ({status}). Check `prometheus_token_file`."
        elif status >= 500:
            problem = f"cannot answer ({status} {answer.error[:_LONGEST_ERROR]}".strip()
            problem += "). Read its log."
        elif answer.error:
            problem = f"rejects the query: {answer.error[:_LONGEST_ERROR]}. "
            problem += "Check `prometheus_queries`."
        else:
            problem = (
                f"does not answer as Prometheus would ({status}). "
                "Check `prometheus_url`, which should end before /api/v1."
            )
        raise PrometheusError(f"{self.title} {problem}")

    async def _post(self, form: dict[str, str]) -> tuple[int, bytes]:
        url = self._url.joinpath("api/v1/query").with_query(self._url.query)
        headers = await in_thread(self._authorization)
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(self._timeout)) as session,
                session.post(url, data=form, headers=headers, allow_redirects=False) as response,
            ):
                return response.status, await response.read()
        except TimeoutError as error:
            raise PrometheusError(
                f"{self.title} did not answer within {self._timeout:g} s. Check its load, and "
                "that no network policy stands in the way."
            ) from error
        except (aiohttp.ClientError, ValueError) as error:
            raise PrometheusError(
                f"{self.title} cannot be reached: {str(error).rstrip('.')}. "
                "Check that it is up, and `prometheus_url`."
            ) from error

    def _authorization(self) -> dict[str, str]:
        # The file is read for each request, since Kubernetes rotates a service account's token.
        if not self._token_file:
            return {}
        try:
            return {"Authorization": f"Bearer {Path(self._token_file).read_text().strip()}"}
        except (OSError, UnicodeError) as error:
            raise PrometheusError(
                f"The token for {self.title} cannot be read: {error}. "
                "Check `prometheus_token_file`."
            ) from error


class Reading(StrEnum):
    BUSY = "busy"  # from 0 to 1
    MEMORY_USED = "memory_used"  # in bytes, like the rest
    MEMORY_FREE = "memory_free"


class Source(NamedTuple):
    """One reading of one GPU."""

    pod: str  # namespace/name, or "" if the series names none
    device: tuple[str, ...]  # a card, a MIG instance or a partition
    share: str  # which time slice or MPS share of that device, if any
    reading: Reading
    scale: float


_MIB = 2**20
_AMD_CARD_ACTIVITY = "gpu_gfx_activity"
_AMD = {
    _AMD_CARD_ACTIVITY: (Reading.BUSY, 0.01),
    # One series for each compute die. Only this measures a partition.
    "gpu_gfx_busy_instantaneous": (Reading.BUSY, 0.01),
    "gpu_used_vram": (Reading.MEMORY_USED, _MIB),
    "gpu_free_vram": (Reading.MEMORY_FREE, _MIB),
}
_METRICS = {
    "DCGM_FI_DEV_GPU_UTIL": (Reading.BUSY, 0.01),
    # A MIG instance has no GPU_UTIL, and an older or a GeForce card has nothing else.
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": (Reading.BUSY, 1),
    "DCGM_FI_DEV_FB_USED": (Reading.MEMORY_USED, _MIB),
    "DCGM_FI_DEV_FB_FREE": (Reading.MEMORY_FREE, _MIB),
    # AMD's exporter has no prefix until it is given a config, and its example config has this one.
    **{prefix + name: meaning for prefix in ("", "amd_") for name, meaning in _AMD.items()},
}
# Where a series has several of these, the later ones name the exporter's own pod. Prometheus adds
# "exported_" to a label that clashes with one of its own, and it may rename only one of a pair.
_POD_LABELS = ("exported_pod", "pod_name", "pod")
_NAMESPACE_LABELS = ("exported_namespace", "pod_namespace", "namespace")
_UUID_LABELS = ("UUID", "uuid")
_FIRST_PARTITION = ("", "NA", "0")
_READING_LABEL = "gpu_spawner_reading"
_STEP_SECONDS = 5


def check_queries(replacements: Mapping[str, str]) -> None:
    """Raise ValueError unless these queries could replace the default."""
    if unknown := sorted(set(replacements) - set(Reading)):
        raise ValueError(f'"{unknown[0]}" is not one of its keys, which are {", ".join(Reading)}')
    if replacements and not replacements.get(Reading.BUSY, "").strip():
        raise ValueError(f'it needs a query under the key "{Reading.BUSY}"')


def range_queries(replacements: Mapping[str, str], seconds: float) -> list[str]:
    """Return the queries for all pods' samples of the last `seconds`.

    They ask for every sample, since the latest value would miss a burst of work between two polls.
    """
    window = f"{math.ceil(seconds)}s"
    if not replacements:
        # Google's managed Prometheus rejects a regex on `__name__`, so each metric has its own.
        return [f"{name}[{window}]" for name in _METRICS]
    # The line break ends any comment in the site's query.
    labelled = (
        f'label_replace({expression}\n, "{_READING_LABEL}", "{reading}", "", "")'
        for reading, expression in replacements.items()
        if expression.strip()
    )
    return [f"({' or '.join(labelled)})[{window}:{_STEP_SECONDS}s]"]


def source_of(labels: Mapping[str, str]) -> Source | None:
    """Return what a series measures, if anything."""
    namespace, name = _first(labels, _NAMESPACE_LABELS), _first(labels, _POD_LABELS)
    pod, share = f"{namespace}/{name}" if namespace and name else "", labels.get("vgpu", "")
    metric, uuid = labels.get("__name__", ""), _first(labels, _UUID_LABELS)
    part = _first(labels, ("GPU_I_ID", "gpu_partition_id"))
    if reading := labels.get(_READING_LABEL):
        rest = (value for key, value in labels.items() if key not in ("__name__", _READING_LABEL))
        return Source(pod, (uuid, part) if uuid else tuple(rest), share, Reading(reading), 1)
    # Only a card's first partition has its activity. Some releases write 0 for the others.
    is_blank = metric.endswith(_AMD_CARD_ACTIVITY) and part not in _FIRST_PARTITION
    if is_blank or metric not in _METRICS:
        return None
    device = (uuid, part) if uuid else (pod, _first(labels, ("gpu", "gpu_id")), part)
    return Source(pod, device, share, *_METRICS[metric])


def _first(labels: Mapping[str, str], names: tuple[str, ...]) -> str:
    return next(filter(None, map(labels.get, names)), "")


# Below 1%, which is the least that GPU_UTIL can show, and above the profiler's noise at rest.
_LEAST_WORK = 0.005
# Far above a whole GPU. DCGM gives a huge number where it has no value.
_MOST_BUSY = 2
# Samples are missing once this many scrapes in a row have brought none.
_SCRAPES_MISSED = 2
_SLACK_SECONDS = 2
_LONGEST_SILENCE = 150

_Labels = frozenset[tuple[str, str]]
_Samples = list[tuple[float, float]]  # a time and a scaled value, oldest first


def _attributed(answer: Iterable[Series]) -> Iterator[tuple[_Labels, Source, _Samples]]:
    """Yield each pod's series. Use of a device that no share accounts for counts for all its pods.

    With KUBERNETES_VIRTUAL_GPUS, the DCGM exporter sums each pod's processes, and gives the whole
    device a series of its own. Without hostPID it finds no process, and writes 0 for every pod.
    That series may name the exporter's pod, so it is known only by its having no share.
    """
    found = [
        (series.metric, source, [(at, float(text) * source.scale) for at, text in series.values])
        for series in answer
        if (source := source_of(series.metric))
    ]
    whole: dict[object, dict[float, float]] = {}
    # The shares come last, so that they cancel what they account for.
    for labels, source, samples in sorted(found, key=lambda one: one[1].share):
        unaccounted = whole.setdefault((labels.get("__name__"), source.reading, source.device), {})
        for at, value in samples:
            if value >= _LEAST_WORK:
                unaccounted[at] = 0 if source.share else max(value, unaccounted.get(at, 0))
    for labels, source, samples in found:
        if source.pod:
            unaccounted = whole[labels.get("__name__"), source.reading, source.device]
            raised = [(at, unaccounted.get(at) or value) for at, value in samples]
            yield frozenset(labels.items()), source, raised


@dataclass(frozen=True, slots=True)
class _Track:
    """What is kept of one series."""

    source: Source
    time: float = 0  # of the latest sample
    value: float = 0
    spacing: float = 0  # between the last two samples
    quiet_since: float = 0  # the last sample that showed work, or that ended a silence
    worked_at: float = 0
    minutes: Minutes = field(default_factory=dict)

    def after(self, samples: _Samples) -> "_Track":
        time, value, spacing, quiet_since = self.time, self.value, self.spacing, self.quiet_since
        worked_at, is_busy, new = self.worked_at, self.source.reading is Reading.BUSY, []
        most = _MOST_BUSY if is_busy else MOST_BYTES
        for at, number in samples:
            if not 0 <= number <= most:
                continue
            # Also for an old sample, since a card's series may be stored later than its pods'.
            if is_busy and number >= _LEAST_WORK:
                quiet_since, worked_at = max(quiet_since, at), max(worked_at, at)
            if at <= time:
                continue
            value = min(number, 1) if is_busy else number
            if at - time > _longest_silence(spacing):
                quiet_since = at
            time, spacing = at, at - time if time else 0
            if is_busy:
                new.append((at, value))
        minutes = add_to_minutes(self.minutes, new)
        return _Track(self.source, time, value, spacing, quiet_since, worked_at, minutes)

    def is_current(self, now: float) -> bool:
        return now - self.time <= _longest_silence(self.spacing)


_Tracks = dict[_Labels, _Track]


@dataclass(frozen=True, slots=True)
class Uses:
    """All pods' use, up to the time `until`. It is never changed: `after` returns its successor."""

    until: float = 0
    _pods: Mapping[str, _Tracks] = field(default_factory=dict)

    def after(self, answer: Iterable[Series], until: float) -> "Uses":
        """Return the uses with these samples added. Those that it already has are skipped."""
        forgotten = until - RECENT_MINUTES * 60
        pods = {
            pod: kept
            for pod, tracks in self._pods.items()
            if (kept := {key: track for key, track in tracks.items() if track.time > forgotten})
        }
        for labels, source, samples in _attributed(answer):
            tracks = pods.setdefault(source.pod, {})
            tracks[labels] = (tracks.get(labels) or _Track(source)).after(samples)
        return Uses(until, pods)

    def of(self, pod: str, since: float = 0, gpus: int = 1) -> Use | None:
        """Return the use of the pod namespace/name, if each of its `gpus` has current samples.

        Samples from before `since` are those of an earlier pod of the same name.
        """
        tracks = [one for one in self._pods.get(pod, {}).values() if one.time > since]
        current = [one for one in tracks if one.is_current(self.until)]
        busy, used, free = (_by_device(current, reading) for reading in Reading)
        work = [one for one in tracks if one.source.reading is Reading.BUSY]
        # Two shares may be of one card or of two, so each must have a series.
        measured = {
            (one.source.device, one.source.share) for one in work if one.is_current(self.until)
        }
        if len(measured) < max(gpus, 1) or len(busy) < len(used):
            return None
        at_work = fmean(value >= _LEAST_WORK for value in busy)
        return Use(
            busy=fmean(busy),
            at_work=at_work,
            memory_used=round(sum(used)) if used else None,
            memory_total=round(sum(used) + sum(free)) if used and free else None,
            idle_since=None if at_work else max(since, *(one.quiet_since for one in work)),
            as_of=min(one.time for one in work if one.is_current(self.until)),
            chart=partial(
                chart_of, [(one.source.device, one.minutes) for one in work], since, self.until
            ),
        )

    def worked_at(self, pod: str) -> float:
        """Return the time of the last sample that showed work on any of its GPUs, or 0."""
        return max((one.worked_at for one in self._pods.get(pod, {}).values()), default=0)


def _longest_silence(spacing: float) -> float:
    # It follows the series' own scrape interval, so that a site need not tell us that.
    return min((_SCRAPES_MISSED + 1) * spacing + _SLACK_SECONDS, _LONGEST_SILENCE)


def _by_device(tracks: list[_Track], reading: Reading) -> list[float]:
    """Return the highest value for each GPU, which may be in several series."""
    wanted = (one for one in tracks if one.source.reading is reading)
    highest = {one.source.device: one.value for one in sorted(wanted, key=lambda one: one.value)}
    return list(highest.values())


# A sample may reach Prometheus some time after it was taken, so each query repeats a little.
_OVERLAP = 45
# The past is read in pieces, so that no one answer is large or slow.
_LONGEST_RANGE = 600
_MOST_NAMES = 5


class PrometheusReader:
    """Keeps every pod's use up to date. The number of queries does not grow with the pods.

    It first reads `look_back` seconds of the past, so that a restart does not reset idle times.
    """

    def __init__(
        self, prometheus: Prometheus, replacements: Mapping[str, str], look_back: float = 0
    ) -> None:
        self.prometheus = prometheus
        self.problem = ""  # why the last poll failed
        self.replacements = replacements
        self._look_back = max(look_back, RECENT_MINUTES * 60)
        self._uses = Uses()
        self._current: Callable[[str, float, int], Use | None] | None = None

    async def poll(self) -> None:
        """Read up to the present. If that fails, no pod's use is known until the next poll."""
        current = None
        try:
            while not await self._read_next():
                pass
            current, self.problem = cache(self._uses.of), ""
        except* PrometheusError as errors:
            self.problem = str(errors.exceptions[0])
        finally:
            self._current = current

    def of(self, pod: str, since: float = 0, gpus: int = 1) -> Use | None:
        """Return `Uses.of` as of the last poll, or None if that failed."""
        return self._current(pod, since, gpus) if self._current else None

    def worked_at(self, pod: str) -> float:
        return self._uses.worked_at(pod)

    async def _read_next(self) -> bool:
        """Read the next range of samples, and return whether it reached the present."""
        now = time.time()
        start = max(min(self._uses.until, now) - _OVERLAP, now - self._look_back)
        end = min(start + _LONGEST_RANGE, now)
        async with asyncio.TaskGroup() as group:
            answers = [
                group.create_task(self.prometheus.samples(query, end))
                for query in range_queries(self.replacements, end - start)
            ]
        answer = [series for one in answers for series in one.result()]
        self._uses = await in_thread(self._uses.after, answer, end)
        return end == now


def use_report(reader: PrometheusReader | None, pods: int, unknown: Mapping[str, str]) -> UseReport:
    """Return a report on so many GPU `pods`. `unknown` says why each unmeasured one is so."""
    return UseReport(
        source=reader.prometheus.title if reader else "",
        problem=reader.problem if reader else "",
        unknown=len(unknown),
        examples=tuple(sorted(unknown)[:_MOST_NAMES]),
        measured=pods - len(unknown),
        reasons=tuple(sorted(set(filter(None, unknown.values())))),
        queries=dict(reader.replacements) if reader else {},
    )
