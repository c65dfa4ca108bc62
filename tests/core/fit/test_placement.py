import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.core.fit.room import Room, Spot
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from tests.support.records import amounts, node, pod, pod_set, snapshot

T4 = {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.memory": "15360"}
L4 = {"nvidia.com/gpu.product": "NVIDIA-L4", "nvidia.com/gpu.memory": "23034"}
A100 = {"nvidia.com/gpu.product": "NVIDIA-A100", "nvidia.com/gpu.memory": "40960"}
ONE_GPU = pod_set(gpus=1)


def room_of(nodes, **settings):
    """Each node is its name, its labels, its GPUs and how many of those are held."""
    return Room(
        [node(name, gpus=gpus, labels=labels) for name, labels, gpus, _ in nodes],
        [pod(name, gpus=held) for name, _, _, held in nodes],
        Settings(**settings),
    )


def chosen(room, *pod_sets):
    return [spot.node for spot in room.place(pod_sets or (ONE_GPU,))]


@pytest.mark.parametrize(
    ("first", "second", "order"),
    [
        pytest.param((A100, 8, 1), (T4, 8, 6), (), id="the last cards of a model go last"),
        pytest.param((T4, 4, 1), (T4, 4, 0), (), id="the last whole node goes last"),
        pytest.param((T4, 8, 4), (A100, 8, 4), (), id="ties go to the least memory"),
        pytest.param((T4, 2, 0), (T4, 8, 7), (), id="then the fewest GPUs"),
        pytest.param((T4, 4, 2), (T4, 4, 1), (), id="then the fullest"),
        pytest.param(({}, 4, 0), (T4, 4, 0), (), id="unknown memory is least"),
        pytest.param((L4, 1, 0), (T4, 4, 0), ("NVIDIA-L4", "Tesla-T4"), id="listed order"),
        pytest.param((L4, 1, 0), (T4, 4, 0), ("nvidia-l4", "TESLA-T4"), id="in any case"),
        pytest.param((A100, 1, 0), (T4, 4, 0), ("NVIDIA-A100",), id="listed before unlisted"),
        pytest.param((L4, 4, 1), (T4, 1, 0), ("absent",), id="unlisted by cost"),
    ],
)
def test_the_gpus_that_will_be_missed_least_are_used_first(first, second, order):
    room = room_of([("b", *first), ("a", *second)], model_order=order)
    assert chosen(room) == ["b"]
    better, worse = ([Spot(name, ONE_GPU.requests)] for name in "ba")
    assert room.preference(better) < room.preference(worse)


def test_a_node_is_filled_before_the_next_is_begun():
    room = room_of([("a", T4, 4, 0), ("b", T4, 4, 1)])
    used = []
    for _ in range(5):
        used += chosen(room)
        room.take(room.place((ONE_GPU,)))
    assert used == list("bbbaa")


def test_work_that_takes_any_model_leaves_the_last_card_of_each():
    room = room_of([("t4", T4, 2, 0), ("l4", L4, 4, 1), ("a100", A100, 4, 1)])
    for _ in range(5):
        room.take(room.place((ONE_GPU,)))
    assert [free["nvidia.com/gpu"] for free in room.free(ONE_GPU).values()] == [1, 1, 1]


def test_a_node_that_is_preferred_but_too_full_is_passed_over():
    room = room_of([("t4", T4, 2, 1), ("a100", A100, 2, 0)])
    assert chosen(room, pod_set(gpus=2)) == ["a100"]


def test_a_scarcer_device_beside_the_gpu_does_not_change_the_order():
    nic = {"rdma/hca": 1}
    nodes = [
        node("a100", gpus=1, labels=A100, resources=nic),
        node("t4", gpus=4, labels=T4, resources=nic),
        node("no-nic", gpus=4, labels=T4),
    ]
    assert chosen(Room(nodes, (), Settings()), pod_set(gpus=1, resources=nic)) == ["t4"]


def test_a_group_is_judged_by_the_costliest_node_that_it_takes():
    room = room_of([("t4", T4, 8, 1), ("l4", L4, 4, 0), ("a100", A100, 1, 0)])
    across = [Spot("t4", amounts(gpus=1)), Spot("a100", amounts(gpus=1))]
    assert room.preference([Spot("l4", amounts(gpus=2))]) < room.preference(across)


def test_a_change_of_setting_applies_to_the_next_pass():
    nodes = node("t4", gpus=4, labels=T4), node("l4", gpus=4, labels=L4)
    state = ClusterState(snapshot(*nodes))
    edited = snapshot(*nodes, settings=Settings(model_order=("NVIDIA-L4",)))
    assert (chosen(state.room), chosen(state.after(edited, Changes()).room)) == (["t4"], ["l4"])


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(-3, 3)), max_size=12))
def test_the_order_that_is_kept_up_is_that_of_a_fresh_count(changes):
    nodes = [("a", T4, 4, 0), ("b", T4, 4, 2), ("c", T4, 2, 0), ("d", A100, 4, 4)]
    room = room_of(nodes)
    for name, gpus in changes:
        room.candidates(ONE_GPU)
        (room.take if gpus > 0 else room.give_back)([Spot(name, amounts(gpus=abs(gpus)))])
    assert list(room.candidates(ONE_GPU)) == list(room.copy().candidates(ONE_GPU))
