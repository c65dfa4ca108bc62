"""The three reports on a period of the history.

`tally` and `grouped` give GPU-hours, waits and costs by team, user or model. `list_runs` and
`list_unmet` give a row for each request. `demand` sets the GPUs held and waited for against
capacity.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Row,
    Text,
    and_,
    bindparam,
    case,
    cast,
    func,
    or_,
    select,
)

from gpu_spawner.core.model.resources import CPU, MEMORY, format_amount
from gpu_spawner.core.model.workload import END_OF_TIME
from gpu_spawner.formats.kind import FormatError
from gpu_spawner.formats.run_list import RECORDED
from gpu_spawner.formats.times import DateColumn, parse_duration
from gpu_spawner.history.schema import IS_LONG, LONG_RUN, End, capacity, runs

# The recorder notes only now and then that a run goes on. After this many seconds it has stopped.
STILL_WATCHED = 180


GROUPINGS = ("team", "user", "model")
STEPS = 120  # in the chart of demand

_REQUEST = ("gpus", "user", "team", "models", "cpu", "memory")
RUN_COLUMNS = ("name", "submitted", "duration", *_REQUEST, *RECORDED)
UNMET_COLUMNS = ("name", "submitted", "wait", *_REQUEST, "kind", "ending", "estimated")

_HOUR = 3600
# As a sum, to keep SQLite from the index `by_time`, with which it would have to sort the rows.
_ENDED = runs.c.ended + 0

_Filters = Sequence[ColumnElement[bool]]
_Rows = Iterable[Sequence[Any]]
Records = Iterator[dict[str, object]]


@dataclass(frozen=True, slots=True)
class Period:
    """The time that a report covers: from `since`, up to but not including `until`."""

    since: float
    until: float
    now: float

    @classmethod
    def parse(cls, since: str, until: str, now: float) -> "Period":
        """Return the period between two times as a person wrote them. An empty edge is open."""
        period = cls(_edge("since", since, now, 0), _edge("until", until, now, END_OF_TIME), now)
        if period.since >= period.until:
            raise FormatError(
                f"until ({iso(period.until)}) must be later than since ({iso(period.since)}). "
                "For one whole day, give the next day as until."
            )
        return period

    @property
    def end_of_run(self) -> ColumnElement[float]:
        """SQL for a run's end. An open run lasts until now, unless nothing watches it any more."""
        return case(
            (runs.c.ended.is_not(None), runs.c.ended),
            (runs.c.last_seen > self.now - STILL_WATCHED, self.now),
            else_=runs.c.last_seen,
        )

    @property
    def has_run(self) -> ColumnElement[bool]:
        """Whether a run held GPUs in the period. One that took no time counts where it began."""
        reaches = or_(self.end_of_run > self.since, runs.c.started >= self.since)
        return (runs.c.started < self.until) & reaches

    def overlap(self, start: float, end: float) -> float:
        return max(0, min(end, self.until) - max(start, self.since))


def iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def _edge(edge: str, text: str, now: float, default: float) -> float:
    if not (text := text.strip()):
        return default
    try:
        moment = _seconds_in(text, now)
        if 0 <= moment <= END_OF_TIME:
            return moment
    except ValueError:
        pass
    raise FormatError(
        f'{edge}: "{text}" is not a time from 1970 to 2241. Write one such as 2026-03-01, '
        "2026-03-01T09:30Z, or 30d for that long ago."
    )


def _seconds_in(text: str, now: float) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if re.fullmatch(r"\d{4}-\d\d", text):
        text += "-01"
    try:
        return DateColumn([text]).seconds(text)
    except ValueError:
        if re.fullmatch(r"[\d:]+", text):  # a time of day, with no day
            raise
    return max(0, now - parse_duration(text.lower().removesuffix(" ago")))


class Tally(NamedTuple):
    """Some runs that have the same team, user and model. Amounts are in GPU-seconds."""

    team: str
    user: str
    model: str
    held: float = 0
    busy: float = 0
    measured: float = 0  # the part of `held` whose busy time is known
    waits: Sequence[int] = ()  # one for each run, shortest first
    refused: int = 0
    gave_up: int = 0


@dataclass(frozen=True, slots=True)
class Usage:
    """A row of a report."""

    name: str
    gpu_hours: float
    runs: int
    wait_median: float
    wait_p95: float
    busy_gpu_hours: float | None  # None if no run was measured
    measured_gpu_hours: float
    refused: int
    gave_up: int
    cost: float | None  # None if it used only models with no price


class Prices:
    """What a GPU-hour of each model costs. A model's name may be in any case."""

    def __init__(self, by_model: Mapping[str, float]) -> None:
        for model, price in by_model.items():
            if not 0 <= price < math.inf:
                raise ValueError(f'the price of "{model}" is {price}. Give a number, 0 or more.')
        self._by_model = {model.strip().lower(): price for model, price in by_model.items()}

    def __bool__(self) -> bool:
        return bool(self._by_model)

    def cost(self, tallies: Iterable[Tally]) -> float | None:
        used = [(one.held, self._by_model.get(one.model.lower())) for one in tallies if one.held]
        costs = [held / _HOUR * price for held, price in used if price is not None]
        return round(sum(costs), 4) if costs or not used else None

    def caveat(self, tallies: Iterable[Tally]) -> str:
        """Return a sentence if the costs of these leave something out."""
        models = {one.model for one in tallies if one.held} if self else set()
        missing = sorted(one or "(unknown)" for one in models if one.lower() not in self._by_model)
        return f"Costs leave out models with no price: {', '.join(missing)}." if missing else ""


def tally(connection: Connection, period: Period, *only: ColumnElement[bool]) -> list[Tally]:
    """Return all that happened in the period, from which each grouping can be summed."""
    parts = _within, _at_the_edges, _unmet
    return [one for part in parts for one in part(connection, period, only)]


def grouped(tallies: Iterable[Tally], by: str, prices: Prices) -> list[Usage]:
    """Return a row for each team, user or model, the heaviest use first."""
    groups: defaultdict[str, list[Tally]] = defaultdict(list)
    for one in tallies:
        groups[getattr(one, by)].append(one)
    rows = (summed(name, group, prices) for name, group in groups.items())
    return sorted(rows, key=lambda row: (-row.gpu_hours, row.name))


def summed(name: str, tallies: Collection[Tally], prices: Prices) -> Usage:
    waits = [one.waits for one in tallies if one.waits]
    count, measured = sum(map(len, waits)), sum(one.measured for one in tallies)
    middle = {(count + 1) // 2, count // 2 + 1}
    return Usage(
        name=name,
        gpu_hours=_hours(sum(one.held for one in tallies)),
        runs=count,
        wait_median=sum(_nth(waits, rank) for rank in middle) / len(middle),
        wait_p95=_nth(waits, math.ceil(count * 95 / 100)),
        busy_gpu_hours=_hours(sum(one.busy for one in tallies)) if _hours(measured) else None,
        measured_gpu_hours=_hours(measured),
        refused=sum(one.refused for one in tallies),
        gave_up=sum(one.gave_up for one in tallies),
        cost=prices.cost(tallies),
    )


def as_records(rows: Iterable[Usage], prices: Prices, incomplete: bool) -> list[dict[str, object]]:
    *figures, flag = columns(prices)
    return [{key: getattr(row, key) for key in figures} | {flag: incomplete} for row in rows]


def columns(prices: Prices) -> list[str]:
    return [*(column for column in Usage.__slots__ if prices or column != "cost"), "incomplete"]


def _within(connection: Connection, period: Period, only: _Filters) -> Iterable[Tally]:
    """Tally the runs inside the period, which is nearly all, in one pass over `by_owner`."""
    held, busy, wait = runs.c["gpu_seconds", "busy_gpu_seconds", "wait"]
    # A million rows would take Python seconds to fetch, so the waits come as one text.
    on_postgres = connection.dialect.name == "postgresql"
    waits = func.string_agg(cast(wait, Text), ",") if on_postgres else func.group_concat(wait)
    query = select(
        *runs.c[GROUPINGS],
        func.sum(held),
        func.sum(busy),
        func.sum(case((busy.is_(None), held))),
        waits,
    ).where(runs.c.started >= period.since, period.until > _ENDED, *only)
    rows: _Rows = connection.execute(query.group_by(*runs.c[GROUPINGS]))
    for team, user, model, total, worked, unknown, text in rows:
        ordered = sorted(msgspec.json.decode(f"[{text}]"))
        yield Tally(team, user, model, total, worked or 0, total - (unknown or 0), ordered)


def _unmet(connection: Connection, period: Period, only: _Filters) -> Iterable[Tally]:
    """Tally the requests that never ran, by when they ended and the models they asked for."""
    owner = runs.c["team", "user", "models"]
    refusals = func.count(case((runs.c.ending == End.REFUSED.value, 1)))
    query = select(*owner, refusals, func.count()).where(
        runs.c.started.is_(None), period.since <= _ENDED, period.until > _ENDED, *only
    )
    rows: _Rows = connection.execute(query.group_by(*owner))
    for team, user, models, refused, count in rows:
        yield Tally(team, user, models, refused=refused, gave_up=count - refused)


def _at_the_edges(connection: Connection, period: Period, only: _Filters) -> Iterable[Tally]:
    """Tally the runs that cross an edge or are open. Busy time is spread evenly over a run."""
    query = select(
        *runs.c[*GROUPINGS, "gpus", "wait", "started", "busy_seconds"], period.end_of_run
    )
    began_before = and_(runs.c.started < period.since, period.until > _ENDED)
    day_after = period.since + LONG_RUN
    # Each of these is a short range of one index, which their union would not be.
    for edge in (
        and_(runs.c.ended.between(period.since, day_after), began_before),
        and_(IS_LONG, day_after < _ENDED, began_before),
        runs.c.ended >= period.until,
        runs.c.ended.is_(None),
    ):
        rows: _Rows = connection.execute(query.where(edge, period.has_run, *only))
        for team, user, model, gpus, wait, started, busy, end in rows:
            held = gpus * period.overlap(started, end)
            share = min(1, busy / (end - started)) if busy and held else 0
            measured = 0 if busy is None else held
            yield Tally(team, user, model, held, held * share, measured, [wait])


def _nth(waits: Collection[Sequence[int]], rank: int) -> int:
    """Return the wait at this rank, from 1, in these sorted lists. Searching beats merging."""
    longest = max((one[-1] for one in waits), default=0)
    return bisect_left(
        range(longest), rank, key=lambda wait: sum(map(bisect_right, waits, repeat(wait)))
    )


def _hours(seconds: float) -> float:
    return round(seconds / _HOUR, 6)


def list_runs(connection: Connection, period: Period) -> Records:
    """Return each run's part in the period, as `replay` reads it.

    A run that was under way as the period began is submitted just then.
    """
    query = select(runs, period.end_of_run.label("end")).where(period.has_run)
    # All are fetched at once, because a slow reader would otherwise lock the recorder out.
    rows = connection.execute(query.order_by(runs.c.submitted, runs.c.id)).all()
    return (_run(row, period) for row in rows)


def list_unmet(connection: Connection, period: Period) -> Records:
    """Return each request that ended in the period without having run."""
    query = select(runs).where(
        runs.c.started.is_(None), runs.c.ended >= period.since, runs.c.ended < period.until
    )
    rows = connection.execute(query.order_by(runs.c.submitted, runs.c.id)).all()
    records = (_request(row) | {"wait": _seconds(row.ended - row.submitted)} for row in rows)
    return ({column: record[column] for column in UNMET_COLUMNS} for record in records)


def _run(row: Row[Any], period: Period) -> dict[str, object]:
    duration, busy = period.overlap(row.started, row.end), row.busy_seconds
    if busy and duration < row.end - row.started:
        busy *= duration / (row.end - row.started)
    record = _request(row) | {
        "submitted": iso(period.since if row.started < period.since else row.submitted),
        "duration": _seconds(duration),
        "model": row.model,
        "started": iso(row.started),
        "ended": None if row.ended is None else iso(row.ended),
        "busy_seconds": None if busy is None else _seconds(busy),
    }
    return {column: record[column] for column in RUN_COLUMNS}


def _request(row: Row[Any]) -> dict[str, object]:
    return {
        "name": row.name,
        "submitted": iso(row.submitted),
        "gpus": row.gpus,
        "user": row.user,
        "team": row.team,
        "models": row.models,
        "cpu": format_amount(CPU, row.cpu),
        "memory": format_amount(MEMORY, row.memory),
        "kind": row.kind,
        "ending": row.ending,
        "estimated": row.estimated,
    }


def _seconds(length: float) -> float:
    rounded = round(max(0.0, length), 1)
    return rounded if rounded % 1 else int(rounded)


@dataclass(frozen=True, slots=True)
class Demand:
    """The mean number of GPUs in each of the equal steps from `start` to `end`."""

    start: float
    end: float
    held: list[float]
    waiting: list[float]
    capacity: list[float]


class _Curve:
    """A sum of intervals, to which adding one costs the same however many steps it spans."""

    def __init__(self, start: float, end: float) -> None:
        self._start, self._step = start, (end - start) / STEPS
        self._changes = [0.0] * (STEPS + 2)

    def add(self, start: float, end: float, gpus: float) -> None:
        if start < end:
            self.change(start, gpus)
            self.change(end, -gpus)

    def change(self, moment: float, gpus: float) -> None:
        place = min(max((moment - self._start) / self._step, 0), STEPS)
        index, late = int(place), place % 1
        self._changes[index] += gpus * (1 - late)
        self._changes[index + 1] += gpus * late

    def means(self) -> list[float]:
        return [abs(round(level, 6)) for level in accumulate(self._changes[:STEPS])]


def demand(connection: Connection, period: Period, *only: ColumnElement[bool]) -> Demand | None:
    """Return the demand over the part of the period that the history covers, if any."""
    first = connection.scalar(select(func.min(runs.c.submitted)))
    if first is None:
        return None
    start, end = max(period.since, first), min(period.until, period.now)
    if start >= end:
        return None
    held, waiting, step = _Curve(start, end), _Curve(start, end), (end - start) / STEPS

    # The database sums the runs that lie within one step, and the others are added one by one.
    low, high = bindparam("low", type_=Double[float]()), bindparam("high", type_=Double[float]())
    in_step = (runs.c.ended >= low, runs.c.ended < high, *only)
    sums = select(
        func.sum(runs.c.gpus * (runs.c.ended - runs.c.started)),
        func.sum(runs.c.gpus * (runs.c.ended - runs.c.submitted)),
    ).where(*in_step, runs.c.submitted >= low)
    closed = select(*runs.c["gpus", "submitted", "started", "ended"])
    crossing = closed.where(*in_step, runs.c.submitted < low)
    still_open = select(*runs.c["gpus", "submitted", "started"], period.end_of_run)
    others = [
        *connection.execute(closed.where(runs.c.ended >= end, runs.c.submitted < end, *only)),
        *connection.execute(still_open.where(runs.c.ended.is_(None), *only)),
    ]
    edges = [start + step * index for index in range(STEPS)] + [end]
    for since, until in pairwise(edges):
        bounds = {"low": since, "high": until}
        ran, asked = (seconds or 0 for seconds in connection.execute(sums, bounds).one())
        held.add(since, until, ran / step)
        waiting.add(since, until, (asked - ran) / step)
        others += connection.execute(crossing, bounds).all()
    for gpus, submitted, started, ended in others:
        waiting.add(submitted, ended if started is None else started, gpus)
        if started is not None:
            held.add(started, ended, gpus)
    return Demand(start, end, held.means(), waiting.means(), _capacity(connection, start, end))


def _capacity(connection: Connection, start: float, end: float) -> list[float]:
    curve, known = _Curve(start, end), Counter[str]()
    for time, model, gpus in connection.execute(select(capacity).order_by(capacity.c.time)):
        curve.change(time, gpus - known[model])
        known[model] = gpus
    return curve.means()
