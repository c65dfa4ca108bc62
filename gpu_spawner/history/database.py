"""Connecting to the history's database, and bringing its tables up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, make_url
from sqlalchemy import column as sql_column
from sqlalchemy import table as sql_table
from sqlalchemy.exc import ArgumentError, DBAPIError

from gpu_spawner.history.schema import REVISION, VERSION_TABLE

FILE_NAME = "gpu-history.sqlite"
_PATIENCE = 5  # seconds to wait for a connection or a lock


class HistoryError(Exception):
    """The history cannot be used. The message says why, and never holds a password."""


def parse(text: str) -> URL:
    """A database URL, or the path of an SQLite file."""
    text = text.strip()
    try:
        url = make_url(text) if "://" in text else URL.create("sqlite", database=text)
    except (ArgumentError, ValueError):
        url = None
    if url and url.drivername in ("postgres", "postgresql"):
        # SQLAlchemy's default driver depends on its version. Some hub images have only psycopg2.
        old_only = find_spec("psycopg2") and not find_spec("psycopg")
        return url.set(drivername="postgresql+psycopg2" if old_only else "postgresql+psycopg")
    if url and url.get_backend_name() == "postgresql":
        return url
    if url and url.drivername == "sqlite" and url.database and url.database != ":memory:":
        return url.set(database=str(Path(url.database).expanduser().absolute()))
    raise HistoryError(
        "The history needs an SQLite file or a PostgreSQL database. Give a URL such as "
        f"sqlite:////srv/jupyterhub/{FILE_NAME} or postgresql://user:password@host/database."
    )


def title(url: URL) -> str:
    """Where it is, with no password. The query could hold one too."""
    if url.drivername == "sqlite":
        return str(url.database)
    return url.set(drivername="postgresql", query={}).render_as_string()


def connect(url: URL) -> Engine:
    """It keeps no connection open, so a server that restarts or a file that moves is no trouble."""
    is_file = url.drivername == "sqlite"
    options = (
        {"timeout": _PATIENCE, "isolation_level": None}
        if is_file
        else {"connect_timeout": _PATIENCE, "tcp_user_timeout": 6000 * _PATIENCE}
    )
    try:
        engine = create_engine(url, poolclass=NullPool, connect_args=options, hide_parameters=True)
    except (ImportError, ArgumentError) as error:
        raise HistoryError(
            f"The driver for {title(url)} is missing ({error}). "
            "Run `pip install 'gpu-spawner[postgres]'`."
        ) from None
    event.listen(engine, "begin", _begin_sqlite if is_file else _begin_postgres)
    return engine


def _begin_sqlite(connection: Connection) -> None:
    # Without this, what was erased could still be read from the file's free pages.
    connection.exec_driver_sql("PRAGMA secure_delete = ON")
    # Python's driver begins no transaction for CREATE TABLE, so a kill could leave half a schema.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")


def _begin_postgres(connection: Connection) -> None:
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_PATIENCE}s'")
    if connection.get_execution_options().get("writes"):
        # One writer at a time, as in SQLite, so that an erasure and a write cannot cross.
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock(hashtext('{VERSION_TABLE}'))")


@contextmanager
def transaction(engine: Engine, *, writes: bool = False) -> Iterator[Connection]:
    try:
        with engine.execution_options(writes=writes).begin() as connection:
            yield connection
    except DBAPIError as error:
        cause = str(error.orig).strip().partition("\n")[0].rstrip(".")
        raise HistoryError(f"The history in {title(engine.url)} cannot be used: {cause}.") from None


def revision(connection: Connection) -> str:
    """The version of its tables, or nothing if it has none."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return ""
    return connection.scalar(sql_table(VERSION_TABLE, sql_column("version_num")).select()) or ""


def migrate(connection: Connection) -> None:
    # Alembic is slow to import, and is needed only once in each release.
    from alembic import command, config, util

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "gpu_spawner.history:migrations")
    try:
        command.upgrade(settings, REVISION)
    except util.CommandError:
        raise HistoryError(
            f"The history in {title(connection.engine.url)} was written by a later release of "
            "gpu-spawner. Upgrade this one to use it."
        ) from None
