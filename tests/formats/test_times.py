"""Where pytimeparse or dateutil would guess, or round, we do not."""

from datetime import UTC, datetime

import pytest

from gpu_spawner.formats.times import (
    DateColumn,
    parse_change,
    parse_duration,
    parse_seconds,
    parse_time,
)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (0, 0),
        (3600, 3600),
        ("0m", 0),
        ("10m", 600),
        (" 1H 30 m ", 5400),
        ("30m1h", 5400),
        ("1h30", 5400),
        ("2 hours 30", 9000),
        ("1m30", 90),
        ("1d12", 129_600),
        ("1 hour, 30 minutes", 5400),
        ("1 hour and 30 mins", 5400),
        ("PT1H30M", 5400),
        ("2 weeks", 1_209_600),
        ("1-02:30", 95_400),
        ("1.234h", 4442.4),
        ("2 hours", 7200),
        ("90min", 5400),
        ("1:30:00", 5400),
        ("1-02:00:00", 93_600),
    ],
)
def test_a_length_of_time(written, seconds):
    assert parse_duration(written) == parse_seconds(written) == pytest.approx(seconds)


@pytest.mark.parametrize("written", [2, "2", " 1.5 ", 90, 2880])
def test_a_small_number_needs_a_unit_unless_the_field_is_in_seconds(written):
    assert parse_seconds(written) == float(written)
    with pytest.raises(ValueError, match=f"needs a unit. Write {str(written).strip()}h, "):
        parse_duration(written)


@pytest.mark.parametrize("parse", [parse_duration, parse_seconds, parse_change])
def test_hours_and_minutes_are_not_told_from_minutes_and_seconds(parse):
    with pytest.raises(ValueError, match=r"needs a unit\. Write 1h30m or 1m30s"):
        parse("1:30")


def test_a_change_is_seconds_as_a_number_and_needs_a_unit_as_text():
    assert [*map(parse_change, (600, -600, "+2 hours", "-90min"))] == [600, -600, 7200, -5400]
    with pytest.raises(ValueError, match="needs a unit"):
        parse_change("-2")


@pytest.mark.parametrize(
    "written",
    [
        "",
        "h",
        "PT",
        "1-2",
        "1-02:61:00",
        "25:61:61",
        "1.h",
        "1h 1:30",
        "-5m",
        "1h-30m",
        "1,5h",
        "1y",
        "nan",
        "9" * 5000,
    ],
    ids=lambda written: written[:10],
)
def test_a_length_that_is_ambiguous_or_malformed_is_refused(written):
    with pytest.raises(ValueError, match="is not a length of time"):
        parse_duration(written)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2027/03/09", "2027-03-09"),
        ("March 9, 2027 at 2pm", "2027-03-09 14:00"),
        ("09-Mar-2027 14 pm", "2027-03-09 14:00"),
        ("9.3.27 14:00:30 pm", "2027-03-09 14:00:30"),
        ("9.3.70", "1970-03-09"),
    ],
)
def test_a_date_reads_alike_when_typed_and_in_a_column(written, meant):
    moment = datetime.fromisoformat(meant).replace(tzinfo=UTC)
    assert parse_time(written, UTC) == moment
    assert DateColumn([written]).seconds(written) == moment.timestamp()


@pytest.mark.parametrize(
    "written",
    [
        "03/04/2027",
        "03/03/2027",
        "03-04-2027",
        "03.14.2027",
        "2027/14/03",
        "09-Mar-27",
        "Mar 9 14",
        "Mar 2027",
        "Tue Mar 2027",
        "9 Mar 0050",
        "9 Mar 2027 9.30",
        "9 Mar 2027 9:00 EST",
        "2027 1 99999999999999999999",
    ],
)
def test_a_date_that_is_ambiguous_or_incomplete_is_refused(written):
    with pytest.raises(ValueError, match="is not a time"):
        parse_time(written, UTC)
    with pytest.raises(ValueError, match="Write seconds, or a date and time"):
        DateColumn([written]).seconds(written)
