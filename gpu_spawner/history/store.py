"""Reading and writing the history. Every call blocks, so a server makes them in a thread."""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, inspect, select

from gpu_spawner.history import database
from gpu_spawner.history.database import Address, HistoryError
from gpu_spawner.history.schema import (
    REVISION,
    Gap,
    Run,
    capacity,
    erasures,
    gaps,
    run_fields,
    runs,
)

IDS_AT_ONCE = 500
# A run's own name is its pod's, which has its user's in it.
_ERASED: dict[str, Any] = {"user": "", "name": "(erased)"}


def open(where: Address | str, *, create: bool = False) -> "Store":
    """Return the history at this address, URL or path.

    Only `create` changes its tables, so that a command upsets neither a backup nor an older hub.
    """
    store = Store(database.parse(where) if isinstance(where, str) else where)
    if create:
        store.create()
    elif not store.revision():
        raise HistoryError(
            f"There is no history in {store.address.title}. "
            "Give the file or the URL that the hub records to, which its log names when it starts."
        )
    return store


class Store:
    """One history. Any failure of its database is raised as a `HistoryError`."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.engine = database.connect(address)

    def revision(self) -> str:
        if (file := self.address.file) and not _exists(file):
            return ""
        with self.reading() as connection:
            return database.revision(connection)

    def create(self) -> None:
        """Make its tables, or bring them up to date."""
        if self.revision() == REVISION:
            return
        if file := self.address.file:
            # It says who did what, so it is private. SQLite will say why, if it cannot be made.
            with suppress(OSError):
                file.touch(mode=0o600)
        with self.writing() as connection:
            database.migrate(connection)

    def reading(self) -> AbstractContextManager[Connection]:
        return database.transaction(self.engine)

    def writing(self) -> AbstractContextManager[Connection]:
        return database.transaction(self.engine, writes=True)

    def runs(self, *where: ColumnElement[bool]) -> list[Run]:
        with self.reading() as connection:
            query = select(*run_fields(connection)).where(*where).order_by(runs.c.submitted)
            return [Run(**row) for row in connection.execute(query).mappings()]

    def write(self, changed: Collection[Run]) -> None:
        """Add these runs, in place of any with the same ids. Erased users' names are left out."""
        with self.writing() as connection:
            write_runs(connection, changed, erasures_in(connection))

    def note_capacity(self, at: float, gpus: Mapping[str, int]) -> None:
        """Record how many GPUs of each model there are, where that has changed."""
        with self.writing() as connection:
            known = _capacity_at(connection, at)
            changes = [
                {"time": at, "model": model, "gpus": gpus.get(model, 0)}
                for model in known.keys() | gpus.keys()
                if gpus.get(model, 0) != known.get(model, 0)
            ]
            if changes:
                connection.execute(capacity.insert(), changes)

    def prune(self, before: float) -> None:
        """Forget the runs that ended before this time, and the capacity that no longer held."""
        last_before = select(capacity.c.model, func.max(capacity.c.time))
        last_before = last_before.where(capacity.c.time < before).group_by(capacity.c.model)
        with self.writing() as connection:
            delete_runs(connection, runs.c.ended < before)
            connection.execute(gaps.delete().where(gaps.c.until < before))
            for model, last in connection.execute(last_before).all():
                replaced = (capacity.c.model == model) & (capacity.c.time < last)
                connection.execute(capacity.delete().where(replaced))

    def erase(self, user: str) -> int:
        """Take the name out of all that this user has submitted so far, and count those runs."""
        with self.writing() as connection:
            # This machine's clock may be behind the hub's.
            note_erasure(connection, _hash(user), max(time.time(), last_seen(connection)))
            after_namespace = func.substr(runs.c.user, func.char_length(runs.c.user) - len(user))
            return erase_runs(connection, (runs.c.user == user) | (after_namespace == f"/{user}"))


def write_runs(connection: Connection, changed: Iterable[Run], erased: Mapping[str, float]) -> None:
    rest = (
        run
        if (run.first_submitted or run.submitted) > erased_at(run.user, erased)
        else replace(run, **_ERASED)
        for run in changed
    )
    while batch := list(islice(rest, IDS_AT_ONCE)):
        delete_runs(connection, runs.c.id.in_([run.id for run in batch]))
        connection.execute(runs.insert(), [asdict(run) for run in batch])


def erase_runs(connection: Connection, where: ColumnElement[bool]) -> int:
    return connection.execute(runs.update().where(where).values(_ERASED)).rowcount


def delete_runs(connection: Connection, where: ColumnElement[bool]) -> int:
    return connection.execute(runs.delete().where(where)).rowcount


def first_submitted(connection: Connection) -> float:
    return connection.scalar(select(func.min(runs.c.submitted))) or 0


def last_seen(connection: Connection) -> float:
    return connection.scalar(select(func.max(runs.c.last_seen))) or 0


def gaps_in(connection: Connection) -> list[Gap]:
    if not inspect(connection).has_table(gaps.name):  # as at revision 1
        return []
    return [Gap(**row) for row in connection.execute(select(gaps)).mappings()]


def note_gap(connection: Connection, gap: Gap) -> None:
    delete_gap(connection, gap)
    connection.execute(gaps.insert().values(cause=str(gap.cause), since=gap.since, until=gap.until))


def delete_gap(connection: Connection, gap: Gap) -> None:
    connection.execute(gaps.delete().filter_by(cause=str(gap.cause), since=gap.since))


def erasures_in(connection: Connection) -> dict[str, float]:
    return {row.user_hash: row.time for row in connection.execute(select(erasures))}


def note_erasure(connection: Connection, user_hash: str, at: float) -> None:
    connection.execute(erasures.delete().where(erasures.c.user_hash == user_hash))
    connection.execute(erasures.insert().values(user_hash=user_hash, time=at))


def erased_at(user: str, erased: Mapping[str, float]) -> float:
    """Return when a user was erased, or -1. That also covers their name where `unchecked`."""
    return max(erased.get(_hash(name), -1) for name in {user, user.rpartition("/")[2]})


def _hash(user: str) -> str:
    return sha256(user.encode()).hexdigest()


def _exists(file: Path) -> bool:
    try:
        return file.exists()
    except OSError:
        return True  # it may, and opening it will say what is wrong


def _capacity_at(connection: Connection, at: float) -> dict[str, int]:
    latest = (
        select(capacity.c.model, func.max(capacity.c.time).label("time"))
        .where(capacity.c.time <= at)
        .group_by(capacity.c.model)
        .subquery()
    )
    same = (capacity.c.model == latest.c.model) & (capacity.c.time == latest.c.time)
    return {row.model: row.gpus for row in connection.execute(select(capacity).join(latest, same))}
