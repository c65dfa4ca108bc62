"""Counting GPU work as a server's `last_activity`, which jupyterhub-idle-culler reads."""

import asyncio
import logging
import time

from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.monitoring.gpu_use import GpuUse
from gpu_spawner.hub.server_record import ServerRecord
from gpu_spawner.hub.upstream.app import HubApp

log = logging.getLogger(__name__)

_LONGEST_ROUND = 5
# A GPU that has worked this recently is taken to be in the middle of a run.
_PAUSE_IN_A_RUN = 300
# If its measure is then lost, the run is taken to go on for this long.
_UNSEEN_RUN = 24 * 3600


def spare_interrupted_runs(hub: HubApp) -> None:
    """The culler starts with the hub. After a long outage it would act before any measure came."""
    names = [(user, server) for _, user, server in hub.database.active_servers()]
    records = {one: ServerRecord.from_state(hub.database.state(*one), True) for one in names}
    hub.record_activity({one: time.time() for one in names if _may_go_on(records[one])})


async def keep_current(context: HubContext) -> None:
    use, recorded = context.use, dict[tuple[str, str], float]()
    while True:
        try:
            spawners = context.hub.active_spawners()
            keys = {names: spawner.user_pod.key for names, spawner in spawners.items()}
            running = {
                names: key
                for names, key in keys.items()
                if spawners[names].ready and (key in use.reported or not use.has_no_gpu(key))
            }
            use.refresh(set(keys.values()), running.values())
            active_at = {names: _active_at(spawners[names], use) for names in running}
            if later := {k: at for k, at in active_at.items() if at > recorded.get(k, 0)}:
                context.hub.record_activity(later)
            recorded = active_at
        except Exception:
            log.exception("gpu-spawner could not record the GPUs' activity this time")
        await asyncio.sleep(min(use.interval, _LONGEST_ROUND))


def _active_at(spawner: SpawnerBase, use: GpuUse) -> float:
    """Return when the server is last taken to have worked, or 0."""
    key, now = spawner.user_pod.key, time.time()
    measured, reported = use.of(key), use.reported.get(key)
    worked_at = use.reader.worked_at(key) if use.reader else 0
    if reported:
        # Where the GPU cannot be read, as under MIG, a program that computes may be using it.
        worked_at = max(worked_at, reported.worked_at, 0 if measured else reported.computed_at)
    is_seen = measured or (reported and reported.is_current(now))
    in_a_run = now - worked_at <= _PAUSE_IN_A_RUN
    latest = worked_at if in_a_run else 0
    # The time need only be rough, so it is seldom saved.
    if (in_a_run or is_seen) and abs(latest - spawner.record.gpu_worked_at) > _PAUSE_IN_A_RUN:
        spawner.advance(spawner.record.with_gpu_work(latest))
    return now if not is_seen and _may_go_on(spawner.record) else min(worked_at, now)


def _may_go_on(record: ServerRecord) -> bool:
    return time.time() - record.gpu_worked_at < _UNSEEN_RUN
