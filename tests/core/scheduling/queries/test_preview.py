import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.queries.preview import longest_to_start_now
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.records import changed, node, pod, snapshot, workload

MINUTE, HOUR = 60, 3600
NOW = 1000


def one_of_two_gpus_held_for(seconds):
    """Work that needs both waits for it."""
    holder = workload(gpus=1, phase=Phase.RUNNING, admitted_at=NOW, time_limit=seconds)
    running = pod("n", gpus=1, member=Membership(holder.name))
    return node("n", gpus=2), holder, running, workload(gpus=2, created=NOW, first_seen=1)


@pytest.mark.parametrize(
    ("held", "longest"),
    [
        (90, None),
        (20 * MINUTE, 15 * MINUTE),
        (70 * MINUTE, HOUR),
        (100 * MINUTE, 90 * MINUTE),
        (5 * HOUR + MINUTE, 5 * HOUR),
    ],
)
def test_the_longest_round_length_that_ends_before_the_work_ahead_starts(held, longest):
    request = workload(gpus=1, time_limit=8 * HOUR, created=NOW + 1, first_seen=2)
    records = one_of_two_gpus_held_for(held)
    assert longest_to_start_now(whole_pass(snapshot(*records), NOW), request) == longest


def test_the_offer_still_starts_a_minute_later_and_the_whole_limit_does_not():
    request = workload(gpus=1, time_limit=8 * HOUR, created=NOW + 1, first_seen=2)
    records = one_of_two_gpus_held_for(61 * MINUTE)
    longest = longest_to_start_now(whole_pass(snapshot(*records), NOW), request)
    short = changed(request, time_limit=longest)
    assert whole_pass(snapshot(*records, short), NOW + MINUTE).admitted == [short]
    assert whole_pass(snapshot(*records, request), NOW).admitted == []


def test_no_length_helps_where_there_is_no_room():
    line = whole_pass(snapshot(*one_of_two_gpus_held_for(HOUR)), NOW)
    assert longest_to_start_now(line, workload(gpus=2, time_limit=8 * HOUR)) is None
