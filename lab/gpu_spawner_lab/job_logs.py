"""Following jobs: their states, which the hub has, and their logs, which are files in the home."""

from __future__ import annotations

import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from gpu_spawner_lab import layout
from gpu_spawner_lab.hub import Failure, Hub, Unavailable
from gpu_spawner_lab.layout import Json, has_ended, tell

_T = TypeVar("_T")

_FOLDER = "gpu-jobs"
_LOG_NAME = re.compile(r"([0-9]+)-.*\.log")
_LAST_LINE = re.compile(rb"\] Exit code \d+\.\n$")
_LOOK_EVERY = 0.2
_BEFORE_READING_THE_DISK = 3
# A job that was cancelled is still stopping, and a network's file system shows its output late.
_QUIET_AFTER_THE_END = 5


def patiently(ask: Callable[[], _T], pause: Callable[[float], None] = time.sleep) -> _T:
    """Ask until the hub answers, however long it is away."""
    is_told = False
    while True:
        try:
            return ask()
        except Unavailable as trouble:
            if not is_told:
                tell(f"{trouble} This goes on trying until you press Ctrl-C.")
            is_told = True
            pause(1)


def until_ended(
    hub: Hub, ids: Sequence[int], pause: Callable[[float], None] = time.sleep
) -> list[Json]:
    """Return the jobs once all have ended, and meanwhile say what changes."""
    jobs: dict[int, Json] = {}
    left, told = set(ids), ""
    while left:
        found = patiently(lambda: hub.jobs("GET", ids=layout.ranges(left)), pause)  # noqa: B023
        if missing := left - {job["id"] for job in found}:
            raise Failure(layout.no_such(sorted(missing)))
        jobs.update((job["id"], job) for job in found)
        left = {job["id"] for job in found if not has_ended(job)}
        if left:
            state = layout.counts(jobs.values()) if len(jobs) > 1 else found[0]["message"]
            if state != told:
                tell(layout.summary(list(jobs.values()), time.time()))
            told = state
            pause(1 + len(left) / 500)
    return list(jobs.values())


def find(
    hub: Hub, ids: Sequence[int], tail: int | None, follow: bool
) -> tuple[list[Log], list[int]]:
    """Return the logs of these jobs, or of the latest, and the ids of the jobs to follow.

    The files are enough for a hub that is away, or that has forgotten a job.
    """
    query: Json = {"ids": layout.ranges(ids)} if ids else {}
    jobs: list[Json] = []
    paths, trouble = _on_disk(), None
    try:
        jobs = hub.jobs("GET", timeout=_BEFORE_READING_THE_DISK, **query)
    except Failure as failure:
        trouble = failure
    is_awaited = follow and isinstance(trouble, Unavailable)
    if is_awaited and not (ids and paths.keys() >= set(ids)):
        jobs, trouble = patiently(lambda: hub.jobs("GET", **query)), None
    if not ids:
        jobs = jobs[-1:]
        ids = [job["id"] for job in jobs] or sorted(paths)[-1:]
    going_on = [job for job in jobs if follow and not has_ended(job)]
    paths.update((job["id"], job["log"]) for job in jobs)
    logs = [Log(id_, paths[id_], tail) for id_ in ids if id_ in paths]
    if not (going_on or any(log.file.exists() for log in logs)):
        why = layout.summary(jobs, time.time()) if jobs else trouble or "See gpu jobs."
        raise Failure(f"There is no log of {layout.named(ids) if ids else 'any job'}. {why}")
    if missing := [id_ for id_ in ids if id_ not in paths]:
        tell(f"There is no log of {layout.named(missing)}.")
    if follow and trouble and not is_awaited:
        tell(f"The log cannot be followed. {trouble}")
    return logs, list(ids) if is_awaited and trouble else [job["id"] for job in going_on]


def _on_disk() -> dict[int, str]:
    """Return each log's path in the home, by its job's id. Of two with one id, the newer counts."""
    found = []
    with suppress(OSError):
        for file in (Path.home() / _FOLDER).iterdir():
            if name := _LOG_NAME.fullmatch(file.name):
                with suppress(OSError):
                    found.append((file.stat().st_mtime, int(name[1]), f"{_FOLDER}/{file.name}"))
    return {id_: path for _, id_, path in sorted(found)}


class Log:
    """A log and how far it has been read. With `tail`, reading begins so many lines from its end.

    It is opened afresh each time, since only then must NFS show what another machine has written.
    """

    def __init__(self, id_: int, path: str, tail: int | None) -> None:
        self.id, self.path, self.file = id_, path, Path.home() / path
        self._offset, self._end = 0, b""
        if tail is not None:
            with suppress(OSError), self.file.open("rb") as file:
                lengths = deque(map(len, file), tail)
                self._offset = file.tell() - sum(lengths)

    @property
    def is_cut_short(self) -> bool:
        """Whether output has been read, but not the line with which a run ends."""
        return bool(self._end) and not _LAST_LINE.search(self._end)

    def read(self) -> Iterator[bytes]:
        """Yield what is new. A job that has not started has no file yet."""
        try:
            with self.file.open("rb") as file:
                file.seek(self._offset if self._offset <= file.seek(0, 2) else 0)
                while chunk := file.read(1 << 20):
                    self._offset, self._end = file.tell(), (self._end + chunk)[-64:]
                    yield chunk
        except FileNotFoundError:
            return
        except OSError as error:
            raise Failure(f"{self.file} cannot be read: {error.strerror}.") from None


class Printer:
    """Copies logs to the output as they are. As with `tail`, several get a heading each."""

    def __init__(self, logs: Sequence[Log]) -> None:
        self._logs = logs
        self._last = None if logs[1:] else logs[0]

    def print_news(self) -> bool:
        """Return whether there was any."""
        out, any_news = sys.stdout.buffer, False
        for log in self._logs:
            for chunk in log.read():
                if log is not self._last:
                    gap = "\n" if self._last else ""
                    out.write(f"{gap}==> ~/{layout.safe(log.path)} <==\n".encode())
                out.write(chunk)
                self._last, any_news = log, True
        out.flush()
        return any_news

    def follow(self, hub: Hub, ids: Sequence[int]) -> list[Json]:
        """Print until these jobs have ended, and return them."""
        self.print_news()
        jobs = until_ended(hub, ids, self._print_for)
        self.print_news()
        quiet_since = time.monotonic()
        while jobs and any(log.is_cut_short for log in self._logs):
            time.sleep(_LOOK_EVERY)
            if self.print_news():
                quiet_since = time.monotonic()
            elif time.monotonic() > quiet_since + _QUIET_AFTER_THE_END:
                break
        return jobs

    def _print_for(self, seconds: float) -> None:
        for _ in range(round(seconds / _LOOK_EVERY)):
            time.sleep(_LOOK_EVERY)
            self.print_news()
