"""Connecting to the history's database, and bringing its tables up to date."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect, make_url
from sqlalchemy import column as sql_column
from sqlalchemy import table as sql_table
from sqlalchemy.exc import ArgumentError, DBAPIError

from gpu_spawner.history.schema import REVISION, VERSION_TABLE

FILE_NAME = "gpu-history.sqlite"
_PATIENCE = 5  # seconds to wait for a connection or a lock

# SQLAlchemy's default driver may not be the one that is installed. The first is in our extras.
_DRIVERS = {
    "postgresql": {"psycopg": "psycopg", "psycopg2": "psycopg2"},
    "mysql": {"pymysql": "pymysql", "MySQLdb": "mysqldb"},
}
_LIBPQ = {"connect_timeout": _PATIENCE, "tcp_user_timeout": 6000 * _PATIENCE}
_MYSQL = {"connect_timeout": _PATIENCE, "read_timeout": 300, "write_timeout": 6 * _PATIENCE}
_CONNECT_ARGS: dict[str, Mapping[str, Any]] = {
    "pysqlite": {"timeout": _PATIENCE, "isolation_level": None},
    "psycopg": _LIBPQ,
    "psycopg2": _LIBPQ,
    "pymysql": _MYSQL,
    "mysqldb": _MYSQL,
}
# The hub's `db_kwargs` that say how to get in. The rest tune a pool and transactions of its own.
_SHARED_WITH_HUB = ("connect_args", "creator", "module", "plugins")


class HistoryError(Exception):
    """The history cannot be used. The message says why, and never holds a password."""


@dataclass(frozen=True, slots=True)
class Address:
    """Where a history is, with any arguments for `create_engine` that it takes to get there."""

    url: URL
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def file(self) -> Path | None:
        return sqlite_file(self.url)

    @property
    def title(self) -> str:
        return title(self.url)


def parse(text: str) -> Address:
    """Return the address in a database URL, or in the path of an SQLite file."""
    text = text.strip()
    try:
        url = _usual(make_url(text)) if "://" in text else URL.create("sqlite", database=text)
    except (ArgumentError, ValueError):
        url = None
    if url and url.drivername == "sqlite" and (file := sqlite_file(url)):
        return Address(url.set(database=str(file)))
    if not url or url.get_backend_name() not in _DRIVERS:
        raise HistoryError(
            "The history needs an SQLite file, or a PostgreSQL or MySQL database. Give a URL such "
            f"as sqlite:////srv/jupyterhub/{FILE_NAME} or postgresql://user:password@host/database."
        )
    if drivers := _DRIVERS.get(url.drivername):
        installed = [driver for module, driver in drivers.items() if find_spec(module)]
        url = url.set(drivername=f"{url.drivername}+{[*installed, *drivers.values()][0]}")
    if url.get_backend_name() == "mysql" and url.password is None:
        # PostgreSQL's drivers read PGPASSWORD by themselves, but PyMySQL does not read this.
        url = url.set(password=os.environ.get("MYSQL_PWD"))
    return Address(url)


def default_for(hub_url: URL, hub_options: Mapping[str, Any]) -> Address:
    """Return the hub's own database if that is on a server, and otherwise a file beside it."""
    url = _usual(hub_url)
    if url.get_backend_name() not in _DRIVERS:
        return parse(str(directory_of(hub_url) / FILE_NAME))
    return Address(url, {key: hub_options[key] for key in _SHARED_WITH_HUB if key in hub_options})


def directory_of(hub_url: URL) -> Path:
    """Return where a hub with this database keeps our files."""
    file = sqlite_file(hub_url)
    return file.parent if file else Path.cwd()


def sqlite_file(url: URL) -> Path | None:
    is_file = url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:")
    return Path(str(url.database)).expanduser().absolute() if is_file else None


def _usual(url: URL) -> URL:
    """Return the URL under SQLAlchemy's name for its dialect. MySQL's serves MariaDB too."""
    backend, plus, driver = url.drivername.partition("+")
    backend = {"postgres": "postgresql", "mariadb": "mysql"}.get(backend, backend)
    return url.set(drivername=backend + plus + driver)


def title(url: URL) -> str:
    """Return where a database is, without the password or the query, which could hold one."""
    if url.drivername == "sqlite":
        return str(url.database)
    parts = url.username, None, url.host, url.port, url.database
    return URL.create(url.get_backend_name(), *parts).render_as_string()


def connect(address: Address) -> Engine:
    """Return an engine that keeps no connection, so a server may restart or a file move."""
    url, backend = address.url, address.url.get_backend_name()
    try:
        given = address.options.get("connect_args", {})
        arguments = {**_CONNECT_ARGS.get(url.get_driver_name(), {}), **given}
        arguments.pop("autocommit", None)
        if backend == "mysql":
            # What MySQL calls utf8 would refuse some names.
            arguments["charset"] = "utf8mb4"
        options = {**address.options, "connect_args": arguments}
        engine = create_engine(url, poolclass=NullPool, hide_parameters=True, **options)
    except (ImportError, ArgumentError) as error:
        extra = "mysql" if backend == "mysql" else "postgres"
        raise HistoryError(
            f"The driver for {address.title} is missing ({error}). "
            f"Run `pip install 'gpu-spawner[{extra}]'`."
        ) from None
    begin = {"sqlite": _begin_sqlite, "postgresql": _begin_postgres, "mysql": _begin_mysql}
    event.listen(engine, "begin", begin[backend])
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


def _begin_mysql(connection: Connection) -> None:
    # By default, GROUP_CONCAT cuts its result at 1,024 bytes and raises no error.
    connection.exec_driver_sql(
        f"SET SESSION group_concat_max_len = {2**30}, "
        f"lock_wait_timeout = {_PATIENCE}, innodb_lock_wait_timeout = {_PATIENCE}"
    )
    if connection.get_execution_options().get("writes"):
        # The lock is the whole server's, and lasts until the connection closes after the commit.
        name = f"LEFT(CONCAT('{VERSION_TABLE}.', DATABASE()), 64)"
        if not connection.exec_driver_sql(f"SELECT GET_LOCK({name}, {_PATIENCE})").scalar():
            raise _unusable(connection.engine, "another writer has locked it")


@contextmanager
def transaction(engine: Engine, *, writes: bool = False) -> Iterator[Connection]:
    try:
        with engine.execution_options(writes=writes).begin() as connection:
            yield connection
    except DBAPIError as error:
        # MySQL's drivers put a number before the message.
        message = error.orig.args[-1] if error.orig and error.orig.args else error.orig
        raise _unusable(engine, str(message).strip().partition("\n")[0].rstrip(".")) from None


def _unusable(engine: Engine, cause: str) -> HistoryError:
    return HistoryError(f"The history in {title(engine.url)} cannot be used: {cause}.")


def revision(connection: Connection) -> str:
    """Return the version of the history's tables, or nothing if it has none."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return ""
    found = connection.scalar(sql_table(VERSION_TABLE, sql_column("version_num")).select()) or ""
    if found and not (found.isdecimal() and int(found) <= int(REVISION)):
        raise HistoryError(
            f"The history in {title(connection.engine.url)} was written by a later release of "
            "gpu-spawner. Upgrade this one to use it."
        )
    return found


def migrate(connection: Connection) -> None:
    # Alembic is slow to import, and is needed only once in each release.
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "gpu_spawner.history:migrations")
    command.upgrade(settings, REVISION)
