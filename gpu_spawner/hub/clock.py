"""Times of day, in the hub's own time zone."""

import math
from datetime import datetime


def time_of_day(moment: float, round_up: bool = False) -> str:
    """To the minute, and with its day unless that is today."""
    minute = (math.ceil if round_up else math.floor)(moment / 60) * 60
    then = datetime.fromtimestamp(minute).astimezone()
    day = "" if then.date() == datetime.now().date() else f" on {then:%a} {then.day} {then:%b}"
    return f"{then:%H:%M %Z}{day}"
