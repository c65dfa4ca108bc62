"""A time on the clocks of a named zone, as people type it."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.model.workload import END_OF_TIME
from gpu_spawner.formats.duration import parse_duration

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_AND_CLOCK = re.compile(
    r"(?:(?P<day>.+?),? (?:at )?)??"
    r"(?P<hour>\d\d?)(?=:| ?[ap]m)(?::(?P<minute>\d\d)(?::(?P<second>\d\d))?)? ?(?P<half>[ap]m)?"
)
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_LONGEST = 100


def parse_zone(name: str) -> tzinfo:
    """Any case will do, and nothing means UTC."""
    wanted = name.strip().lower().replace(" ", "_")
    if wanted in ("", "utc"):
        return UTC
    if wanted not in _zones():
        hint = suggest(name, _zones().values()) or " Write one such as Europe/Berlin."
        raise ValueError(f'"{name}" is not a time zone.{hint}')
    return ZoneInfo(_zones()[wanted])


@cache
def _zones() -> dict[str, str]:
    # "localtime" is a different zone on each machine.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def split_zone(text: str) -> tuple[str, str]:
    """The time and the zone in text such as "Tue 14:00 Europe/Berlin". It need have no zone."""
    rest, _, last = text.strip().rpartition(" ")
    named = last.lower() in _zones() or ("/" in last and last[0].isalpha())
    return (rest, last) if rest and named else (text, "")


def parse_time(text: str, zone: tzinfo, now: float | None = None) -> datetime:
    """With `now`, it may be relative, such as "Tue 14:00", "tomorrow 9am" or "in 2h".

    A time that occurs twice, as the clocks go back, is the first unless it has an offset.
    """
    present = None if now is None else datetime.fromtimestamp(int(now), zone)
    try:
        found = _moment(" ".join(text[:_LONGEST].lower().split()), present)
    except ValueError:
        relative = ', "Tue 14:00" or "in 2h"' if present else ""
        raise ValueError(
            f'"{text}" is not a time. Write one such as "2027-03-02 14:00"{relative}.'
        ) from None
    aware = found.replace(tzinfo=found.tzinfo or zone)
    if not 0 < aware.timestamp() < END_OF_TIME:
        raise ValueError(f'"{text}" is out of range. Check its year.')
    local = datetime.fromtimestamp(aware.timestamp(), zone)
    if not found.tzinfo and local.replace(tzinfo=None) != found:
        raise ValueError(
            f"{found:%Y-%m-%d %H:%M} does not exist in {zone}, because the clocks go forward "
            f"then. Write another time, such as {local:%H:%M}."
        )
    return local


def format_time(moment: datetime) -> str:
    """As `parse_time` reads it in the same zone."""
    written = moment if moment.fold else moment.replace(tzinfo=None)
    return written.isoformat(" ", "seconds" if moment.second else "minutes")


def _moment(text: str, present: datetime | None) -> datetime:
    if present and text == "now":
        return present
    if present and (ahead := re.fullmatch(r"(?:in |(?:now ?)?\+)(.+)", text)):
        return present.astimezone(UTC) + timedelta(seconds=parse_duration(ahead[1]))
    if not (match := _DAY_AND_CLOCK.fullmatch(text)):
        return datetime.fromisoformat(text.upper())
    hour = int(match["hour"])
    if match["half"] and hour <= 12:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    clock = time(hour, int(match["minute"] or 0), int(match["second"] or 0))
    day = match["day"] or ""
    found = (present and _coming_day(day, clock, present)) or _date(day.replace(",", ""))
    return datetime.combine(found, clock)


def _coming_day(name: str, clock: time, present: datetime) -> date | None:
    """The first day of that name on which `clock` is still to come."""
    if name in ("today", "tomorrow"):
        return present.date() + timedelta(days=name == "tomorrow")
    name = name.removeprefix("next ").removesuffix("s")
    first = int(clock < present.time().replace(second=0))
    week = (present.date() + timedelta(days=ahead) for ahead in range(first, first + 7))
    named = (day for day in week if _WEEKDAYS[day.weekday()].startswith(name))
    return next(named, None) if len(name) not in (1, 2) else None


def _date(text: str) -> date:
    for form in _DATES:
        try:
            return datetime.strptime(text, form).date()
        except ValueError:
            continue
    raise ValueError(text)
