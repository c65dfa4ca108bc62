"""The history in the hub's own database server, and the file that it had before."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from sqlalchemy import event, make_url

from gpu_spawner.cli import main
from gpu_spawner.history import database, importing, observations, schema, store
from gpu_spawner.history.database import FILE_NAME
from gpu_spawner.history.observations import Backlog, Observation
from gpu_spawner.history.schema import Run
from tests.support.history import Saving, drop, lost, past_run, revision_1

PASSWORD_VARIABLES = {"postgresql": "PGPASSWORD", "mysql": "MYSQL_PWD"}


@pytest.fixture(params=["postgres", pytest.param("mysql", marks=pytest.mark.soak)])
def url(request):
    return request.getfixturevalue(request.param).new_database()


@pytest.fixture
def hub(url, tmp_path):
    return Saving(url, tmp_path)


@pytest.fixture
def file(tmp_path):
    return tmp_path / FILE_NAME


def contents(history):
    with history.reading() as connection:
        others = (schema.capacity, schema.erasures)
        return history.runs(), *(sorted(connection.execute(one.select())) for one in others)


def test_the_last_releases_file_is_brought_in_whole_and_once(hub, file, caplog):
    runs, *rest = contents(store.open(str(revision_1(file))))
    before = file.read_bytes()

    with caplog.at_level(logging.INFO):
        for _ in range(2):
            hub.save()
            hub.restart()

    closed = [run if run.ended else observations.lost(run) for run in runs]
    assert contents(store.open(hub.url)) == (closed, *rest)
    assert caplog.text.count("Brought 4 runs from") == 1
    assert (file.exists(), Path(f"{file}.imported").read_bytes()) == (False, before)
    assert hub.lacks() == ""


def test_a_kill_leaves_all_of_a_file_or_none_and_doubles_nothing(url, file):
    source, history = store.open(str(file), create=True), store.open(url, create=True)
    source.write([past_run(start) for start in range(store.IDS_AT_ONCE + 1)])
    source.note_capacity(1, {"T4": 2})
    whole, copy = contents(source), file.read_bytes()

    @event.listens_for(history.engine, "after_cursor_execute")
    def die(connection, _cursor, statement, *_):
        if statement.startswith(f"INSERT INTO {schema.capacity.name}"):
            connection.connection.dbapi_connection.close()
            raise SystemExit

    with pytest.raises(SystemExit):
        importing.bring_in(file, history)
    event.remove(history.engine, "after_cursor_execute", die)
    assert (contents(history), file.read_bytes()) == (([], [], []), copy)

    for _ in range(2):  # as after a kill between the commit and the renaming
        file.write_bytes(copy)
        importing.bring_in(file, history)
        assert contents(history) == whole


def test_work_that_was_running_at_the_move_is_one_run(hub, file):
    running = past_run(ended=None, ending="", busy_seconds=60)
    store.open(str(file), create=True).write([running])
    seen = replace(running, last_seen=running.last_seen + 90, busy_seconds=5)

    hub.writer.save(Backlog({running.id: [Observation(seen)]}))

    assert store.open(hub.url).runs() == [replace(seen, busy_seconds=65)]


def row(submitted, started, last_seen, ending="", **fields):
    run = Run("uid", "wrapper", "job", "ada", "vision", 1, submitted, last_seen, started)
    return replace(run, ended=last_seen if ending else None, ending=ending, **fields)


LATE = {
    "it still runs": (
        row(1, 5, 10, busy_seconds=4),
        row(1, 2, 20, busy_seconds=1),
        [row(1, 5, 20, busy_seconds=4)],
    ),
    "it has started since": (row(1, None, 10), row(1, 15, 20), [row(1, 15, 20)]),
    "it has run again since": (
        row(1, 5, 10),
        row(1, 15, 20),
        [row(1, 5, 10, "unknown", id="uid/10.000000", estimated=True), row(10, 15, 20)],
    ),
    "it had ended": (
        row(1, 5, 10, "finished"),
        row(1, 2, 20, "finished", estimated=True),
        [replace(row(1, 5, 10, "finished"), last_seen=20)],
    ),
}


@pytest.mark.parametrize(("in_file", "recorded", "expected"), LATE.values(), ids=LATE)
def test_a_late_file_joins_what_the_hub_has_seen_since(tmp_path, file, in_file, recorded, expected):
    history = store.open(str(tmp_path / "server"), create=True)
    history.write([recorded])
    for _ in range(2):
        store.open(str(file), create=True).write([in_file])
        importing.bring_in(file, history)
        assert history.runs() == expected


def test_a_user_who_was_erased_on_either_side_stays_erased(url, file):
    source, history = store.open(str(file), create=True), store.open(url, create=True)
    for one, erased in ((source, "ada"), (history, "bo")):
        one.write([past_run(user=user) for user in ("ada", "bo", "cy")])
        one.erase(erased)

    importing.bring_in(file, history)

    assert sorted(run.user for run in history.runs()) == [*[""] * 4, "cy", "cy"]


def test_a_damaged_file_is_left_alone_and_holds_up_no_run(hub, file):
    store.open(str(file), create=True).write([past_run(start) for start in range(100)])
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])

    hub.save(200)

    assert f"{file} cannot be brought into" in hub.writer.import_problem
    assert hub.lacks().startswith("Earlier runs are missing")
    assert len(store.open(hub.url).runs()) == 1
    file.write_bytes(whole)
    hub.restart()
    hub.save()
    assert (hub.lacks(), len(store.open(hub.url).runs())) == ("", 101)


@pytest.mark.parametrize(("backed_up", "lacks"), [((1, 5), ""), ((1,), lost(2, 6))])
def test_a_backup_closes_as_much_of_a_gap_as_it_covers(hub, file, backed_up, lacks):
    hub.save(1, 5)
    drop(hub.url)
    hub.save(9)

    store.open(str(file), create=True).write([past_run(start) for start in backed_up])
    hub.save()

    assert hub.lacks() == lacks


def test_the_commands_reach_the_server_as_the_hubs_config_does(url, tmp_path, monkeypatch):
    store.open(url, create=True).write([past_run(gpus=3)])
    whole = make_url(url)
    bare = whole._replace(password=None).render_as_string()
    variable = PASSWORD_VARIABLES[whole.get_backend_name()]
    password = (
        f"import os; os.environ[{variable!r}] = {whole.password!r}"
        if variable == "PGPASSWORD"
        else f"c.JupyterHub.db_kwargs['connect_args'] = {{'password': {whole.password!r}}}"
    )
    (tmp_path / "jupyterhub_config.py").write_text(
        f"print('Loading values')\nc.JupyterHub.db_url = {bare!r}\n"
        f"c.JupyterHub.db_kwargs = {{'pool_size': 9, 'isolation_level': 'AUTOCOMMIT'}}\n{password}"
    )
    monkeypatch.chdir(tmp_path)

    for options, environment in (([], None), (["--db", bare], whole.password)):
        result = CliRunner().invoke(
            main, ["usage", "-o", "json", *options], env={variable: environment}
        )
        assert [row["gpu_hours"] for row in json.loads(result.stdout)] == [3], result.output


@pytest.mark.parametrize(
    ("hub_url", "expected"),
    [
        ("sqlite:////srv/hub/jupyterhub.sqlite", f"sqlite:////srv/hub/{FILE_NAME}"),
        ("sqlite://", f"sqlite:///{Path.cwd() / FILE_NAME}"),
        ("postgresql+psycopg2://hub@db/hub?sslmode=require",) * 2,
        ("mariadb+pymysql://hub@db/hub", "mysql+pymysql://hub@db/hub"),
    ],
)
def test_the_default_follows_the_hubs_database(hub_url, expected):
    assert database.default_for(make_url(hub_url), {}).url == make_url(expected)
