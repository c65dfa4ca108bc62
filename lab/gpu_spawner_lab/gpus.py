"""The use of this container's GPUs, as NVIDIA's management library (NVML) gives it."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from threading import Lock
from typing import Any, NamedTuple

import pynvml

# NVML's own figure covers at most the last second.
LOOK_EVERY = 1
# With no look for this long, the GPUs may have worked unseen.
_LONGEST_GAP = 10
# Far above a whole GPU. A driver may give a huge number where it has no value.
_MOST_PERCENT = 200
# A GPU cannot be read once this many looks in a row have given such a number.
_LOOKS_KEPT = 3


class Problem(NamedTuple):
    kind: str  # for the hub, which has its own words for each
    detail: str  # for the server's log


_NOT_YET = Problem("unreadable", "NVML has not answered yet")
_NO_DRIVER = Problem("no-driver", "there is no NVML library")
_NO_GPU = Problem("unreadable", "NVML finds no GPU")
_HANGS = Problem("unreadable", "NVML has stopped answering")


@dataclass(frozen=True)
class Reading:
    """One look at one GPU."""

    busy: float | None = None  # from 0 to 1, or None with a `problem`
    memory_used: int | None = None
    memory_total: int | None = None
    problem: Problem | None = None


class Nvml:
    """Any call may block for as long as the driver hangs.

    NVIDIA_VISIBLE_DEVICES is no guide to what there is: CDI sets it to "void" in a container that
    does have GPUs.
    """

    def __init__(self) -> None:
        self._is_open = False
        self._last_sample: dict[int, int] = {}
        self._looks: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_LOOKS_KEPT))

    def read(self) -> list[Reading]:
        """A reading of each GPU. Raises `NVMLError` if they cannot even be listed."""
        # It stays open, because a container can lose the right to open its devices again.
        if not self._is_open:
            pynvml.nvmlInit()
            self._is_open = True
        return [self._read(index) for index in range(pynvml.nvmlDeviceGetCount())]

    def _read(self, index: int) -> Reading:
        try:
            device = pynvml.nvmlDeviceGetHandleByIndex(index)
            percent = pynvml.nvmlDeviceGetUtilizationRates(device).gpu
        except pynvml.NVMLError_NotSupported:
            return Reading(problem=Problem("unsupported", f"NVML gives no use for GPU {index}"))
        except pynvml.NVMLError as error:
            return Reading(problem=Problem("unreadable", f"NVML cannot read GPU {index}: {error}"))
        self._looks[index].append(percent)
        if not (valid := [one for one in self._looks[index] if one <= _MOST_PERCENT]):
            return Reading(problem=Problem("unreadable", f"NVML gives no valid use of GPU {index}"))
        busy = min(max(valid[-1], self._since_last_look(index, device)) / 100, 1)
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(device)
        except pynvml.NVMLError:  # a GPU that shares the machine's memory has none to report
            return Reading(busy)
        return Reading(busy, memory.used, memory.total)

    def _since_last_look(self, index: int, device: Any) -> float:
        """The mean percentage in the driver's buffer, which has the bursts between two looks."""
        last = self._last_sample.get(index, 0)
        # It is an error that there are no new samples, and not every card keeps them.
        with suppress(pynvml.NVMLError):
            kind = pynvml.NVML_GPU_UTILIZATION_SAMPLES
            _, samples = pynvml.nvmlDeviceGetSamples(device, kind, last)
            if new := [sample for sample in samples if sample.timeStamp > last]:
                self._last_sample[index] = max(sample.timeStamp for sample in new)
                percents = (sample.sampleValue.uiVal for sample in new)
                return fmean([one for one in percents if one <= _MOST_PERCENT] or [0])
        return 0


class Meter:
    """Sums up looks at the GPUs. One thread calls `look`, and another `take`."""

    def __init__(
        self, read: Callable[[], list[Reading]], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._read = read
        self._clock = clock
        self._lock = Lock()
        self._latest: list[Reading] = []
        self._busy: dict[int, list[float]] = {}  # by GPU, since the last `take`
        self._problem: Problem | None = _NOT_YET
        self._worked_at: float | None = None
        self._looked_at = self._quiet_since = clock()

    @property
    def problem(self) -> Problem | None:
        """Why not every GPU can be read."""
        hangs = self._latest and self._clock() - self._looked_at > _LONGEST_GAP
        return _HANGS if hangs else self._problem

    def look(self) -> bool:
        """Returns whether there may be any GPU."""
        readings, problem = [], None
        try:
            readings = self._read()
        except pynvml.NVMLError_LibraryNotFound:
            problem = _NO_DRIVER
        except pynvml.NVMLError as error:
            problem = Problem("unreadable", f"NVML cannot be used: {error}")
        if not problem:
            problems = [one.problem for one in readings] or [_NO_GPU]
            problem = next(filter(None, problems), None)
        with self._lock:
            now = self._clock()
            if any(one.busy for one in readings):
                self._quiet_since = self._worked_at = now
            elif problem or self._problem or now - self._looked_at > _LONGEST_GAP:
                self._quiet_since = now
            self._latest, self._problem, self._looked_at = readings, problem, now
            for index, one in enumerate(readings):
                if one.busy is not None:
                    self._busy.setdefault(index, []).append(one.busy)
        return problem not in (_NO_DRIVER, _NO_GPU)

    def take(self) -> dict[str, Any]:
        """The GPUs' part of a report. It covers the looks since the last one."""
        with self._lock:
            busy, self._busy = self._busy, {}
            gpus = [
                {
                    "busy": fmean(busy[index]) if index in busy else one.busy,
                    "memory_used": one.memory_used,
                    "memory_total": one.memory_total,
                }
                for index, one in enumerate(self._latest)
            ]
            problem = self.problem
            return {
                "gpus": gpus,
                "problem": problem.kind if problem else "",
                "now": self._clock(),
                "looked_at": self._looked_at,
                "quiet_since": self._quiet_since,
                "worked_at": self._worked_at,
            }
