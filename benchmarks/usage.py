"""Reports over a million runs in SQLite: CPU time, and the memory that listing them takes."""

import random
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import fields
from functools import partial
from operator import attrgetter
from pathlib import Path

from sqlalchemy import Connection

from benchmarks.files import measure
from benchmarks.samples import Samples
from gpu_spawner.history import report, store
from gpu_spawner.history.report import Period, demand
from gpu_spawner.history.schema import End, Run, RunKind, runs

_RUNS = 1_000_000
_USERS, _TEAMS = 500, 20
_MODELS = ("Tesla-T4", "NVIDIA-L4", "NVIDIA-A100-SXM4-80GB", "NVIDIA-H100-80GB-HBM3")
_START, _YEAR = 1_767_225_600, 365 * 86400
_REPEATS = 3
_PRICES = report.Prices(dict.fromkeys(_MODELS, 1.5))

Ask = Callable[[Connection, Period], object]


def main() -> None:
    samples = Samples(f"usage, over {_RUNS:,} runs (CPU s)")
    now = _START + _YEAR
    year, month = Period.parse("", "", now), Period.parse("2026-06", "2026-07", now)
    cases: list[tuple[str, Period, Ask, float | None]] = [
        *((f"all, by {by}", year, partial(_report, [by]), 1) for by in report.GROUPINGS),
        ("all, by team, user and model", year, partial(_report, ["team,user,model"]), 1),
        ("one month, by team", month, partial(_report, ["team"]), 1),
        ("all, the page's three tables", year, partial(_report, report.GROUPINGS), 1),
        ("all, the page's chart, on top of those", year, demand, None),
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "history.sqlite")
        # A child's peak memory starts from its parent's, so this process stays small until then.
        with ProcessPoolExecutor(1) as elsewhere:
            elsewhere.submit(_fill, path).result()
        for output in ("csv", "json", "table"):
            seconds, megabytes = measure("usage", "--runs", "--db", str(path), "-o", output)
            samples.add(f"the command's list of runs, as {output}", seconds)
            samples.add(
                f"the command's list of runs, as {output} (peak MB)", megabytes, at_most=200
            )
        for title, period, ask, target in cases * _REPEATS:
            began = time.process_time()
            with store.open(str(path)).reading() as connection:
                ask(connection, period)
            samples.add(title, time.process_time() - began, at_most=target)
        samples.add("the file (MB)", path.stat().st_size / 10**6)
    samples.show()


def _report(groupings: Sequence[str], connection: Connection, period: Period) -> None:
    tallies = report.tally(connection, period)
    for by in groupings:
        summary = report.summary(tallies, by, period, _PRICES)
        list(summary.records(incomplete=False, labelled=False))


def _fill(path: Path) -> None:
    store.open(str(path), create=True)
    names = [field.name for field in fields(Run)]
    insert = f"INSERT INTO {runs.name} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA cache_size = -500000")
        connection.executemany(insert, map(attrgetter(*names), _runs()))


def _runs() -> Iterator[Run]:
    """Runs last an hour and wait ten minutes on average. One request in twenty gives up."""
    rng = random.Random(1)
    for index in range(_RUNS):
        user, ran = rng.randrange(_USERS), bool(index % 20)
        submitted = _START + index * _YEAR // _RUNS
        started = submitted + int(rng.expovariate(1 / 600))
        length = rng.expovariate(1 / 3600) if ran else 0
        yield Run(
            id=f"{index:036}",
            kind=RunKind.WRAPPER,
            name=f"job-{index}",
            user=f"user-{user}",
            team=f"team-{user % _TEAMS}",
            gpus=rng.choice((1, 1, 2, 8)),
            submitted=submitted,
            last_seen=started + length,
            started=started if ran else None,
            ended=started + length,
            ending=End.FINISHED if ran else End.GAVE_UP,
            model=rng.choice(_MODELS) if ran else "",
            busy_seconds=length * rng.random() if ran else None,
        )


if __name__ == "__main__":
    main()
