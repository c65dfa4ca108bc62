from dataclasses import replace

import pytest

from gpu_spawner.core.messages import admins
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.quota.ledger import Ledger, NamespaceQuota
from tests.support.manifests import GPU
from tests.support.records import (
    NAMESPACE,
    amounts,
    node,
    pod,
    pod_set,
    quota,
    snapshot,
    verdict,
    workload,
)

NODE = node("big", gpus=16)
TREE = [
    quota("root", gpus=8),
    quota("science", "root", gpus=4, hard=True),
    quota("vision", "science", gpus=2),
    quota("speech", "science", gpus=2, hard=True),
    quota("arts", "root", gpus=4),
    quota("theory", "root", hard=True),
]
STARTS, WAITS, OVER = Outcome.STARTS_NOW, Outcome.WAITS_FOR_QUOTA, Outcome.OVER_QUOTA


def running(team, gpus, **fields):
    return workload(gpus=gpus, team=team, phase=Phase.RUNNING, **fields)


@pytest.mark.parametrize(
    ("held", "team", "gpus", "outcome", "stopped_at"),
    [
        pytest.param({}, "vision", 4, STARTS, None, id="a soft team borrows"),
        pytest.param({}, "arts", 8, STARTS, None, id="up to the root"),
        pytest.param({}, "arts", 9, OVER, "root", id="the root is always a limit"),
        pytest.param({}, "vision", 5, OVER, "science", id="so is a hard ancestor"),
        pytest.param({}, "speech", 3, OVER, "speech", id="a hard team cannot borrow"),
        pytest.param({}, "theory", 1, OVER, "theory", id="an omitted resource is none"),
        pytest.param({"speech": 2}, "speech", 1, WAITS, "speech", id="its own use counts"),
        pytest.param({"vision": 4}, "speech", 1, WAITS, "science", id="so does a sibling's"),
        pytest.param({"arts": 7}, "speech", 2, WAITS, "root", id="and a cousin's"),
        pytest.param({"speech": 2}, "vision", 5, OVER, "science", id="never outranks not yet"),
        pytest.param({"arts": 9}, "arts", 0, STARTS, None, id="an unnamed resource is unlimited"),
    ],
)
def test_the_root_and_each_hard_node_on_the_path_need_room(held, team, gpus, outcome, stopped_at):
    cluster = snapshot(NODE, *TREE, *(running(*entry) for entry in held.items()))
    found = verdict(workload(gpus=gpus, cpu=1, team=team), cluster)
    assert (found.outcome, found.obstacle and found.obstacle.node) == (outcome, stopped_at)
    assert "Insufficient" not in admins.explain(found)


def test_every_tree_must_admit():
    funds = quota("all", gpus=1, tree="funds"), quota("default", "all", gpus=1, tree="funds")
    cluster = snapshot(NODE, *TREE, *funds)
    assert verdict(workload(gpus=2, team="arts"), cluster).obstacle.tree == "funds"


def test_work_short_of_both_quota_and_room_reports_quota_with_the_amounts():
    cluster = snapshot(node(gpus=2), *TREE, running("speech", 2))
    assert admins.explain(verdict(workload(gpus=1, team="speech"), cluster)) == (
        f"Waiting for quota: it asks for 1 {GPU}, and quota node speech in tree teams "
        f"is using 2 of 2."
    )


@pytest.mark.parametrize(
    ("gpus", "outcome"), [(2, Outcome.WAITS_FOR_CAPACITY), (3, Outcome.NEVER_FITS)]
)
def test_a_shortage_of_room_says_insufficient_resources(gpus, outcome):
    cluster = snapshot(node(gpus=2), *TREE, running("speech", 1))
    found = verdict(workload(gpus=gpus, team="arts"), cluster)
    assert found.outcome is outcome
    assert admins.explain(found).startswith("Insufficient resources")


def test_work_that_no_node_can_hold_is_not_left_to_wait_for_quota():
    cluster = snapshot(node(gpus=2), *TREE, running("speech", 2))
    assert verdict(workload(gpus=3, team="vision"), cluster).outcome is Outcome.NEVER_FITS


def test_quota_that_cannot_be_read_admits_nothing():
    assert not verdict(workload(gpus=1), snapshot(NODE, quota_unseen="403")).admits


MEMBER = pod("big", gpus=2, member=Membership("old", teams=(("teams", "speech"),)))
ENDED = workload(gpus=2, name="old", team="speech", phase=Phase.ENDED)


@pytest.mark.parametrize(
    ("records", "outcome"),
    [
        pytest.param([pod("big", gpus=2)], STARTS, id="outside pods take no quota"),
        pytest.param([ENDED], STARTS, id="ended"),
        pytest.param([ENDED, MEMBER], WAITS, id="ended, with a pod left"),
        pytest.param([ENDED, replace(MEMBER, phase="Failed")], STARTS, id="a finished pod"),
        pytest.param([MEMBER], WAITS, id="deleted, with a pod left"),
        pytest.param([running("speech", 1, name="old"), MEMBER], WAITS, id="pods that grew"),
    ],
)
def test_quota_is_held_until_the_pods_are_gone(records, outcome):
    cluster = snapshot(NODE, *TREE, *records)
    assert verdict(workload(gpus=1, team="speech"), cluster).outcome is outcome


@pytest.mark.parametrize(
    ("key", "hard", "used", "outcome"),
    [
        (f"requests.{GPU}", 2, 0, STARTS),
        (f"requests.{GPU}", 2, 1, WAITS),
        (f"requests.{GPU}", 1, 0, OVER),
        ("cpu", 1000, 0, STARTS),
        ("limits.cpu", 1000, 0, OVER),
        ("count/pods", 1, 1, WAITS),
        ("memory", 1, 2, STARTS),
    ],
)
def test_a_resource_quota_is_judged_and_named(key, hard, used, outcome):
    limit = NamespaceQuota(NAMESPACE, "cap", Resources({key: hard}), Resources({key: used}))
    cluster = snapshot(NODE, namespace_quotas=[limit])
    work = workload(pod_set(gpus=2, cpu=1, limits=amounts(cpu=2)))
    found = verdict(work, cluster)
    assert found.outcome is outcome
    assert (f"ResourceQuota hub/cap ({key})" in admins.explain(found)) is not found.admits
    assert "Insufficient" not in admins.explain(found)
    assert verdict(replace(work, namespace="other"), cluster).admits


def test_a_resource_quota_counts_admitted_work_whose_pods_do_not_exist_yet():
    limit = NamespaceQuota(NAMESPACE, "cap", Resources({"pods": 1}), Resources())
    cluster = snapshot(NODE, running("", 1), namespace_quotas=[limit])
    assert verdict(workload(gpus=1), cluster).outcome is WAITS


def test_keeping_quota_for_work_that_waits_never_gives_others_more():
    ledger, teams = Ledger(snapshot(*TREE).forest), (("teams", "arts"),)
    ledger.charge(teams, Resources({GPU: 8}))

    ledger.keep(teams, Resources({GPU: 1}), less={("teams", "root"): Resources({GPU: 2})})

    assert [short.node for short in ledger.shortfalls(teams, Resources({GPU: 1}))] == ["root"]
