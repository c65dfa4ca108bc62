"""CSV in which a name stays text when a spreadsheet opens it or a terminal shows it."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from gpu_spawner.core.messages.phrases import escaped

_NAMES = frozenset(
    {"name", "user", "team", "model", "models", "unpriced_models", "made_way_for_name"}
)
# A spreadsheet converts only these among the cells that begin with a letter: "true", "mar-1".
_CONVERTED = re.compile(
    r"true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d[\d\W]*", re.IGNORECASE
)


def as_csv(
    records: Iterable[Mapping[str, object]], columns: Sequence[str], *, header: bool = True
) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    if header:
        writer.writerow(columns)
    writer.writerows([_cell(column, record[column]) for column in columns] for record in records)
    return escaped(text.getvalue()).encode()


def _cell(column: str, value: object) -> object:
    """Put an apostrophe before a name that would be taken for a formula, a number or a date."""
    if isinstance(value, bool):
        return str(value).lower()
    if column in _NAMES and (name := str(value)):
        return name if name[0].isalpha() and not _CONVERTED.fullmatch(name) else f"'{name}"
    return value
