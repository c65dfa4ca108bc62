"""Where pytimeparse or dateutil would guess, or round, we do not."""

from datetime import UTC, datetime

import pytest

from gpu_spawner.formats.times import DateColumn, parse_duration, parse_time


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (90, 90),
        ("0m", 0),
        ("1.5", 1.5),
        (" 1H 30 m ", 5400),
        ("30m1h", 5400),
        ("1h30", 3630),
        ("1.234h", 4442.4),
        ("2 hours", 7200),
        ("90min", 5400),
        ("1:30:00", 5400),
        ("1-02:00:00", 93_600),
    ],
)
def test_a_length_of_time(written, seconds):
    assert parse_duration(written) == pytest.approx(seconds)


@pytest.mark.parametrize(
    "written",
    [
        "",
        "h",
        "1:30",
        "25:61:61",
        "1.h",
        "1h 1:30",
        "2 hours 30",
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
