"""How long requests like a user's have waited lately."""

import pytest

from gpu_spawner.history import store
from gpu_spawner.history.waits import LATELY, Likeness, past_waits
from tests.support.history import HOUR, MARCH, past_run

NOW = MARCH + 100 * HOUR
ONE = Likeness(1, team="vision")


def started(*minutes, **fields):
    return [past_run(50, wait=60 * wait, **fields) for wait in minutes]


def unmet(*minutes, **fields):
    fields = {"started": None, "model": "", "ending": "gave-up", **fields}
    return [past_run(50, 0, wait=60 * wait, **fields) for wait in minutes]


def waiting(*minutes):
    since = [NOW - 60 * wait for wait in minutes]
    return [unmet(0, submitted=at, last_seen=NOW, ended=None, ending="")[0] for at in since]


def summary(url, runs):
    history = store.open(str(url), create=True)
    history.write(runs)
    with history.reading() as connection:
        return past_waits(connection, NOW)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "history.sqlite"


def test_it_says_what_it_rests_on_and_promises_nothing(url):
    assert summary(url, [*started(*range(10, 110, 10)), *unmet(1)]).of(ONE) == (
        "In the last 14 days, 11 requests like yours in your team had to wait, and 1 gave up. "
        "A typical wait was 50 minutes, and a long one 90 minutes. "
        "These are past waits, not a promise."
    )


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        (started(3, 4, 5, 6, 90), "had to wait. A typical wait was 5 minutes. These"),
        ([*started(3, 4, 5, 6, 90), *started(*[0] * 50)], "5 requests"),
        ([*started(3, 4, 5, 60, 90), *unmet(30, 30, 30)], "A typical wait was 60 minutes"),
        ([*started(3, 4, 5, 60, 90), *waiting(30, 30, 30)], "wait. A typical wait was 60 minutes"),
        ([*started(30, 40, 50), *unmet(1, 1, 1, 1)], "A typical wait was 40 minutes"),
        ([*started(3), *unmet(20, 30, 40, 50)], "Most got no turn, in waits of up to 50 minutes"),
    ],
    ids=["median", "prompt starts", "gave up late", "still waiting", "gave up early", "no turn"],
)
def test_a_wait_that_did_not_end_in_a_start_counts_as_at_least_so_long(file, runs, words):
    assert words in summary(file, runs).of(ONE)


@pytest.mark.parametrize(
    "fifth",
    [
        started(0),
        started(5, spare=True),
        started(5, kind="model"),
        started(5, gpus=2),
        started(5, models="L4", model="L4"),
        started(5, gpu_memory=40960),
        started(5, submitted=NOW - LATELY - 900, started=NOW - LATELY - 1),
        unmet(5, ending="refused"),
        unmet(5, ending="over-budget"),
        waiting(5),
    ],
)
def test_nothing_is_said_of_too_few_like_requests(file, fifth):
    assert summary(file, [*started(5, 5, 5, 5), *fifth]).of(ONE) == ""


def test_a_team_with_too_few_is_told_of_everybodys(file):
    waits = summary(file, [*started(*[5] * 5), *started(*[60] * 6, team="speech")])
    assert "in your team had to wait. A typical wait was 5 minutes" in waits.of(ONE)
    assert "11 requests like yours had to wait" in waits.of(Likeness(1, team="new"))


def test_each_choice_of_models_has_its_own_waits(file):
    waits = summary(file, [*started(*[5] * 5), *started(*[60] * 5, models="T4|L4", model="L4")])
    assert "60 minutes" in waits.of(Likeness(1, "l4|t4"))
    assert "5 minutes" in waits.of(ONE)
    assert waits.of(Likeness(1, "T4")) == ""


def test_naming_the_only_model_is_like_naming_none(file):
    waits = summary(file, [*started(5, 5, 5), *started(5, 5, models="T4")])
    assert "5 requests" in waits.of(ONE)
    assert waits.of(ONE._replace(models="T4")) == waits.of(ONE)
    assert waits.of(ONE._replace(models="L4")) == ""
