"""The spawner's metrics. They appear at the hub's own /hub/metrics."""

from prometheus_client import REGISTRY, Counter, Gauge, Histogram

from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Backend
from gpu_spawner.queue.gauges import WAIT_BUCKETS, Gauges

WAIT = Histogram(
    "gpu_spawner_server_wait_seconds",
    "From a server's joining the line until its pod has a node",
    buckets=WAIT_BUCKETS,
)
REFUSALS = Counter("gpu_spawner_refusals", "Starts that were refused or given up", ["outcome"])
QUEUE_RUNNING = Gauge("gpu_spawner_queue_running", "0 while no dispatcher serves this hub")

TIMED_OUT = "timed-out"
OTHER = "other"

# Start each series at 0. Prometheus would see no increase in one that first appeared at 1.
for outcome in (*(one.value for one in Outcome if one.refused), TIMED_OUT, OTHER):
    REFUSALS.labels(outcome)


def publish(queue: Queue, namespace: str) -> None:
    def backend() -> Backend:
        candidates = queue.selection.candidates(namespace)
        return candidates[0][0] if candidates else Backend(queue.cluster, queue.forecast)

    REGISTRY.register(Gauges(lambda: backend().line(namespace)))
    QUEUE_RUNNING.set_function(lambda: not backend().stalled(namespace))
