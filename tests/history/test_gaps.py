"""A report that lacks runs says so, and no other does."""

import os
import resource
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

from gpu_spawner.history import observations, schema, store
from gpu_spawner.history.database import FILE_NAME, HistoryError
from gpu_spawner.history.report import iso
from tests.support.history import HOUR, MARCH, Saving, drop, lost, past_run


@pytest.fixture
def hub(url, tmp_path):
    return Saving(url, tmp_path / "hub")


@pytest.fixture
def file(tmp_path):
    return tmp_path / FILE_NAME


@pytest.fixture
def on_file(file, tmp_path):
    return Saving(file, tmp_path / "hub")


def empty(url):
    with store.open(url).writing() as connection:
        connection.execute(schema.runs.delete())


@contextmanager
def full_disk():
    """No file can grow, or be written to, beyond its first block."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("harm", [empty, drop])
@pytest.mark.parametrize("then", [lambda hub: None, Saving.restart, Saving.replace_pod])
def test_a_loss_is_named_in_every_report_on_its_time(hub, harm, then):
    hub.save(1, 30)
    assert hub.lacks() == ""

    harm(hub.url)
    then(hub)
    hub.save(100)

    assert hub.lacks() == hub.lacks("2026-03-02", "2026-03-03") == lost(1, 31)
    assert hub.lacks("2026-03-03") == hub.lacks(until="2026-03-01") == ""
    hub.restart()
    hub.save(200)
    assert hub.lacks() == lost(1, 31)


@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 0)])
def test_a_file_that_is_lost_twice_is_made_again_and_says_so(on_file, file, harm, caplog):
    on_file.save(1)
    for _ in range(2):
        harm(file)
        on_file.save()
        assert on_file.lacks() == lost(1, 2)
    assert caplog.text.count(lost(1, 2)) == 2
    assert file.stat().st_mode & 0o077 == 0


def test_a_report_need_not_wait_for_the_hub_to_notice(on_file):
    on_file.save(1)
    empty(on_file.url)
    assert on_file.lacks() == lost(1, 2)


def test_a_restored_backup_lacks_only_what_came_after_it(on_file, file):
    on_file.save(1)
    backup = file.read_bytes()
    on_file.save(5)
    file.write_bytes(backup)
    on_file.save()
    assert on_file.lacks() == lost(2, 6)


def test_an_erasure_is_no_loss_and_hides_none(hub):
    hub.save(1, user="bo")
    hub.save(2, user="ada")
    store.open(hub.url).erase("ada")
    assert hub.lacks() == ""
    hub.save()
    assert hub.lacks() == ""
    empty(hub.url)
    assert hub.lacks() == lost(1, 3)


def test_runs_and_gaps_past_their_retention_are_no_loss(on_file, file):
    on_file.save(1)
    file.unlink()
    on_file.save(2)
    on_file.retention = HOUR
    for _ in range(2):
        on_file.restart()
        on_file.save()
        assert (on_file.lacks(), store.open(on_file.url).runs()) == ("", [])


def test_runs_that_a_full_disk_holds_up_are_missing_until_they_are_saved(on_file):
    on_file.save(1)
    with full_disk(), pytest.raises(HistoryError):
        on_file.save(*range(30, 60))

    assert on_file.lacks().startswith(f"Runs since {iso(MARCH + 31 * HOUR)} are missing")
    assert on_file.lacks(until="2026-03-02") == ""
    on_file.save()
    assert (on_file.lacks(), len(store.open(on_file.url).runs())) == ("", 31)


@pytest.mark.parametrize(
    ("runs", "then", "saved"),
    [(1, Saving.restart, 2), (30, Saving.restart, 1), (1, Saving.replace_pod, 1)],
    ids=["spooled", "too many for the spool", "the spool went with the pod"],
)
def test_a_restart_that_drops_unsaved_runs_leaves_a_gap(on_file, runs, then, saved):
    on_file.save(1)
    with full_disk(), pytest.raises(HistoryError):
        on_file.save(*range(30, 30 + runs))
    assert (on_file.directory / observations.SPOOL_FILE).exists() == (runs == 1)

    then(on_file)
    on_file.restart()
    on_file.save()

    assert len(store.open(on_file.url).runs()) == saved
    dropped = f"Runs from {iso(MARCH + 31 * HOUR)} to " in on_file.lacks()
    assert dropped == bool(on_file.lacks()) == (saved == 1)


@pytest.mark.parametrize(("silent_for", "said"), [(10, False), (HOUR, True)])
def test_a_hub_that_has_gone_silent_shows_without_its_receipt(on_file, silent_for, said):
    run = replace(past_run(), ended=None, last_seen=time.time() - silent_for)
    store.open(on_file.url, create=True).write([run])
    assert (f"since {iso(run.last_seen)}" in on_file.lacks()) == said
