"""Reading and writing the history. Every call blocks, so a server makes them in a thread."""

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from hashlib import sha256
from itertools import islice
from pathlib import Path

from sqlalchemy import ColumnElement, Connection, Engine, func, select

from gpu_spawner.history import database
from gpu_spawner.history.database import HistoryError
from gpu_spawner.history.schema import REVISION, Run, capacity, erasures, runs

_IDS_AT_ONCE = 500
_FIELDS = [column for column in runs.c if not column.computed]


def open(url: str, *, create: bool = False) -> "Store":
    """The history at this URL or path, with its tables brought up to date."""
    where = database.parse(url)
    missing = HistoryError(
        f"There is no history in {database.title(where)}. "
        "Give the file or the URL that the hub records to, which its log names when it starts."
    )
    if where.drivername == "sqlite" and not _exists(file := Path(str(where.database))):
        if not create:
            raise missing
        # It says who did what, so it is private. SQLite will say why, if it cannot be made.
        with suppress(OSError):
            file.touch(mode=0o600)
    store = Store(database.connect(where))
    with store.reading() as connection:
        found = database.revision(connection)
    if not (found or create):
        raise missing
    if found != REVISION:
        with store.writing() as connection:
            database.migrate(connection)
    return store


class Store:
    """Any failure of the database is raised as a `HistoryError`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.title = database.title(engine.url)

    def reading(self) -> AbstractContextManager[Connection]:
        return database.transaction(self.engine)

    def writing(self) -> AbstractContextManager[Connection]:
        return database.transaction(self.engine, writes=True)

    def runs(self, *where: ColumnElement[bool]) -> list[Run]:
        with self.reading() as connection:
            found = connection.execute(select(*_FIELDS).where(*where).order_by(runs.c.submitted))
            return [Run(**row) for row in found.mappings()]

    def write(self, changed: Collection[Run]) -> None:
        """Add these runs, in place of any with the same ids. Those of erased users are left out."""
        with self.writing() as connection:
            erased = {row.user_hash: row.time for row in connection.execute(select(erasures))}
            rest = (run for run in changed if run.submitted > _erased_at(run.user, erased))
            while batch := list(islice(rest, _IDS_AT_ONCE)):
                _delete(connection, runs.c.id.in_([run.id for run in batch]))
                _insert(connection, batch)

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
        later = capacity.alias()
        replaced = select(later).where(
            later.c.model == capacity.c.model, later.c.time > capacity.c.time, later.c.time < before
        )
        with self.writing() as connection:
            _delete(connection, runs.c.ended < before)
            connection.execute(capacity.delete().where(replaced.exists()))

    def erase(self, user: str) -> int:
        """Delete all that this user has submitted so far, and return how many runs that was."""
        with self.writing() as connection:
            connection.execute(erasures.delete().where(erasures.c.user_hash == _hash(user)))
            connection.execute(erasures.insert().values(user_hash=_hash(user), time=time.time()))
            after_namespace = func.substr(runs.c.user, func.length(runs.c.user) - len(user))
            return _delete(connection, (runs.c.user == user) | (after_namespace == f"/{user}"))


def _exists(file: Path) -> bool:
    try:
        return file.exists()
    except OSError:
        return True  # it may, and opening it will say what is wrong


def _insert(connection: Connection, new: Iterable[Run]) -> None:
    connection.execute(runs.insert(), [asdict(run) for run in new])


def _delete(connection: Connection, where: ColumnElement[bool]) -> int:
    return connection.execute(runs.delete().where(where)).rowcount


def _capacity_at(connection: Connection, at: float) -> dict[str, int]:
    latest = (
        select(capacity.c.model, func.max(capacity.c.time).label("time"))
        .where(capacity.c.time <= at)
        .group_by(capacity.c.model)
        .subquery()
    )
    same = (capacity.c.model == latest.c.model) & (capacity.c.time == latest.c.time)
    return {row.model: row.gpus for row in connection.execute(select(capacity).join(latest, same))}


def _erased_at(user: str, erased: Mapping[str, float]) -> float:
    """An erasure also covers the name where it is `unchecked`."""
    return max(erased.get(_hash(name), -1) for name in {user, user.rpartition("/")[2]})


def _hash(user: str) -> str:
    return sha256(user.encode()).hexdigest()
