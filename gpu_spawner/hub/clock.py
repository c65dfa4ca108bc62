"""Times of day, in the hub's own time zone."""

import math
from datetime import UTC, datetime

from markupsafe import Markup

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


def time_tag(moment: float) -> str:
    """A time of day as HTML, which the progress page shows in the browser's zone."""
    exact = datetime.fromtimestamp(int(moment), UTC).isoformat()
    return f'<time datetime="{exact}">{time_of_day(moment)}</time>'


def estimate(starts_by: float, gives_up: float, expected: bool) -> Markup:
    """Say when a server should start, and add when the wait times out if that comes sooner."""
    sentences = [users.starts_by(time_tag(_minute(starts_by, True).timestamp()), expected)]
    if starts_by > gives_up:
        sentences.append(users.gives_up(time_tag(_minute(gives_up, False).timestamp())))
    return Markup(" ".join(sentences))
