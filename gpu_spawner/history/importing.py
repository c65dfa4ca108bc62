"""Bringing a history file into a database server.

All of it goes in one transaction, and the file is renamed after that. A kill between the two does
no harm, because bringing the same file in again changes nothing.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sqlalchemy import Connection, select

from gpu_spawner.history import observations, store
from gpu_spawner.history.database import HistoryError
from gpu_spawner.history.schema import End, Run, capacity, run_fields, runs

SUFFIX = ".imported"


def bring_in(file: Path, history: store.Store) -> int:
    """Add all that the file has to the history, and return how many runs the file has."""
    with store.open(str(file)).reading() as source, history.writing() as target:
        erased = _copy_erasures(source, target)
        count = 0
        query = select(*run_fields(source)).execution_options(yield_per=store.IDS_AT_ONCE)
        for batch in source.execute(query).mappings().partitions():
            store.write_runs(target, _changes(target, [Run(**row) for row in batch]), erased)
            count += len(batch)
        _copy_capacity(source, target)
        _copy_gaps(source, target)
    try:
        file.replace(file.with_name(file.name + SUFFIX))
    except OSError as error:
        raise HistoryError(f"{file} cannot be renamed: {error.strerror}.") from None
    return count


def _changes(target: Connection, batch: list[Run]) -> Iterator[Run]:
    same = select(*run_fields(target)).where(runs.c.id.in_([run.id for run in batch]))
    known = {row.id: Run(*row) for row in target.execute(same)}
    for run in batch:
        # Nothing watches it through the file any more. It goes on if the hub sees it again.
        ours, theirs = known.get(run.id), observations.lost(run) if run.ended is None else run
        if ours is None or ours.last_seen < run.last_seen:
            yield theirs
        elif ours.last_seen > run.last_seen:
            yield from _joined(theirs, ours)


def _joined(earlier: Run, later: Run) -> list[Run]:
    """Return the rows of work that the hub saw in the cluster again before its file came."""
    if later.submitted > earlier.submitted:  # it has been joined, and has run again since
        return []
    later = replace(later, submitted=earlier.submitted)
    if earlier.ending != End.UNKNOWN and later.ended is not None:
        return [replace(earlier, last_seen=later.last_seen)]
    if earlier.started is None:
        return [later]
    if later.started is None or later.started > earlier.last_seen:
        return [observations.set_aside(earlier), replace(later, submitted=earlier.last_seen)]
    measured = [run.busy_seconds for run in (earlier, later) if run.busy_seconds is not None]
    return [replace(later, started=earlier.started, busy_seconds=max(measured, default=None))]


def _copy_erasures(source: Connection, target: Connection) -> dict[str, float]:
    """Return the erasures of both. The file's also cover what the hub has recorded without it."""
    ours = store.erasures_in(target)
    new = {key: at for key, at in store.erasures_in(source).items() if at > ours.get(key, 0)}
    for user_hash, at in new.items():
        store.note_erasure(target, user_hash, at)
    for user in target.scalars(select(runs.c.user).distinct()).all():
        if (at := store.erased_at(user, new)) > 0:
            store.erase_runs(target, (runs.c.user == user) & (runs.c.submitted <= at))
    return ours | new


def _copy_capacity(source: Connection, target: Connection) -> None:
    known = {(row.time, row.model) for row in target.execute(select(capacity))}
    rows = source.execute(select(capacity)).mappings()
    if new := [dict(row) for row in rows if (row["time"], row["model"]) not in known]:
        target.execute(capacity.insert(), new)


def _copy_gaps(source: Connection, target: Connection) -> None:
    """Copy the file's gaps. A backup also closes as much of a gap as it covers, from its start."""
    first, last = store.first_submitted(source), store.last_seen(source)
    for gap in store.gaps_in(target):
        if first <= gap.since <= last:
            store.delete_gap(target, gap)
            if last < gap.until:
                store.note_gap(target, replace(gap, since=last))
    for gap in store.gaps_in(source):
        store.note_gap(target, gap)
