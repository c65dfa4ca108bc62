"""The webhook's metrics."""

from prometheus_client import CollectorRegistry, Counter

REGISTRY = CollectorRegistry()
REVIEWS = Counter(
    "gpu_spawner_reviews", "Admission reviews that were answered", ["allowed"], registry=REGISTRY
)
