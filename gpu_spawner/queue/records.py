"""What is asked of the queue, and what it reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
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
    flexible: bool = False
    """If true, that limit is only a default, and a budget with less left gives it what is left."""
    requeue: bool = True
    """Whether it returns to the queue if it is evicted."""
    attended: bool = False
    """If true, it starts only while somebody is following it."""
    spare: bool = False
    """If true, it runs only in room that nobody else wants, and is evicted when somebody does."""
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)


class QueueError(Exception):
    """The queue cannot do what was asked. The message says why, and what to do."""


class State(StrEnum):
    WAITING = "waiting"
    ADMITTED = "admitted"
    RUNNING = "running"  # its pods have nodes
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        return self in (self.COMPLETED, self.FAILED, self.CANCELLED)


@dataclass(frozen=True, slots=True)
class Progress:
    state: State
    reason: str = ""
    """An outcome while it waits, and the cause once a run has ended."""
    message: str = ""
    """The reason as a sentence, in Kubernetes' terms."""
    notice: str = ""
    """The same in plain words, with nobody else's name in it."""
    position: int | None = None
    """Its place among those that wait for the same resources, from 1."""
    starts_by: float | None = None
    """When it will be admitted, in seconds since the epoch: at the latest, unless `expected`."""
    overtaken: bool = False
    """Whether work of a higher priority has come since it did."""
    expected: bool = False
    """Whether `starts_by` is only expected, since other work may yet go first or be in the way."""
    moved: str = ""
    """In plain words, what an admin's control has done to its place or its estimate."""


DELETED = Progress(State.CANCELLED, "deleted", "It was deleted.", "It was removed from the queue.")


@dataclass(frozen=True, slots=True)
class Usage:
    """One resource at one quota node. CPU is in millicores and memory in bytes."""

    tree: str
    node: str
    resource: str
    used: int
    quota: int
    hard: bool

    @property
    def borrowed(self) -> int:
        return 0 if self.hard else max(0, self.used - self.quota)
