"""A stand-in for libnvidia-ml.so.1, which Python loads by itself in a demo pod that has GPUs.

It has the library's C functions and return codes, so NVIDIA's own bindings run on top of it. The
GPUs are busy while the pod's home has `gpu-busy`. While that file says "lost" they are lost, and
while it says "blank" their use is the number that a driver gives where it has none.
"""

import ctypes
import json
import os
import re
import time
from collections import deque
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_ulonglong, c_void_p
from pathlib import Path
from typing import Any

BUSY_FILE = "gpu-busy"
GPUS_VARIABLE = "GPU_SPAWNER_DEMO_GPUS"
LIBRARY = "libnvidia-ml.so.1"

_USUAL_PERCENT = 90
_BLANK = 2**32 - 1
_MIB = 2**20
_SAMPLES_KEPT = 100
_SUCCESS, _INVALID_ARGUMENT, _NOT_SUPPORTED, _NO_PERMISSION, _NOT_FOUND, _LOST = 0, 2, 3, 4, 6, 15
_UNSIGNED_INT = 1
_UINTS, _LONGS = POINTER(c_uint), POINTER(c_ulonglong)


def percent_in(busy_file: Path) -> int:
    """The number in the file, if it has one."""
    try:
        number = re.search(rb"\d{1,3}", busy_file.read_bytes())
    except OSError:
        return 0
    return min(int(number[0]), 100) if number else _USUAL_PERCENT


def memory_used(total: int, percent: int) -> int:
    return total * percent // 200


class Library:
    """`gpus` has each one's MIG profile and MiB of memory. A handle is an index plus one."""

    def __init__(self, gpus: Sequence[tuple[str, int]], busy_file: Path) -> None:
        self._gpus = gpus
        self._busy_file = busy_file
        self._samples: deque[tuple[int, int]] = deque(maxlen=_SAMPLES_KEPT)
        functions: dict[str, tuple[Any, ...]] = {
            "nvmlInitWithFlags": (lambda flags: _SUCCESS, c_uint),
            "nvmlShutdown": (lambda: _SUCCESS,),
            "nvmlDeviceGetCount_v2": (self._count, _UINTS),
            "nvmlDeviceGetHandleByIndex_v2": (self._handle, c_uint, POINTER(c_void_p)),
            "nvmlDeviceGetUtilizationRates": (self._utilization, c_void_p, _UINTS),
            "nvmlDeviceGetMemoryInfo": (self._memory, c_void_p, _LONGS),
            "nvmlDeviceGetSamples": (
                *(self._get_samples, c_void_p, c_uint, c_ulonglong),
                *(_UINTS, _UINTS, _LONGS),
            ),
        }
        for name, (function, *types) in functions.items():
            # A symbol of a real library takes any pointer, and checks no argument's type.
            symbol = CFUNCTYPE(c_int, *types)(function)
            setattr(self, name, ctypes.cast(symbol, CFUNCTYPE(c_int)))

    def sample(self) -> None:
        """Add the present use to the driver's buffer."""
        self._samples.append((time.time_ns() // 1000, self._percent()))

    def _count(self, count: Any) -> int:
        count[0] = len(self._gpus)
        return _SUCCESS

    def _handle(self, index: int, handle: Any) -> int:
        handle[0] = index + 1
        return _SUCCESS if index < len(self._gpus) else _INVALID_ARGUMENT

    def _utilization(self, handle: int, rates: Any) -> int:
        rates[0] = rates[1] = self._percent()
        return self._fault(handle, under_mig=_NOT_SUPPORTED)

    def _memory(self, handle: int, memory: Any) -> int:
        _, total = self._gpus[handle - 1]
        used = memory_used(total, percent_in(self._busy_file))
        memory[0], memory[1], memory[2] = total * _MIB, (total - used) * _MIB, used * _MIB
        return self._fault(handle, under_mig=_NO_PERMISSION)

    def _get_samples(
        self, handle: int, kind: int, last_seen: int, value_type: Any, count: Any, samples: Any
    ) -> int:
        """With no buffer, it says how large one must be."""
        new = [sample for sample in self._samples if sample[0] > last_seen]
        value_type[0], count[0] = _UNSIGNED_INT, len(new) if samples else _SAMPLES_KEPT
        for at, (taken, percent) in enumerate(new if samples else ()):
            samples[2 * at], samples[2 * at + 1] = taken, percent
        return self._fault(handle, under_mig=_NOT_SUPPORTED) or (_SUCCESS if new else _NOT_FOUND)

    def _percent(self) -> int:
        return _BLANK if self._says(b"blank") else percent_in(self._busy_file)

    def _fault(self, handle: int, under_mig: int) -> int:
        if self._says(b"lost"):
            return _LOST
        return under_mig if self._gpus[handle - 1][0] else _SUCCESS

    def _says(self, word: bytes) -> bool:
        try:
            return word in self._busy_file.read_bytes()
        except OSError:
            return False


class _Loader(ctypes.CDLL):
    def __new__(cls, name: str | None, *args: Any, **kwargs: Any) -> Any:
        if name == LIBRARY:
            return Library(json.loads(os.environ[GPUS_VARIABLE]), Path.home() / BUSY_FILE)
        return super().__new__(cls)


if __name__ == "sitecustomize":
    setattr(ctypes, "CDLL", _Loader)  # noqa: B010
