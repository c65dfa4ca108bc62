"""Access modes: where work may run while another pod has its volume, and who waits for whom."""

import random
from dataclasses import replace

import pytest

from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.model.cluster import Membership, Mounts
from gpu_spawner.core.model.constraints import CORDON, Access, Placement, Taint, Volume
from gpu_spawner.core.model.verdict import Outcome, VolumeAttached, VolumeInUse, VolumePromised
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.scheduling_pass import Line, whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from tests.support.manifests import model
from tests.support.records import node, pod, pod_set, pool, quota, snapshot, verdict, workload

NOW, HOUR = 100_000, 3600
ONCE = Volume("home", access=Access.ONE_NODE, driver="disk")
ONE_POD = Volume("home", access=Access.ONE_POD)
MANY = Volume("home")
CPU, SMALL, LARGE = node("cpu"), node("small", gpus=1), node("large", gpus=4)


def holder(on, name="server", job="", **fields):
    return pod(on, name=name, mounts=Mounts(("home",), job=job), **fields)


def job(name="job", gpus=1, item="", **fields):
    return workload(pod_set(gpus=gpus, claims=("home",), item=item), name=name, **fields)


def running(name, on, gpus, mounts=None, **fields):
    work = workload(name=name, gpus=gpus, phase=Phase.RUNNING, admitted_at=NOW, uid=name, **fields)
    return work, pod(on, name=name, gpus=gpus, member=Membership(name), mounts=mounts)


def nodes_given(line):
    held = line.allocations.by_key
    return {one.name: [spot.node for spot in held[one.key].spots] for one in line.admitted}


@pytest.mark.parametrize(
    ("records", "goes_to"),
    [
        ([ONCE], "small"),
        ([ONCE, holder("large")], "large"),
        ([ONCE, holder("large", terminating=True)], "large"),
        ([ONCE, holder("cpu", phase="Succeeded")], "small"),
        ([ONCE, holder("large"), holder("cpu", "a-stuck-one", phase="Pending")], "large"),
        ([ONCE, holder("large"), holder("cpu", "runs-too")], "small"),
        ([ONCE, replace(holder("cpu"), namespace="other")], "small"),
        ([MANY, holder("cpu")], "small"),
        ([ONE_POD], "small"),
        ([holder("cpu")], "small"),
    ],
)
def test_work_goes_where_its_volume_is_attached(records, goes_to):
    line = whole_pass(snapshot(CPU, SMALL, LARGE, job(), *records), NOW)
    assert nodes_given(line) == {"job": [goes_to]}


@pytest.mark.parametrize(
    ("records", "obstacle"),
    [
        ([ONCE, holder("cpu")], VolumeInUse("home", "server", "cpu")),
        ([ONCE, holder("cpu", terminating=True)], VolumeInUse("home", "server", "cpu")),
        ([ONCE, holder("small", gpus=1)], VolumeInUse("home", "server", "small")),
        ([ONCE, holder("gone")], VolumeInUse("home", "server", "gone")),
        (
            [ONCE, holder("x"), node("x", gpus=2, taints=(Taint("theirs"),))],
            VolumeInUse("home", "server", "x"),
        ),
        (
            [ONCE, holder("x"), node("x", gpus=2, taints=(CORDON,))],
            VolumeInUse("home", "server", "x"),
        ),
        (
            [ONCE, holder("small"), holder("small", "train", job="7", gpus=1)],
            VolumeInUse("home", "train", "small", job="7"),
        ),
        ([ONE_POD, holder("large")], VolumeInUse("home", "server", "large", exclusive=True)),
        ([ONCE, holder("small"), pod("small", gpus=1)], VolumeAttached("home", "server", "small")),
        (
            [ONCE, holder("large", "a", gpus=2), holder("large", "b", gpus=2)],
            VolumeAttached("home", "a", "large"),
        ),
    ],
)
@pytest.mark.parametrize(
    "cloud", [{}, {"autoscaler": True}, {"pools": [pool(gpus=4)], "scale_up": True}]
)
def test_work_waits_for_the_holder_or_for_room_beside_it(records, obstacle, cloud):
    cluster = snapshot(CPU, SMALL, LARGE, *records, **cloud)
    found, state = verdict(job(), cluster), ClusterState(cluster)
    assert (found.outcome, found.obstacle) == (Outcome.WAITS_FOR_CAPACITY, obstacle)
    assert state.volume_in_use(job()) == (obstacle if isinstance(obstacle, VolumeInUse) else None)
    assert "home folder" in users.summarise(found)
    assert obstacle.pod in admins.summarise(found)
    assert "Insufficient" not in admins.explain(found)


@pytest.mark.parametrize(
    ("attachless", "starts"), [(frozenset(), False), (frozenset({"disk"}), True), (None, True)]
)
def test_a_driver_that_may_need_no_attachment_holds_nothing_back(attachless, starts):
    cluster = snapshot(CPU, SMALL, ONCE, holder("cpu"), attachless_drivers=attachless)
    assert verdict(job(), cluster).admits is starts


@pytest.mark.parametrize(("records", "starts"), [([], False), ([MANY], True)])
def test_a_pods_own_affinity_counts_until_its_volume_is_known(records, starts):
    placement = Placement(volumes=(Volume("home", access=Access.ONE_NODE),))
    follower = replace(pod_set(gpus=1, claims=("home",)), placement=placement)
    assert verdict(follower, snapshot(CPU, SMALL, holder("cpu"), *records)).admits is starts


@pytest.mark.parametrize("volume", [ONCE, ONE_POD])
def test_a_server_that_runs_without_its_gpus_is_not_in_its_own_way(volume):
    assert verdict(job(item="Pod/server"), snapshot(CPU, SMALL, volume, holder("cpu"))).admits


def test_only_the_pods_that_mount_the_volume_are_held_to_its_node():
    work = workload(pod_set(cpu=1, claims=("home",)), pod_set(gpus=1), name="job")
    line = whole_pass(snapshot(CPU, SMALL, ONCE, holder("cpu"), work), NOW)
    assert sorted(nodes_given(line)["job"]) == ["cpu", "small"]


def test_what_could_never_run_is_still_refused():
    teams = quota("all", gpus=4), quota("lab", "all", gpus=1, hard=True)
    cluster = snapshot(CPU, LARGE, ONCE, holder("cpu"), *teams)
    assert verdict(job(gpus=2, team="lab"), cluster).outcome is Outcome.OVER_QUOTA
    assert verdict(job(gpus=8), snapshot(CPU, LARGE, ONCE, holder("cpu"))).outcome.refused


def test_the_holder_is_named_while_quota_is_in_use_too():
    teams = quota("all", gpus=4), quota("lab", "all", gpus=1, hard=True)
    cluster = snapshot(
        CPU, LARGE, ONCE, holder("cpu"), *teams, *running("a", "large", 1, team="lab")
    )
    assert isinstance(verdict(job(team="lab"), cluster).obstacle, VolumeInUse)


def test_a_holder_on_a_model_that_the_team_may_not_use_is_waited_for():
    machines = node("a", gpus=2, labels=model("A100")), node("t", gpus=2, labels=model("T4"))
    teams = (
        quota("all", gpus=4, models={"A100": 2}),
        quota("lab", "all", gpus=2, models={"A100": 0}, hard=True),
    )
    found = verdict(job(team="lab"), snapshot(*machines, *teams, ONCE, holder("a")))
    assert found.obstacle == VolumeInUse("home", "server", "a")
    assert verdict(job(team="lab"), snapshot(*machines, *teams, ONCE, holder("t"))).admits


@pytest.mark.parametrize("limit", [None, HOUR])
def test_work_that_waits_for_a_volume_holds_nobody_up(limit):
    first, later = job(gpus=4, created=1), workload(gpus=3, name="later", created=NOW)
    busy = running("busy", "large", 1, time_limit=limit)
    cluster = snapshot(CPU, LARGE, ONCE, first, later, *busy)
    assert not whole_pass(cluster, NOW).admitted
    line = whole_pass(replace(cluster, pods=[*cluster.pods, holder("cpu")]), NOW)
    assert nodes_given(line) == {"later": ["large"]}
    assert first.key not in line.estimates


def test_the_estimate_is_for_the_holders_node_and_is_no_promise():
    soon, late = (
        running("a", "small", 1, time_limit=HOUR),
        running("b", "large", 4, time_limit=5 * HOUR),
    )
    line = whole_pass(snapshot(SMALL, LARGE, ONCE, holder("large"), job(), *soon, *late), NOW)
    estimate = line.estimates[job().key]
    assert estimate.at >= NOW + 5 * HOUR
    assert estimate.expected


def test_a_home_that_nothing_else_uses_costs_no_promise():
    line = whole_pass(snapshot(SMALL, ONCE, job(), *running("a", "small", 1, time_limit=HOUR)), NOW)
    assert not line.estimates[job().key].expected


@pytest.mark.parametrize(("on", "victims"), [("small", ["a"]), ("large", ["b"]), ("cpu", [])])
def test_reclaim_evicts_only_where_the_volume_lets_the_work_start(on, victims):
    teams = quota("all", gpus=5), quota("lab", "all", gpus=5), quota("other", "all")
    borrowers = *running("a", "small", 1, team="other"), *running("b", "large", 4, team="other")
    records = CPU, SMALL, LARGE, ONCE, holder(on), job(team="lab"), *teams, *borrowers
    line = whole_pass(snapshot(*records, reclaim=True), NOW)
    assert list(line.victims) == [f"hub/{name}" for name in victims]


@pytest.mark.parametrize("volume", [ONCE, ONE_POD])
@pytest.mark.parametrize("phase", [Phase.WAITING, Phase.STARTING])
def test_work_that_shares_a_volume_waits_until_the_first_has_its_node(volume, phase):
    first, second = job("first", phase=phase, uid="1"), job("second", created=1)
    line = whole_pass(snapshot(SMALL, LARGE, volume, first, second), NOW)
    assert line.verdicts[second.key].obstacle == VolumePromised("home", first.title)


def test_work_that_shares_a_volume_joins_its_holder_together_as_far_as_it_fits():
    admitted = job("a", gpus=2, phase=Phase.STARTING, uid="a")
    waiting = job("b"), job("c"), job("d")
    records = node("spare", gpus=2), LARGE, ONCE, holder("large"), admitted, *waiting
    assert nodes_given(whole_pass(snapshot(*records), NOW)) == {"b": ["large"], "c": ["large"]}


@pytest.mark.parametrize(
    ("is_batch", "waited", "joins"), [(True, HOUR, False), (True, 1, True), (False, HOUR, True)]
)
def test_work_that_has_waited_long_lets_nobody_join_a_holder_that_will_end(is_batch, waited, joins):
    holders = running("first", "two", 1, Mounts(("home",))) if is_batch else [holder("two")]
    waiting = job("large", gpus=4, created=NOW - waited), job("late", created=NOW)
    state = ClusterState(snapshot(node("two", gpus=2), LARGE, ONCE, *holders, *waiting))
    for line in (Line(state, NOW).decide(), Line(state, NOW).finish()):
        assert nodes_given(line) == ({"late": ["two"]} if joins else {})


def test_a_pod_with_no_node_has_no_volume_yet():
    pending = holder("", phase="Pending", placement=Placement())
    assert nodes_given(whole_pass(snapshot(SMALL, ONCE, pending, job()), NOW)) == {"job": ["small"]}


def test_work_takes_the_room_of_spare_work_that_has_its_volume():
    work, its_pod = running("sweep", "small", 1, Mounts(("home",)), spare=True)
    its_pod = replace(its_pod, member=Membership("sweep", spare=True))
    line = whole_pass(snapshot(SMALL, LARGE, ONCE, work, its_pod, job()), NOW)
    assert list(line.victims) == [work.key]


def test_spare_work_that_shares_a_volume_starts_one_at_a_time():
    cluster = snapshot(SMALL, LARGE, ONCE, job("a", spare=True), job("b", spare=True))
    assert [one.name for one in whole_pass(cluster, NOW).admitted] == ["a"]


def test_one_node_is_added_for_work_that_shares_a_volume():
    cluster = snapshot(ONCE, job("a"), job("b"), pools=[pool(gpus=1)], scale_up=True)
    assert list(whole_pass(cluster, NOW).allocations.new_nodes) == ["hub/a"]


@pytest.mark.parametrize("seed", range(12))
def test_a_state_that_follows_events_decides_as_a_whole_pass_does(seed):
    pick, names = random.Random(seed).choice, ("a", "b", "c", "d")
    claims = [(), ("x",), ("x",), ("y",), ("x", "y")]

    def draw():
        name, on = pick(names), pick(names[:3])
        phase = pick([Phase.WAITING] * 4 + [Phase.STARTING, Phase.RUNNING])
        pods = pod_set(gpus=pick((0, 1, 2)), claims=pick(claims))
        mounts, member = Mounts(pick(claims[1:])), pick([None, Membership(name)])
        its_phase = pick(("Running", "Running", "Pending", "Failed"))
        return pick(
            [
                node(on, gpus=pick((0, 2, 4)), taints=pick([(), (), (CORDON,)])),
                Volume(pick("xy"), access=pick([Access.ONE_NODE, *Access])),
                *[
                    pod(
                        on,
                        name=name,
                        gpus=pick((0, 1)),
                        mounts=mounts,
                        member=member,
                        phase=its_phase,
                    )
                ]
                * 2,
                *[
                    workload(
                        pods,
                        name=name,
                        uid=name,
                        phase=phase,
                        time_limit=pick((None, HOUR)),
                        admitted_at=NOW * phase.admitted,
                    )
                ]
                * 3,
            ]
        )

    def between(old, new):
        old, new = ({one.key: one for one in records} for records in (old, new))
        return {key: new.get(key) for key in old | new if old.get(key) is not new.get(key)}

    records, state = {}, ClusterState(snapshot())
    for _ in range(60):
        one = draw()
        key = type(one), one.claim if isinstance(one, Volume) else one.name
        if not (pick((True, False, False)) and records.pop(key, None)):
            records[key] = one
        was, now = state.snapshot, snapshot(*records.values())
        changes = Changes(between(was.pods, now.pods), between(was.workloads, now.workloads))
        state, whole = state.after(now, changes), whole_pass(now, NOW)
        assert not whole.errors
        assert places_in(Line(state, NOW).finish()) == places_in(whole)
        assert nodes_given(Line(state, NOW).decide()) == nodes_given(whole)
