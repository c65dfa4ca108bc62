"""What those who wait are told: a place of their own, and a time that is worded as what it is."""

import pytest

from gpu_spawner.core.messages import gpu_choice, users
from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.records import node, pod, snapshot, workload

NOW, HOUR = 1_799_150_400, 3600
HOLDER = workload(gpus=1, time_limit=HOUR, phase=Phase.RUNNING, admitted_at=NOW)
FULL = node("only", gpus=1), HOLDER, pod("only", gpus=1, member=Membership(HOLDER.name))


def places(*waiting, **fields):
    return list(places_in(whole_pass(snapshot(*FULL, *waiting, **fields), NOW)).values())


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"phase": Phase.AWAY, "needs_confirmation": True},
        {"phase": Phase.MISSED_OFFER, "needs_confirmation": True, "offer_hold": 300},
        {"not_before": NOW + 60},
    ],
    ids=["waiting", "away", "missed an offer", "pausing"],
)
def test_only_one_of_four_alike_is_first(fields):
    waiting = (workload(gpus=1, created=age, **fields) for age in range(4))
    assert [place.position for place in places(*waiting)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("reclaim", "sentence", "beside_a_model"),
    [
        (False, "Your server starts by 13:01 at the latest.", "starts within"),
        (True, "Your server is expected to start by 13:01.", "expected within"),
    ],
)
def test_only_a_promise_is_worded_as_one(reclaim, sentence, beside_a_model):
    (place,) = places(workload(gpus=1, time_limit=HOUR), reclaim=reclaim)
    assert place.starts_by == NOW + HOUR + 60
    assert users.starts_by("13:01", place.expected) == sentence
    assert beside_a_model in gpu_choice.expected_wait(place.reason, 1, HOUR, place.expected)
