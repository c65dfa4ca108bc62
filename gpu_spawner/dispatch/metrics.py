"""The dispatcher's metrics."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from gpu_spawner.queue.gauges import WAIT_BUCKETS, Gauges, Sample
from gpu_spawner.queue.team_metrics import TeamMetrics

LATEST: list[Sample] = []  # as of the last full pass, and empty on a standby
REGISTRY = CollectorRegistry()
REGISTRY.register(Gauges(lambda: LATEST))
BY_TEAM = TeamMetrics()
REGISTRY.register(BY_TEAM)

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


def start_counting(pool: str) -> None:
    """Publish its counters at 0. Prometheus sees no increase in one that first appears at 1."""
    SCALE_UPS.labels(pool)
    SCALE_UP_FAILURES.labels(pool)
