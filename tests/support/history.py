"""Make up past runs, record a test's cluster without a hub, and read what was recorded."""

import asyncio
import shutil
import sqlite3
import time
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from gpu_spawner.history import database, gaps, schema, store
from gpu_spawner.history.database import HistoryError
from gpu_spawner.history.gaps import Receipt
from gpu_spawner.history.observations import Backlog, Observation
from gpu_spawner.history.recorder import Recorder, Writer
from gpu_spawner.history.report import Period
from gpu_spawner.history.schema import Cause, Gap, Run
from gpu_spawner.history.watcher import Watcher
from gpu_spawner.queue import connect

HOUR = 3600
MARCH = 1_772_323_200  # the first moment of March 2026


def past_run(start: float = 1, hours: float = 1, wait: float = 0, **fields: object) -> Run:
    """It starts `start` hours into March, after a wait in seconds."""
    started = MARCH + start * HOUR
    ended = started + hours * HOUR
    run = Run(
        uuid4().hex, "wrapper", "job", "ada", "vision", 1, started - wait, ended, started, ended
    )
    return replace(run, **{"ending": "finished", "model": "T4", **fields})


def a_busy_march() -> list[Run]:
    """The month in the guide to reports: on each weekday, speech waits for vision's 8 GPUs."""
    runs = []
    for day in (day for day in range(31) if day % 7 not in (0, 6)):
        nine, speech = 24 * day + 9, {"team": "speech", "user": "bo", "gpus": 4}
        runs += [
            past_run(nine, 10, gpus=8, busy_seconds=8 * HOUR),
            past_run(nine + 10, 2, wait=9 * HOUR, busy_seconds=HOUR, **speech),
            past_run(nine + 10, 1, wait=8 * HOUR, busy_seconds=HOUR / 2, **speech),
        ]
    return runs


REVISION_1 = Path(__file__).parents[1] / "compatibility" / "history-1.sql"


@asynccontextmanager
async def recording(cluster, url, notebooks_in=""):
    async with connect(cluster.kubeconfig) as queue:
        watcher = Watcher(queue, notebooks_in or cluster.namespace, lambda pod, since: None)
        await queue.cluster.answered()
        writer = Writer(database.parse(str(url)), 0, Path(url).parent)
        in_cluster = gaps.ReceiptInCluster(queue.cluster.client, cluster.namespace, "hub")
        task = asyncio.create_task(Recorder(watcher, writer, in_cluster).run())
        try:
            yield queue
        finally:
            task.cancel()
            await asyncio.wait([task])


def runs_in(url):
    try:
        return store.open(str(url)).runs()
    except HistoryError:
        return []


def states_in(url):
    """Each run's name without its namespace, and its ending or else whether it runs or waits."""
    return sorted(
        (run.name.partition("/")[2], run.ending or ("running" if run.started else "waiting"))
        for run in runs_in(url)
    )


def revision_1(file):
    """The history that the last release wrote, in this file."""
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript(REVISION_1.read_text())
    return file


class Saving:
    """A hub's writer, in a directory that lasts until `replace_pod`."""

    def __init__(self, url, directory, retention=0):
        self.url, self.directory, self.retention = str(url), directory, retention
        directory.mkdir(exist_ok=True)
        self.restart()

    def restart(self, in_cluster=None):
        self.writer = Writer(database.parse(self.url), self.retention, self.directory)
        self.writer.resume(in_cluster or Receipt())

    def replace_pod(self):
        shutil.rmtree(self.directory)
        self.directory.mkdir()
        self.restart(in_cluster=self.writer.receipt)

    def save(self, *hours, **fields):
        """Runs of an hour each, that start so many hours into March."""
        backlog = Backlog()
        for start in hours:
            backlog.add(Observation(past_run(start, **fields)))
        self.writer.save(backlog)

    def lacks(self, since="", until=""):
        """As the command finds it, from the receipt's file."""
        receipt, period = gaps.read_receipt(self.directory), Period.parse(since, until, time.time())
        with store.open(self.url).reading() as connection:
            return gaps.caveat(connection, period, receipt)


def lost(since, until):
    return gaps.describe([Gap(Cause.LOST, MARCH + since * HOUR, MARCH + until * HOUR)])


def drop(url):
    with store.open(url).writing() as connection:
        schema.metadata.drop_all(connection)
        connection.exec_driver_sql(f"DROP TABLE {schema.VERSION_TABLE}")
