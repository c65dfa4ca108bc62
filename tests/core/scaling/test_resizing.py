from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.core.model.cluster import Machine
from gpu_spawner.core.model.constraints import NOT_READY
from gpu_spawner.core.scaling.pool_nodes import populate
from gpu_spawner.core.scaling.resizing import current_additions, give_back, grow, withdraw
from tests.support.records import node_of, pool, resized, with_nodes

ASKED, PATIENCE = 10_000, 900
DEADLINE = ASKED + PATIENCE
ADMINS_POOL = pool(gpus=1, replicas=1)
ADMINS = node_of(ADMINS_POOL, "admins", created=1)
FIRST, SECOND = (node_of(ADMINS_POOL, name, created=ASKED + 9) for name in ("first", "second"))


def grown(count, *nodes, **options):
    """The admin's one node, and `count` more asked for."""
    before = with_nodes(ADMINS_POOL, ADMINS)
    return with_nodes(resized(before, grow(before, count, ASKED)), *nodes, **options)


def down(node):
    return replace(node, taints=(NOT_READY,))


def test_a_request_is_withdrawn_at_its_deadline_and_the_pool_rests():
    waiting = grown(2, ADMINS, FIRST, booting={"stuck": ASKED})
    assert withdraw(waiting, (), DEADLINE - 1, PATIENCE) is None

    resize = withdraw(waiting, (), DEADLINE, PATIENCE)
    assert (resize.additions.replicas, resize.additions.added, resize.remove) == (2, 1, ("stuck",))
    after = resized(waiting, resize)
    assert [after.headroom(at) for at in (DEADLINE, DEADLINE + PATIENCE)] == [0, 2]


def test_a_trial_counts_only_if_its_node_comes():
    before = with_nodes(ADMINS_POOL, ADMINS)
    asked = resized(before, grow(before, 1, ASKED, trial=True))
    assert current_additions(with_nodes(asked, ADMINS, FIRST)).tried == ASKED
    assert withdraw(asked, (), DEADLINE, PATIENCE).additions.tried == 0
    assert grow(before, 1, ASKED).additions.tried == 0


def test_an_older_node_that_is_down_does_not_cost_the_one_that_came():
    assert withdraw(grown(1, down(ADMINS), FIRST), {"first"}, DEADLINE, PATIENCE) is None


def test_a_late_node_that_runs_work_stays_and_is_given_back_once_idle():
    late = grown(1, ADMINS, down(FIRST))
    resize = withdraw(late, {"first"}, DEADLINE, PATIENCE)
    assert (resize.additions.replicas, resize.remove) == (2, ())
    assert give_back(resized(late, resize), {"admins", "first"}).remove == ("first",)


@pytest.mark.parametrize(
    ("current", "idle", "removed"),
    [
        pytest.param(grown(2, ADMINS, FIRST, SECOND), {"admins", "first"}, ("first",), id="ours"),
        pytest.param(grown(1, ADMINS, FIRST), {"admins"}, None, id="the admin's"),
        pytest.param(grown(1, ADMINS, down(FIRST)), {"admins", "first"}, None, id="still starting"),
        pytest.param(
            replace(grown(1, ADMINS, FIRST), replicas=3), {"first"}, None, id="resized by an admin"
        ),
        pytest.param(grown(1, ADMINS, FIRST, machines=False), {"first"}, None, id="none to mark"),
        pytest.param(
            grown(1, ADMINS, FIRST, machines=False), {"admins", "first"}, ("first",), id="all idle"
        ),
    ],
)
def test_only_an_idle_node_of_ours_is_given_back(current, idle, removed):
    resize = give_back(current, idle)
    assert (resize and resize.remove) == removed


def test_a_node_that_was_given_back_stops_counting_but_its_name_may_return():
    before = grown(1, ADMINS, FIRST)
    after = resized(before, give_back(before, {"first"}))
    assert with_nodes(after, ADMINS, FIRST).nodes == [ADMINS]

    gone = with_nodes(after, ADMINS)
    again = resized(gone, grow(gone, 1, DEADLINE))
    assert with_nodes(again, ADMINS, FIRST).missing == 0


def test_a_withdrawn_machine_stays_withdrawn_when_its_node_turns_up():
    late = grown(1, ADMINS, booting={"m-first": ASKED})
    after = resized(late, withdraw(late, (), DEADLINE, PATIENCE))
    assert with_nodes(after, ADMINS, FIRST).nodes == [ADMINS]


def test_a_node_of_the_same_type_does_not_pass_for_the_one_that_was_asked_for():
    empty = with_nodes(pool(gpus=1), ADMINS, machines=False)
    asked = with_nodes(resized(empty, grow(empty, 1, ASKED)), ADMINS, machines=False)
    assert asked.arriving(ASKED, PATIENCE) == 1
    assert give_back(asked, {"admins"}) is None


def test_a_machine_says_whose_node_it_is_whatever_the_labels():
    one, twin = pool("one"), replace(pool("twin"), selector=pool("one").selector)
    nodes = [node_of(one, "a"), node_of(one, "b", machine="machines/twin-x7k2p")]
    found = populate([one, twin], nodes, [Machine("machines", "m", twin.key, "a")])
    assert [member.nodes for member in found] == [[], nodes]


STEPS = st.tuples(
    st.sampled_from(["grow", "boot", "withdraw", "give back"]), st.sets(st.integers(0, 5))
)


@given(st.integers(0, 2), st.lists(STEPS, max_size=20))
def test_no_history_takes_a_busy_node_or_goes_below_the_admins_count(own, steps):
    current = pool(replicas=own, maximum=5)
    nodes = [node_of(current, f"admins-{n}", created=1) for n in range(own)]
    for now, (step, chosen) in enumerate(steps, 1):
        now *= PATIENCE
        if step == "boot" and len(nodes) < current.size:
            nodes.append(node_of(current, f"node-{now}", created=now))
        current = with_nodes(current, *nodes)
        busy = {node.name for index, node in enumerate(nodes) if index in chosen}
        resize = {
            "grow": current.headroom(now) and grow(current, 1, now),
            "withdraw": withdraw(current, busy, now, PATIENCE),
            "give back": give_back(current, {node.name for node in nodes} - busy),
        }.get(step)
        if resize:
            assert not any(name in busy or "admins" in name for name in resize.remove)
            nodes = [node for node in nodes if node.name not in resize.remove]
            current = resized(current, resize)
        assert len(nodes) <= current.size == own + current_additions(current).added <= 5
