"""Those who have used less lately go first."""

import random

import pytest

from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.quota.owner import HUB_LABEL, OwnerKey, RecentUse, Use, accrued, owner_of
from gpu_spawner.core.quota.tree import Forest
from gpu_spawner.core.scheduling.order.fair_share import rates_differ, use_at
from gpu_spawner.core.scheduling.queries.preview import NewRequest
from gpu_spawner.core.scheduling.replay import Run, replay
from gpu_spawner.core.scheduling.scheduling_pass import Line, whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from tests.support.records import changed, node, quota, snapshot, workload

HOUR, DAY = 3600, 86400
NOW = 100 * DAY
FAIR = Settings(fair_share_half_life=DAY, trusted_user_namespaces=("hub",))
TREE = [quota("root", gpus=99), quota("big", "root", gpus=30), quota("small", "root", gpus=10)]


def used(**hours):
    """GPU-hours for each user, of the team and in the namespace that `job` gives them."""
    sums = {
        owner_of(job(who), Forest(), FAIR).key._replace(team=owner_key(who).team): Use(
            amount * HOUR
        )
        for who, amount in hours.items()
    }
    return RecentUse(NOW, DAY, sums)


def owner_key(name):
    """`big_ann` is Ann of team big. `open_ann` is Ann in a namespace that is not trusted, and
    `server_ann` is there too, with a hub's label."""
    prefix, _, user = name.rpartition("_")
    team = prefix if prefix in ("big", "small") else ""
    return OwnerKey(
        team, "open" if prefix in ("open", "server") else "hub", user.replace("nobody", "")
    )


def job(who, at=0, **fields):
    team, namespace, user = owner_key(who)
    fields = {"gpus": 1, "created": NOW - 100 + at, "name": str(at)} | fields
    found = workload(team=team, user=user, **fields)
    labels = {HUB_LABEL: "hub"} if who.startswith("server_") else {}
    return changed(found, namespace=namespace, labels={**found.submitter.labels, **labels})


def running(who, since=NOW, **fields):
    return job(who, name=f"{who}{since}", phase=Phase.RUNNING, admitted_at=since, **fields)


def cluster_of(waiting, *others, gpus=0, settings=FAIR, **fields):
    """Every GPU but `gpus` is held by somebody else."""
    jobs = [job(who, at) for at, who in enumerate(waiting.split())]
    teams = TREE if "big" in waiting else ()
    holder = running("big_holder" if teams else "holder", gpus=1)
    held = 1 + sum(one.phase.admitted for one in others)
    records = node(gpus=gpus + held, cpu=99), *teams, holder, *jobs, *others
    return snapshot(*records, settings=settings, **fields)


def order(cluster):
    return "".join(one.name for one, *_ in whole_pass(cluster, NOW).considered)


@pytest.mark.parametrize(
    ("waiting", "hours", "expected"),
    [
        pytest.param("ann bob", {"ann": 5}, "10", id="the lighter user first"),
        pytest.param("ann bob", {}, "01", id="equals by age"),
        pytest.param("ann ann ann bob bob", {}, "03142", id="equals take turns"),
        pytest.param("big_ann small_bob", {"big_cy": 9, "small_cy": 5}, "01", id="by guarantee"),
        pytest.param("big_ann small_bob", {"big_cy": 19, "small_cy": 5}, "10", id="the team first"),
        pytest.param("big_ann big_bob", {"big_ann": 1}, "10", id="then its users"),
        pytest.param("open_a open_b open_c bob", {}, "0312", id="new names gain nothing"),
        pytest.param("open_new bob", {"open_old": 5, "bob": 1}, "10", id="nor lose old use"),
        pytest.param("open_bob bob", {"open_x": 5}, "10", id="nor does another's name"),
        pytest.param("bob ann", {"open_bob": 5}, "01", id="whose owner does not pay"),
        pytest.param("open_a open_a open_b", {"open_a": 5}, "201", id="names order neighbours"),
        pytest.param("open_new server_a", {"open_x": 5, "server_a": 1}, "10", id="but not servers"),
        pytest.param("server_a server_b", {"server_a": 5}, "10", id="a hub's users differ"),
        pytest.param("open_a open_b server_c", {"open_x": 5}, "201", id="and pass a flood"),
        pytest.param(
            "server_new open_a", {"server_old": 5, "open_a": 1}, "10", id="a label hides no use"
        ),
        pytest.param("server_new bob", {"open_a": 5, "bob": 1}, "10", id="from any namespace"),
        pytest.param("nobody bob", {"ann": 5, "bob": 1}, "10", id="no name gains nothing"),
        pytest.param("ann open_x", {"nobody": 5, "open_x": 1}, "10", id="nor hides use"),
    ],
)
def test_the_order(waiting, hours, expected):
    assert order(cluster_of(waiting, recent_use=used(**hours))) == expected


@pytest.mark.parametrize("off", [{"settings": Settings()}, {"shares_fairly": False}])
def test_without_it_the_order_is_by_age(off):
    assert order(cluster_of("ann ann bob", recent_use=used(ann=5), **off)) == "012"


def test_priority_comes_first():
    assert order(cluster_of("bob", job("ann", 1, priority=1), recent_use=used(ann=5))) == "10"


def test_running_work_counts():
    assert order(cluster_of("ann bob", running("ann"))) == "10"


def test_gpus_that_come_free_together_are_shared_out():
    line = Line(ClusterState(cluster_of("ann " * 10 + "bob " * 10, gpus=10)), NOW).decide()
    assert sorted(one.submitter.user for one in line.admitted) == ["ann"] * 5 + ["bob"] * 5


def test_after_a_very_long_wait_one_job_that_can_run_goes_first():
    old = [job("ann", at, created=NOW - 2 * DAY + at, gpus=9 if at == 1 else 1) for at in (1, 2, 3)]
    assert order(cluster_of("bob", *old, recent_use=used(ann=500))) == "1203"
    started = running("ann", created=NOW - 3 * DAY)
    assert order(cluster_of("bob", *old, started, recent_use=used(ann=500))) == "0123"


def test_a_heavy_user_starts_though_new_users_never_stop():
    runs = [Run("long", 0, 10 * HOUR, 1, "ann"), Run("next", 1, HOUR, 1, "ann")]
    runs += [Run("new", at * HOUR, HOUR, 1, f"user{at}") for at in range(1, 100)]
    assert DAY <= replay(snapshot(node(gpus=1), settings=FAIR), runs)[1].wait <= DAY + HOUR


def test_a_flood_of_long_jobs_does_not_stay_at_the_front_by_being_overdue():
    runs = [Run("flood", at, 2 * DAY, 1, "ann") for at in range(9)]
    late = Run("late", 5 * DAY, HOUR, 1, "bob")
    assert replay(snapshot(node(gpus=1), settings=FAIR), [*runs, late])[-1].wait == DAY


def test_only_those_who_were_passed_are_told_so():
    places = places_in(whole_pass(cluster_of("ann bob ann", recent_use=used(ann=5)), NOW))
    told = {key for key, place in places.items() if "Your recent use" in place.notice}
    assert told == {"hub/0"}
    places = places_in(whole_pass(cluster_of("big_ann small_bob", recent_use=used(big_cy=5)), NOW))
    assert "Your team's recent use" in places["hub/0"].notice


@pytest.mark.parametrize("seed", range(30))
def test_a_preview_and_a_quick_pass_agree_with_the_whole_pass(seed):
    chance = random.Random(seed)
    people = [f"{team}_{user}" for team in ("big", "small") for user in ("ann", "bob", "nobody")]
    waiting = " ".join(["big_ann", *chance.choices(people, k=25)])
    fields = {"recent_use": used(**{one: chance.randrange(5) for one in people}), "gpus": seed % 4}
    request = job(chance.choice(people), 100)
    after = cluster_of(waiting, request, **fields)

    whole = whole_pass(after, NOW)
    preview = NewRequest(request, ClusterState(cluster_of(waiting, **fields)), NOW).line()

    order = [one.workload for one in whole.considered]
    assert [one.workload for one in preview.considered] == order[: order.index(request)]
    assert Line(ClusterState(after), NOW).decide().admitted == whole.admitted


def metered(record, now, *work):
    state = ClusterState(snapshot(*work, settings=FAIR, recent_use=record))
    return use_at(now, state.snapshot, state.running)


def test_use_halves_in_a_half_life_and_is_forgotten_in_the_end():
    assert metered(used(ann=2), NOW + DAY).by_owner == {owner_key("ann"): Use(HOUR)}
    assert not metered(used(ann=2), NOW + 30 * DAY).by_owner


@pytest.mark.parametrize("looks", [[], [0], [5], [0, 1, 500, 999]])
def test_a_run_counts_once_however_often_it_is_recorded(looks):
    record, run = RecentUse(), running("ann", gpus=2)
    for after in (*looks, 1000):
        record = metered(record, NOW + after, run)
    assert record.by_owner[owner_key("ann")].gpu_seconds == pytest.approx(2 * accrued(1000, DAY))
    assert not rates_differ(record, metered(record, NOW + 2000, run))


def test_a_run_that_takes_the_place_of_another_counts_once():
    record = metered(RecentUse(), NOW, running("ann"))
    record = metered(record, NOW + 1000, running("ann", NOW + 10))
    assert record.by_owner[owner_key("ann")].gpu_seconds == pytest.approx(accrued(1000, DAY))
