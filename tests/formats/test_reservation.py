"""A Reservation's fields as people type them, and its windows across changes of the clocks."""

import math
from datetime import datetime
from itertools import islice

import pytest

from gpu_spawner.formats.kind import FormatError
from gpu_spawner.formats.reservation import RESERVATIONS, accepted, manifest

SPEC = {"team": "a", "gpus": 2, "from": "2027-03-02 14:00", "for": "2h"}
BERLIN = {"timeZone": "Europe/Berlin"}


def at(text):
    return datetime.fromisoformat(text).timestamp()


NOW = at("2027-03-02 15:00+01:00")  # a Tuesday


def made(**fields):
    return RESERVATIONS.from_json(manifest("r", "ours", SPEC | BERLIN | fields, NOW)).reservation


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2027-03-09 14:00", "2027-03-09 14:00+01:00"),
        (" 2027-03-09T14:00:30 ", "2027-03-09 14:00:30+01:00"),
        ("2027-03-09T14:00:00Z", "2027-03-09 14:00Z"),
        ("2027-03-09 14:00:00-05:00", "2027-03-09 14:00-05:00"),
        ("2027-03-09 14:00 UTC", "2027-03-09 14:00Z"),
        ("2027-03-09 14:00 america/new_york", "2027-03-09 14:00-05:00"),
        ("2027-03-09", "2027-03-09 00:00+01:00"),
        ("2027-3-9 9:05", "2027-03-09 09:05+01:00"),
        ("9 March 2027, 2:30 PM", "2027-03-09 14:30+01:00"),
        ("09.03.2027 14:00", "2027-03-09 14:00+01:00"),
        ("Tue 14:00", "2027-03-09 14:00+01:00"),
        ("Tuesdays at 16:00", "2027-03-02 16:00+01:00"),
        ("thurs 12am", "2027-03-04 00:00+01:00"),
        ("14:00", "2027-03-03 14:00+01:00"),
        ("2 pm", "2027-03-03 14:00+01:00"),
        ("tomorrow 9am", "2027-03-03 09:00+01:00"),
        ("now", "2027-03-02 15:00+01:00"),
        ("in 1h30m", "2027-03-02 16:30+01:00"),
        ("+30d", "2027-04-01 15:00+01:00"),
        ("2027-10-31 02:30", "2027-10-31 02:30+02:00"),
        ("2027-10-31 02:30+01:00", "2027-10-31 02:30+01:00"),
    ],
)
def test_times_as_people_type_them(typed, meant):
    assert made(**{"from": typed}).start == at(meant)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"from": "soon"}, 'spec.from: "soon" is not a time'),
        ({"from": "03/04/2027 14:00"}, "is not a time"),
        ({"from": "Tue 25:00"}, "is not a time"),
        ({"from": "9999-12-31 23:00"}, "out of range"),
        ({"from": "0001-01-01"}, "out of range"),
        ({"from": ""}, "spec.from: it is missing"),
        ({"from": "2027-03-28 02:30"}, "does not exist in Europe/Berlin.*such as 03:30"),
        ({"timeZone": "Europe/Berln"}, 'spec.timeZone: .*Did you mean "Europe/Berlin"'),
        ({"for": "0"}, "spec.for: say how long"),
        ({"for": None}, "spec.for: say how long"),
        ({"for": "7d", "weekly": True}, "shorter than 7d"),
        ({"gpus": 0}, "spec.gpus"),
        ({"team": " "}, "spec.team: it is missing"),
        ({"node": "gpu-1"}, "spec.node: maintenance takes a whole node"),
        ({"grace": "a bit"}, "spec.grace"),
        ({"weakly": True}, "unknown field `weakly`"),
    ],
)
def test_a_bad_field_is_named(fields, words):
    with pytest.raises(FormatError, match=words):
        made(**fields)


@pytest.mark.parametrize(
    "starts",
    [
        ["2027-03-23 14:00+01:00", "2027-03-30 14:00+02:00", "2027-04-06 14:00+02:00"],
        ["2027-03-21 02:30+01:00", "2027-03-28 03:30+02:00", "2027-04-04 02:30+02:00"],
        ["2027-10-24 02:30+02:00", "2027-10-31 02:30+02:00", "2027-11-07 02:30+01:00"],
    ],
    ids=["forward", "a time that is skipped", "a time that occurs twice"],
)
def test_a_weekly_window_keeps_its_local_time_and_its_length(starts):
    weekly = made(**{"from": starts[0][:16]}, weekly=True)
    windows = [(at(start), at(start) + 7200) for start in starts]
    assert list(islice(weekly.windows(NOW), 3)) == windows
    assert [weekly.window(end - 1) for _, end in windows] == windows
    assert weekly.window(windows[1][1]) == windows[2]


def test_maintenance_with_no_length_lasts_until_it_is_cancelled():
    assert made(team=None, gpus=None, node="gpu-1", **{"for": None}).window(NOW).end == math.inf


def test_an_edit_stays_in_force_but_stops_no_work_until_it_is_checked():
    def in_force(state, generation):
        document = {
            "metadata": {"name": "r", "generation": generation},
            "spec": SPEC | {"stopRunning": True},
            "status": {"state": state, "observedGeneration": 1},
        }
        return [one.stops for one in accepted([RESERVATIONS.from_json(document)])]

    assert [in_force("Accepted", 1), in_force("Accepted", 2)] == [[True], [False]]
    assert in_force("Refused", 1) == in_force("Pending", 1) == []
