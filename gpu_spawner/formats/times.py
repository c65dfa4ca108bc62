"""Lengths of time, dates and time zones, as people type them and spreadsheets save them.

pytimeparse and dateutil do the reading. Both guess where text is ambiguous, so this refuses such.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache, lru_cache
from itertools import product
from zoneinfo import ZoneInfo, available_timezones

from dateutil import parser
from pytimeparse.timeparse import timeparse

from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.model.workload import END_OF_TIME
from gpu_spawner.formats.kind import MAX_INT, seconds

_LONGEST = 100
_NUMBER = re.compile(r"\d+(\.\d+)?")
# A smaller number may count hours or minutes, or be the 90 that YAML 1.1 makes of 1:30.
_SURELY_SECONDS = 3600
_BETWEEN_TERMS = re.compile(r"(?<=[a-z]),? ?(?:and )?(?=\d)")
_LAST_UNIT_LEFT_OUT = re.compile(r"\d ?([wdhms])[a-z]* ?[\d.]*\d$")
_SMALLER_UNIT = dict(zip("wdhms", "dhmss", strict=True))
_SLURM_DAYS = re.compile(r"(\d+)-(\d\d?:\d\d)(:\d\d)?")
_ISO_LENGTH = re.compile(r"p([\d.]+d)?(?:t([\d.hms]+))?")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_CLOCK = r"\d\d?(?:(?::\d\d(?::\d\d(?:\.\d+)?)?)(?: ?[ap]m)?| ?[ap]m)"
_DAY_AND_CLOCK = re.compile(rf"(.*?)(?:^|,? (?:at )?)({_CLOCK})")
_THREE_PARTS = re.compile(r"\w+([-./ ])\w+\1\w+")
_YEAR_LAST = re.compile(r"(\d\d?)([./])(\d\d?)\2(?:[1-9]\d)?\d\d\b")

_OFFSET = re.compile(r"(?:utc|gmt)?([+-])(\d\d?):?(\d\d)?")
# The zone database has these names, but they never change to summer time.
_FIXED_ZONE = re.compile(r"EST|MST|GMT|Etc/GMT[+-][1-9]\d?")
# What to suggest for an abbreviation or an offset.
_LARGE_ZONES = {
    "America": "New_York Chicago Denver Phoenix Los_Angeles Anchorage Halifax St_Johns Sao_Paulo",
    "Europe": "London Berlin Athens Moscow",
    "Africa": "Lagos Johannesburg Nairobi",
    "Asia": "Dubai Karachi Kolkata Dhaka Bangkok Shanghai Seoul Tokyo",
    "Australia": "Perth Adelaide Sydney",
    "Pacific": "Auckland Honolulu",
}


def parse_duration(value: object, surely_seconds: int = _SURELY_SECONDS) -> float:
    """Return seconds, from text such as `1h30m`, `2 hours` or Slurm's `1-02:00:00`."""
    length = parse_seconds(value)
    if _NUMBER.fullmatch(bare := str(value).strip()) and 0 < length < surely_seconds:
        raise ValueError(f'"{bare}" needs a unit. Write {bare}h, {bare}m or {bare}s.')
    return length


def parse_seconds(value: object) -> float:
    """Return a length as `parse_duration` does, for a field in which any number is of seconds."""
    written = " ".join(str(value).lower().split())
    if clock := re.fullmatch(r"(\d{1,4}):([0-5]\d)", written):
        raise ValueError(
            f'"{written}" needs a unit. Write {clock[1]}h{clock[2]}m or {clock[1]}m{clock[2]}s.'
        )
    if _NUMBER.fullmatch(written):
        written += "s"
    elif days := _SLURM_DAYS.fullmatch(written):
        written = f"{days[1]}d {days[2]}{days[3] or ':00'}"
    elif iso := _ISO_LENGTH.fullmatch(written):
        written = iso.expand(r"\1\2")
    elif last := _LAST_UNIT_LEFT_OUT.search(written[-_LONGEST:]):
        written += _SMALLER_UNIT[last[1]]  # 1h30 is an hour and a half
    terms = _BETWEEN_TERMS.split(written) if len(written) <= _LONGEST else [""]
    lengths = [length for length in map(_seconds_in, terms) if length is not None]
    if len(lengths) < len(terms):
        raise ValueError(f'"{value}" is not a length of time. Write one such as 90s, 30m or 8h.')
    if sum(lengths) > MAX_INT:
        raise ValueError(f'"{value}" is too long. Write at most {MAX_INT // 86400}d.')
    return float(sum(lengths))


def _seconds_in(term: str) -> float | None:
    # A length has no sign, and the 1:30 in "1d 1:30" could be in hours or in minutes.
    if not re.match("[0-9]", term) or term.count(":") == 1:
        return None
    # pytimeparse would take these slips: 25:61:61, and a point with no digit after it.
    if re.search(r":[6-9]|\.(?!\d)", term):
        return None
    # pytimeparse rounds down unless it is given a fraction of a second.
    return timeparse(f"{term} 0.0s") or timeparse(term)


def parse_change(value: object) -> int:
    """Return whole seconds to add to a time, from `2h` or `+2h`, or to take off, from `-30m`.

    A number, as opposed to text, is of seconds.
    """
    written = str(value).strip()
    sign = -1 if written.startswith("-") else 1
    parse = parse_duration if isinstance(value, str) else parse_seconds
    if not (found := round(parse(re.sub(r"^[+-](?=[0-9])", "", written)))):
        raise ValueError(f'"{value}" changes nothing. Write a change such as 2h or -30m.')
    return sign * found


def parse_zone(name: str) -> tzinfo:
    """Return the time zone of this name, in any letter case. No name means UTC."""
    wanted = name.strip().lower().replace(" ", "_")
    if wanted in ("", "utc"):
        return UTC
    if wanted in _zones():
        return ZoneInfo(_zones()[wanted])
    if offset := _OFFSET.fullmatch(wanted):
        wanted = f"{offset[1]}{offset[2]:0>2}{offset[3] or '00'}"
    misspelt = "/" in wanted and suggest(name, _zones().values())
    raise ValueError(f'"{name}" is not a time zone.{misspelt or _name_a_zone(wanted)}')


def check_zone(text: str, zone: tzinfo, weekly: bool, now: float | None = None) -> None:
    """Raise ValueError if this time in this zone would part from its writer's own clocks."""
    local = parse_time(text, zone, now)
    written = _read_time(text, local)  # for its own offset, if it has one
    if _FIXED_ZONE.fullmatch(name := str(zone)):
        label = f"{local:%z}" if "/" in name else name.lower()
        # People write EST all the year round.
        is_summer = name == "EST" and local.astimezone(ZoneInfo("America/New_York")).dst()
        if weekly or is_summer:
            raise ValueError(f'"{name}" never changes to summer time.{_name_a_zone(label)}')
    elif weekly and written.utcoffset() not in (None, timedelta(0), local.utcoffset()):
        raise ValueError(
            f"the offset {written:%z} does not say whose clocks a weekly window is to follow."
            + _name_a_zone(f"{written:%z}")
        )


def _name_a_zone(label: str) -> str:
    """Return advice with the zones that go by an abbreviation, or by an offset such as -0500."""
    names = _zones_by_label().get(label) or [
        name for city, name in _zones().items() if city.endswith(f"/{label}")
    ]
    return f" Name a zone, such as {' or '.join(names[:2]) or 'Europe/Berlin'}."


@cache
def _zones_by_label() -> dict[str, list[str]]:
    names = [f"{area}/{city}" for area, cities in _LARGE_ZONES.items() for city in cities.split()]
    found: dict[str, list[str]] = {}
    for month, name in product((1, 7), names):
        moment = datetime(2026, month, 1, tzinfo=ZoneInfo(name))
        for label in (f"{moment:%Z}".lower(), f"{moment:%z}"):
            if name not in found.setdefault(label, []):
                found[label].append(name)
    return found


@cache
def _zones() -> dict[str, str]:
    # "localtime" is a different zone on each machine.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def split_zone(text: str) -> tuple[str, str]:
    """Return the time, and the zone if any, from text such as "Tue 14:00 Europe/Berlin"."""
    rest, _, last = text.strip().rpartition(" ")
    named = last.lower() in _zones() or (
        last[:1].isalpha()
        and ("/" in last or last.lower() in _zones_by_label() or _OFFSET.fullmatch(last.lower()))
    )
    return (rest, last) if rest and named else (text, "")


def parse_time(text: str, zone: tzinfo, now: float | None = None) -> datetime:
    """Return a time in `zone`. With `now`, it may be such as "Tue 14:00" or "in 2h".

    A time that occurs twice, as the clocks go back, is the first unless it has an offset.
    """
    present = None if now is None else datetime.fromtimestamp(int(now), zone)
    try:
        found = _read_time(text, present)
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
    """Return text that `parse_time` reads as this moment, in the same zone."""
    written = moment if moment.fold else moment.replace(tzinfo=None)
    return written.isoformat(" ", "seconds" if moment.second else "minutes")


class DateColumn:
    """A column of times. Its other cells settle whether 02/03/2026 is in February or in March."""

    def __init__(self, cells: Iterable[str]) -> None:
        found = [match for match in map(_YEAR_LAST.match, cells) if match and match[2] == "/"]
        day_first = any(int(match[1]) > 12 for match in found)
        month_first = any(int(match[3]) > 12 for match in found)
        self._day_first = day_first if day_first != month_first else None

    def seconds(self, text: str) -> float:
        """Return seconds since 1970. A time with no offset is in UTC."""
        try:
            return seconds(_read_time(text.lower().removesuffix(" utc"), None, self._day_first))
        except ValueError:
            unsettled = self._day_first is None and re.match(r"\d\d?/\d\d?/\d\d", text)
        fault = "could have its day or its month first" if unsettled else "is not a time"
        raise ValueError(f"{fault}. Write seconds, or a date and time such as 2026-03-02 09:30.")


def _read_time(text: str, present: datetime | None, day_first: bool | None = None) -> datetime:
    text = " ".join(text[:_LONGEST].lower().split())
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    if present and text == "now":
        return present
    if present and (ahead := re.fullmatch(r"(?:in |(?:now ?)?\+)(.+)", text)):
        return present.astimezone(UTC) + timedelta(seconds=parse_duration(ahead[1]))
    if not (match := _DAY_AND_CLOCK.fullmatch(text)):
        return _read_date(text, day_first)
    # dateutil refuses "14:00 pm", which is plain enough.
    late = re.fullmatch(r"(1[3-9]|2\d)(:\S+?)? ?[ap]m", match[2])
    clock = parser.parse(late[1] + (late[2] or ":00") if late else match[2]).time()
    day = present and _coming_day(match[1], clock, present)
    return datetime.combine(day or _read_date(match[1], day_first), clock)


class _FixedCenturies(parser.parserinfo):
    """Reads a two-digit year as strptime does. dateutil's own reading moves with today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if year >= 100 else year + (1900 if year >= 69 else 2000)


@lru_cache(maxsize=1024)
def _read_date(text: str, day_first: bool | None) -> datetime:
    """Return a whole date that has one reading. `day_first` is the order of those with slashes."""
    text = text.replace(",", "")
    if numbers := _YEAR_LAST.fullmatch(text):
        day_first = numbers[2] == "." or day_first
        # dateutil would take a month above 12 for the day.
        settled = day_first is not None and int(numbers[3 if day_first else 1]) <= 12
        orders = [bool(day_first)] if settled else []
    elif _THREE_PARTS.fullmatch(text) and (year := re.search(r"\b[1-9]\d{3}\b", text)):
        orders = [False] if year.start() == 0 else [False, True]
    else:
        orders = []
    # dateutil takes what is missing from its default, so two defaults give two readings.
    with suppress(OverflowError):
        readings = {
            parser.parse(text, _FixedCenturies(dayfirst=order), default=default, ignoretz=True)
            for order in orders
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        }
        if len(readings) == 1:
            return readings.pop()
    raise ValueError(text)


def _coming_day(name: str, clock: time, present: datetime) -> date | None:
    """Return the first day of that name on which `clock` is still to come."""
    if name in ("today", "tomorrow"):
        return present.date() + timedelta(days=name == "tomorrow")
    name = name.removeprefix("next ").removesuffix("s")
    first = int(clock < present.time().replace(second=0))
    week = (present.date() + timedelta(days=ahead) for ahead in range(first, first + 7))
    named = (day for day in week if _WEEKDAYS[day.weekday()].startswith(name))
    return next(named, None) if len(name) not in (1, 2) else None
