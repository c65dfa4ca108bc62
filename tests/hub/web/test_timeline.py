"""The figures behind the GPU page's timeline."""

import math
from dataclasses import replace

import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.reservation import WEEK, Reservation, Window
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.hub.web.timeline import rows, tracks, with_stops
from gpu_spawner.queue.overview import GpuNode, Holder, Model, Overview, Waiter
from tests.support.records import NAMESPACE, node, pod, snapshot, workload

NOW, HOUR = 1_800_000_000, 3600
MODELS = [Model("T4", "T4", 4, 0, False), Model("A100", "A100", 8, 0, False)]


def holder(ends_at, **models):
    gpus = sum(models.values())
    return Holder(
        namespace="a", name="b", gpus=gpus, nodes=[], pods=[], models=models, ends_at=ends_at
    )


def waiter(starts_by, gpus, *models):
    words = {"reason": "", "message": "", "notice": ""}
    return Waiter(
        namespace="a",
        name="b",
        gpus=gpus,
        position=1,
        models=[*models],
        starts_by=starts_by,
        **words,
    )


def timeline(*reservations, holders=(), line=(), models=MODELS):
    nodes = [GpuNode("big", "A100", "A100", 8, 0, True)]
    seen = Overview("builtin", "", models, nodes, [], [*holders], [*line])
    return {row.title: row for row in rows(seen, reservations, NOW)}


def test_what_is_held_steps_down_as_each_time_limit_is_reached():
    found = timeline(holders=[holder(None, T4=1), holder(NOW + HOUR, T4=2, A100=8)])
    assert found["T4"].held == [((NOW, NOW + HOUR), 3), ((NOW + HOUR, math.inf), 1)]
    assert found["A100"].held == [((NOW, NOW + HOUR), 8)]


def test_a_request_is_in_the_row_of_each_model_that_would_do():
    found = timeline(
        line=[waiter(NOW + HOUR, 2, "T4", "A100"), waiter(None, 1, "T4"), waiter(NOW, 0)]
    )
    assert {title: row.starts for title, row in found.items()} == {
        "T4": [(NOW + HOUR, 1, 2), (math.inf, 1, 1)],
        "A100": [(NOW + HOUR, 1, 2)],
    }


def test_a_long_line_is_merged_without_losing_a_request_or_promising_one_too_soon():
    times = [NOW + 100 * place for place in range(1500)]
    starts = timeline(line=[waiter(at, 1, "T4") for at in times])["T4"].starts
    assert len(starts) <= 24
    started = 0
    for start in starts:
        started += start.requests
        assert started == sum(at <= start.by for at in times)
    assert started == len(times)


def test_a_weekly_reservation_shows_its_next_window_and_maintenance_the_gpus_of_its_node():
    found = timeline(
        Reservation("class", NOW - 3 * WEEK + HOUR, HOUR, "vision", 2, "T4", weekly=True),
        Reservation("repair", NOW + HOUR, node="big"),
        Reservation("far-off", NOW + 2 * WEEK, HOUR, "vision", 2, "T4"),
    )
    assert [one[:2] for one in found["T4"].reserved] == [(Window(NOW + HOUR, NOW + 2 * HOUR), 2)]
    assert [one[:2] for one in found["A100"].maintenance] == [(Window(NOW + HOUR, math.inf), 8)]


def test_a_reservation_of_any_model_has_its_own_row_unless_there_is_only_one_model():
    anything = Reservation("class", NOW, HOUR, "vision", 2)
    assert timeline(anything)["Any model"].reserved
    assert timeline(anything, models=MODELS[:1])["T4"].reserved


def test_reservations_that_overlap_do_not_cover_one_another():
    made = [Reservation(str(at), NOW + at * HOUR, 2 * HOUR, "vision", 1, "T4") for at in range(3)]
    found = tracks(timeline(*made)["T4"].reserved)
    assert [[one.reservation.name for one in track] for track in found] == [["0", "2"], ["1"]]


@pytest.mark.parametrize(
    ("stops", "ends"), [(True, [NOW + HOUR, math.inf]), (False, [math.inf])], ids=["stops", "waits"]
)
def test_work_that_a_reservation_will_stop_is_held_only_until_its_window(stops, ends):
    records = [node("t4", gpus=4)]
    for name in ("b", "c"):
        records.append(workload(gpus=2, name=name, phase=Phase.RUNNING, admitted_at=NOW))
        records.append(pod("t4", gpus=2, member=Membership(name)))
    lesson = Reservation("class", NOW + HOUR, HOUR, "vision", 2, stops=stops)
    state = ClusterState(snapshot(*records, reservations=[lesson]))
    holders = [replace(holder(None, T4=2), namespace=NAMESPACE, name=name) for name in ("b", "c")]
    seen = with_stops(Overview("builtin", "", MODELS, [], [], holders, []), state, NOW)
    assert [held.window.end for held in rows(seen, [], NOW)[0].held] == ends
