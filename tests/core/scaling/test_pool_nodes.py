from dataclasses import replace

import pytest

from gpu_spawner.core.model.cluster import Learned
from gpu_spawner.core.model.constraints import (
    CORDON,
    NOT_READY,
    Requirement,
    Selector,
    Taint,
    Volume,
)
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome, RoomShortfall
from gpu_spawner.core.scaling.pool_nodes import with_learning
from tests.support.records import (
    ZONE,
    amounts,
    node_of,
    pod,
    pod_set,
    pool,
    snapshot,
    verdict,
    with_nodes,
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


@pytest.mark.parametrize(
    ("of", "key", "fits"),
    [
        (gpu_pool(DECLARED), "kubernetes.io/arch", True),
        (gpu_pool(DECLARED, seen=True), "kubernetes.io/arch", False),
        (gpu_pool(DECLARED, seen=True), ZONE, True),
        (gpu_pool(OURS, seen=True), ZONE, False),
        (gpu_pool(OURS), PRODUCT, True),
        (gpu_pool(OURS, {"k8s.amazonaws.com/accelerator": "t4"}), PRODUCT, False),
        (gpu_pool(DECLARED), PRODUCT, False),
        (gpu_pool(OURS), "team", False),
    ],
)
def test_a_label_is_open_only_if_something_may_yet_set_it(of, key, fits):
    assert grows(of, selector={key: "x"}) is fits


def test_a_pool_that_surely_suits_is_grown_first():
    pools = gpu_pool(OURS, name="maybe"), gpu_pool(OURS, {ZONE: "a"}, name="sure")
    assert judged(*pools, home=(ZONE, "a")).obstacle.pools == ("sure",)


def test_a_refusal_does_not_blame_a_zone_that_is_open():
    assert isinstance(judged(gpu_pool(DECLARED), home=(GKE, "a"), gpus=2).obstacle, RoomShortfall)
