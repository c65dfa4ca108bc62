"""Offers that are held while a person decides: one GPU, and a clock that the test moves."""

import pytest

from gpu_spawner.core.model.workload import SWITCH_WITHIN, Phase
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.dispatch.assumed import Arrivals
from gpu_spawner.dispatch.transitions import Transitions
from gpu_spawner.formats.appwrapper.wrapper import (
    AWAY,
    CONFIRMATION,
    HOLD,
    LONGEST_HOLD,
    MOST_OFFERS,
    WRAPPERS,
)
from gpu_spawner.formats.kind import micro_time, seconds
from tests.support.manifests import wrapper
from tests.support.records import NAMESPACE, node, snapshot

ASKS = {CONFIRMATION: "", HOLD: "300"}


class Offers:
    def __init__(self, **annotations_by_name):
        self.now, self.manifests = 1000, {}
        for age, (name, annotations) in enumerate(annotations_by_name.items(), 1):
            manifest = wrapper(name, schedulingSpec={"dispatchDuration": {"limit": 5000}})
            manifest["metadata"] |= {
                "namespace": NAMESPACE,
                "uid": name,
                "creationTimestamp": micro_time(age),
                "annotations": dict(annotations),
            }
            self.manifests[name] = manifest
        self.after(0)

    def __getitem__(self, name):
        return WRAPPERS.from_json(self.manifests[name])

    def annotate(self, name, annotations):
        self.manifests[name]["metadata"]["annotations"] = annotations
        self.after(0)

    def take(self, name):
        self.annotate(name, ASKS | {CONFIRMATION: self[name].offer_id})

    def end(self, name):
        del self.manifests[name]
        self.after(0)

    def after(self, elapsed):
        """Make passes until nothing changes."""
        self.now += elapsed
        for _ in range(10):
            before = [self[name] for name in self.manifests]
            cluster = snapshot(node("only", gpus=1), *(one.workload for one in before))
            self.line, arrivals = whole_pass(cluster, self.now), Arrivals()
            arrivals.note(one.workload for one in before)
            steps = Transitions(self.line, 60, arrivals, {})
            for one in before:
                if not one.status.canrun:
                    self.manifests[one.meta.name]["status"] = steps.waiting(one).to_json()
            if before == [self[name] for name in self.manifests]:
                return
        raise AssertionError("The statuses never settled.")

    @property
    def running(self):
        return [name for name in self.manifests if self[name].status.canrun]

    @property
    def held(self):
        return [name for name in self.manifests if self[name].status.held_until]


def test_a_missed_offer_goes_to_the_next_and_the_place_is_kept():
    offers = Offers(ada=ASKS, bo={}, cy={})
    offers.after(299)
    assert (offers.held, offers.running) == (["ada"], [])

    offers.after(1)
    assert (offers.held, offers.running, offers["ada"].status.missed) == ([], ["bo"], 1)
    assert offers.line.positions.by_key == {f"{NAMESPACE}/ada": 1, f"{NAMESPACE}/cy": 2}

    offers.end("bo")
    assert (offers.held, offers.running) == (["ada"], [])


def test_an_offer_that_is_taken_lasts_until_the_new_request_has_answered():
    offers = Offers(ada=ASKS, bo={})
    offers.after(299)
    offers.take("ada")
    offers.after(60)
    assert (offers.held, offers.running) == (["ada"], [])

    offers.annotate("ada", {CONFIRMATION: ""})
    assert offers.running == []
    offers.annotate("ada", {CONFIRMATION: offers["ada"].offer_id})
    assert offers.running == ["ada"]


def test_an_offer_that_is_taken_and_never_started_ends_too():
    offers = Offers(ada=ASKS, bo={})
    offers.take("ada")
    offers.after(300 + SWITCH_WITHIN)
    assert offers.running == ["bo"]


def test_a_gpu_that_nobody_else_wants_costs_one_offer_and_can_still_be_taken():
    offers = Offers(ada=ASKS)
    for _ in range(3):
        offers.after(1000)
    assert (offers.held, offers["ada"].status.missed) == ([], 1)

    offers.take("ada")
    assert offers.held == ["ada"]


def test_two_who_miss_their_offers_do_not_pass_the_gpu_back_and_forth():
    offers = Offers(ada=ASKS, bo=ASKS, cy={})
    offers.after(300)
    assert offers.held == ["bo"]
    offers.after(300)
    assert offers.running == ["cy"]
    assert [offers[name].workload.phase for name in ("ada", "bo")] == [Phase.WAITING] * 2


def test_nothing_is_held_for_a_submitter_who_has_gone():
    offers = Offers(ada=ASKS, bo={})
    offers.annotate("ada", ASKS | {CONFIRMATION: AWAY})
    assert offers.running == ["bo"]


def test_holds_are_capped_in_length_and_in_number():
    offers = Offers(ada=ASKS | {HOLD: "9" * 5000})
    assert seconds(offers["ada"].status.held_until) == offers.now + LONGEST_HOLD
    for _ in range(MOST_OFFERS):
        offers.after(LONGEST_HOLD + SWITCH_WITHIN)
        offers.take("ada")
    assert (offers.held, offers.running) == ([], [])


@pytest.mark.parametrize("value", ["", "soon", "-1", "1.5"])
def test_a_hold_that_cannot_be_read_holds_up_nobody(value):
    offers = Offers(ada=ASKS | {HOLD: value}, bo={})
    offers.after(5)
    assert offers.running == ["bo"]


def test_nobody_is_promised_a_time_behind_somebody_who_may_take_any_offer():
    offers = Offers(holder={}, ada=ASKS, bo={})
    assert [one.expected for one in offers.line.estimates.values()] == [False, True]
