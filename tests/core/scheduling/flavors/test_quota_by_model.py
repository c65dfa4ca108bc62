"""Needs, and quota by model."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.dra import CLASS_RESOURCE
from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.flavors.model_labels import ModelLabels
from gpu_spawner.core.scheduling.queries.explain import quota_problems
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.manifests import GPU, model
from tests.support.records import (
    amounts,
    changed,
    node,
    pod,
    pod_set,
    quota,
    snapshot,
    starts_by,
    verdict,
    workload,
)

NOW = 10_000
PRODUCT = "nvidia.com/gpu.product"
NODES = (
    node("t4", gpus=2, labels=model("Tesla-T4", 15360)),
    node("v100", gpus=2, labels=model("V100", 32768)),
    node("a100", gpus=2, labels=model("A100", 40960)),
)


def tree(hard=True, **models):
    return (
        quota("root", gpus=6),
        quota("a", "root", gpus=6, models=models, hard=hard),
        quota("b", "root"),
    )


def asking(*models, gpus=1, memory=0, team="a", **fields):
    return workload(pod_set(gpus=gpus, need=GpuNeed(models, memory * 1024)), team=team, **fields)


def running(on, gpus=1, team="a", **fields):
    """Work that was admitted before there was any quota by model."""
    work = workload(gpus=gpus, team=team, phase=Phase.RUNNING, admitted_at=NOW - 1, **fields)
    return work, pod(on, gpus=gpus, member=Membership(work.name))


def landings(*records, **fields):
    line = whole_pass(snapshot(*NODES, *records, **fields), NOW)
    return [line.allocations.by_key[one.key].spots[0].node for one in line.admitted]


def test_a_need_takes_any_gpu_that_meets_it_and_the_last_of_each_model_last():
    assert landings(*(asking(memory=32, created=n) for n in range(5))) == ["v100", "a100"] * 2


def test_several_models_start_on_whichever_is_free():
    assert landings(pod("t4", gpus=2), asking("Tesla-T4", "A100")) == ["a100"]


def test_a_need_that_no_node_meets_is_told_what_there_is():
    found = verdict(asking(memory=80), snapshot(*NODES))

    assert found.outcome is Outcome.NEVER_FITS
    assert users.explain(found).startswith(
        "You asked for a GPU with 80 GB of memory, but this cluster has none. "
        "Its largest is A100, with 40 GB."
    )
    assert admins.explain(found).endswith("A100 (40 GB), V100 (32 GB), Tesla-T4 (16 GB).")


def test_pods_without_gpus_are_not_held_to_a_need():
    need = GpuNeed(("A100",))
    work = workload(pod_set(gpus=1, need=need), pod_set(cpu=20, need=need))

    assert verdict(work, snapshot(*NODES, node(cpu=32))).admits


def test_work_that_names_no_model_keeps_off_one_whose_quota_is_used_up():
    requests = [asking(created=n) for n in range(6)]

    assert landings(*tree(**{"tesla-t4": 1, "A100": 0}), *requests) == ["t4", "v100", "v100"]


def test_a_model_that_a_quota_node_leaves_out_is_not_limited_there():
    assert landings(*tree(A100=0), asking("A100", team="b")) == ["a100"]


@pytest.mark.parametrize(
    "work", [asking("A100"), workload(pod_set(gpus=1, node_selector={PRODUCT: "A100"}), team="a")]
)
@pytest.mark.parametrize("autoscaler", [False, True])
def test_a_refusal_names_the_model_and_offers_another(work, autoscaler):
    found = verdict(work, snapshot(*NODES, *tree(A100=0, V100=0), autoscaler=autoscaler))

    assert found.outcome is Outcome.OVER_QUOTA
    assert users.explain(found) == (
        "You asked for 1 A100 GPU, but team a may use none. Choose Tesla T4, which your team may "
        "use, or ask your hub's admin for more quota."
    )
    assert admins.explain(found).endswith("The team may use Tesla-T4.")


def test_a_refusal_prefers_to_offer_a_model_with_quota_left():
    cluster = snapshot(*NODES, *tree(A100=1, V100=0), *running("a100"))

    assert "Choose Tesla T4" in users.explain(verdict(asking("V100"), cluster))


def test_what_ran_before_the_quota_is_charged_by_its_node():
    found = verdict(asking("A100"), snapshot(*NODES, *tree(A100=1), *running("a100")))

    assert users.explain(found) == (
        "Waiting for quota: team a is using 1 of its 1 A100 GPU. Your team has quota left for V100."
    )


def test_a_model_that_no_node_shows_yet_is_on_its_quota_too():
    assert not verdict(asking("H100"), snapshot(*NODES, *tree(H100=0), autoscaler=True)).admits
    assert verdict(asking("H100"), snapshot(*NODES, *tree(H100=1), autoscaler=True)).admits


def test_work_too_large_for_every_model_is_told_so():
    found = verdict(asking(gpus=4), snapshot(*NODES, *tree(A100=0)))

    assert users.explain(found).startswith("You asked for 4 GPUs, but the largest machine has 2.")


def test_pods_that_name_different_models_are_each_charged_for_their_own():
    sets = [pod_set(gpus=1, node_selector={PRODUCT: name}) for name in ("A100", "V100")]
    work = workload(*sets, team="a")

    line = whole_pass(snapshot(*NODES, *tree(A100=1, V100=1), work), NOW)

    charge = line.allocations.by_key[work.key].charge
    assert (charge[GPU], charge["gpu-model/A100"], charge["gpu-model/V100"]) == (2, 1, 1)


def test_the_estimate_is_that_of_the_model_whose_quota_frees_first():
    holders = (*running("a100", time_limit=7200), *running("v100", time_limit=3600))
    work = asking("A100", "V100")

    line = whole_pass(snapshot(*NODES, *tree(A100=1, V100=1), *holders, work), NOW)

    assert starts_by(line) == {work.key: NOW - 1 + 3600 + 60}


def test_a_guarantee_of_a_model_is_reclaimed():
    nodes = (
        quota("root", gpus=6, models={"A100": 2}),
        quota("a", "root", gpus=2, models={"A100": 2}),
    )
    other = quota("b", "root", gpus=4, models={"A100": 0})
    borrower, its_pod = running("a100", gpus=2, team="b")

    line = whole_pass(
        snapshot(*NODES, *nodes, other, borrower, its_pod, asking("A100"), reclaim=True), NOW
    )

    assert list(line.victims) == [borrower.key]


@pytest.mark.parametrize("other_name", ["a100", "nvidia-tesla-a100"])
@pytest.mark.parametrize(("at_root", "for_team"), [(2, 1), (1, 2)])
def test_a_card_with_two_names_in_the_tree_is_on_both_quotas(other_name, at_root, for_team):
    labels = model("A100", 40960) | {"cloud.google.com/gke-accelerator": "nvidia-tesla-a100"}
    root = quota("root", gpus=6, models={"A100": at_root})
    team = quota("a", "root", gpus=6, models={other_name: for_team}, hard=True)
    requests = [asking(created=n) for n in range(3)]

    line = whole_pass(snapshot(node(gpus=4, labels=labels), root, team, *requests), NOW)

    assert len(line.admitted) == 1


@pytest.mark.parametrize(
    ("selector", "outcome"), [(None, Outcome.OVER_QUOTA), ({PRODUCT: "V100"}, Outcome.STARTS_NOW)]
)
def test_pods_that_take_no_affinity_are_charged_for_all_that_they_could_land_on(selector, outcome):
    work = workload(pod_set(gpus=1, node_selector=selector, takes_affinity=False), team="a")

    assert verdict(work, snapshot(*NODES, *tree(A100=0))).outcome is outcome


def test_gpus_of_a_shared_claim_are_on_the_quota():
    work = changed(workload(pod_set(count=2, room_unseen=True), team="a"), demand=amounts(gpus=1))

    assert verdict(work, snapshot(*NODES, *tree(A100=0))).outcome is Outcome.OVER_QUOTA


def test_work_with_a_device_that_only_the_scheduler_can_count_gets_an_affinity():
    work = workload(pod_set(gpus=1, resources={f"{CLASS_RESOURCE}nic": 1}), team="a")

    line = whole_pass(snapshot(*NODES, *tree(A100=0), work), NOW)

    assert line.allocations.by_key[work.key].workload.request.pod_sets[0].need.never == ("A100",)


def test_any_gpu_may_come_from_an_unseen_pool_when_all_that_are_up_are_forbidden():
    work = asking()

    line = whole_pass(snapshot(NODES[2], *tree(A100=0), work, autoscaler=True), NOW)

    assert line.allocations.by_key[work.key].workload.request.pod_sets[0].need.never == ("A100",)


def test_a_model_with_too_little_memory_is_not_offered():
    found = verdict(asking(memory=32), snapshot(*NODES, *tree(A100=0, V100=0)))

    assert (found.outcome, found.obstacle.instead) == (Outcome.OVER_QUOTA, None)


def test_a_guarantee_of_a_model_goes_before_older_work_that_would_borrow_it():
    teams = (
        quota("root", gpus=6),
        quota("a", "root", gpus=3, models={"A100": 2}),
        quota("b", "root", gpus=3, models={"A100": 0}),
    )
    older, owed = asking("A100", gpus=2, team="b", created=1), asking("A100", gpus=2, created=2)

    assert whole_pass(snapshot(*NODES, *teams, older, owed), NOW).admitted == [owed]


def test_workers_that_scale_from_zero_are_charged_for_the_model_that_they_name():
    def ray(name):
        workers = pod_set(gpus=1, count=0, node_selector={PRODUCT: name})
        return changed(workload(pod_set(cpu=1), workers, team="a"), demand=amounts(2, cpu=1))

    allowed, too_many = ray("V100"), ray("A100")

    line = whole_pass(snapshot(*NODES, *tree(A100=1), allowed, too_many), NOW)

    assert line.admitted == [allowed]
    assert line.verdicts[too_many.key].outcome is Outcome.OVER_QUOTA


def test_an_affinity_lets_a_pod_reach_the_unseen_model_that_it_names():
    work = workload(pod_set(gpus=1, node_selector={PRODUCT: "H100"}), team="a")
    cluster = snapshot(*NODES, *tree(A100=0), work, autoscaler=True)

    (held,) = whole_pass(cluster, NOW).allocations.by_key[work.key].workload.request.pod_sets

    assert ModelLabels(cluster).selector_for(held.need, GPU).matches("new", {PRODUCT: "H100"})


def test_a_back_end_that_sets_no_affinity_ignores_it():
    assert verdict(
        asking("A100"), snapshot(*NODES, *tree(A100=0), sets_model_affinity=False)
    ).admits


def test_a_quota_on_a_model_that_no_node_has_is_pointed_out():
    (problem,) = quota_problems(snapshot(*NODES, *tree(**{"Tesla-T5": 1, "a100": 1})))

    assert problem.message.endswith('Did you mean "gpu-model/Tesla-T4"?')


@pytest.mark.parametrize("seed", range(20))
def test_no_team_is_ever_given_more_of_a_model_than_its_quota(seed):
    pick = random.Random(seed).choice
    limits = {name: pick((0, 1, 2)) for name in ("Tesla-T4", "A100")}
    needs = ((), ("A100",), ("Tesla-T4", "V100"), ("Tesla-T4", "A100"))
    requests = [asking(*pick(needs), memory=pick((0, 0, 32)), created=n) for n in range(12)]

    given = Counter(landings(*tree(**limits), *requests))

    assert given["t4"] <= limits["Tesla-T4"]
    assert given["a100"] <= limits["A100"]


@pytest.mark.parametrize(
    "need",
    [
        GpuNeed(memory=32 * 1024),
        GpuNeed(memory=80 * 1024),
        GpuNeed(("a100", "Tesla-T4", "H100")),
        GpuNeed(("not a label!",)),
        GpuNeed(only="V100"),
        GpuNeed(never=("v100",)),
        GpuNeed(memory=32 * 1024, never=("A100",)),
    ],
)
@pytest.mark.parametrize("unlabelled", [(), (node("bare", gpus=1),)])
def test_a_needs_selector_picks_the_nodes_that_meet_it(need, unlabelled):
    nodes = (
        *NODES,
        *unlabelled,
        replace(NODES[0], name="l4", labels={"cloud.google.com/gke-accelerator": "nvidia-l4"}),
    )

    selector = ModelLabels(snapshot(*nodes)).selector_for(need, GPU)

    for one in nodes:
        assert selector.matches(one.name, one.labels) == need.met_on(one.labels, GPU), one.name
