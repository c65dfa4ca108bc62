"""Batch work, where `nvidia.com/gpu` is a whole card on one node and a share on another."""

from dataclasses import replace

import pytest

from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Item
from gpu_spawner.core.quota.owner import HUB_LABEL
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from tests.support.manifests import GPU, model
from tests.support.records import node, pod, pod_set, pool, quota, snapshot, workload

WHOLE = node("whole", gpus=2, labels=model("A100", 40536))
SHARED = node("shared", gpus=8, cpu=32, labels=model("T4-SHARED", 15360))
BUSY = pod("whole", gpus=2)


def batch(gpus=1, team="", **fields):
    pods = pod_set(gpus=gpus, **fields)
    pods = replace(pods, placement=replace(pods.placement, several=(GPU,) * (gpus > 1)))
    return workload(pods, team=team, items=(Item("batch/v1", "Job", "work"),))


def fate(work, *records, **fields):
    """The node that it starts on, or else its outcome."""
    line = whole_pass(snapshot(work, *records, **fields), 0)
    if (outcome := line.verdicts[work.key].outcome) is not Outcome.STARTS_NOW:
        return outcome
    return line.allocations.by_key[work.key].spots[0].node


@pytest.mark.parametrize(
    "labels",
    [
        model("T4-SHARED"),
        model("A100-MIG-1g.5gb"),
        {f"{GPU}.replicas": "4"},
        WHOLE.labels | {f"{GPU}.sharing-strategy": "mps"},
        {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"},
    ],
)
def test_it_gets_a_whole_card_and_waits_for_one(labels):
    divided = replace(SHARED, labels=labels)
    assert fate(batch(), WHOLE, divided) == "whole"
    assert fate(batch(), WHOLE, divided, BUSY) is Outcome.WAITS_FOR_CAPACITY
    assert fate(batch(), divided) == "shared"


@pytest.mark.parametrize(
    "work",
    [
        batch(need=GpuNeed(("t4-shared", "A100"))),
        batch(node_selector={f"{GPU}.product": "T4-SHARED"}),
        batch(cpu=16),
        batch(count=3),
        workload(gpus=1, items=(Item("v1", "Pod", "server"),), labels={HUB_LABEL: "hub"}),
    ],
    ids=["names it", "selects it", "fits no other node", "too many for the cards", "a notebook"],
)
def test_a_share_goes_to_work_that_asks_for_it_or_could_not_run_otherwise(work):
    assert fate(work, WHOLE, SHARED, BUSY) == "shared"


def test_several_shares_do_not_stand_in_for_several_cards():
    assert fate(batch(gpus=4), WHOLE, SHARED) is Outcome.NEVER_FITS


@pytest.mark.parametrize(("allowed", "expected"), [(0, "shared"), (1, "whole")])
def test_a_team_that_may_have_no_whole_card_gets_a_share(allowed, expected):
    tree = quota("root", gpus=9), quota("a", "root", gpus=9, models={"A100": allowed}, hard=True)
    assert fate(batch(team="a"), WHOLE, SHARED, *tree) == expected


@pytest.mark.parametrize(
    ("reserved", "expected"),
    [("", "shared"), ("T4-SHARED", "shared"), ("A100", Outcome.WAITS_FOR_CAPACITY)],
)
def test_a_team_can_use_the_shares_that_its_reservation_counts(reserved, expected):
    reservations = [Reservation("class", 0, 3600, team="a", gpus=1, model=reserved)]
    work = batch(team="a")
    assert fate(work, WHOLE, SHARED, BUSY, reservations=reservations) == expected


def test_work_that_may_have_either_takes_a_time_slice_last():
    assert fate(workload(gpus=1), WHOLE, SHARED) == "whole"


def test_a_pool_of_whole_cards_grows_for_it():
    pools = [pool(gpus=1)]
    assert fate(batch(), SHARED, pools=pools, scale_up=True) is Outcome.NEEDS_SCALE_UP
    assert fate(batch(), SHARED, pools=pools) == "shared"


def test_nothing_is_predicted_that_the_back_end_cannot_enforce():
    assert fate(batch(), WHOLE, SHARED, BUSY, sets_model_affinity=False) == "shared"


def test_waiting_work_follows_whole_cards_as_they_come_and_go():
    work = batch()
    state = ClusterState(snapshot(work, SHARED))
    for nodes, held in (((SHARED, WHOLE), True), ((SHARED,), False)):
        state = state.after(snapshot(work, *nodes), Changes())
        assert state.shape_of(work).pod_sets[0].need.whole is held
