from random import Random

import pytest

from gpu_spawner.core.fit.default_scoring import choose_node
from gpu_spawner.core.fit.room import Room
from tests.support.records import node, pod, pod_set

ASKED = pod_set(gpus=1, cpu=2, memory="8Gi")


def choices(room, asked=ASKED):
    return {choose_node(room, asked, Random(seed)) for seed in range(30)}


@pytest.mark.parametrize(
    ("on_a", "on_b", "expected"),
    [
        pytest.param({"cpu": 2, "memory": "8Gi"}, {}, {"b"}, id="least allocated"),
        pytest.param({"cpu": 4}, {"cpu": 2, "memory": "8Gi"}, {"b"}, id="balanced"),
        pytest.param({"gpus": 3}, {}, {"a", "b"}, id="GPUs are not scored"),
        pytest.param({"gpus": 4}, {"cpu": 6}, {"b"}, id="but they must fit"),
        pytest.param({"gpus": 4}, {"cpu": 7}, {None}, id="no node"),
    ],
)
def test_the_scheduler_spreads_pods_by_cpu_and_memory(on_a, on_b, expected):
    nodes = [node("a", gpus=4), node("b", gpus=4)]
    assert choices(Room(nodes, [pod("a", **on_a), pod("b", **on_b)])) == expected


def test_balance_is_not_scored_for_a_pod_that_requests_no_cpu_or_memory():
    held = [pod("a", cpu=3), pod("b", cpu=2, memory="8Gi")]
    assert choices(Room([node("a", gpus=1), node("b", gpus=1)], held), pod_set(gpus=1)) == {"a"}


@pytest.mark.parametrize(("others", "always"), [(99, True), (400, False)])
def test_the_best_node_can_be_missed_only_among_more_than_a_hundred(others, always):
    nodes = [node("best", gpus=1, cpu=64, memory="256Gi"), *(node(gpus=1) for _ in range(others))]
    assert (choices(Room(nodes)) == {"best"}) is always
