"""The three reports on a period of the history.

`tally` and `summary` give GPU-hours, waits and costs by team, user and model. `list_runs` and
`list_unmet` give a row for each request. `demand` sets the GPUs held and waited for against
capacity.
"""

import math
import pickle
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import accumulate, chain, pairwise, repeat
from operator import attrgetter
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Select,
    Text,
    and_,
    bindparam,
    case,
    cast,
    false,
    func,
    or_,
    select,
)

from gpu_spawner.core.model.resources import CPU, MEMORY, format_amount
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.model.workload import END_OF_TIME
from gpu_spawner.formats.kind import FormatError
from gpu_spawner.formats.run_list import DEMANDS, RECORDED, STOP
from gpu_spawner.formats.times import DateColumn, parse_duration
from gpu_spawner.history.database import HistoryError
from gpu_spawner.history.schema import (
    IS_LONG,
    LONG_RUN,
    End,
    Run,
    capacity,
    model_shares,
    run_fields,
    runs,
)

# The recorder notes only now and then that a run goes on. After this many seconds it has stopped.
STILL_WATCHED = 180


GROUPINGS = ("team", "user", "model")
STEPS = 120  # in the chart of demand

_REQUEST = ("gpus", "user", "team", "models", "cpu", "memory")
RUN_COLUMNS = ("name", "submitted", "duration", *_REQUEST, *RECORDED, *DEMANDS, *STOP)
UNMET_COLUMNS = ("name", "submitted", "wait", *_REQUEST, "kind", "ending", "estimated", "spare")
_FIGURES = (
    *("gpu_hours", "runs", "wait_median", "wait_p95", "busy_gpu_hours", "measured_gpu_hours"),
    *("refused", "gave_up"),
)
# What an empty name means.
_UNNAMED = {"team": "no team", "user": "erased or no user", "model": "unknown model"}

_HOUR = 3600
_ROWS_AT_ONCE = 1000
_SPOOLED_IN_MEMORY = 8 * 2**20  # bytes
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

    @property
    def edges(self) -> dict[str, str | None]:
        """`since` and `until` as text, or None for one that is open."""
        return {
            "since": iso(self.since) if self.since else None,
            "until": iso(self.until) if self.until < END_OF_TIME else None,
        }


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


def parse_by(text: str) -> str:
    """Return what to group by, such as `team,user`, from that as a person wrote it."""
    keys = text.lower().replace(",", " ").split()
    for key in keys:
        if key not in GROUPINGS:
            raise FormatError(
                f'by: "{key}" is not team, user or model.{suggest(key, GROUPINGS)} '
                "Give one of those, or several with commas, such as team,user."
            )
    return ",".join(dict.fromkeys(keys)) or GROUPINGS[0]


class Tally(NamedTuple):
    """Some runs that have the same team, user and model. Amounts are in GPU-seconds."""

    team: str
    user: str
    model: str
    held: float = 0
    busy: float = 0
    measured: float = 0  # the part of `held` whose busy time is known
    spare: float = 0  # the part of `held` that was spare work's
    runs: int = 0
    waits: Sequence[int] = ()  # one for each run that was not spare, shortest first
    refused: int = 0
    gave_up: int = 0


@dataclass(frozen=True, slots=True)
class Usage:
    """A row of a report."""

    names: dict[str, str]  # its team, user or model, or several of those
    gpu_hours: float
    runs: int
    waits: list[Sequence[int]]  # each tally's, if it has any
    busy_gpu_hours: float | None  # None if no run was measured
    measured_gpu_hours: float
    spare_gpu_hours: float
    refused: int
    gave_up: int
    cost: float | None  # None if it used only models with no price
    unpriced_gpu_hours: float
    unpriced_models: list[str]

    @property
    def name(self) -> str:
        return ",".join(self.names.values())

    # These two are slow enough to be worked out only where they are shown.
    @property
    def wait_median(self) -> float:
        count = sum(map(len, self.waits))
        middle = {(count + 1) // 2, count // 2 + 1}
        return sum(_nth(self.waits, rank) for rank in middle) / len(middle)

    @property
    def wait_p95(self) -> float:
        return _nth(self.waits, math.ceil(sum(map(len, self.waits)) * 95 / 100))

    def label(self, key: str, form: str = "({})") -> str:
        """Return its team, user or model, or else in this form what the lack of one means."""
        only_asked = key == "model" and not (self.runs or self.gpu_hours)
        return self.names[key] or form.format("any model" if only_asked else _UNNAMED[key])


class Prices:
    """What a GPU-hour of each model costs. A model's name may be in any case."""

    def __init__(self, by_model: Mapping[str, float]) -> None:
        for model, price in by_model.items():
            if not (isinstance(price, int | float) and 0 <= price < math.inf):
                raise ValueError(f'the price of "{model}" is {price!r}. Give a number, 0 or more.')
        self._by_model = {model.strip().lower(): price for model, price in by_model.items()}

    def __bool__(self) -> bool:
        return bool(self._by_model)

    def cost(self, tallies: Iterable[Tally]) -> float | None:
        """Return the cost of those that have a price, or None if there are only others.

        What one user held of one model in one team is rounded to the cent. Every cost is a sum of
        those, so the lines add up to the same total however they are grouped.
        """
        held: defaultdict[tuple[str, str, str], float] = defaultdict(float)
        for one in tallies:
            if one.held:
                held[one.team, one.user, one.model] += one.held
        cents = [
            # Half a cent goes up, as in a spreadsheet, even where a float falls just short of it.
            math.floor(round(seconds / _HOUR * price * 100, 6) + 0.5)
            for (_, _, model), seconds in held.items()
            if (price := self._by_model.get(model.lower())) is not None
        ]
        return sum(cents) / 100 if cents or not held else None

    def unpriced(self, tallies: Iterable[Tally]) -> list[Tally]:
        """Return those that `cost` leaves out, or none if there are no prices at all."""
        if not self:
            return []
        return [one for one in tallies if one.held and one.model.lower() not in self._by_model]


@dataclass(frozen=True, slots=True)
class Summary:
    """A period's rows by team, user or model, or by several of those, and their total."""

    by: list[str]
    period: Period
    rows: list[Usage]
    total: Usage
    priced: bool

    @property
    def caveat(self) -> str:
        """A sentence if the costs leave something out."""
        hours, models = self.total.unpriced_gpu_hours, ", ".join(self.total.unpriced_models)
        return models and f"Costs leave out {hours:,.2f} GPU-hours with no price: {models}."

    @property
    def columns(self) -> list[str]:
        """The keys of each record. Scripts count columns, so a new one goes at the end."""
        first, last = (["name"], self.by) if len(self.by) == 1 else (self.by, [])
        columns = [
            *(*first, *_FIGURES, "cost", "incomplete", *last, "spare_gpu_hours"),
            *("unpriced_gpu_hours", "unpriced_models", "since", "until"),
            *("total_gpu_hours", "total_cost", "total_unpriced_gpu_hours"),
        ]
        return [one for one in columns if self.priced or not re.search("cost|unpriced", one)]

    def records(self, *, incomplete: bool, labelled: bool) -> Records:
        """Return the rows for JSON or, `labelled`, for CSV.

        The total is in columns of its own. As a row, it would double a column's sum.
        """
        columns = self.columns
        shared = {
            "incomplete": incomplete,
            **self.period.edges,
            "total_gpu_hours": self.total.gpu_hours,
            "total_cost": self.total.cost,
            "total_unpriced_gpu_hours": self.total.unpriced_gpu_hours,
        }
        for row in self.rows:
            names = {key: row.label(key, "{}") for key in self.by} if labelled else row.names
            known = {**shared, **names, "unpriced_models": "|".join(row.unpriced_models)}
            yield {key: known[key] if key in known else getattr(row, key) for key in columns}


def tally(connection: Connection, period: Period, *only: ColumnElement[bool]) -> list[Tally]:
    """Return all that happened in the period, from which each grouping can be summed."""
    spare = _spare(connection)
    ran = chain(*(part(connection, period, spare, only) for part in (_within, _at_the_edges)))
    return [*chain.from_iterable(map(_by_model, ran)), *_unmet(connection, period, only)]


def summary(tallies: Collection[Tally], by: str, period: Period, prices: Prices) -> Summary:
    rows, total = grouped(tallies, by, prices), _summed({}, tallies, prices)
    return Summary(by.split(","), period, rows, total, bool(prices))


def grouped(tallies: Iterable[Tally], by: str, prices: Prices) -> list[Usage]:
    """Return a row for each group, the heaviest first. By `team,user`, a team's stay together."""
    key, _, rest = by.partition(",")
    groups: defaultdict[str, list[Tally]] = defaultdict(list)
    for one in tallies:
        groups[getattr(one, key)].append(one)
    ordered = sorted(groups, key=lambda name: (-_hours(groups[name], "held"), name))
    if not rest:
        return [_summed({key: name}, groups[name], prices) for name in ordered]
    return [
        replace(row, names={key: name} | row.names)
        for name in ordered
        for row in grouped(groups[name], rest, prices)
    ]


def _summed(names: dict[str, str], tallies: Collection[Tally], prices: Prices) -> Usage:
    measured, unpriced = _hours(tallies, "measured"), prices.unpriced(tallies)
    return Usage(
        names=names,
        gpu_hours=_hours(tallies, "held"),
        runs=sum(one.runs for one in tallies),
        waits=[one.waits for one in tallies if one.waits],
        busy_gpu_hours=_hours(tallies, "busy") if measured else None,
        measured_gpu_hours=measured,
        spare_gpu_hours=_hours(tallies, "spare"),
        refused=sum(one.refused for one in tallies),
        gave_up=sum(one.gave_up for one in tallies),
        cost=prices.cost(tallies),
        unpriced_gpu_hours=_hours(unpriced, "held"),
        unpriced_models=sorted({one.model or _UNNAMED["model"] for one in unpriced}),
    )


def _spare(connection: Connection) -> ColumnElement[bool]:
    """Return SQL for whether a run is spare. A history from before there was any has no column."""
    return runs.c.spare if any(one is runs.c.spare for one in run_fields(connection)) else false()


def _by_model(ran: Tally) -> Iterator[Tally]:
    """Divide runs' time among the models that they had. They count as runs of the first."""
    for model, share in model_shares(ran.model).items():
        yield ran._replace(
            model=model,
            held=ran.held * share,
            busy=ran.busy * share,
            measured=ran.measured * share,
            spare=ran.spare * share,
        )
        ran = ran._replace(runs=0, waits=())


def _within(
    connection: Connection, period: Period, spare: ColumnElement[bool], only: _Filters
) -> Iterable[Tally]:
    """Tally the runs inside the period, which is nearly all, in one pass over `by_owner`."""
    held, busy, wait = runs.c["gpu_seconds", "busy_gpu_seconds", "wait"]
    # A million rows would take Python seconds to fetch, so the waits come as one text.
    on_postgres = connection.dialect.name == "postgresql"
    waits = func.string_agg(cast(wait, Text), ",") if on_postgres else func.group_concat(wait)
    query = select(
        *runs.c[GROUPINGS],
        spare,
        func.sum(held),
        func.sum(busy),
        func.sum(case((busy.is_(None), held))),
        waits,
    ).where(runs.c.started >= period.since, period.until > _ENDED, *only)
    groups = *runs.c[GROUPINGS], *([spare] if spare is runs.c.spare else [])
    rows: _Rows = connection.execute(query.group_by(*groups))
    for team, user, model, is_spare, total, worked, unknown, text in rows:
        ordered = sorted(msgspec.json.decode(f"[{text}]"))
        ran = Tally(team, user, model, total, worked or 0, total - (unknown or 0))
        yield _counted(ran, ordered, is_spare)


def _counted(ran: Tally, waits: Sequence[int], is_spare: bool) -> Tally:
    """Add the runs that had these waits. Spare work agreed to wait, so its waits are left out."""
    if is_spare:
        return ran._replace(runs=len(waits), spare=ran.held)
    return ran._replace(runs=len(waits), waits=waits)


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


def _at_the_edges(
    connection: Connection, period: Period, spare: ColumnElement[bool], only: _Filters
) -> Iterable[Tally]:
    """Tally the runs that cross an edge or are open. Busy time is spread evenly over a run."""
    query = select(
        *runs.c[*GROUPINGS, "gpus", "wait", "started", "busy_seconds"], period.end_of_run, spare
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
        for team, user, model, gpus, wait, started, busy, end, is_spare in rows:
            held = gpus * period.overlap(started, end)
            share = min(1, busy / (end - started)) if busy and held else 0
            measured = 0 if busy is None else held
            yield _counted(Tally(team, user, model, held, held * share, measured), [wait], is_spare)


def _nth(waits: Collection[Sequence[int]], rank: int) -> int:
    """Return the wait at this rank, from 1, in these sorted lists. Searching beats merging."""
    longest = max((one[-1] for one in waits), default=0)
    return bisect_left(
        range(longest), rank, key=lambda wait: sum(map(bisect_right, waits, repeat(wait)))
    )


def _hours(tallies: Iterable[Tally], amount: str) -> float:
    return round(math.fsum(map(attrgetter(amount), tallies)) / _HOUR, 6)


def list_runs(connection: Connection, period: Period, *only: ColumnElement[bool]) -> Records:
    """Return each run's part in the period, as `replay` reads it, the first submitted first.

    A run that was under way as the period began is submitted just then.
    """
    query = select(period.end_of_run, *run_fields(connection)).where(period.has_run, *only)
    return (_run(Run(*fields), end, period) for end, *fields in spooled(connection, query))


def list_unmet(connection: Connection, period: Period) -> Records:
    """Return each request that ended in the period without having run."""
    query = select(runs.c.ended - runs.c.submitted, *run_fields(connection)).where(
        runs.c.started.is_(None), runs.c.ended >= period.since, runs.c.ended < period.until
    )
    return (
        _record(Run(*fields), {"wait": _seconds(wait)}, UNMET_COLUMNS)
        for wait, *fields in spooled(connection, query)
    )


def spooled(connection: Connection, query: Select[Any]) -> _Rows:
    """Fetch these runs now, in the order of submission, and return them to be read at leisure.

    A slow reader of a cursor would lock the recorder out of SQLite, and MySQL would hang up on it.
    A long list does not fit in memory either, so it waits in a temporary file.
    """
    query = query.order_by(runs.c.submitted, runs.c.id).execution_options(yield_per=_ROWS_AT_ONCE)

    def batches() -> Iterator[_Rows]:
        with SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as spool:
            with connection.execute(query) as found:
                for rows in found.partitions(_ROWS_AT_ONCE):
                    pickle.dump(list(map(tuple, rows)), spool)
            size = spool.tell()
            spool.seek(0)
            yield []
            while spool.tell() < size:
                yield pickle.load(spool)

    try:
        next(fetched := batches())
    except OSError as error:
        raise HistoryError(
            f"So long a list needs a temporary file, which cannot be written ({error.strerror}). "
            "Choose a shorter period, or set TMPDIR to a directory with room."
        ) from None
    return chain.from_iterable(fetched)


def _run(run: Run, end: float, period: Period) -> dict[str, object]:
    assert run.started is not None
    duration, busy = period.overlap(run.started, end), run.busy_seconds
    if busy and duration < end - run.started:
        busy *= duration / (end - run.started)
    record: dict[str, object] = {
        "duration": _seconds(duration),
        "started": iso(run.started),
        "ended": run.ended and iso(run.ended),
        "busy_seconds": None if busy is None else _seconds(busy),
        "gpu_memory": format_amount(MEMORY, run.gpu_memory * 2**20) if run.gpu_memory else None,
        "time_limit": run.asked_time_limit and _seconds(run.asked_time_limit),
        "first_submitted": run.first_submitted and iso(run.first_submitted),
        "warned": run.warned and iso(run.warned),
    }
    if run.started < period.since:
        record["submitted"] = iso(period.since)
    return _record(run, record, RUN_COLUMNS)


def _record(run: Run, worked_out: dict[str, object], columns: Sequence[str]) -> dict[str, object]:
    """Return these columns. Those that were not worked out are the run's fields, as stored."""
    known = {
        "submitted": iso(run.submitted),
        "cpu": format_amount(CPU, run.cpu),
        "memory": format_amount(MEMORY, run.memory),
        **worked_out,
    }
    return {key: known[key] if key in known else getattr(run, key) for key in columns}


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
    """Return the demand over the part of the period that the history covers, if any.

    Spare work counts while it holds GPUs, and not while it waits.
    """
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
    spare = _spare(connection)
    wanted_from = case((spare, runs.c.started), else_=runs.c.submitted)
    sums = select(
        func.sum(runs.c.gpus * (runs.c.ended - runs.c.started)),
        func.sum(runs.c.gpus * (runs.c.ended - wanted_from)),
    ).where(*in_step, runs.c.submitted >= low)
    closed = select(spare, *runs.c["gpus", "submitted", "started", "ended"])
    crossing = closed.where(*in_step, runs.c.submitted < low)
    still_open = select(spare, *runs.c["gpus", "submitted", "started"], period.end_of_run)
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
    for is_spare, gpus, submitted, started, ended in others:
        if not is_spare:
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
