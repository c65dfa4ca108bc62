"""A Reservation's fields as people type them, and its windows across changes of the clocks."""

import math
from datetime import UTC, datetime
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
        ({"for": 2}, 'spec.for: "2" needs a unit'),
        ({"for": "1:30"}, "spec.for: .*Write 1h30m"),
        ({"grace": 15}, "spec.grace: .*needs a unit"),
        ({"timeZone": "PST"}, "not a time zone. Name a zone, such as America/Los_Angeles"),
        ({"timeZone": "Berlin"}, "such as Europe/Berlin"),
        ({"timeZone": "UTC+5:30"}, "such as Asia/Kolkata"),
        ({"from": "Tue 14:00 EDT"}, "such as America/New_York"),
        ({"from": "2027-07-06 14:00 EST"}, "never changes to summer time.*America/New_York"),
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


def stored(spec, status=None, **metadata):
    document = {"metadata": {"name": "r", "generation": 1} | metadata, "spec": SPEC | spec}
    return RESERVATIONS.from_json(document | {"status": status})


@pytest.mark.parametrize(
    ("fields", "zone"),
    [
        ({"from": "2027-03-09 14:00 EST"}, "America/New_York"),
        ({"timeZone": "mst"}, "America/Denver or America/Phoenix"),
        ({"timeZone": "GMT"}, "Europe/London"),
        ({"timeZone": "Etc/GMT+8"}, "America/Los_Angeles"),
        ({"from": "2027-03-09T14:00-05:00", "timeZone": ""}, "America/New_York"),
        ({"from": "2027-03-09T14:00-05:00"} | BERLIN, "America/New_York"),
    ],
)
def test_a_weekly_window_at_a_fixed_offset_is_told_of_a_real_zone(fields, zone):
    assert made(**fields)
    assert zone in stored(fields | {"weekly": True}).fault
    with pytest.raises(FormatError, match=f"spec.timeZone: .*{zone}"):
        made(**fields, weekly=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"timeZone": "CET"},
        {"timeZone": "Etc/UTC"},
        {"timeZone": "Asia/Tokyo"},
        {"from": "2027-03-09T14:00Z", "timeZone": ""},
        {"from": "2027-03-09T14:00+01:00"} | BERLIN,
    ],
)
def test_a_weekly_window_may_be_in_utc_or_at_its_zones_own_offset(fields):
    assert made(**fields, weekly=True).weekly
    assert not stored(fields | {"weekly": True}).fault


def test_one_that_was_accepted_stays_in_force_though_its_wording_would_be_refused():
    spec = {"from": "2027-03-02 14:00 EST", "for": 1800, "weekly": True, "stopRunning": True}
    found = stored(spec, {"state": "Accepted", "observedGeneration": 1})

    (record,) = accepted([found])
    assert (record.start, record.length, record.stops) == (at("2027-03-02 19:00Z"), 1800, True)
    assert (found.fault, found.doubt) == ("", stored(spec).fault)


BEGUN = {"state": "Accepted", "observedGeneration": 1, "acceptedFrom": "2027-01-12T14:00:00Z"}
EDITED = {
    "generation": 2,
    "managedFields": [
        {"time": "2027-02-01T00:00:00Z"},
        {"time": "2027-03-01T00:00:00Z", "subresource": "status"},
    ],
}


@pytest.mark.parametrize(
    ("spec", "status", "metadata", "not_before"),
    [
        ({}, None, {}, "2027-01-01"),
        ({}, None, EDITED, "2027-02-01"),
        ({}, None, {"generation": 2}, "2027-03-02 14:00"),
        ({}, BEGUN, EDITED, "2027-01-12 14:00"),
        ({}, BEGUN | {"state": "Refused"}, EDITED, "2027-01-12 14:00"),
        ({"weekly": True}, BEGUN, EDITED, "2027-01-05 14:00"),
        ({}, BEGUN | {"acceptedFrom": "2027-06-01T00:00:00Z"}, EDITED, "2027-02-01"),
        ({"from": "2026-01-01"}, {"state": "Accepted"}, EDITED, "2026-01-01"),
        ({"from": "2026-01-01"}, {"state": "Ended"}, EDITED, "2026-01-01"),
    ],
    ids=[
        "seen late",
        "an edit that is seen late",
        "an edit at an unknown time",
        "under way",
        "under way, after a bad edit",
        "weekly and under way",
        "accepted, but not begun",
        "accepted by the first release",
        "ended, and made longer",
    ],
)
def test_a_start_is_past_by_when_it_was_written_unless_it_had_begun(
    spec, status, metadata, not_before
):
    found = stored(spec, status, creationTimestamp="2027-01-01T00:00:00Z", **metadata)
    assert (
        found.not_before(NOW) == datetime.fromisoformat(not_before).replace(tzinfo=UTC).timestamp()
    )
