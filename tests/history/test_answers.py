"""What users and admins are told became of a request."""

from zoneinfo import ZoneInfo

import pytest

from gpu_spawner.history import answers, store
from gpu_spawner.history.report import Period
from gpu_spawner.history.schema import Actor, End, Preemptor, runs
from tests.support.history import HOUR, MARCH, past_run, revision_1

NOW = MARCH + 100 * HOUR
BERLIN = ZoneInfo("Europe/Berlin")
NEVER = {"started": None, "model": ""}


def line(*, for_admin=False, wait=0, **fields):
    run = past_run(20, 3, wait, **{"kind": "notebook", "name": "hub/jupyter-ada", **fields})
    return answers.answer(run, NOW, for_admin=for_admin).line(BERLIN)


def test_a_stopped_server_says_when_why_and_for_what_in_the_readers_zone():
    stop = {"made_way_for": "job", "made_way_for_name": "speech", "warned": MARCH + 22.75 * HOUR}
    assert line(wait=600, ending="reclaimed", gpus=2, model="Tesla-T4", **stop) == (
        "Server jupyter-ada, 2 GPUs (Tesla T4): It ran for 3 hours, from Sun 1 Mar 2026 21:00 CET "
        "to Mon 2 Mar 2026 00:00 CET, after a wait of 10 minutes. It was stopped to make way for "
        "a job of another team, which had a stronger claim to the quota. "
        "A warning was given at Sun 1 Mar 2026 23:45 CET."
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"ending": "time-limit", "time_limit": 3 * HOUR}, "reached its time limit of 3 hours."),
        ({"ending": "time-limit"}, "reached its time limit."),
        ({"ending": "time-limit", "stopped_by": "admin"}, "An admin stopped it."),
        ({"ending": "over-budget"}, "stopped because its budget of GPU-hours was used up."),
        ({"ending": "idle"}, "because its GPU was idle."),
        ({"ending": "idle", "made_way_for": "notebook"}, "idle, so it was stopped to make way for"),
        ({"ending": "stopped"}, "It was stopped on request."),
        ({"ending": "stopped", "stopped_by": "culler"}, "idle culler stopped it"),
        ({"ending": "stopped", "kind": "job"}, "It was cancelled."),
        ({"ending": "evicted"}, "The cluster took its GPUs back."),
        ({"ending": "evicted", "spare": True}, "using spare room, and was stopped to make way"),
        ({"ending": "reclaimed", "made_way_for_name": "vision"}, "other work of the same team"),
        ({"ending": "unknown", "estimated": True}, "to about Mon 2 Mar"),
        ({"ending": "refused", "ended": MARCH + 20 * HOUR, **NEVER}, "21:00 CET. It was refused"),
        ({"ending": "gave-up", **NEVER}, "It waited for 3 hours, from"),
        ({"ending": "gave-up", "stopped_by": "admin", **NEVER}, "An admin took it out of the line"),
        ({"ending": "", "ended": None, "last_seen": NOW}, "It has been running since Sun"),
        ({"ending": "", "ended": None, "last_seen": NOW, **NEVER}, "It has been waiting since Sun"),
        ({"ending": "", "ended": None}, "Nothing has been recorded of it since then."),
        ({"kind": "job", "name": "hub/job-ada-2-17-1-0a1b2c3d"}, "Job 17, 1 GPU (T4):"),
        ({"gpus": 3, "model": "L4=2|T4=1"}, "3 GPUs (L4 and T4):"),
        ({"models": "L4|T4", **NEVER}, "1 GPU (L4 or T4):"),
        ({"model": "amd.com/gpu:MI300X"}, "1 GPU (MI300X):"),
        ({"model": "nvidia.com/gpu"}, "1 GPU:"),
        ({"model": "a\nb\x1b{x}"}, r"(a\u000ab\u001b{x})"),
    ],
)
def test_each_request_is_put_in_words(fields, words):
    assert words in line(**fields)


def test_every_ending_and_every_actor_has_words_of_its_own():
    ran = [line(ending=end) for end in End if end not in (End.REFUSED, End.GAVE_UP)]
    ran += [line(ending="stopped", stopped_by=actor) for actor in Actor]
    assert len(set(ran)) == len(ran)
    assert [one for one in ran if one.endswith("It ended.")] == []


@pytest.mark.parametrize("ending", End)
def test_only_an_admin_is_told_another_teams_name_or_a_reservations(ending):
    for preemptor in Preemptor:
        assert "bo" not in line(ending=ending, made_way_for=preemptor, made_way_for_name="bo")


def test_an_admin_is_told_those_names():
    named = {"for_admin": True, "made_way_for_name": "bo"}
    assert "a server of team bo," in line(ending="reclaimed", made_way_for="notebook", **named)
    assert 'the reservation "bo".' in line(ending="reserved", made_way_for="reservation", **named)


def test_a_users_requests_are_listed_by_their_ends_and_by_period(url):
    history = store.open(url, create=True)
    history.write(
        [
            past_run(1, 50, name="long"),
            past_run(10, name="short"),
            past_run(20, name="refused", ending="refused", **NEVER),
            past_run(0, name="open", ended=None, last_seen=NOW),
            past_run(30, name="other", user="Ada"),
        ]
    )
    with history.reading() as connection:
        latest = answers.latest(connection, "ada", count=3)
        rest = answers.latest(connection, "ada", count=3, skip=3)
        period = Period(MARCH + 15 * HOUR, MARCH + 40 * HOUR, NOW)
        within = answers.in_period(connection, period, runs.c.user == "ada")
    assert [run.name for run in (*latest, *rest)] == ["open", "long", "refused", "short"]
    assert [run.name for run in within] == ["open", "long", "refused"]


def test_the_history_of_an_earlier_release_gives_answers_without_a_migration(tmp_path):
    with store.open(str(revision_1(tmp_path / "old.sqlite"))).reading() as connection:
        found = answers.latest(connection, "ada", count=9)
    assert found
    assert all(": It " in answers.answer(run, NOW, for_admin=True).line(BERLIN) for run in found)
