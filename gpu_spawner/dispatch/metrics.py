"""The dispatcher's metrics."""

from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from gpu_spawner.core.messages.places import Place
from gpu_spawner.core.scheduling.state import ClusterState
from gpu_spawner.queue.gauges import WAIT_BUCKETS, Gauges, Sample, samples


@dataclass
class _Latest:
    seen: tuple[ClusterState, Mapping[str, Place]] | None = None  # None on a standby

    def samples(self) -> list[Sample]:
        return samples(*self.seen) if self.seen else []


LATEST = _Latest()
REGISTRY = CollectorRegistry()
REGISTRY.register(Gauges(LATEST.samples))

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
