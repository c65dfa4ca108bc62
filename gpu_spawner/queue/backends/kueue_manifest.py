"""A request as Kueue wants it: a v1beta2 AppWrapper, or a pod with the queue's label."""

from copy import deepcopy
from hashlib import sha256

import msgspec

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.formats.appwrapper import templates
from gpu_spawner.formats.appwrapper.wrapper import REQUEUE
from gpu_spawner.formats.bounds import bounded
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.kueue.submitted import (
    ADMISSION_GATE,
    KUEUE_WRAPPERS,
    QUEUE_LABEL,
    REQUEST_LABEL,
    TIME_LIMIT_LABEL,
    WRAPPER_SETTING,
)
from gpu_spawner.queue.progress import QueueError
from gpu_spawner.queue.request import Request

# Neither object can be edited once it is queued, and the API server fills both in with defaults.
DIGEST = "gpu-spawner/digest"


def local_queue(settings: Settings, namespace: str, team: str = "") -> str:
    """A team's LocalQueue has its name. Work that names no team is its namespace's team's."""
    return team or next(iter(settings.rule_for(namespace).teams), DEFAULT_TEAM)


def as_wrapper(request: Request, queue: str, warm_up: float) -> Json:
    objects = [deepcopy(dict(manifest)) for manifest in request.objects]
    for manifest in objects:
        templates.mark(manifest, {REQUEST_LABEL: request.name}, {})
    meta: Json = _metadata(request, queue) | {"name": request.name}
    meta["annotations"] |= {
        # A retry makes a new pod, at an address that nobody knows.
        f"{WRAPPER_SETTING}retryLimit": "0",
        f"{WRAPPER_SETTING}warmupGracePeriodDuration": f"{int(warm_up)}s",
    }
    return {
        "apiVersion": KUEUE_WRAPPERS.resource.api_version,
        "kind": KUEUE_WRAPPERS.resource.kind,
        "metadata": meta,
        # Kueue's webhook would set this. If it is down, the wrapper must not start unqueued.
        "spec": {"suspend": True, "components": [{"template": manifest} for manifest in objects]},
    }


def as_pod(request: Request, queue: str) -> Json:
    if [manifest.get("kind") for manifest in request.objects] != ["Pod"]:
        raise QueueError(
            f"{request.name}: with Kueue alone, a request must be one Pod. Install the AppWrapper "
            f"controller, or put the label {QUEUE_LABEL} on the objects yourself."
        )
    pod, ours = deepcopy(dict(request.objects[0])), _metadata(request, queue)
    meta = pod.setdefault("metadata", {})
    meta |= {field: (meta.get(field) or {}) | ours[field] for field in ("labels", "annotations")}
    meta["namespace"] = request.namespace
    # Kueue's webhook would add this. Where it skips the namespace, the pod must not start unqueued.
    spec, gate = pod.setdefault("spec", {}), {"name": ADMISSION_GATE}
    spec["schedulingGates"] = [*(g for g in spec.get("schedulingGates") or () if g != gate), gate]
    return pod


def _metadata(request: Request, queue: str) -> Json:
    labels = {**request.labels, REQUEST_LABEL: request.name, QUEUE_LABEL: queue}
    if request.time_limit:
        labels[TIME_LIMIT_LABEL] = str(bounded(request.time_limit, f"{request.name}: time_limit"))
    digest = sha256(msgspec.json.encode([labels, request.objects], order="sorted")).hexdigest()
    annotations = {**request.annotations, DIGEST: digest, REQUEUE: str(request.requeue).lower()}
    return {"namespace": request.namespace, "labels": labels, "annotations": annotations}
