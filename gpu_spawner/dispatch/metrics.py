"""The dispatcher's metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from gpu_spawner.queue.metrics import WAIT_BUCKETS, Gauges, Sample, TeamMetrics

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
_ERRORS = Counter(
    "gpu_spawner_dispatcher_errors",
    "Exceptions that ended a pass, or that held up one workload",
    ["scope"],
    registry=REGISTRY,
)
PASS_ERRORS, WORKLOAD_ERRORS = _ERRORS.labels("pass"), _ERRORS.labels("workload")
PASS_OVERDUE = Gauge(
    "gpu_spawner_pass_overdue_seconds",
    "Time since the last finished pass, less the time in which none was due",
    registry=REGISTRY,
)


def start_counting(pool: str) -> None:
    """Publish its counters at 0. Prometheus sees no increase in one that first appears at 1."""
    SCALE_UPS.labels(pool)
    SCALE_UP_FAILURES.labels(pool)
