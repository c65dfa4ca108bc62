"""A job's use of its GPUs. A job has no token for the hub, so this goes through a file in the home.

The job's runner starts `python -m gpu_spawner_lab.job_use FILE`, and the user's server reads it.
"""

from __future__ import annotations

import json
import os
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from gpu_spawner_lab.gpus import LOOK_EVERY, Meter, Nvml

_LOOKS_PER_WRITE = 5
_FRESH = 30
_MEMORY = ("memory_used", "memory_total")


def write(file: Path, meter: Meter) -> None:
    """Store the use since the last call, unless some GPU cannot be read."""
    report = meter.take()
    if report["problem"]:
        return
    gpus = report["gpus"]
    use: dict[str, Any] = {"at": time.time(), "busy": fmean(gpu["busy"] for gpu in gpus)}
    for key in _MEMORY:
        amounts = [gpu[key] for gpu in gpus]
        use[key] = None if None in amounts else sum(amounts)
    with suppress(OSError):  # such as a full disk, which may have room again next time
        draft = file.with_suffix(".tmp")
        draft.write_text(json.dumps(use))
        draft.replace(file)


def read(file: Path) -> dict[str, Any] | None:
    """Return the use in the form that the hub gives it, or None if there is none that is fresh."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        use = json.loads(file.read_bytes())
        if abs(time.time() - use["at"]) < _FRESH:
            return {key: use[key] for key in ("busy", *_MEMORY)}
    return None


def main(file: Path) -> None:
    meter, runner = Meter(Nvml().read), os.getppid()
    for looks in count():
        if not meter.look() or os.getppid() != runner:
            return
        if looks % _LOOKS_PER_WRITE == 0:
            write(file, meter)
        time.sleep(LOOK_EVERY)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
