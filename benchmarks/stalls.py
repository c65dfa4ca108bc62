"""Timing the stalls of another process's event loop.

`python -m benchmarks.stalls FILE ARGS...` runs `gpu-spawner ARGS...` with its stalls recorded.
"""

import asyncio
import sys
import time
from pathlib import Path

_TICK = 0.005
_WORTH_NOTING = 0.01


class Recording(asyncio.DefaultEventLoopPolicy):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file = file

    def new_event_loop(self) -> asyncio.AbstractEventLoop:
        loop = super().new_event_loop()
        record(loop, self._file)
        return loop


def record(loop: asyncio.AbstractEventLoop, file: Path) -> None:
    """A stall is the wall time between two turns of a 5 ms timer."""

    def tick(last: float) -> None:
        if (now := time.time()) - last > _WORTH_NOTING:
            with file.open("a") as log:
                print(last, now - last, file=log)
        loop.call_later(_TICK, tick, now)

    loop.call_soon(tick, time.time())


def longest(file: Path, since: float) -> float:
    """In ms."""
    stalls = (tuple(map(float, line.split())) for line in file.read_text().splitlines())
    return 1000 * max((length for at, length in stalls if at >= since), default=_WORTH_NOTING)


if __name__ == "__main__":
    from gpu_spawner.cli import main

    asyncio.set_event_loop_policy(Recording(Path(sys.argv[1])))
    main(sys.argv[2:])
