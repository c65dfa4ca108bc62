"""The dispatcher's metrics."""

from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from gpu_spawner.core.scheduling.line import Line
from gpu_spawner.queue.gauges import WAIT_BUCKETS, Gauges


@dataclass
class _Latest:
    line: Line | None = None  # None on a standby


LATEST = _Latest()
REGISTRY = CollectorRegistry()
REGISTRY.register(Gauges(lambda: LATEST.line))

WAIT = Histogram(
    "gpu_spawner_admission_wait_seconds",
    "From a workload's creation to its admission",
    buckets=WAIT_BUCKETS,
    registry=REGISTRY,
)
SCALE_UPS = Counter(
    "gpu_spawner_scale_up_nodes", "Nodes asked of a pool", ["pool"], registry=REGISTRY
)
SCALE_UP_FAILURES = Counter(
    "gpu_spawner_scale_up_failures", "Times that no node came", ["pool"], registry=REGISTRY
)
