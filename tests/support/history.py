"""Recording a test's cluster without a hub, and reading what was recorded."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

from gpu_spawner.history import store
from gpu_spawner.history.database import HistoryError
from gpu_spawner.history.recorder import Recorder
from gpu_spawner.history.watcher import Watcher
from gpu_spawner.queue import connect


@asynccontextmanager
async def recording(cluster, url, notebooks_in=""):
    async with connect(cluster.kubeconfig) as queue:
        watcher = Watcher(queue, notebooks_in or cluster.namespace, lambda pod, since: None)
        await queue.cluster.answered()
        task = asyncio.create_task(Recorder(str(url), 0, watcher, Path(f"{url}.unsaved")).run())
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
