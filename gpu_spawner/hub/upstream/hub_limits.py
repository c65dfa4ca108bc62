"""Keeping the line from tripping the hub's own safety limits."""

from collections.abc import Iterator
from contextlib import contextmanager

import jupyterhub

from gpu_spawner.formats.kind import Json

_LIMITS = ("concurrent_spawn_limit", "active_server_limit")


@contextmanager
def not_counted(settings: Json) -> Iterator[None]:
    """A waiting server uses nothing, so it must not bring anybody else a 429.

    The hub has no hook for this, but it reads both limits from these settings on each request.
    """
    limits = [limit for limit in _LIMITS if settings.get(limit)]
    for limit in limits:
        settings[limit] += 1
    try:
        yield
    finally:
        for limit in limits:
            settings[limit] -= 1


def forgive_failure(settings: Json) -> None:
    """JupyterHub 5 counts a refusal towards `consecutive_failure_limit`, and then shuts down."""
    if jupyterhub.version_info[0] < 6:
        settings["failure_count"] = settings.get("failure_count", 0) - 1
