import pytest

from gpu_spawner.core.model.cluster import PriorityClass
from gpu_spawner.core.model.constraints import CORDON, NOT_READY, Taint, Toleration
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import (
    STARTS_NOW,
    Blind,
    Missing,
    Outcome,
    OutOfService,
    RoomShortfall,
    TooManyPods,
    Unseen,
    Unselected,
    Untolerated,
    Verdict,
    VolumeElsewhere,
)
from gpu_spawner.core.model.workload import Phase
from tests.support.records import (
    GPU,
    ZONE,
    amounts,
    node,
    pod,
    pod_set,
    quota,
    snapshot,
    verdict,
    volume,
    workload,
)


def never(obstacle):
    return Verdict(Outcome.NEVER_FITS, obstacle)


def waits(obstacle):
    return Verdict(Outcome.WAITS_FOR_CAPACITY, obstacle)


def test_free_gpus_on_different_nodes_do_not_add_up():
    cluster = snapshot(node("a", gpus=2), node(gpus=1))
    assert verdict(workload(gpus=2), cluster) == STARTS_NOW
    assert verdict(workload(gpus=3), cluster) == never(RoomShortfall(GPU, 3, 2, "a"))


def test_work_waits_for_room_that_others_hold():
    cluster = snapshot(node("a", gpus=2), pod("a", gpus=1))
    assert verdict(workload(gpus=2), cluster) == waits(RoomShortfall(GPU, 2, 1, "a"))


def test_cpu_is_judged_on_the_nodes_that_have_the_gpus():
    cluster = snapshot(node("a", gpus=1, cpu=4), node(cpu=64))
    assert verdict(workload(gpus=1, cpu=8), cluster) == never(RoomShortfall("cpu", 8000, 4000, "a"))


def test_room_that_a_daemon_holds_is_never_freed():
    cluster = snapshot(node("a", cpu=4), pod("a", cpu=1, resident=True))
    assert verdict(workload(cpu=4), cluster) == never(RoomShortfall("cpu", 4000, 3000, "a"))


def test_all_pods_of_a_workload_must_fit_at_once():
    cluster = snapshot(node("a", gpus=2), node(gpus=1), pod("a", gpus=1))
    assert verdict(pod_set(gpus=1, count=3), cluster) == waits(TooManyPods(3, 2))
    assert verdict(pod_set(gpus=1, count=4), cluster) == never(TooManyPods(4, 3))


def test_a_cluster_without_gpus_says_so_even_to_work_that_is_over_quota():
    cluster = snapshot(node(), quota("default", gpus=1))
    assert verdict(workload(gpus=2), cluster) == Verdict(Outcome.NO_GPUS, Missing(GPU))


def test_another_vendors_gpus_are_no_substitute():
    cluster = snapshot(node(resources={"amd.com/gpu": 8}))
    assert verdict(workload(gpus=1), cluster) == never(Missing(GPU))


def test_a_lasting_taint_refuses_work_that_does_not_tolerate_it():
    cluster = snapshot(node("a", gpus=1, taints=(Taint("team"),)))
    assert verdict(workload(gpus=1), cluster) == never(Untolerated(Taint("team"), "a"))
    assert verdict(pod_set(gpus=1, tolerations=[Toleration("team")]), cluster) == STARTS_NOW


def test_a_selector_that_no_gpu_node_matches_never_fits():
    cluster = snapshot(node(gpus=1), node(labels={"disk": "fast"}))
    assert verdict(pod_set(gpus=1, node_selector={"disk": "fast"}), cluster) == never(Unselected())


@pytest.mark.parametrize(
    "state",
    [
        {"gpus": 1, "taints": (CORDON,)},
        {"gpus": 1, "taints": (NOT_READY,)},
        {"gpus": 1, "taints": (Taint("node.kubernetes.io/unreachable", effect="NoExecute"),)},
        {"gpus": 1, "taints": (Taint("node.cilium.io/agent-not-ready"),)},
        {"gpus": 1, "taints": (Taint("ebs.csi.aws.com/agent-not-ready"),)},
        {"unhealthy": amounts(gpus=1)},
    ],
)
def test_a_node_that_is_out_of_service_makes_work_wait_rather_than_refuse(state):
    assert verdict(workload(gpus=1), snapshot(node("a", **state))) == waits(OutOfService("a"))


@pytest.mark.parametrize(
    ("at_home", "expected"),
    [
        ([node(gpus=1, labels={ZONE: "a"})], STARTS_NOW),
        ([node(labels={ZONE: "a"})], never(VolumeElsewhere("home", "a"))),
        (
            [node("busy", gpus=1, labels={ZONE: "a"}), pod("busy", gpus=1)],
            waits(VolumeElsewhere("home", "a")),
        ),
    ],
)
def test_the_zone_of_a_volume_is_named_when_it_is_the_obstacle(at_home, expected):
    cluster = snapshot(node(gpus=1, labels={ZONE: "b"}), volume("home", "a"), *at_home)
    assert verdict(pod_set(gpus=1, claims=("home",)), cluster) == expected


def test_a_claim_that_is_not_bound_yet_can_go_anywhere():
    assert verdict(pod_set(gpus=1, claims=("new",)), snapshot(node(gpus=1))) == STARTS_NOW


@pytest.mark.parametrize(
    ("named", "priority_class", "outcome"),
    [
        ("high", PriorityClass("high", 10), Outcome.STARTS_NOW),
        ("", PriorityClass("high", 10, default=True), Outcome.STARTS_NOW),
        ("", PriorityClass("high", 10), Outcome.WAITS_FOR_CAPACITY),
        ("high", PriorityClass("high", 10, preempts=False), Outcome.WAITS_FOR_CAPACITY),
    ],
)
def test_a_priority_class_decides_what_may_be_preempted(named, priority_class, outcome):
    cluster = snapshot(node("a", gpus=1), pod("a", gpus=1), priority_classes=[priority_class])
    assert verdict(pod_set(gpus=1, priority_class=named), cluster).outcome is outcome


@pytest.mark.parametrize(
    ("gpus", "outcome"),
    [(2, Outcome.WAITS_FOR_QUOTA), (3, Outcome.NEVER_FITS), (4, Outcome.OVER_QUOTA)],
)
def test_quota_comes_first_unless_waiting_for_it_would_be_a_false_hope(gpus, outcome):
    running = workload(gpus=2, phase=Phase.RUNNING)
    cluster = snapshot(node(gpus=2), quota("default", gpus=3), running)
    assert verdict(workload(gpus=gpus), cluster).outcome is outcome


@pytest.mark.parametrize(
    ("cluster", "unseen"),
    [
        (snapshot(capacity_unseen="no permission"), Unseen(Blind.CAPACITY, "no permission")),
        (snapshot(node(), dra_resources=frozenset({GPU})), Unseen(Blind.DRA, GPU)),
        (snapshot(node(), autoscaler=True), Unseen(Blind.POOLS)),
        (snapshot(node(labels={"cloud.google.com/gke-nodepool": "a"})), Unseen(Blind.POOLS)),
        (snapshot(node(labels={"eks.amazonaws.com/nodegroup": "a"})), Unseen(Blind.POOLS)),
    ],
)
def test_what_we_cannot_see_is_unknown_and_blocks_no_start(cluster, unseen):
    answer = verdict(workload(gpus=1), cluster)
    assert answer == Verdict(Outcome.UNKNOWN, unseen)
    assert answer.admits


def test_a_device_class_asked_for_by_name_is_unknown():
    asked = pod_set(resources={"deviceclass.resource.kubernetes.io/gpu.nvidia.com": 1})
    assert verdict(asked, snapshot(node())).outcome is Outcome.UNKNOWN


def test_a_complete_list_of_pools_lets_us_refuse():
    cluster = snapshot(node(), autoscaler=True, settings=Settings(pools_complete=True))
    assert verdict(workload(gpus=1), cluster).outcome is Outcome.NO_GPUS


def test_quota_that_cannot_be_read_admits_nothing():
    answer = verdict(workload(gpus=1), snapshot(node(gpus=1), quota_unseen="an outage"))
    assert answer.outcome is Outcome.UNKNOWN
    assert not answer.admits
