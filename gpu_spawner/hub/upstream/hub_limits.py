"""Keeping servers that wait or are refused from tripping the hub's own safety limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jupyterhub

from gpu_spawner.formats.kind import Json

_LIMITS = ("concurrent_spawn_limit", "active_server_limit")


class HubLimits:
    """The hub has no hook for its limits, but reads them from its settings on each request."""

    def __init__(self, handler: Any) -> None:
        """`handler` is that of the request that began the spawn, or None if there was none."""
        self._settings: Json = handler.settings if handler else {}

    @contextmanager
    def not_counted(self) -> Iterator[None]:
        """Raise the spawn limits by one, so that a waiting server brings nobody else a 429."""
        limits = [limit for limit in _LIMITS if self._settings.get(limit)]
        for limit in limits:
            self._settings[limit] += 1
        try:
            yield
        finally:
            for limit in limits:
                self._settings[limit] -= 1

    def forgive_refusal(self) -> None:
        """JupyterHub 5 counts a refusal as a failure of its own."""
        if jupyterhub.version_info[0] < 6:
            self.forgive_failure()

    def forgive_failure(self) -> None:
        """Cancel out the failure that the hub is about to count.

        At `consecutive_failure_limit` it shuts down.
        """
        self._settings["failure_count"] = self._settings.get("failure_count", 0) - 1
