"""Lengths of time, dates and time zones, as people write them."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.model.workload import END_OF_TIME
from gpu_spawner.formats.kind import MAX_INT

# WAS Lengths of time, written as Kubernetes writes them.
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([smhd])\s*"


def parse_duration(value: object) -> float:
    """Seconds, from a number of them or from text such as `90s`, `30m` or `1h30m`."""
    written = str(value).strip().lower()
    if written[-1:].isdecimal():
        written += "s"
    if not re.fullmatch(f"(?:{_PART})+", written):
        raise ValueError(f'"{value}" is not a length of time. Write one such as 90s, 30m or 8h.')
    found = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, written))
    if found > MAX_INT:
        raise ValueError(f'"{value}" is too long. Write at most {MAX_INT // 86400}d.')
    return found


def parse_change(value: object) -> int:
    """Whole seconds to add to a time, from such as `2h` or `+2h`, or to take off, from `-30m`."""
    written = str(value).strip()
    sign = -1 if written.startswith("-") else 1
    if not (found := round(parse_duration(re.sub(r"^[+-](?=[0-9])", "", written)))):
        raise ValueError(f'"{value}" changes nothing. Write a change such as 2h or -30m.')
    return sign * found


# WAS A time on the clocks of a named zone, as people type it.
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


# WAS A column of times, in ISO 8601 or as a spreadsheet rewrites them for its region.
_DAY_AND_TIME = re.compile(r"(.+?)(?:,? (\d\d?)(:\d\d(?::[\d.]+)?)\s?([AP]M)?)?")
_SLASHED = re.compile(r"(\d\d?)/(\d\d?)/\d\d")
_PLAIN = ("%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d", "%Y-%m-%d", "%d %b %Y", "%d-%b-%Y")
_DAY_FIRST = ("%d/%m/%Y", "%d/%m/%y")
_MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y")
# From 2009 to 2064, in days since 1900.
_DAY_NUMBERS = range(40_000, 60_000)


class DateColumn:
    """Whether 02/03/2026 is in February or in March is settled by the column's other cells."""

    def __init__(self, cells: Iterable[str]) -> None:
        pairs = [match.groups() for match in map(_SLASHED.match, cells) if match]
        day_first = any(int(first) > 12 for first, _ in pairs)
        month_first = any(int(second) > 12 for _, second in pairs)
        self._forms: tuple[str, ...] = _PLAIN
        if day_first != month_first:
            self._forms = (*(_DAY_FIRST if day_first else _MONTH_FIRST), *_PLAIN)

    def seconds(self, text: str) -> float:
        """Since 1970. A time with no offset is UTC."""
        text = text.upper().removesuffix(" UTC")
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            moment = self._regional(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def _regional(self, text: str) -> datetime:
        if (match := _DAY_AND_TIME.fullmatch(text)) and (day := self._day(match[1])):
            hour, rest, half = int(match[2] or 0), match[3] or ":00", match[4]
            if half:
                hour = hour % 12 + 12 * (half == "PM")
            with suppress(ValueError):
                return datetime.fromisoformat(f"{day} {hour:02}{rest}")
        unsettled = _SLASHED.match(text) and self._forms == _PLAIN
        fault = "could have its day or its month first" if unsettled else "is not a time"
        raise ValueError(f"{fault}. Write seconds, or a date and time such as 2026-03-02 09:30.")

    def _day(self, text: str) -> date | None:
        for form in self._forms:
            with suppress(ValueError):
                return datetime.strptime(text, form).date()
        return None


def are_day_numbers(values: Sequence[float]) -> bool:
    """Whether these look like dates that lost their format, such as 46083.395833."""
    recent = all(int(value) in _DAY_NUMBERS for value in values)
    return recent and any(value != round(value, 3) for value in values)
