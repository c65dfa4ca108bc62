from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.core.model.cluster import INSTANCE_TYPE, Additions
from gpu_spawner.core.model.constraints import Taint, Toleration
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.records import (
    allocations_in,
    amounts,
    node,
    node_of,
    pod,
    pod_set,
    pool,
    quota,
    snapshot,
    verdict,
    with_nodes,
    workload,
)

NOW = 10_000
POOLS = (pool("small", cpu=4), pool("large", cpu=16), pool("g1", gpus=1), pool("g4", gpus=4))


def line_for(*records, pools=POOLS, **fields):
    nodes = [member for one in pools for member in one.nodes]
    return whole_pass(snapshot(*records, *nodes, pools=pools, **({"scale_up": True} | fields)), NOW)


def bought(line):
    total = sum(line.allocations.new_nodes.values(), Counter())
    return {key.rpartition("/")[2]: count for key, count in total.items()}


@pytest.mark.parametrize(
    ("pod_sets", "nodes"),
    [
        pytest.param([pod_set(cpu=2)], {"small": 1}, id="the smallest"),
        pytest.param([pod_set(cpu=4, count=4)], {"large": 1}, id="the fewest"),
        pytest.param([pod_set(cpu=4, count=5)], {"large": 1, "small": 1}, id="a remainder"),
        pytest.param([pod_set(cpu=6), pod_set(cpu=10)], {"large": 1}, id="sets share a node"),
        pytest.param([pod_set(gpus=1)], {"g1": 1}, id="one GPU"),
        pytest.param([pod_set(gpus=1, count=3)], {"g4": 1}, id="three GPUs"),
        pytest.param([pod_set(cpu=9), pod_set(gpus=1)], {"large": 1, "g1": 1}, id="a large head"),
        pytest.param([pod_set(cpu=1), pod_set(gpus=1)], {"g1": 1}, id="a head beside its worker"),
        pytest.param([pod_set(cpu=2, instance_type="large")], {"large": 1}, id="orderedinstance"),
        pytest.param(
            [pod_set(gpus=1, node_selector={INSTANCE_TYPE: "g4"})], {"g4": 1}, id="a selector"
        ),
    ],
)
def test_pods_are_packed_onto_the_fewest_and_smallest_nodes(pod_sets, nodes):
    line = line_for(workload(*pod_sets))
    assert bought(line) == nodes
    assert not line.admitted


@pytest.mark.parametrize(
    ("asked", "only", "outcome"),
    [
        (pod_set(cpu=1), pool(), Outcome.STARTS_NOW),
        (pod_set(cpu=9), pool(), Outcome.NEVER_FITS),
        (pod_set(cpu=8, count=5), pool(), Outcome.NEVER_FITS),
        (pod_set(cpu=8), pool(gpus=1), Outcome.NEVER_FITS),
        (pod_set(cpu=8, instance_type="other"), pool(), Outcome.NEVER_FITS),
        (pod_set(cpu=8, node_selector={"disk": "ssd"}), pool(), Outcome.NEVER_FITS),
        (pod_set(cpu=8), pool(taints=(Taint("team"),)), Outcome.NEVER_FITS),
        (pod_set(gpus=1), pool(), Outcome.NO_GPUS),
        (pod_set(gpus=1), pool(gpus=1, maximum=0), Outcome.NO_GPUS),
        (pod_set(gpus=1), pool(gpus=1, fault="unreadable"), Outcome.NO_GPUS),
        (pod_set(cpu=8), pool(additions=Additions(paused_until=NOW + 1)), "waits-for-capacity"),
    ],
)
def test_work_that_fits_already_or_could_not_use_a_node_buys_none(asked, only, outcome):
    work = workload(asked)
    line = line_for(node(cpu=2), work, pools=[only])
    assert (line.verdicts[work.key].outcome, bought(line)) == (outcome, {})


def test_a_tolerated_taint_is_no_obstacle():
    work = workload(pod_set(cpu=1, tolerations=[Toleration("team", "Exists")]))
    assert bought(line_for(work, pools=[pool(taints=(Taint("team"),))])) == {"pool": 1}


def test_our_pools_do_not_count_without_scale_up():
    assert verdict(pod_set(gpus=1), snapshot(pools=POOLS)).outcome is Outcome.NO_GPUS


GROWN = pool(gpus=1, replicas=1)


@pytest.mark.parametrize(
    ("grown", "more"),
    [
        pytest.param(GROWN, 0, id="no machine yet"),
        pytest.param(with_nodes(GROWN, booting={"m": NOW - 60}), 0, id="booting"),
        pytest.param(
            with_nodes(GROWN, node_of(GROWN, "n", allocatable=amounts(cpu=8), created=NOW)),
            0,
            id="Ready with no GPUs yet",
        ),
        pytest.param(with_nodes(GROWN, booting={"m": NOW - 3600}), 1, id="stuck for an hour"),
    ],
)
def test_a_node_on_its_way_is_not_bought_again(grown, more):
    assert bought(line_for(workload(gpus=1), pools=[grown])).get("pool", 0) == more


def test_a_declared_pool_releases_pods_up_to_its_maximum():
    declared = pool(gpus=1, replicas=None, maximum=2)
    works = [workload(gpus=1, created=order) for order in (1, 2, 3)]
    settings = Settings(pools=(declared,), pools_complete=True)
    line = line_for(*works, pools=[declared], settings=settings, scale_up=False)
    assert line.admitted == works[:2]
    assert line.verdicts[works[2].key].outcome is Outcome.WAITS_FOR_CAPACITY


def test_what_fits_no_declared_pool_is_not_refused_until_the_list_is_complete():
    declared = pool(gpus=1, replicas=None)
    cluster = snapshot(pools=[declared], settings=Settings(pools=(declared,)))
    assert verdict(pod_set(gpus=2), cluster).admits


def test_a_pool_offers_its_gpus_at_zero_and_promises_no_machine_at_its_maximum():
    empty = pool(gpus=2, maximum=1)
    full = with_nodes(replace(empty, replicas=1), node_of(empty, "n"))
    found = [
        availability(
            allocations_in(snapshot(*one.nodes, pod("n", gpus=2), pools=[one], scale_up=True))
        )
        for one in (empty, full)
    ]
    assert [(o.most, o.free, o.grows) for [o] in found] == [(2, 0, True), (2, 0, False)]


SHAPES = st.builds(pod_set, gpus=st.integers(0, 4), cpu=st.integers(1, 12), count=st.integers(1, 3))
LINES = st.lists(st.lists(SHAPES, min_size=1, max_size=2), max_size=6).map(
    lambda shapes: [workload(*one, team="a", created=at) for at, one in enumerate(shapes, 1)]
)


@given(LINES, st.integers(0, 8))
def test_a_line_buys_no_more_than_its_quota_and_the_pools_allow(works, gpus):
    tree = quota("root", gpus=gpus or 1), quota("a", "root", gpus=gpus)
    nodes = bought(line_for(*works, *tree, pools=[pool("g1", gpus=1, maximum=6), POOLS[1]]))
    assert nodes.get("g1", 0) <= min(6, gpus or 1)
    assert nodes.get("large", 0) <= 4


@given(LINES)
def test_gpu_machines_are_bought_only_for_gpu_work(works):
    line = line_for(*works)
    for work in works:
        pools = line.allocations.new_nodes.get(work.key, ())
        assert any("/g" in key for key in pools) <= ("nvidia.com/gpu" in work.request.demand)


@given(SHAPES, st.integers(1, 5))
def test_what_was_bought_is_bought_once_and_is_enough(shape, count):
    works = [workload(shape, created=at) for at in range(1, count + 1)]
    first = line_for(*works)
    grown = [replace(one, replicas=bought(first).get(one.name, 0)) for one in POOLS]
    assert bought(line_for(*works, pools=grown)) == {}

    arrived = [
        with_nodes(one, *(node_of(one, f"{one.name}-{n}") for n in range(one.size)))
        for one in grown
    ]
    promised = [w for w in works if first.verdicts[w.key].outcome is Outcome.NEEDS_SCALE_UP]
    assert line_for(*works, pools=arrived).admitted == promised
