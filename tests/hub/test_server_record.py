"""A server's phases, and what of its record is saved."""

import json

import pytest

from gpu_spawner.hub.server_record import TRANSITIONS, IdleWatch, ServerPhase, ServerRecord

STARTING = ServerRecord(last_ending="It was idle.", cancellation="You left.").begin("run")
WAITING = STARTING.with_start_accepted({"gpu": 1}).join_line({"gpu": 1})
ADMITTED = WAITING.admit(waited_until=100, ends_at=200).with_gpus_given("Your server has 1 T4.")
RUNNING = (
    ADMITTED.finish_start()
    .with_idle_watch(IdleWatch(warned_at=150))
    .with_warning("idle", 150)
    .with_notification("a")
)
RUNNING_IN_LINE = WAITING.keep_place(since=50).finish_start()


@pytest.mark.parametrize(
    ("record", "phase", "after_a_restart"),
    [
        (STARTING, "STARTING", "RUNNING"),
        (STARTING.finish_start(), "RUNNING", "RUNNING"),
        (WAITING, "WAITING", "INTERRUPTED"),
        (WAITING.give_up_gpus(), "STARTING", "RUNNING"),
        (ADMITTED, "ADMITTED", "INTERRUPTED"),
        (RUNNING, "RUNNING", "RUNNING"),
        (WAITING.keep_place(since=50), "STARTING_IN_LINE", "RUNNING_IN_LINE"),
        (RUNNING_IN_LINE.begin_switch(), "SWITCHING", "RUNNING_IN_LINE"),
        (RUNNING_IN_LINE.begin_switch().call_off_switch(), "RUNNING_IN_LINE", "RUNNING_IN_LINE"),
    ],
)
def test_a_restart_of_the_hub_keeps_what_was_saved_and_ends_any_start(
    record, phase, after_a_restart
):
    state = json.loads(json.dumps(record.to_state()))
    restored = ServerRecord.from_state(state, active=True)

    assert (record.phase.name, restored.phase.name) == (phase, after_a_restart)
    assert restored.to_state() == record.to_state()
    assert ServerRecord.from_state(state, active=False).phase is ServerPhase.STOPPED


def test_every_phase_has_its_transitions():
    assert TRANSITIONS.keys() == set(ServerPhase)


def test_a_transition_that_the_phase_does_not_allow_is_a_bug():
    with pytest.raises(RuntimeError, match="from RUNNING to SWITCHING"):
        RUNNING.begin_switch()


def test_a_start_that_outlives_its_server_does_not_bring_it_back():
    stopped = WAITING.stop()
    assert stopped.admit(100, 200).finish_start() == stopped


def test_a_stop_keeps_only_what_the_next_start_or_its_user_needs():
    assert RUNNING.with_ending("It was idle.").stop().to_state() == {
        "run_id": "run",
        "last_ending": "It was idle.",
        "notified": ["a"],
    }
    assert WAITING.stop().options_in_line == {"gpu": 1}
    assert ADMITTED.stop().options_in_line == {}


def test_the_last_ending_is_told_until_a_start_is_accepted():
    assert (STARTING.last_ending, STARTING.cancellation) == ("It was idle.", "")
    assert WAITING.last_ending == ""


def test_the_first_reason_for_losing_a_place_stands():
    assert (
        RUNNING_IN_LINE.with_place_lost("first").with_place_lost("second").kept_place.lost
        == "first"
    )
