"""What is asked of the queue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """Kubernetes objects that are to start together."""

    name: str
    namespace: str
    objects: Sequence[Mapping[str, Any]]
    team: str = ""
    priority: int = 0
    time_limit: int | None = None
    """Seconds that it may run, counted from admission."""
    requeue: bool = True
    """Whether it returns to the queue if it is evicted."""
    attended: bool = False
    """If true, it starts only while somebody is following it."""
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
