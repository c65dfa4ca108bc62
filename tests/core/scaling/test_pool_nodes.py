from dataclasses import replace

import pytest

from gpu_spawner.core.model.cluster import Additions, Learned
from gpu_spawner.core.model.constraints import (
    CORDON,
    NOT_READY,
    Placement,
    Requirement,
    Selector,
    Taint,
    Volume,
)
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome, PoolsSpent, RoomShortfall
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scaling.pool_nodes import with_learning
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.records import (
    ZONE,
    allocations_in,
    amounts,
    node,
    node_of,
    pod,
    pod_set,
    pool,
    snapshot,
    verdict,
    with_nodes,
    workload,
)

POOL = pool(gpus=1, taints=(Taint("team"),))
NODE = node_of(POOL, "a", allocatable=amounts(1, "7500m", "30Gi", {"pods": 110}))


def learned_from(*nodes, pods=(), of=POOL):
    return with_learning([with_nodes(of, *nodes)], pods, {})[0]


def at_zero(definition):
    return with_learning([definition], [], {POOL.key: learned_from(NODE).learned})[0].template


def test_room_is_the_least_that_a_node_has_beside_its_daemonsets():
    pods = [pod("a", cpu=1, resident=True), pod("b", cpu=2, resident=True), pod("a", cpu=4)]
    room = learned_from(NODE, replace(NODE, name="b"), pods=pods).template.allocatable
    assert room == amounts(1, "5500m", "30Gi", {"pods": 109})


@pytest.mark.parametrize(
    "change", [{"taints": (CORDON,)}, {"taints": (NOT_READY,)}, {"allocatable": amounts(cpu=7)}]
)
def test_a_node_that_is_starting_or_leaving_teaches_nothing(change):
    assert learned_from(replace(NODE, **change)).learned is None


@pytest.mark.parametrize(("replicas", "kept"), [(1, {"model", ZONE}), (None, {"model"})])
def test_only_labels_that_the_next_node_will_have_are_learned(replicas, kept):
    labels = {**NODE.labels, "model": "T4", ZONE: "a", "kubernetes.io/hostname": "a"}
    nodes = [replace(NODE, name=name, labels=labels | {"rack": name}) for name in "ab"]
    assert learned_from(*nodes, of=replace(POOL, replicas=replicas)).learned.labels.keys() == kept


def test_room_is_remembered_at_zero_until_the_machine_type_changes():
    assert at_zero(POOL).allocatable == NODE.allocatable
    assert at_zero(pool(gpus=1, cpu=16)).allocatable["cpu"] == 16_000


def test_a_taint_that_is_taken_off_the_pool_is_not_remembered():
    assert at_zero(POOL).taints == (Taint("team"),)
    assert at_zero(pool(gpus=1)).taints == ()


PRODUCT = "nvidia.com/gpu.product"
GKE, AZURE = "topology.gke.io/zone", "topology.disk.csi.azure.com/zone"
ZONE_KEYS = [ZONE, GKE, AZURE, "topology.ebs.csi.aws.com/zone"]
OURS, DECLARED = 0, None


def gpu_pool(replicas, labels=None, name="pool", seen=False):
    found = pool(name, gpus=1, replicas=replicas)
    shape = replace(found.shape, labels=labels or {})
    learned = Learned(shape.allocatable, shape.allocatable) if seen else None
    return replace(found, shape=shape, learned=learned)


def judged(*pools, home=None, selector=None, gpus=1):
    """`home` is the label and the values that its volume can be reached from."""
    volumes = [Volume("home", Selector(((Requirement(home[0], "In", home[1:]),),)))] if home else []
    cluster = snapshot(*volumes, pools=pools, scale_up=True, settings=Settings(pools_complete=True))
    return verdict(pod_set(gpus=gpus, claims=("home",), node_selector=selector), cluster)


def grows(*pools, **pod):
    return judged(*pools, **pod).outcome is Outcome.NEEDS_SCALE_UP


@pytest.mark.parametrize("key", ZONE_KEYS)
@pytest.mark.parametrize("replicas", [OURS, DECLARED])
@pytest.mark.parametrize(
    ("labels", "fits"), [({}, True), ({ZONE: "a"}, True), ({ZONE: "b"}, False)]
)
def test_only_another_zone_keeps_a_pool_from_a_volume(key, replicas, labels, fits):
    assert grows(gpu_pool(replicas, labels), home=(key, "a")) is fits


def test_an_azure_disk_in_no_zone_suits_a_pool_in_a_fault_domain():
    assert grows(gpu_pool(OURS, {ZONE: "0"}), home=(AZURE, ""))


@pytest.mark.parametrize("key", ["kubernetes.io/hostname", "topology.topolvm.io/node"])
def test_a_new_node_has_nobodys_local_disk(key):
    assert not grows(gpu_pool(DECLARED), home=(key, "old"))


@pytest.mark.parametrize(("zone", "fits"), [("b", True), ("c", False)])
def test_a_node_is_in_one_zone_for_its_volume_and_its_selector(zone, fits):
    assert grows(gpu_pool(DECLARED), home=(GKE, "a", "b"), selector={ZONE: zone}) is fits


@pytest.mark.parametrize("seen", [False, True])
@pytest.mark.parametrize(
    ("replicas", "labels", "key", "fits"),
    [
        (DECLARED, {}, "kubernetes.io/arch", True),
        (DECLARED, {}, ZONE, True),
        (OURS, {}, ZONE, True),
        (OURS, {}, PRODUCT, True),
        (OURS, {"k8s.amazonaws.com/accelerator": "t4"}, PRODUCT, False),
        (DECLARED, {}, PRODUCT, False),
        (OURS, {}, "team", False),
    ],
)
def test_a_label_is_open_only_if_something_may_yet_set_it(replicas, labels, key, fits, seen):
    assert grows(gpu_pool(replicas, labels, seen=seen), selector={key: "x"}) is fits


def test_a_pool_that_surely_suits_is_grown_first():
    pools = gpu_pool(OURS, name="maybe"), gpu_pool(OURS, {ZONE: "a"}, name="sure")
    assert judged(*pools, home=(ZONE, "a")).obstacle.pools == ("sure",)


def test_a_refusal_does_not_blame_a_zone_that_is_open():
    assert isinstance(judged(gpu_pool(DECLARED), home=(GKE, "a"), gpus=2).obstacle, RoomShortfall)


NOW, SPOT = 10_000, Taint("aws-node-termination-handler/spot-itn", "notice")
COMPLETE = Settings(pools_complete=True)


def taught(replicas=OURS, name="pool", room=None, tried=0, **learned):
    """A pool at zero, whose definition has 2 GPUs and 8 CPUs."""
    found = pool(name, gpus=2, replicas=replicas, maximum=2, additions=Additions(tried=tried))
    shape = found.shape.allocatable
    room = type(shape)({**shape, **(room or {})})
    return replace(found, learned=Learned(shape, room, **learned))


def line_for(*records, pools):
    members = [member for one in pools for member in one.nodes]
    cluster = snapshot(*records, *members, pools=pools, scale_up=True, settings=COMPLETE)
    return whole_pass(cluster, NOW)


def outcomes(line):
    return [one.outcome for one in line.verdicts.values()]


def requiring(*requirements):
    placement = Placement(selectors=(Selector((requirements,)),))
    return replace(pod_set(gpus=1), placement=placement)


LEARNED_AGAINST = {
    "a taint": ({"taints": (SPOT,)}, pod_set(gpus=1)),
    "less CPU": ({"room": {"cpu": 6000}}, pod_set(gpus=1, cpu=7)),
    "fewer GPUs": ({"room": {"nvidia.com/gpu": 1}}, pod_set(gpus=2)),
    "fewer pods to a node": ({"room": {"cpu": 6000}}, pod_set(gpus=1, cpu=4, count=4)),
    "a label to avoid": ({"labels": {"bad": "yes"}}, requiring(Requirement("bad", "DoesNotExist"))),
    "another architecture": (
        {"labels": {"kubernetes.io/arch": "amd64"}},
        requiring(Requirement("kubernetes.io/arch", "In", ("arm64",))),
    ),
    "one label that is needed and one to avoid": (
        {"labels": {"fast": "yes", "bad": "yes"}, "taints": (SPOT,)},
        requiring(Requirement("fast", "Exists"), Requirement("bad", "NotIn", ("yes",))),
    ),
    "shared GPUs": (
        {"labels": {"nvidia.com/gpu.sharing-strategy": "mps"}},
        replace(pod_set(gpus=2), placement=Placement(several=("nvidia.com/gpu",))),
    ),
}
against = pytest.mark.parametrize(("facts", "pods"), LEARNED_AGAINST.values(), ids=LEARNED_AGAINST)


@against
@pytest.mark.parametrize("replicas", [OURS, DECLARED])
def test_what_was_only_learned_refuses_nothing(facts, pods, replicas):
    line = line_for(workload(pods), pools=[taught(replicas, **facts)])
    assert outcomes(line) == [Outcome.NEEDS_SCALE_UP]


@against
def test_a_pool_is_tried_once_for_each_workload_and_for_one_at_a_time(facts, pods):
    earlier, later, last = (workload(pods, created=NOW - age) for age in (90, 20, 10))
    line = line_for(earlier, later, last, pools=[taught(tried=NOW - 60, **facts)])
    assert list(line.allocations.new_nodes) == [later.key]
    assert line.verdicts[earlier.key].outcome is Outcome.WAITS_FOR_CAPACITY
    assert line.verdicts[earlier.key].obstacle == PoolsSpent(("pool",), unsuited=True)


@pytest.mark.parametrize(
    ("booting", "outcome"), [(1, Outcome.NEEDS_SCALE_UP), (0, Outcome.WAITS_FOR_CAPACITY)]
)
def test_work_waits_for_the_node_that_is_tried_and_buys_no_second(booting, outcome):
    trying = taught(replicas=booting, tried=NOW - 60, taints=(SPOT,))
    line = line_for(workload(gpus=1, created=1, phase=Phase.PROVISIONING), pools=[trying])
    assert (outcomes(line), line.allocations.new_nodes) == ([outcome], {})


@pytest.mark.parametrize(
    ("second", "grown"),
    [({}, "b"), ({"taints": (SPOT,)}, "b"), ({"taints": (SPOT,), "tried": 9}, "a")],
)
def test_a_pool_that_suited_grows_first_and_then_the_least_lately_tried(second, grown):
    pools = [taught(name="a", taints=(SPOT,), tried=5), taught(name="b", **second)]
    [found] = line_for(workload(gpus=1, created=99), pools=pools).verdicts.values()
    assert found.obstacle.pools == (grown,)


@pytest.mark.parametrize(
    ("facts", "outcome"),
    [
        ({"taints": (SPOT,)}, Outcome.NEEDS_SCALE_UP),
        ({"room": {"cpu": 6000}}, Outcome.WAITS_FOR_CAPACITY),
    ],
)
def test_only_a_taint_is_doubted_for_work_that_could_wait_for_another_node(facts, outcome):
    busy = node("own", gpus=1, cpu=8), pod("own", gpus=1)
    assert outcomes(line_for(*busy, workload(gpus=1, cpu=7), pools=[taught(**facts)])) == [outcome]


@pytest.mark.parametrize("replicas", [1, DECLARED])
@pytest.mark.parametrize(
    ("maximum", "outcome"), [(4, Outcome.NEEDS_SCALE_UP), (1, Outcome.WAITS_FOR_CAPACITY)]
)
def test_a_taint_on_a_pools_only_node_is_not_the_pools(replicas, maximum, outcome):
    of = pool(gpus=1, replicas=replicas, maximum=maximum)
    tainted = learned_from(node_of(of, "a", taints=(SPOT,)), of=of)
    assert outcomes(line_for(workload(gpus=1), pools=[tainted])) == [outcome]


def test_a_pool_that_has_failed_to_grow_refuses_nothing():
    paused = replace(taught(taints=(SPOT,)), additions=Additions(paused_until=NOW + 1))
    assert outcomes(line_for(workload(gpus=1), pools=[paused])) == [Outcome.WAITS_FOR_CAPACITY]


def test_a_refusal_rests_on_the_definition():
    pools = [taught(taints=(SPOT,), room={"cpu": 6000})]
    [found] = line_for(workload(gpus=1, cpu=9), pools=pools).verdicts.values()
    assert found.outcome is Outcome.NEVER_FITS
    assert found.obstacle == RoomShortfall("cpu", 9000, 8000, "a new node of pool pool")


def test_a_gpu_that_one_node_lost_is_still_offered():
    cluster = snapshot(pools=[taught(DECLARED, room={"nvidia.com/gpu": 1})])
    assert [one.most for one in availability(allocations_in(cluster))] == [2]
