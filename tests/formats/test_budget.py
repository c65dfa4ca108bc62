from datetime import datetime

import pytest

from gpu_spawner.core.model.budget import Account, Charge, Every, Spending
from gpu_spawner.formats.budget import BUDGETS, manifest
from gpu_spawner.formats.kind import FormatError
from tests.support.budgets import budget

NOW = 1_799_107_200  # Tuesday 5 January 2027
SPENDING = Spending(
    NOW, {"ann": Account(90.5, NOW, frozenset({Charge("a", 2, NOW - 0.25, 3600, placed=False)}))}
)


def made(**typed):
    return manifest("grant", "ours", {"team": "lab", "hours": "20"} | typed, NOW)


def test_what_a_person_types_is_stored_plainly():
    typed = {"hours": "12.5h", "every": "Week", "eachUser": True, "timeZone": "europe/berlin"}
    assert made(**typed)["spec"] == typed | {
        "team": "lab",
        "hours": 12.5,
        "every": "week",
        "timeZone": "Europe/Berlin",
    }
    assert BUDGETS.from_json(made(every="once")).budget.every is Every.ONCE


@pytest.mark.parametrize(
    ("until", "ends"),
    [
        ("2027-06-30", "2027-07-01T00:00+02:00"),
        ("30 June 2027", "2027-07-01T00:00+02:00"),
        ("2027-03-28", "2027-03-29T00:00+02:00"),
        ("2027-06-30 00:00", "2027-06-30T00:00+02:00"),
        ("2027-06-30 14:00 Asia/Tokyo", "2027-06-30T14:00+09:00"),
        ("in 2h", "2027-01-05T02:00Z"),
    ],
)
def test_a_date_is_the_last_day_and_a_time_is_the_end(until, ends):
    found = BUDGETS.from_json(made(until=until, timeZone="Europe/Berlin"))
    assert (found.fault, found.budget.until) == ("", datetime.fromisoformat(ends).timestamp())


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("team", " "),
        *(("hours", value) for value in ("", "-1", "nan", "1e99", "lots", "5d", True)),
        ("every", "fortnight"),
        ("until", "soon"),
        ("until", "2020-01-01"),
        ("timeZone", "Europe/Berlim"),
        ("eachUser", "some"),
    ],
)
def test_a_mistake_names_its_field(field, value):
    with pytest.raises(FormatError, match=rf"^spec\.{field}: "):
        made(**{field: value})


def test_one_with_a_mistake_is_kept_for_its_team():
    found = BUDGETS.from_json(budget(team="lab", every="week", timeZone="Mars")).budget
    assert (found.team, found.every) == ("lab", Every.WEEK)
    assert found.fault.startswith("spec.timeZone: ")
    salvaged = BUDGETS.salvage(budget(team="lab") | {"status": {"at": "x"}}, "status.at")
    assert (salvaged.budget.team, salvaged.readable, bool(salvaged.fault)) == ("lab", False, True)


@pytest.mark.parametrize(
    ("edit", "is_kept"),
    [
        ({"hours": 40, "until": "2030-01-01", "timeZone": "Asia/Tokyo"}, True),
        ({"team": "other"}, False),
        ({"every": "month"}, False),
        ({"model": "A100"}, False),
        ({"eachUser": False}, False),
    ],
)
def test_what_has_been_spent_outlasts_any_edit_that_counts_the_same_work(edit, is_kept):
    written = BUDGETS.from_json(budget(eachUser=True)).with_spending(SPENDING)
    written["spec"] |= edit
    found = BUDGETS.from_json(written).budget.spending
    assert found == (SPENDING if is_kept else Spending(NOW))
