"""The spawner's metrics. They appear at the hub's own /hub/metrics."""

import asyncio
import logging
import time

from prometheus_client import REGISTRY, Counter, Gauge, Histogram

from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.hub.errors import OTHER, TIMED_OUT
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Backend
from gpu_spawner.queue.metrics import WAIT_BUCKETS, Gauges, Sample, TeamMetrics, samples

log = logging.getLogger(__name__)

WAIT = Histogram(
    "gpu_spawner_server_wait_seconds",
    "From a server's joining the line until its pod has a node",
    buckets=WAIT_BUCKETS,
)
REFUSALS = Counter("gpu_spawner_refusals", "Starts that were refused or given up", ["outcome"])
QUEUE_RUNNING = Gauge("gpu_spawner_queue_running", "0 while no working dispatcher serves this hub")

# Between two counts, as a multiple of the time that the last one took.
_REST = 50
_LONGEST_REST = 10


# Start each series at 0. Prometheus would see no increase in one that first appeared at 1.
for outcome in (*(one.value for one in Outcome if one.refused), TIMED_OUT, OTHER):
    REFUSALS.labels(outcome)


async def keep_current(queue: Queue, namespace: str) -> None:
    """A scrape is answered on the hub's event loop, so its gauges are worked out beforehand."""
    latest: list[Sample] = []
    by_team = TeamMetrics()

    def backend() -> Backend:
        candidates = queue.selection.candidates(namespace)
        return candidates[0][0] if candidates else queue.selection.none

    async def count() -> None:
        state, places = await backend().state(namespace), await backend().places(namespace)
        latest[:] = await queue.worker.run(samples, state, places.by_key)
        gated = (workload for workload in state.snapshot.workloads if workload.exists)
        workloads = [*(submission.workload for submission in queue.submissions()), *gated]
        await queue.worker.run(by_team.note, state, workloads)

    REGISTRY.register(Gauges(lambda: latest))
    REGISTRY.register(by_team)
    QUEUE_RUNNING.set_function(lambda: not backend().stalled(namespace))
    failing = False
    with queue.cluster.changes() as changed:
        while True:
            began = time.monotonic()
            try:
                await count()
                failing = False
            except Exception:
                if not failing:
                    log.exception("The GPU metrics cannot be worked out for now")
                failing = True
                latest.clear()
            await asyncio.sleep(min(_LONGEST_REST, _REST * (time.monotonic() - began)))
            await next_change(changed, _LONGEST_REST)
