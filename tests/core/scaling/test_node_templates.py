from dataclasses import replace

import pytest

from gpu_spawner.core.model.constraints import CORDON, NOT_READY, Taint
from gpu_spawner.core.scaling.node_templates import with_learning
from tests.support.pools import node_of, pool, with_nodes
from tests.support.records import ZONE, amounts, pod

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
