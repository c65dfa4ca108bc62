"""Demand against capacity: how many GPUs were held, waited for and there, step by step."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise

from sqlalchemy import ColumnElement, Connection, Double, bindparam, func, select

from gpu_spawner.history.period import Period
from gpu_spawner.history.schema import capacity, runs

STEPS = 120


@dataclass(frozen=True, slots=True)
class Demand:
    """Each list has the mean number of GPUs in each of the equal steps from `start` to `end`."""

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
    """Over the part of the period that the history covers, if any."""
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
