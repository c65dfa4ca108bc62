"""The parts of a server's account. Their field names are those of its JSON.

Times are seconds since the epoch. No sentence holds a time that a field gives, so that a page can
show that time in the browser's own zone.
"""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.templating import api_url


class ServerState(StrEnum):
    STOPPED = "stopped"
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    WARNED = "warned"
    STOPPING = "stopping"
    ENDED = "ended"  # stopped, with a reason to tell


class Gpus(Struct, frozen=True):
    count: int
    model: str  # empty if its node does not say


class GpuUse(Struct, frozen=True):
    busy: float  # from 0 to 1
    memory_used: int | None  # bytes
    memory_total: int | None


class StopWarning(Struct, frozen=True):
    cause: Literal["idle", "time-limit", "reclaim", "reserved", "maintenance"]
    at: float
    message: str


class Place(Struct, frozen=True):
    message: str
    position: int | None = None
    starts_by: float | None = None
    turn_until: float | None = None
    expected: bool = False  # `starts_by` is no bound


class News(Struct, frozen=True):
    """Something that is worth a notification."""

    id: str  # the same for as long as this is the same event, even across a hub restart
    kind: Literal["started", "turn", "warning", "place", "kept", "time", "maintenance"]
    message: str


class Action(Struct, frozen=True):
    """A button. Pressing it sends a POST to `url`."""

    name: str
    label: str
    url: str
    confirm: str | None = None  # a question to ask first

    @classmethod
    def on(cls, spawner: SpawnerBase, name: str, label: str, confirm: str = "") -> "Action":
        return cls(name, label, api_url(spawner, name), confirm or None)


class Answer(Struct, frozen=True):
    """What an action that was carried out tells its user."""

    message: str
    next: str | None = None  # where the tab should go


class Declined(Exception):
    """Raised when an action cannot be carried out. Its message tells the user why not."""


class Account(Struct, kw_only=True):
    state: ServerState
    message: str
    now: float
    gpus: Gpus | None = None
    use: GpuUse | None = None  # None while it is unknown
    ends_at: float | None = None
    maintenance_at: float | None = None  # of its machine, if it may still be running then
    warning: StopWarning | None = None
    place: Place | None = None
    notices: list[str] = []  # what its start has told its user, for as long as that holds
    news: list[News] = []
    actions: list[Action] = []
    ending_url: str
