"""A column of times, in ISO 8601 or as a spreadsheet rewrites them for its region."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime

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
