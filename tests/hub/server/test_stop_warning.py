"""Which warnings are sent, and the stop time that each shows."""

from types import SimpleNamespace

import pytest

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.hub.server import idle, stop_warning
from gpu_spawner.hub.server_record import IdleWatch, ServerRecord
from tests.support.records import workload

NOW, MINUTE, HOUR = 1_800_000_000, 60, 3600


@pytest.fixture
def server():
    server = SimpleNamespace(
        record=ServerRecord(run_id="run"), ready=True, gpu_idle_timeout=MINUTE, gpu_idle_keeps=3
    )
    server.advance = lambda record: setattr(server, "record", record)
    return server


def running(**fields):
    return workload(gpus=1, phase=Phase.RUNNING, admitted_at=NOW, **fields)


def id_of(server, stops_at, **fields):
    """The id of the warning, which must show this stop time."""
    warning, id_ = stop_warning.first(server, running(**fields), Settings(), stops_at - MINUTE)
    assert warning.at == stops_at
    return id_


def on_notice(server, minute, cause="reclaimed"):
    at = NOW + minute * MINUTE
    return id_of(server, at, evict_at=at, evict_for=cause)


def found_idle(server, minute):
    at = NOW + minute * MINUTE
    server.advance(server.record.with_idle_watch(IdleWatch(warned_at=at, stops_at=at + MINUTE)))
    return id_of(server, at + MINUTE)


@pytest.mark.parametrize("warn", [on_notice, found_idle])
@pytest.mark.parametrize(
    ("minutes", "notifications"),
    [
        ([1, 3, 10], 1),
        ([1, 11], 2),
        ([1, 7, 13, 19], 2),
        ([9, 2], 2),  # it now stops sooner than its user was told
    ],
)
def test_a_warning_that_comes_back_within_ten_minutes_is_not_sent_again(
    server, warn, minutes, notifications
):
    assert len({warn(server, minute) for minute in minutes}) == notifications


def test_each_cause_is_sent_once(server):
    causes = ["reclaimed", "reserved", "reclaimed", "maintenance", "reserved"]
    assert len({on_notice(server, minute, cause) for minute, cause in enumerate(causes)}) == 3


def test_an_idle_warning_after_keep_it_is_sent(server):
    before = found_idle(server, 1)
    idle.keep(server)
    assert found_idle(server, 3) != before


def test_a_time_limit_warning_after_an_extension_is_sent(server):
    limits = HOUR, HOUR + 5 * MINUTE
    assert len({id_of(server, NOW + limit, time_limit=limit) for limit in limits}) == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"time_limit": HOUR}, "time-limit"),
        ({"evict_at": NOW + HOUR, "evict_for": "over-budget"}, "over-budget"),
    ],
)
def test_a_warning_names_the_budget_that_stops_the_server(server, fields, cause):
    warning, _ = stop_warning.first(server, running(**fields), Settings(), NOW + HOUR - 1, "grant")
    assert (warning.cause, warning.at) == (cause, NOW + HOUR)
    assert 'the budget "grant" is running out' in warning.message


def test_an_end_that_has_been_lifted_is_no_longer_shown():
    assert stop_warning.ends_at(ServerRecord(ends_at=NOW + HOUR), running()) is None
