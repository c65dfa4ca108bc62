"""Undoing one start's changes to a spawner's traits, since the hub reuses it for the next."""

from collections.abc import Iterable
from typing import Any

from gpu_spawner.hub.options.pod_preview import SHAPING_TRAITS


class Overrides:
    def __init__(self, spawner: object) -> None:
        self._spawner = spawner
        self._originals: dict[str, Any] = {}

    def begin(self) -> None:
        """Protect the traits that a site's hooks may change, since we are not told when they do."""
        self.protect((*SHAPING_TRAITS, "environment", "start_timeout"))

    def protect(self, names: Iterable[str]) -> None:
        """Remember these traits, and give the spawner copies, as all users may share one value."""
        for name in names:
            if name not in self._originals and hasattr(self._spawner, name):
                self._originals[name] = getattr(self._spawner, name)
                setattr(self._spawner, name, copied(self._originals[name]))

    def original(self, name: str) -> Any:
        return self._originals.get(name, getattr(self._spawner, name))

    def undo(self) -> None:
        for name, value in self._originals.items():
            setattr(self._spawner, name, value)
        self._originals.clear()


def copied(value: Any) -> Any:
    """Unlike `deepcopy`, this leaves alone the callables and objects that a trait may hold."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list) else value
