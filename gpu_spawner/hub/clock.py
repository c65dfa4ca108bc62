"""Times of day, in the hub's own time zone."""

import math
from datetime import UTC, datetime

from gpu_spawner.core.messages import users


def time_of_day(moment: float, round_up: bool = False) -> str:
    """Format a time to the minute, adding the date unless it is today."""
    then = _minute(moment, round_up).astimezone()
    day = "" if then.date() == datetime.now().date() else f" on {then:%a} {then.day} {then:%b}"
    return f"{then:%H:%M %Z}{day}"


def iso_minute(moment: float, round_up: bool = False) -> str:
    """The same minute, for a browser to show in its own zone."""
    return _minute(moment, round_up).isoformat()


def _minute(moment: float, round_up: bool) -> datetime:
    return datetime.fromtimestamp((math.ceil if round_up else math.floor)(moment / 60) * 60, UTC)


def estimate(starts_by: float, gives_up: float, expected: bool) -> str:
    """Say when a server should start, and add when the wait times out if that comes sooner."""
    sentence = users.starts_by(time_of_day(starts_by, round_up=True), expected)
    return (
        sentence if starts_by <= gives_up else f"{sentence} {users.gives_up(time_of_day(gives_up))}"
    )
