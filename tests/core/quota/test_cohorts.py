import pytest

from gpu_spawner.core.model.constraints import Taint, Toleration
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.quota.cohorts import Cohorts, Flavor, Member, Share
from gpu_spawner.core.scheduling.flavors.kueue import judge_in
from gpu_spawner.formats.kueue.configuration import CLUSTER_QUEUES
from tests.support.manifests import GPU
from tests.support.records import allocations_in, node, pod, snapshot, workload

SLOT = ("any", GPU)


def member(name, nominal, parent="", used=0, borrow=None, lend=None):
    shares = {SLOT: Share(nominal, borrow, lend)}
    return Member(name, parent, shares, ((frozenset({GPU}), ("any",)),), {SLOT: used})


RULES = {
    "alone, it has what it does not use": ([member("a", 4, used=1), member("b", 4)], [], 3),
    "it borrows what a sibling leaves": ([member("a", 2, "c"), member("b", 4, "c", used=1)], [], 5),
    "a Cohort's quota adds to its children's": ([member("a", 2, "c")], [member("c", 3)], 5),
    "a borrowing limit": ([member("a", 2, "c", borrow=1), member("b", 4, "c")], [], 3),
    "what is borrowed counts against that limit": (
        [member("a", 2, "c", used=3, borrow=2), member("b", 4, "c")],
        [],
        1,
    ),
    "a lending limit": ([member("a", 2, "c"), member("b", 4, "c", lend=1)], [], 3),
    "what it does not lend stays its own": (
        [member("a", 4, "c", lend=1), member("b", 0, "c", used=1)],
        [],
        3,
    ),
    "it borrows from a cousin": (
        [member("a", 1, "left"), member("b", 4, "right")],
        [member("left", 0, "root"), member("right", 0, "root")],
        5,
    ),
    "a Cohort's limit holds for its children": (
        [member("a", 1, "left"), member("b", 4, "root")],
        [member("left", 0, "root", borrow=2)],
        3,
    ),
    "a lowered quota leaves nothing": ([member("a", 1, used=3)], [], 0),
}


@pytest.mark.parametrize(("queues", "cohorts", "free"), RULES.values(), ids=RULES)
def test_what_the_first_queue_could_take(queues, cohorts, free):
    assert Cohorts(queues, cohorts).available(queues[0], SLOT) == free


def outcome(gpus, queue, *records, flavors=(), siblings=()):
    cohorts, allocations = Cohorts([queue, *siblings], []), allocations_in(snapshot(*records))
    by_name = {flavor.name: flavor for flavor in flavors}
    return judge_in(queue, cohorts, by_name, allocations, workload(gpus=gpus)).outcome


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(1, Outcome.STARTS_NOW), (4, Outcome.WAITS_FOR_QUOTA), (5, Outcome.OVER_QUOTA)],
)
def test_only_what_an_empty_cohort_could_not_give_is_refused(gpus, expected):
    siblings = [member("b", 2, "c", used=3)]
    assert outcome(gpus, member("a", 2, "c"), node(gpus=8), siblings=siblings) is expected


@pytest.mark.parametrize("used", [0, 8])
def test_quota_does_not_make_a_pod_fit_a_node(used):
    nodes = node(gpus=4), node(gpus=4)
    assert outcome(8, member("a", 8, used=used), *nodes) is Outcome.NEVER_FITS


def test_a_flavor_confines_a_pod_to_its_nodes():
    nodes = node("t4", gpus=2, labels={"model": "t4"}), node(gpus=8)
    queue, flavors = member("a", 8), [Flavor("any", {"model": "t4"})]
    assert outcome(2, queue, *nodes, flavors=flavors) is Outcome.STARTS_NOW
    assert (
        outcome(2, queue, *nodes, pod("t4", gpus=1), flavors=flavors) is Outcome.WAITS_FOR_CAPACITY
    )
    assert outcome(4, queue, *nodes, flavors=flavors) is Outcome.NEVER_FITS


def test_a_flavor_brings_its_tolerations_and_its_taints():
    taint = Taint(key="spot", value="", effect="NoSchedule")
    tolerant = Flavor("any", tolerations=(Toleration(key="spot", operator="Exists"),))
    queue, tainted = member("a", 1), node(gpus=1, taints=(taint,))
    assert outcome(1, queue, tainted) is Outcome.NEVER_FITS
    assert outcome(1, queue, tainted, flavors=[tolerant]) is Outcome.STARTS_NOW
    reserved = Flavor("any", taints=(taint,))
    assert outcome(1, queue, node(gpus=1), flavors=[reserved]) is Outcome.NEVER_FITS


def test_the_next_flavor_is_tried_when_one_is_spent():
    shares = {("t4", GPU): Share(1), ("a100", GPU): Share(1)}
    groups = ((frozenset({GPU}), ("t4", "a100")),)
    queue = Member("a", shares=shares, groups=groups, used={("t4", GPU): 1})
    assert outcome(1, queue, node(gpus=2)) is Outcome.STARTS_NOW


def test_a_queue_with_no_status_is_open_and_unused():
    flavor = {"name": "any", "resources": [{"name": GPU, "nominalQuota": "2"}]}
    spec = {"resourceGroups": [{"coveredResources": [GPU], "flavors": [flavor]}]}
    queue = CLUSTER_QUEUES.from_json({"metadata": {"name": "a"}, "spec": spec})
    assert not queue.stopped
    assert outcome(2, queue, node(gpus=2)) is Outcome.STARTS_NOW
