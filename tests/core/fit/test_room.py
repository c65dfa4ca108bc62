import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.core.fit.room import Room, Spot
from gpu_spawner.core.model.cluster import Membership
from tests.support.records import GPU, amounts, node, pod, pod_set


def fits(room, *pod_sets):
    return room.place(pod_sets) is not None


@pytest.mark.parametrize(
    ("fields", "holds_room"),
    [
        ({"phase": "Running"}, True),
        ({"phase": "Pending"}, True),
        ({"terminating": True}, True),
        ({"phase": "Succeeded"}, False),
        ({"phase": "Failed"}, False),
        ({"on": "", "phase": "Pending"}, False),
        ({"on": "a-deleted-node"}, False),
    ],
)
def test_bound_unfinished_pods_hold_room(fields, holds_room):
    room = Room([node("a", gpus=1)], [pod(gpus=1, **{"on": "a"} | fields)])
    assert fits(room, pod_set(gpus=1)) is not holds_room


@pytest.mark.parametrize("resource", ["cpu", "memory", "ephemeral-storage", GPU])
def test_an_exact_fit_is_a_fit(resource):
    room = Room([node("a", resources={resource: 4})], [pod("a", resources={resource: 1})])
    assert fits(room, pod_set(resources={resource: 3}))
    assert not fits(room, pod_set(resources={resource: 4}))


def test_a_pod_that_asks_for_nothing_still_needs_a_slot():
    assert not fits(Room([node("a", resources={"pods": 1})], [pod("a")]), pod_set())


def test_an_overcommitted_resource_stops_only_pods_that_ask_for_it():
    room = Room([node("a", gpus=1)], [pod("a", gpus=2)])
    assert fits(room, pod_set(cpu=1))
    assert not fits(room, pod_set(gpus=1))


@pytest.mark.parametrize(
    ("holder", "asker", "free"),
    [
        ({"priority": -10}, {"priority": 0}, True),
        ({"priority": 0}, {"priority": 0}, False),
        ({"priority": 10}, {"priority": 0}, False),
        ({"priority": -10}, {"priority": 0, "preempts": False}, False),
        ({"priority": -10, "member": Membership("job")}, {"priority": 0}, False),
    ],
)
def test_room_of_unqueued_pods_that_may_be_preempted_is_free(holder, asker, free):
    room = Room([node("a", gpus=1)], [pod("a", gpus=1, **holder)])
    assert fits(room, pod_set(gpus=1, **asker)) is free


def test_preemptible_room_is_promised_only_once():
    room = Room([node("a", gpus=1)], [pod("a", gpus=1, priority=-10)])
    room.take(room.place((pod_set(gpus=1, priority=0),)))
    assert not fits(room, pod_set(gpus=1, priority=0))


def test_room_that_is_given_back_can_be_used_again():
    room = Room([node("a", gpus=1)], [pod("a", gpus=1)])
    assert not fits(room, pod_set(gpus=1))
    room.give_back([Spot("a", amounts(gpus=1))])
    assert fits(room, pod_set(gpus=1))


def test_small_work_leaves_the_large_node_for_large_work():
    room = Room([node("large", gpus=8), node("small", gpus=1)])
    assert [spot.node for spot in room.place((pod_set(gpus=1),))] == ["small"]


def test_a_group_fits_when_only_one_order_of_its_pods_does():
    room = Room([node(gpus=2, labels={"disk": "fast"}), node(gpus=2)])
    assert fits(room, pod_set(gpus=2), pod_set(gpus=1, node_selector={"disk": "fast"}))


@given(
    held=st.lists(
        st.lists(st.tuples(st.integers(0, 3), st.integers(-1, 1)), max_size=4), max_size=4
    ),
    gpus=st.integers(1, 4),
    count=st.integers(1, 4),
    priority=st.integers(-1, 2),
)
def test_identical_pods_fit_exactly_when_the_nodes_hold_enough(held, gpus, count, priority):
    nodes = [node(str(index), gpus=4) for index in range(len(held))]
    pods = [pod(str(at), gpus=n, priority=p) for at, there in enumerate(held) for n, p in there]
    free = [max(0, 4 - sum(n for n, p in there if p >= priority)) for there in held]
    asked = pod_set(gpus=gpus, count=count, priority=priority)
    assert fits(Room(nodes, pods), asked) == (sum(n // gpus for n in free) >= count)
