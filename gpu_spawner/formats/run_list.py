"""The list of runs for `replay`, whether a program, a spreadsheet or Slurm wrote it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import IO, Any, TypeVar, get_args

from gpu_spawner.core.model.gpus import GpuModel
from gpu_spawner.core.model.resources import CPU, MEMORY, parse_amount
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.model.workload import END_OF_TIME
from gpu_spawner.core.scheduling.replay import Kind, Run
from gpu_spawner.formats import sacct
from gpu_spawner.formats.files import read_content
from gpu_spawner.formats.kind import MAX_INT, MAX_REPLICAS, MIN_INT, FormatError
from gpu_spawner.formats.times import DateColumn, parse_seconds

T = TypeVar("T")

REQUIRED = ("name", "submitted", "duration", "gpus")
OPTIONAL = ("user", "team", "models", "cpu", "memory")
# A list may have a column of its own under one of these names, so a fault in one is only noted.
DEMANDS = (
    *("spare", "resource", "gpu_memory", "whole_cards", "pods"),
    *("priority", "time_limit", "first_submitted"),
)
# `usage --runs` adds these, which say what really happened. A replay works most of that out anew.
RECORDED = ("kind", "model", "started", "ended", "ending", "estimated", "busy_seconds")
STOP = ("warned", "made_way_for", "made_way_for_name", "stopped_by")
# After one of these endings, any further attempt is in the list as a run of its own.
_EVICTIONS = ("reclaimed", "reserved", "maintenance", "evicted")

_MIB = 2**20
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # rows, since a title or a note may come before it
_LONGEST_SHOWN = 60
_LISTED = 10
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
# Digits in groups, where no mark could be a decimal one: 5 400,5 or 1,234,567 or 5,400.5.
_GROUPED = re.compile(r"[1-9]\d{0,2}([\s,.])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_DAY_NUMBERS = range(40_000, 60_000)  # from 2009 to 2064, in a spreadsheet's days since 1900


def read_runs(
    name: str, stream: IO[bytes], teams: Collection[str] = (), models: Collection[GpuModel] = ()
) -> tuple[list[Run], list[str]]:
    """Return the runs, and notes on how they were read. `teams` and `models` are the cluster's."""
    try:
        text = read_content(name, stream).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FormatError(f'{name}: it is not UTF-8 text. Save it as "CSV UTF-8".') from None
    try:
        delimiter, first, columns = _header(text)
        rows = [
            (number, cells)
            for number, cells in _rows(text, delimiter)
            # Lists that were joined end to end repeat the header.
            if number > first and any(cells) and _as_columns(cells) != columns
        ]
        if _is_slurms(columns):
            runs, notes = sacct.read_jobs(columns, rows)
            runs = _with_models_for_types(runs, models, notes)
        else:
            parsed = [_Row(number, columns, cells, delimiter) for number, cells in rows]
            recorded = (*RECORDED, *STOP) if {*RECORDED} <= {*columns} else ()
            expected = (*REQUIRED, *OPTIONAL, *DEMANDS, *recorded, "")
            others = ", ".join(column for column in columns if column not in expected)
            notes = [f"these columns were passed over: {others}"] if others else []
            runs = _runs(parsed, [one for one in DEMANDS if one in columns], notes)
            runs = list(map(_as_recorded, runs, parsed)) if recorded else runs
    except FormatError as error:
        raise FormatError(f"{name}: {error}") from None
    team = _spellings("team", (run.team for run in runs), teams, notes)
    user = _spellings("user", (run.user for run in runs), (), notes)
    return [replace(run, team=team[run.team], user=user[run.user]) for run in runs], notes


def _spellings(
    noun: str, names: Iterable[str], known: Collection[str], notes: list[str]
) -> dict[str, str]:
    """Return one spelling for names that differ only in letter case or Unicode form.

    It is the cluster's, or else the commonest. Names that the cluster tells apart stay apart.
    """

    def folded(name: str) -> str:
        return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())

    used = [name for name, _ in Counter(names).most_common()]
    first: dict[str, str] = {}
    for name in (*sorted(known), *used):
        first.setdefault(folded(name), name)
    found = {name: name if name in known else first[folded(name)] for name in used}
    if joined := [f'"{name}" as "{meant}"' for name, meant in found.items() if name != meant]:
        more = f", and {len(joined) - _LISTED} more" if len(joined) > _LISTED else ""
        notes.append(
            f"{noun} names that differ only in letter case or Unicode form were joined: "
            f"{', '.join(joined[:_LISTED])}{more}."
        )
    return found


def _with_models_for_types(
    runs: Sequence[Run], models: Collection[GpuModel], notes: list[str]
) -> list[Run]:
    """Put in place of each of Slurm's GPU types the models whose names have all its words."""

    def words(name: str) -> set[str]:
        return {*re.findall(r"[a-z]{2,}|[a-z]?\d+[a-z]*", name.lower())} - {"nvidia", "tesla"}

    meant = {}
    for kind in sorted({kind for run in runs for kind in run.models}):
        alike = [one for one in models if words(kind) and words(kind) <= words(one.id)]
        meant[kind] = sorted({one.id for one in [one for one in alike if one.whole] or alike})
        taken_for = " or ".join(meant[kind]) or "any model, since no node's is named like it"
        notes.append(f'the GPU type "{kind}" was taken for {taken_for}.')
    return [
        replace(run, models=tuple(name for kind in run.models for name in meant[kind]))
        for run in runs
    ]


def _runs(rows: Sequence["_Row"], demands: Iterable[str], notes: list[str]) -> list[Run]:
    dates = DateColumn(row.cell("submitted") for row in rows)
    more: list[dict[str, Any]] = [{} for _ in rows]
    for column in demands:
        try:
            values = [row.demand(column, dates) for row in rows]
        except FormatError as error:
            notes.append(f"the column {column} was passed over, because of {error}")
            continue
        for fields, value in zip(more, values, strict=True):
            fields |= {} if value is None else {column: value}
    runs = [row.run(dates, fields) for row, fields in zip(rows, more, strict=True)]
    # A date that has lost its format, such as 46083.395833, would pass for seconds.
    numbers = [
        (row.cell("submitted"), run.submitted)
        for row, run in zip(rows, runs, strict=True)
        if row.number(row.cell("submitted")) is not None
    ]
    recent = all(int(value) in _DAY_NUMBERS for _, value in numbers)
    if recent and any(value != round(value, 3) for _, value in numbers):
        raise FormatError(
            f'column submitted: "{numbers[0][0]}" and the rest look like a '
            "spreadsheet's numbers for days. Format them as dates, or round them if they are "
            "seconds."
        )
    return runs


def _as_recorded(run: Run, row: "_Row") -> Run:
    """Return a run of `usage --runs` with what its kind and its ending mean for a replay."""
    kind = next((one for one in get_args(Kind) if one == row.cell("kind")), run.kind)
    requeues = kind != "notebook" and row.cell("ending") not in _EVICTIONS
    return replace(run, kind=kind, requeues=requeues, extended=True)


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, with its number as a spreadsheet shows it."""
    lines, number = io.StringIO(text, newline=""), 0
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quotechar=None if delimiter == "|" else '"',  # sacct quotes nothing
        skipinitialspace=True,
        strict=strict,
    )
    try:
        for number, cells in enumerate(reader, 1):
            # A leading apostrophe keeps a spreadsheet from taking text for a formula or a number.
            yield number, [cell.strip().removeprefix("'") for cell in cells]
    except csv.Error as error:
        raise FormatError(f"row {number + 1}: not valid CSV ({error}). Check its quotes.") from None


def _header(text: str) -> tuple[str, int, list[str]]:
    """Return the delimiter, number and columns of the row that is most like a header."""
    candidates = [
        (delimiter, number, _as_columns(cells))
        for delimiter in _DELIMITERS
        for number, cells in islice(_rows(text, delimiter, strict=False), _HEADER_WITHIN)
    ]
    found = max(candidates, key=lambda one: _likeness(one[2]), default=(",", 1, []))
    _, number, columns = found
    if _is_slurms(columns):
        return found
    if {*columns}.isdisjoint(REQUIRED):
        raise FormatError(
            f"it has no header that can be read. Begin it with the row {','.join(REQUIRED)}, or "
            f"export Slurm's jobs with: {sacct.COMMAND}"
        )
    for column in (*REQUIRED, *OPTIONAL):
        if columns.count(column) > 1:
            raise FormatError(f'row {number}: two columns are called "{column}". Remove one.')
        if column in REQUIRED and column not in columns:
            close = next((one for one in columns if suggest(one, [column])), "")
            fix = f'Rename "{close}", or add it.' if close else "Add it."
            raise FormatError(f'row {number}: the header has no column "{column}". {fix}')
    return found


def _likeness(columns: Sequence[str]) -> tuple[bool, int]:
    """Return how like a header a row is. A job may be called "name", so Slurm's comes first."""
    ours = len({*columns} & {*REQUIRED})
    return ours > 1 or sacct.is_header(columns), ours


def _is_slurms(columns: Sequence[str]) -> bool:
    return sacct.is_header(columns) and len({*columns} & {*REQUIRED}) < 2


def _as_columns(cells: Sequence[str]) -> list[str]:
    return [cell.removeprefix("\ufeff").lower() for cell in cells]


class _Row:
    """One row's cells by column. An error in reading one names the row and the column."""

    def __init__(
        self, number: int, columns: Sequence[str], cells: Sequence[str], delimiter: str
    ) -> None:
        if any(cells[len(columns) :]):
            raise FormatError(
                f"row {number}: it has more cells than the header. Put quotes around any value "
                f"that contains {delimiter!r}."
            )
        self._row = number
        self._cells: Mapping[str, str] = dict(zip(columns, cells, strict=False))
        # Spreadsheets use semicolons where the comma is decimal, and there a point groups digits.
        self._grouping_marks = ",." if delimiter == ";" else ","

    def cell(self, column: str) -> str:
        return self._cells.get(column, "")

    def run(self, dates: DateColumn, demands: Mapping[str, Any]) -> Run:
        return Run(
            name=self._read("name", str),
            submitted=self._read("submitted", lambda text: self._moment(text, dates)),
            duration=self._read("duration", self._length),
            gpus=self._read("gpus", self._count),
            user=self._read("user", str),
            team=self._read("team", str),
            models=self._read("models", _models),
            cpu=self._read("cpu", lambda text: self._amount(CPU, text)),
            memory=self._read("memory", lambda text: self._amount(MEMORY, text)),
            **demands,
        )

    def demand(self, column: str, dates: DateColumn) -> object:
        """Return the value of one of `DEMANDS`, or None for an empty cell."""
        if not self.cell(column):
            return None
        match column:
            case "gpu_memory":
                return self._read(column, self._gpu_memory)
            case "whole_cards" | "spare":
                return self._read(column, _flag)
            case "pods":
                return self._read(column, lambda text: self._whole(text, 1, MAX_REPLICAS))
            case "priority":
                return self._read(column, lambda text: self._whole(text, MIN_INT, MAX_INT))
            case "time_limit":
                return self._read(column, self._length)
            case "first_submitted":
                return self._read(column, lambda text: self._moment(text, dates))
        return self.cell(column)

    def _read(self, column: str, parse: Callable[[str], T]) -> T:
        text, where = self.cell(column), f"row {self._row}, column {column}"
        if not text and column in REQUIRED:
            raise FormatError(f"{where}: it is empty. Fill it in, or delete the row.")
        try:
            return parse(text)
        except ValueError as error:
            shown = text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
            raise FormatError(f'{where}: "{shown}" {error}') from None

    def number(self, text: str) -> float | None:
        """Return the number, however its digits are grouped, or None if the text is not one."""
        if (match := _MAYBE_THOUSANDS.fullmatch(text)) and match[1] in self._grouping_marks:
            whole, fraction = text.split(match[1])
            raise ValueError(f"could mean {whole}{fraction} or {whole}.{fraction}0. Write which.")
        if (match := _GROUPED.fullmatch(text)) and not _NUMBER.fullmatch(text):
            text = text.replace(match[1], "")
        return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None

    def _moment(self, text: str, dates: DateColumn) -> float:
        if (seconds := self.number(text)) is None:
            seconds = dates.seconds(text)
        if not 0 <= seconds < END_OF_TIME:
            raise ValueError("is out of range. Write seconds, or a date from 1970 to 2241.")
        return seconds

    def _length(self, text: str) -> float:
        if (seconds := self.number(text)) is None:
            try:
                seconds = parse_seconds(text)
            except ValueError:
                fault = "needs a unit" if text.count(":") == 1 else "is not a length of time"
                raise ValueError(f"{fault}. Write seconds, or 1h30m.") from None
        if not 0 <= seconds <= MAX_INT:
            raise ValueError(f"is out of range. Write 0 to {MAX_INT} seconds.")
        return seconds

    def _count(self, text: str) -> int:
        count = self.number(text)
        if count is None or not count.is_integer() or not 0 <= count <= MAX_INT:
            raise ValueError("is not a number of GPUs. Write a whole number, such as 2.")
        return int(count)

    def _whole(self, text: str, least: int, most: int) -> int:
        number = self.number(text)
        if number is None or not number.is_integer() or not least <= number <= most:
            raise ValueError(f"is not a whole number from {least} to {most}.")
        return int(number)

    def _gpu_memory(self, text: str) -> int:
        # A bare 40 is forty bytes, which would let any GPU do.
        if 0 < (amount := self._amount(MEMORY, text)) < _MIB:
            raise ValueError("needs a unit. Write an amount such as 40Gi.")
        return amount // _MIB

    def _amount(self, resource: str, text: str) -> int:
        quantity = text if (number := self.number(text)) is None else str(number)
        try:
            return parse_amount(resource, quantity or 0)
        except ValueError:
            example = "2 or 500m" if resource == CPU else "16Gi"
            raise ValueError(f"is not an amount. Write one such as {example}.") from None


def _models(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.split("|")))))


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError("is neither true nor false.")
    return text.lower() in ("true", "yes", "1")
