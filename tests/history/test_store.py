import json
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from click.testing import CliRunner
from sqlalchemy import event, select

from gpu_spawner.cli import main
from gpu_spawner.history import database, observations, schema, store
from gpu_spawner.history.database import HistoryError
from gpu_spawner.history.observations import Backlog, Observation
from gpu_spawner.history.schema import Run

RUN = Run("a", "notebook", "hub/jupyter-ada", "ada", "vision", 1, 10.25, 30, 20, 30, "stopped")


def test_the_migrations_make_the_tables_that_the_code_expects(url):
    with pytest.raises(HistoryError, match="There is no history"):
        store.open(url)
    with store.open(url, create=True).reading() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": schema.VERSION_TABLE}
        )
        missing = {index.name for _, index in compare_metadata(context, schema.metadata)}
    too_wide = {"gpu_spawner_runs_by_owner", "gpu_spawner_runs_unmet"}
    assert missing == (too_wide if url.startswith("mysql") else set())


@pytest.mark.soak
def test_a_kill_at_any_statement_of_the_migrations_is_recovered_from(url):
    history, allowed = store.Store(database.parse(url)), 0

    @event.listens_for(history.engine, "after_cursor_execute")
    def die(connection, _cursor, statement, *_):
        if statement.lstrip().startswith(("CREATE", "INSERT", "UPDATE")):
            made.append(statement)
            # What MySQL has committed is not made again, so it is killed after each new CREATE.
            if len(made) > allowed or (url.startswith("mysql") and "CREATE" in statement):
                raise InterruptedError

    while history.revision() != schema.REVISION:
        made, allowed = [], allowed + 1
        with suppress(InterruptedError):
            history.create()

    assert allowed > 8
    event.remove(history.engine, "after_cursor_execute", die)
    history.write([RUN])
    assert history.runs() == [RUN]


def test_retention_keeps_open_runs_and_the_capacity_that_still_held(url):
    history = store.open(url, create=True)
    history.write([RUN, replace(RUN, id="open", ended=None), replace(RUN, id="late", ended=99)])
    for at, gpus in ((1, {"T4": 2}), (2, {"T4": 4}), (3, {"T4": 4}), (60, {})):
        history.note_capacity(at, gpus)

    history.prune(before=50)

    assert {run.id for run in history.runs()} == {"open", "late"}
    with history.reading() as connection:
        assert sorted(connection.execute(select(schema.capacity))) == [(2, "T4", 4), (60, "T4", 0)]


def test_an_erased_user_stays_erased_until_they_submit_again(url):
    history, other = store.open(url, create=True), replace(RUN, id="b", user="bo", name="hub/bo")
    history.write([RUN, other])

    result = CliRunner().invoke(main, ["erase", "ada", "--db", url])

    assert result.output == 'Erased 1 run of "ada" from the history.\n'
    assert "://" in url or b"jupyter-ada" not in Path(url).read_bytes()
    history.write([RUN, later := replace(RUN, id="c", submitted=time.time() + 1)])
    erased = replace(RUN, user="", name="(erased)")
    assert sorted(history.runs(), key=lambda run: run.id) == [erased, other, later]


def test_erasing_a_user_covers_their_name_where_it_was_unchecked(url):
    names = ("bätch/ada", "batch/Ada", "batch/nevada", "da", "Ada", "ada ", "ädä", "\N{SNAKE}")
    history, all_runs = store.open(url, create=True), [replace(RUN, id=n, user=n) for n in names]
    history.write(all_runs)

    assert history.erase("ada") == 1

    history.write(all_runs)
    assert {run.user for run in history.runs()} == {"", *names[1:]}


def test_a_backlog_comes_back_whole_from_its_spool(tmp_path):
    backlog = Backlog(capacity=[(1.5, {"T4": 2})], census=(1.5, {"a"}))
    backlog.add(Observation(replace(RUN, models="\ud800", gpus=10**30), in_line=True))

    observations.write_spool(file := tmp_path / observations.SPOOL_FILE, backlog)

    assert (observations.read_spool(file), file.stat().st_mode & 0o077) == (backlog, 0)
    assert json.loads(file.read_text()).keys() == {"sightings", "capacity", "census"}
    file.write_text('{"sightings": ')
    assert not observations.read_spool(file)


def test_nothing_that_a_user_can_write_blocks_the_record(url):
    history, backlog = store.open(url, create=True), Backlog()
    backlog.add(
        Observation(replace(RUN, user="é" * 9000, models="\0\ud800", gpus=10**30, cpu=10**30))
    )
    backlog.save(history)
    assert [run.gpus for run in history.runs()] == [2**31 - 1]


def test_a_later_releases_tables_are_left_alone(url):
    with store.open(url, create=True).writing() as connection:
        connection.exec_driver_sql(f"UPDATE {schema.VERSION_TABLE} SET version_num = '99'")
    with pytest.raises(HistoryError, match="a later release"):
        store.open(url, create=True)


def test_there_is_one_writer_at_a_time(url, monkeypatch):
    monkeypatch.setattr(database, "_PATIENCE", 1)
    monkeypatch.setitem(database._CONNECT_ARGS["pysqlite"], "timeout", 0)
    history = store.open(url, create=True)
    with history.writing(), pytest.raises(HistoryError, match="lock"):
        history.erase("ada")
    assert history.erase("ada") == 0


def test_a_full_database_loses_nothing(tmp_path):
    history, backlog = store.open(str(tmp_path / "history"), create=True), Backlog()
    for index in range(600):
        backlog.add(Observation(replace(RUN, id=str(index))))

    def fill(connection, _):
        connection.execute("PRAGMA max_page_count = 1")

    event.listen(history.engine, "connect", fill)
    with pytest.raises(HistoryError, match="full"):
        backlog.save(history)
    event.remove(history.engine, "connect", fill)
    backlog.save(history)

    assert len(history.runs()) == 600


@pytest.mark.parametrize("kind", ["postgres", pytest.param("mysql", marks=pytest.mark.soak)])
def test_an_error_does_not_show_the_password(request, kind):
    server = request.getfixturevalue(kind)
    url = server.new_database().replace(server.password, "s3cret") + "?password=s3cret"
    with pytest.raises(HistoryError, match=r"authentication failed|used: Access denied") as raised:
        store.open(url)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("text", ["oracle://db/x", "sqlite://", ":memory:", "postgresql://h:p/x"])
def test_a_url_that_cannot_be_used_gets_an_example(text):
    with pytest.raises(HistoryError, match="Give a URL such as"):
        database.parse(text)
