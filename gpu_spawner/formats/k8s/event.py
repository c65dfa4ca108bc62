"""Events, for telling an admin about an object that has no status of ours."""

from hashlib import sha256

from gpu_spawner.formats.kind import Json, Resource, micro_time

EVENTS = Resource("v1", "Event", "events")


def warning(about: Json, reason: str, message: str, now: float) -> Json:
    """Its name follows from what it says, so that saying it twice leaves one Event."""
    meta = about["metadata"]
    digest = sha256(f"{meta['uid']}{message}".encode()).hexdigest()[:16]
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"gpu-spawner.{digest}", "namespace": meta["namespace"]},
        "involvedObject": {
            **{field: about[field] for field in ("apiVersion", "kind")},
            **{field: meta[field] for field in ("namespace", "name", "uid")},
        },
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "gpu-spawner"},
        "firstTimestamp": micro_time(now),
        "lastTimestamp": micro_time(now),
        "count": 1,
    }
