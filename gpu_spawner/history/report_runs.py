"""One row for each run, as `replay` reads it, or for each request that never ran."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Row, select

from gpu_spawner.core.model.quantity import format_amount
from gpu_spawner.core.model.resources import CPU, MEMORY
from gpu_spawner.formats.run_list import RECORDED
from gpu_spawner.history.period import Period, iso
from gpu_spawner.history.schema import runs

_REQUEST = ("gpus", "user", "team", "models", "cpu", "memory")
RUN_COLUMNS = ("name", "submitted", "duration", *_REQUEST, *RECORDED)
UNMET_COLUMNS = ("name", "submitted", "wait", *_REQUEST, "kind", "ending", "estimated")

Records = Iterator[dict[str, object]]


def listed(connection: Connection, period: Period) -> Records:
    """Each run's part in the period. One that was running as it began is submitted just then."""
    query = select(runs, period.end_of_run.label("end")).where(period.has_run)
    # All are fetched at once, because a slow reader would otherwise lock the recorder out.
    rows = connection.execute(query.order_by(runs.c.submitted, runs.c.id)).all()
    return (_run(row, period) for row in rows)


def unmet(connection: Connection, period: Period) -> Records:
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
