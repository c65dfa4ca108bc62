"""What a server reports of its own GPUs, by the extension in lab/. It reads no clock.

The server counts its own idle time, so neither a lost report nor a restart of the hub resets it.
A report is written by a user's process, so none of its text is ever shown.
"""

from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Annotated, Self

from msgspec import Meta, Struct

from gpu_spawner.telemetry.use import (
    MOST_BYTES,
    Minutes,
    PodGpus,
    Use,
    add_to_minutes,
    chart_of,
    total,
)

# Three of the longest intervals between reports, and a little more.
_LASTS = 35

_Time = Annotated[float, Meta(ge=0, le=1e10)]

# Each of these is for admins, and completes "A server is not measured if".
SILENT = (
    "it sends no reports, as from an image without the package gpu-spawner-lab. "
    "Install that in your users' images"
)
_NOT_ITS_OWN = (
    "NVML shows it more or fewer GPUs than it was given, as in a privileged container or a pod "
    "that gives some to a sidecar. Set `prometheus_url` to measure these"
)
_UNREADABLE = "NVML cannot read its GPUs. See the server's log, and check the driver on its node"
_PROBLEMS = {
    "no-driver": (
        "it has no NVML library. For NVIDIA's GPUs, include `utility` in the image's "
        "NVIDIA_DRIVER_CAPABILITIES. For others, set `prometheus_url`"
    ),
    "unsupported": (
        "NVML gives no use for its kind of GPU, such as a MIG instance. "
        "Set `prometheus_url` to measure these"
    ),
}


class GpuReport(Struct, frozen=True):
    busy: Annotated[float, Meta(ge=0, le=1)] | None  # the mean since the last report
    memory_used: int | None = None
    memory_total: int | None = None


class Report(Struct, frozen=True, kw_only=True):
    """What a server sends. Its times are on its own clock, which need not agree with the hub's."""

    gpus: Annotated[list[GpuReport], Meta(max_length=256)]
    problem: Annotated[str, Meta(max_length=64)] = ""  # why not all of them can be read
    now: _Time
    looked_at: _Time
    quiet_since: _Time  # the last look that showed work, or that ended a gap
    worked_at: _Time | None = None  # the last look that showed work
    computing: bool = False  # whether the user's programs have used a CPU since the last report

    def __post_init__(self) -> None:
        if not (self.worked_at or 0) <= self.quiet_since <= self.looked_at <= self.now:
            raise ValueError(
                "`worked_at`, `quiet_since`, `looked_at` and `now` must be in that order"
            )


@dataclass(frozen=True, slots=True)
class ReceivedReport:
    """One server's last report, with its times on the hub's clock."""

    report: Report
    received: float
    quiet_since: float
    worked_at: float  # 0 if no work has been seen
    computed_at: float
    minutes: Minutes = field(repr=False)

    @classmethod
    def of(cls, report: Report, now: float, last: Self | None = None) -> Self:
        ahead = now - report.now
        quiet_since = report.quiet_since + ahead
        worked_at = 0 if report.worked_at is None else report.worked_at + ahead
        # A report that was slow to arrive must not look like new work.
        if last and last.report.quiet_since == report.quiet_since:
            quiet_since = min(quiet_since, last.quiet_since)
        if last and last.report.worked_at == report.worked_at:
            worked_at = last.worked_at
        computed_at = now if report.computing else last.computed_at if last else 0
        minutes = last.minutes if last else {}
        if busy := _busy(report):
            minutes = add_to_minutes(minutes, [(now, fmean(busy))])
        return cls(report, now, quiet_since, worked_at, computed_at, minutes)

    def is_current(self, now: float) -> bool:
        return now - self.received <= _LASTS

    def problem(self, now: float, held: PodGpus) -> str:
        """Return why this is no measure of the server's GPUs, if it is not."""
        report = self.report
        if not self.is_current(now):
            return SILENT
        if report.problem or not _busy(report):
            return _PROBLEMS.get(report.problem, _UNREADABLE)
        too_many = held.gpus and len(report.gpus) > held.gpus
        too_few = len(report.gpus) < held.gpus and not held.shared
        return _NOT_ITS_OWN if too_many or too_few else ""

    def use(self, now: float, held: PodGpus, since: float = 0) -> Use | None:
        """Return its use, if known. A report from before `since` is from an earlier pod."""
        if self.received <= since or self.problem(now, held):
            return None
        report, busy = self.report, _busy(self.report)
        at_work = fmean(one > 0 for one in busy)
        return Use(
            busy=fmean(busy),
            at_work=at_work,
            memory_used=_bytes([gpu.memory_used for gpu in report.gpus]),
            memory_total=_bytes([gpu.memory_total for gpu in report.gpus]),
            idle_since=None if at_work else max(since, self.quiet_since),
            as_of=self.received - (report.now - report.looked_at),
            chart=partial(chart_of, [((), self.minutes)], since, now),
        )


def _busy(report: Report) -> list[float]:
    """Return each GPU's activity, or nothing unless all are known."""
    known = [gpu.busy for gpu in report.gpus if gpu.busy is not None]
    return known if len(known) == len(report.gpus) else []


def _bytes(amounts: list[int | None]) -> int | None:
    """Return their sum, unless one is absurd. The rest of such a report may still show work."""
    return total(amounts) if all(0 <= (one or 0) <= MOST_BYTES for one in amounts) else None
