"""Events, for telling an admin what an object's status does not."""

from hashlib import sha256

from gpu_spawner.formats.kind import Json, Resource, micro_time

EVENTS = Resource("v1", "Event")


def warning(about: Json, reason: str, message: str, now: float) -> Json:
    """Return a warning. It is named for what it says, so saying it twice leaves one Event."""
    return _event(about, "Warning", reason, message, now, message)


def normal(about: Json, reason: str, message: str, now: float) -> Json:
    """Return an Event that records an action. Each repeat gets an Event of its own."""
    return _event(about, "Normal", reason, message, now, f"{message}{now}")


def _event(about: Json, type_: str, reason: str, message: str, now: float, identity: str) -> Json:
    meta = about["metadata"]
    digest = sha256(f"{meta['uid']}{identity}".encode()).hexdigest()[:16]
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"gpu-spawner.{digest}", "namespace": meta["namespace"]},
        "involvedObject": {
            **{field: about[field] for field in ("apiVersion", "kind")},
            **{field: meta[field] for field in ("namespace", "name", "uid")},
        },
        "type": type_,
        "reason": reason,
        "message": message,
        "source": {"component": "gpu-spawner"},
        "firstTimestamp": micro_time(now),
        "lastTimestamp": micro_time(now),
        "count": 1,
    }
