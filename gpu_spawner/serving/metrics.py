"""The webhook's metrics."""

from prometheus_client import CollectorRegistry, Counter

REGISTRY = CollectorRegistry()
REVIEWS = Counter(
    "gpu_spawner_reviews", "Admission reviews that were answered", ["allowed"], registry=REGISTRY
)

# Start each series at 0. Prometheus would see no increase in one that first appeared at 1.
for allowed in ("true", "false"):
    REVIEWS.labels(allowed)
