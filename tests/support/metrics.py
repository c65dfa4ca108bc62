"""The metrics that the processes really have."""

import prometheus_client

from gpu_spawner.dispatch import metrics as dispatcher
from gpu_spawner.hub import metrics as hub
from gpu_spawner.queue.gauges import GAUGES
from gpu_spawner.serving import metrics as webhook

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
    return gauges | {s.name: set(s.labels) for s in samples if s.name.startswith("gpu_spawner_")}
