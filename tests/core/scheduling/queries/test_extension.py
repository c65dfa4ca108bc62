import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.core.messages.controls import explain_extension
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.queries.extension import STEP, Bound, Extension, extension
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.core.scheduling.state.dra import ResolvedClaims
from tests.support.manifests import model
from tests.support.records import (
    NAMESPACE,
    changed,
    node,
    pod,
    pod_set,
    quota,
    snapshot,
    starts_by,
    workload,
)

MINUTE, HOUR = 60, 3600
NOW = 100_000
OURS = f"{NAMESPACE}/ours"
WHOLE, REFUSED = Extension(HOUR), Extension(0, Bound.LINE)


def running(on, left, **fields):
    """One GPU, held for an hour so far."""
    fields = {"phase": Phase.RUNNING, "admitted_at": NOW - HOUR, "gpus": 1} | fields
    work = workload(time_limit=left and HOUR + left, **fields)
    return work, pod(on, gpus=fields["gpus"], member=Membership(work.name))


def answer(*records, **fields):
    return extension(whole_pass(snapshot(*records, **fields), NOW), OURS)


@pytest.mark.parametrize(
    ("other_has", "waiting", "expected"),
    [
        pytest.param(5 * HOUR, [], WHOLE, id="nobody waits"),
        pytest.param(5 * HOUR, [{}], REFUSED, id="the next in line waits for this GPU"),
        pytest.param(MINUTE, [{}], WHOLE, id="or for another, which is free sooner"),
        pytest.param(MINUTE, [{}, {}], REFUSED, id="but the second waits for this one"),
        pytest.param(5 * HOUR, [{"gpus": 2}], WHOLE, id="it needs both, and the other ends last"),
        pytest.param(30 * MINUTE, [{"gpus": 2}], Extension(15 * MINUTE, Bound.LINE), id="a part"),
        pytest.param(None, [{"gpus": 2}], REFUSED, id="it has no estimate, and needs this GPU"),
        pytest.param(5 * HOUR, [{"phase": Phase.AWAY}], WHOLE, id="its user has gone"),
        pytest.param(
            5 * HOUR,
            [{"phase": Phase.MISSED_OFFER, "offer_hold": 300}],
            REFUSED,
            id="or missed one offer",
        ),
        pytest.param(5 * HOUR, [{"gpus": 3}], WHOLE, id="it can never run"),
    ],
)
def test_time_is_added_only_if_nobody_starts_later(other_has, waiting, expected):
    line = [workload(**{"gpus": 1, "created": NOW} | one) for one in waiting]
    holders = *running("n", 10 * MINUTE, name="ours"), *running("n", other_has)
    assert answer(node("n", gpus=2), *holders, *line) == expected


def test_a_wait_for_other_nodes_is_no_obstacle():
    nodes = node("t4", gpus=1), node("a100", gpus=1, labels={"model": "a100"})
    waiter = workload(pod_set(gpus=1, node_selector={"model": "a100"}))
    assert (
        answer(*nodes, *running("t4", HOUR, name="ours"), *running("a100", None), waiter) == WHOLE
    )


@pytest.mark.parametrize(("team", "expected"), [("a", REFUSED), ("b", WHOLE)])
@pytest.mark.parametrize("reclaim", [False, True], ids=["with an estimate", "without"])
def test_a_wait_for_quota_counts_only_against_those_who_use_it(team, expected, reclaim):
    tree = quota("root", gpus=9), *(quota(name, "root", gpus=1, hard=True) for name in "ab")
    holders = *running("n", HOUR, name="ours", team="a"), *running("n", HOUR, team="b")
    waiter = workload(gpus=1, team=team, created=NOW)
    assert answer(node("n", gpus=9), *tree, *holders, waiter, reclaim=reclaim) == expected


def test_work_that_waits_at_the_scheduler_is_in_line_too():
    released = workload(gpus=1, phase=Phase.UNSCHEDULED, admitted_at=NOW)
    assert answer(node("n", gpus=1), *running("n", HOUR, name="ours"), released) == REFUSED


def test_gpus_that_are_claimed_count_alike():
    ours, its_pod = running("n", HOUR, name="ours")
    resolved_claims = ResolvedClaims(pods={its_pod.key: its_pod}, workloads={OURS: ours})
    records = node("n", gpus=1), ours, its_pod, workload(gpus=1)
    assert answer(*records, resolved_claims=resolved_claims) == REFUSED


@pytest.mark.parametrize(
    ("left", "fields", "expected"),
    [
        (HOUR, {}, WHOLE),
        (100 * MINUTE, {}, Extension(20 * MINUTE, Bound.TEAM_LIMIT)),
        (2 * HOUR, {}, Extension(0, Bound.TEAM_LIMIT)),
        (9 * HOUR, {}, Extension(0, Bound.TEAM_LIMIT)),
        (9 * HOUR, {"team": "staff"}, WHOLE),
        (HOUR, {"evict_at": NOW + MINUTE}, REFUSED),
        (None, {}, Extension(0, Bound.NO_END)),
        (HOUR, {"phase": Phase.ENDED}, Extension(0, Bound.NO_END)),
    ],
)
def test_the_time_left_stays_within_the_teams_limit(left, fields, expected):
    settings = Settings(time_limit=2 * HOUR, team_time_limits={"staff": 0})
    found = answer(node("n", gpus=1), *running("n", left, name="ours", **fields), settings=settings)
    assert found == expected
    assert ("can run for" in explain_extension(found)) == bool(found.added)


LEFT = st.sampled_from([MINUTE, 20 * MINUTE, HOUR, 3 * HOUR])


@given(
    st.lists(LEFT, min_size=4, max_size=4),
    st.lists(st.tuples(st.sampled_from([1, 2]), LEFT), max_size=3),
)
def test_every_estimate_still_holds_afterwards(left, waiting):
    names = ("ours", "x", "y", "z")
    held = [running(on, t, name=name) for on, t, name in zip("aabb", left, names, strict=True)]
    ours, *others = sum(held, ())
    others += node("a", gpus=2), node("b", gpus=2)
    others += (workload(gpus=gpus, time_limit=limit, created=NOW) for gpus, limit in waiting)
    before = whole_pass(snapshot(ours, *others), NOW)

    longer = changed(ours, time_limit=ours.request.time_limit + extension(before, OURS).added)

    assert starts_by(whole_pass(snapshot(longer, *others), NOW)) == starts_by(before)


ROOT = quota("root", gpus=4, models={"T4": 4})
OVER_A_LIMIT, GRANTED = Extension(0, Bound.QUOTA), Extension(STEP)


def lab(parent="root", gpus=4, t4s=4, hard=True):
    return quota("lab", parent, gpus=gpus, models={"T4": t4s}, hard=hard)


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ([ROOT, lab(gpus=2)], GRANTED),
        ([ROOT, lab(gpus=0, hard=False)], GRANTED),
        ([ROOT, lab(gpus=0)], OVER_A_LIMIT),
        ([ROOT, lab(gpus=1)], OVER_A_LIMIT),
        ([ROOT, lab(t4s=0)], OVER_A_LIMIT),
        ([ROOT, quota("school", "root", gpus=1, hard=True), lab("school")], OVER_A_LIMIT),
        ([quota("root", gpus=1), lab(hard=False)], OVER_A_LIMIT),
    ],
)
def test_two_gpus_are_kept_for_longer_only_within_every_hard_limit(tree, expected):
    work = workload(gpus=2, team="lab", time_limit=600, phase=Phase.RUNNING, admitted_at=NOW)
    held = pod("t4", gpus=2, member=Membership(work.name))
    line = whole_pass(snapshot(node("t4", gpus=4, labels=model("T4")), work, held, *tree), NOW)
    assert extension(line, work.key) == expected


@pytest.mark.parametrize("team", ["default", "staff"])
@pytest.mark.parametrize(
    ("left", "expected"),
    [
        (30 * MINUTE, WHOLE),
        (100 * MINUTE, Extension(20 * MINUTE, Bound.TOTAL_TIME)),
        (2 * HOUR, Extension(0, Bound.TOTAL_TIME)),
        (5 * HOUR, Extension(0, Bound.TOTAL_TIME)),
    ],
)
def test_extending_ends_at_the_total_time(team, left, expected):
    settings = Settings(time_limit=2 * HOUR, team_time_limits={"staff": 0}, max_total_time=3 * HOUR)
    found = answer(
        node("n", gpus=1), *running("n", left, name="ours", team=team), settings=settings
    )
    assert found == expected
    assert settings.time_limit_for(team) == (3 if team == "staff" else 2) * HOUR
