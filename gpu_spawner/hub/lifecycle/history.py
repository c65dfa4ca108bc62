"""The hub's part in the history: where it is kept, and what only the hub knows of a run."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from uuid import uuid4

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.gpu_setting import parse_count
from gpu_spawner.core.model.resources import CPU, MEMORY, Resources
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.history import database, spool
from gpu_spawner.history.recorder import Recorder
from gpu_spawner.history.schema import End, Run, RunKind
from gpu_spawner.history.watcher import Watcher
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.lifecycle import activity
from gpu_spawner.hub.options.names import GPU, GPU_MODEL
from gpu_spawner.hub.options.need import names_in
from gpu_spawner.hub.traits import HISTORY_OFF
from gpu_spawner.hub.upstream.app import HubApp
from gpu_spawner.queue import Queue

log = logging.getLogger(__name__)

_url = ""
_spool_file = Path(spool.FILE_NAME)
_recording: tuple[Recorder, Queue] | None = None


def url() -> str:
    """Where this hub's history is, or nothing if it keeps none."""
    return _url


def problem() -> str:
    """For admins: why the latest runs are not in it yet."""
    return _recording[0].problem if _recording else ""


def locate(hub: HubApp, setting: str) -> None:
    global _url, _spool_file
    beside = hub.database.file.parent if hub.database.file else Path.cwd()
    _spool_file = beside / spool.FILE_NAME
    _url = "" if setting == HISTORY_OFF else setting or str(beside / database.FILE_NAME)
    if _url:
        hub.log.info("GPU runs are recorded in %s", database.title(database.parse(_url)))
    if not (setting or hub.database.file):
        hub.log.warning(
            "The hub's own database is not a file, so the history is in its working directory. "
            "If that does not outlast the hub, set GPUSpawner.history_db_url."
        )


async def keep(queue: Queue, configured: Callable[[str], Any], served_namespaces: str) -> None:
    """Record until cancelled."""
    global _recording
    if _url:
        watcher = Watcher(queue, served_namespaces, _at_work)
        recorder = Recorder(
            _url, configured("history_retention_days") * 86400, watcher, _spool_file
        )
        _recording = recorder, queue
        await recorder.run()


def expect(spawner: SpawnerBase, ending: End) -> None:
    """Say why the hub is about to delete this server's wrapper."""
    if _recording:
        recorder, queue = _recording
        if ticket := wrappers.find(spawner, queue):
            recorder.watcher.expect(ticket.meta.uid, ending)


def refused(spawner: SpawnerBase, team: str, requests: Resources) -> None:
    """Record a refusal, unless the start has a wrapper, which is recorded by itself."""
    if not _recording or (spawner.launch and spawner.launch.queued):
        return
    (recorder, queue), now = _recording, time.time()
    options = spawner.user_options if isinstance(spawner.user_options, dict) else {}
    asked = parse_count(options.get(GPU) or 0)
    if gpus := queue.cluster.settings.gpu_count(requests) or asked:
        recorder.add(
            Run(
                id=uuid4().hex,
                kind=RunKind.NOTEBOOK,
                name=f"{spawner.namespace}/{spawner.pod_name}",
                user=spawner.user.name,
                team=team or DEFAULT_TEAM,
                gpus=gpus,
                submitted=now,
                last_seen=now,
                ending=End.REFUSED,
                models="|".join(names_in(options.get(GPU_MODEL))),
                cpu=requests[CPU],
                memory=requests[MEMORY],
            )
        )


def _at_work(pod: Pod, since: float) -> float | None:
    use = activity.of(pod.namespace, pod.name)
    return use.at_work if use and use.as_of > since else None
