"""A history that a release wrote opens whole."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from sqlalchemy import column, table

from gpu_spawner.history import database, observations, report, schema, store
from tests.history.conftest import url
from tests.support.history import Saving, revision_1

__all__ = ["url"]

FIELDS_OF_1 = schema.Run.__slots__[: schema.Run.__slots__.index("busy_seconds") + 1]


@pytest.mark.parametrize(("by_the_hub", "revision"), [(True, schema.REVISION), (False, "1")])
def test_revision_1(tmp_path, by_the_hub, revision):
    history = store.open(str(revision_1(tmp_path / "history.sqlite")), create=by_the_hub)

    assert history.revision() == revision
    notebook, *others = history.runs()
    assert notebook == schema.Run(
        *("1f0c", "notebook", "hub/jupyter-ada", "ada", "vision", 2),
        *(1772323200, 1772326860, 1772323260, 1772326860, "idle", False),
        *("Tesla-T4", "Tesla-T4|NVIDIA-L4", 4000, 2**34, 900),
    )
    assert [(run.kind, run.started, run.ended, run.ending, run.estimated) for run in others] == [
        ("wrapper", 1772323300, 1772330500, "unknown", True),
        ("notebook", None, 1772323400, "refused", False),
        ("model", 1772323500, None, "", False),
    ]
    with history.reading() as connection:
        assert connection.execute(schema.capacity.select()).all() == [(1772323000, "Tesla-T4", 4)]
        assert list(store.erasures_in(connection).values()) == [1772330000]


@pytest.mark.parametrize("revision", ["1", "2"])
def test_an_earlier_revision_is_read_as_it_is_and_then_migrated_whole(
    url, revision, tmp_path, monkeypatch
):
    runs = store.open(str(revision_1(tmp_path / "sample.sqlite"))).runs()
    with monkeypatch.context() as earlier:
        earlier.setattr(database, "REVISION", revision)
        with store.Store(database.parse(url)).writing() as connection:
            database.migrate(connection)
            rows = [{field: asdict(run)[field] for field in FIELDS_OF_1} for run in runs]
            connection.execute(table(schema.runs.name, *map(column, FIELDS_OF_1)).insert(), rows)

    def read(history):
        period = report.Period.parse("", "", 1772400000)
        with history.reading() as connection:
            listed = list(report.list_runs(connection, period))
            held = sum(one.held for one in report.tally(connection, period))
        return sorted(history.runs(), key=lambda run: run.id), listed, held

    before = read(by_a_command := store.open(url))
    assert by_a_command.revision() == revision
    assert (before[0], len(before[1]), before[2]) == (runs, 3, 7200 + 7200 + 7000)
    by_the_hub = store.open(url, create=True)
    assert read(by_the_hub) == before
    assert by_the_hub.revision() == schema.REVISION
    by_the_hub.write([later := replace(runs[0], priority=-5, spare=True, stopped_by="admin")])
    assert by_the_hub.runs()[0] == later


def test_what_the_last_release_had_not_saved_is_saved_after_the_upgrade(tmp_path):
    file, spool = revision_1(tmp_path / "history.sqlite"), tmp_path / observations.SPOOL_FILE
    shutil.copy(Path(__file__).with_name("unsaved-1.json"), spool)

    Saving(file, tmp_path).save()

    *earlier, run = store.open(str(file)).runs()
    assert (len(earlier), spool.exists()) == (4, False)
    assert (run.user, run.model, run.ending) == ("di", "NVIDIA-L4", "idle")
    assert (run.started - run.submitted, run.ended - run.started) == (60, 600)
    assert run.models == "Tesla-T4|NVIDIA-L4"
