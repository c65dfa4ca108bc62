"""The metrics that the processes really have."""

import prometheus_client

from gpu_spawner.dispatch import metrics as dispatcher
from gpu_spawner.hub.monitoring import metrics as hub
from gpu_spawner.queue.metrics import GAUGES
from gpu_spawner.serving import webhook

DERIVED = ("_created", "_bucket", "_sum", "_count")


def labels_by_series():
    for counter in (
        dispatcher.SCALE_UPS,
        dispatcher.SCALE_UP_FAILURES,
        webhook.REVIEWS,
        hub.REFUSALS,
    ):
        counter.labels("any")
    registries = (prometheus_client.REGISTRY, dispatcher.REGISTRY, webhook.REGISTRY)
    samples = (
        sample for one in registries for family in one.collect() for sample in family.samples
    )
    gauges = {f"gpu_spawner_{name}": set(labels) for name, (_, labels) in GAUGES.items()}
    by_team = ("gpus_held", "gpu_seconds_total", "wait_seconds_sum", "wait_seconds_count")
    gauges |= {f"gpu_spawner_{name}": {"team", "model"} for name in by_team}
    gauges["gpu_spawner_wait_seconds_bucket"] = {"team", "model", "le"}
    return gauges | {s.name: set(s.labels) for s in samples if s.name.startswith("gpu_spawner_")}
