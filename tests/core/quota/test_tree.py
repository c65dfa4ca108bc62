from dataclasses import replace

import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.settings import NamespaceRule, Settings
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Item, Phase
from gpu_spawner.core.quota.owner import HUB_LABEL, TEAM_LABEL
from gpu_spawner.core.quota.tree import MAX_DEPTH, CpuUnit, build_forest
from tests.support.records import (
    NAMESPACE,
    allocations_in,
    amounts,
    node,
    pod,
    quota,
    snapshot,
    verdict,
    workload,
)

NODE = node(gpus=16)
ROOT = quota("root", gpus=4)
VISION, SPEECH, DEFAULT = (quota(name, "root", gpus=2) for name in ("vision", "speech", "default"))
TREE = [ROOT, VISION, SPEECH, DEFAULT]
FUNDS = [
    quota("all", gpus=4, tree="funds"),
    *(quota(name, "all", gpus=1, hard=True, tree="funds") for name in ("grant", "default")),
]


def ruled(*teams, max_priority=None, namespace=NAMESPACE):
    return Settings(namespaces={namespace: NamespaceRule(teams, max_priority)})


@pytest.mark.parametrize(
    ("labels", "settings", "leaves"),
    [
        ({}, Settings(), ("default", "default")),
        ({"teams": "vision"}, Settings(), ("vision", "default")),
        ({"teams": "vision", "funds": "grant"}, Settings(), ("vision", "grant")),
        ({TEAM_LABEL: "grant"}, Settings(), ("default", "grant")),
        ({TEAM_LABEL: "speech", "teams": "vision"}, Settings(), ("vision", "default")),
        ({}, ruled("speech", "vision", "grant"), ("speech", "grant")),
        ({}, ruled("speech", namespace="*"), ("speech", "default")),
        ({}, ruled("speech", namespace="other"), ("default", "default")),
    ],
)
def test_work_has_one_leaf_in_every_tree(labels, settings, leaves):
    allocations = allocations_in(snapshot(*TREE, *FUNDS, settings=settings))
    teams = dict(allocations.state.owner_of(workload(labels=labels)).leaves)
    assert (teams["teams"], teams["funds"]) == leaves


@pytest.mark.parametrize(
    ("namespace", "key"),
    [("hub", "hub"), ("hub-ada", "hub-*"), ("hubs", "hub*"), ("hub-a", "hub-a"), ("other", "*")],
)
def test_the_most_specific_namespace_rule_applies(namespace, key):
    rules = {key: NamespaceRule((key,)) for key in ("*", "hub*", "hub-*", "hub", "hub-a")}
    assert Settings(namespaces=rules).rule_for(namespace).teams == (key,)


def test_relabelling_admitted_work_moves_no_charge():
    work = workload(gpus=1, team="speech", phase=Phase.RUNNING, teams=(("teams", "vision"),))
    ledger = allocations_in(snapshot(NODE, *TREE, work)).ledger
    assert (ledger.used(VISION), ledger.used(SPEECH)) == (work.request.demand, {})


@pytest.mark.parametrize(
    ("fields", "settings", "words"),
    [
        ({"team": "visoin"}, Settings(), 'Did you mean "vision"?'),
        ({"labels": {"teams": "x"}}, Settings(), "Use one of: speech, vision."),
        ({"labels": {"teams": "root"}}, Settings(), '"root" is not a leaf'),
        ({}, Settings(), 'has no "default" team'),
        ({"team": "vision"}, ruled("speech"), 'may not use team "vision"'),
        ({"labels": {"teams": "vision"}}, ruled("speech"), 'may not use team "vision"'),
        ({"priority": 6}, ruled("speech", max_priority=5), "Use 5 or less"),
        ({"items": (Item("v1", "Secret", "s"),)}, Settings(), "v1/Secret is not an allowed kind"),
        ({"items": (Item("v1", "Pod", "p", "other"),)}, Settings(), "not the wrapper's own"),
    ],
)
def test_a_bad_team_or_priority_is_invalid_and_named(fields, settings, words):
    cluster = snapshot(NODE, ROOT, VISION, SPEECH, settings=settings)
    found = verdict(workload(gpus=1, **fields), cluster)
    assert found.outcome is Outcome.INVALID
    assert words in found.obstacle.text


def test_a_namespace_may_use_its_own_team_and_highest_priority():
    cluster = snapshot(NODE, *TREE, settings=ruled("speech", max_priority=5))
    assert verdict(workload(gpus=1, team="speech", priority=5), cluster).admits


def with_the_chart(*hub_namespaces, **fields):
    return Settings(strict_namespaces=True, hub_namespaces=hub_namespaces, **fields)


SERVER = {HUB_LABEL: "any", TEAM_LABEL: "vision"}


@pytest.mark.parametrize(
    ("namespace", "fields", "team"),
    [
        ("speech", {}, "speech"),
        ("speech", {"team": "speech", "priority": -1}, "speech"),
        ("speech", {"team": "default"}, "default"),
        ("speech", {"exists": True, "teams": (("teams", "vision"),)}, "speech"),
        ("speech", {"team": "vision"}, None),
        ("speech", {"labels": {"teams": "vision"}}, None),
        ("speech", {"labels": {"teams": "vision", TEAM_LABEL: "speech"}}, None),
        ("speech", {"priority": 1}, None),
        ("speech", {"labels": SERVER}, None),
        ("batch", {}, "default"),
        ("batch", {"team": "batch"}, None),
        ("hub-ada", {"labels": SERVER, "priority": 9}, "vision"),
        ("hub-ada", {"team": "vision"}, None),
        ("listed", {"team": "vision", "priority": 9}, "vision"),
    ],
)
def test_with_the_chart_a_namespace_that_is_not_listed_has_only_its_own_team(
    namespace, fields, team
):
    settings = with_the_chart("hub-*", namespaces={"listed": NamespaceRule()})
    cluster = snapshot(NODE, *TREE, settings=settings)
    work = workload(gpus=1, namespace=namespace, **fields)
    assert verdict(work, cluster).outcome is (Outcome.STARTS_NOW if team else Outcome.INVALID)
    assert not team or allocations_in(cluster).state.owner_of(work).team == team


def test_with_no_tree_a_namespace_cannot_name_another_team_for_its_reservation():
    cluster = snapshot(NODE, settings=with_the_chart())
    assert verdict(workload(gpus=1, team="vision"), cluster).outcome is Outcome.INVALID
    assert verdict(workload(gpus=1, team=NAMESPACE), cluster).admits
    assert allocations_in(cluster).state.owner_of(workload()).team == "default"


def test_work_that_was_admitted_before_the_rule_keeps_its_team():
    work = workload(gpus=1, uid="u", phase=Phase.RUNNING, teams=(("teams", "vision"),))
    ledger = allocations_in(snapshot(NODE, *TREE, work, settings=with_the_chart())).ledger
    assert ledger.used(VISION) == work.request.demand


@pytest.mark.parametrize(
    ("hubs", "item", "charged"),
    [(NAMESPACE, "Pod/p", VISION), (NAMESPACE, "Job/j", DEFAULT), ("other", "Pod/p", DEFAULT)],
)
def test_only_a_servers_pod_is_believed_about_its_team_once_its_wrapper_is_gone(
    hubs, item, charged
):
    left = pod(NODE.name, gpus=1, member=Membership("gone", "u", item, (("teams", "vision"),)))
    ledger = allocations_in(snapshot(NODE, *TREE, left, settings=with_the_chart(hubs))).ledger
    assert ledger.used(charged) == left.requests


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(("on", "gpus"), [("", 0), (NODE.name, 1)])
def test_a_pod_where_nothing_is_admitted_is_charged_only_for_what_it_really_holds(gated, on, gpus):
    admitted = [workload(gpus=99, name="w", exists=True, phase=Phase.RUNNING)] if gated else []
    cluster = snapshot(NODE, *TREE, *admitted, pod(on, gpus=1, member=Membership("w")))
    ledger = allocations_in(replace(cluster, namespaces=("other",))).ledger
    assert ledger.used(ROOT)["nvidia.com/gpu"] == gpus


def test_a_namespace_whose_team_is_mistyped_does_not_get_the_default_team():
    found = verdict(workload(gpus=1), snapshot(NODE, *TREE, settings=ruled("visoin")))
    assert 'Did you mean "vision"?' in found.obstacle.text


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        ([quota("lab", "rot", gpus=9)], 'parent "rot" does not exist. Did you mean "root"?'),
        ([quota("lab", gpus=9)], 'already has the root "root"'),
        ([quota("lab", "lab", gpus=9)], "cycle (lab -> lab)"),
        ([quota("lab", "a"), quota("a", "b"), quota("b", "a")], "cycle (a -> b -> a)"),
        ([quota("lab", "root"), quota("lab", "speech")], 'duplicate node "lab"'),
        ([quota("lab", "a"), quota("a", "root", fault="bad quantity")], "bad quantity"),
        ([quota("", "root", fault="name is missing")], "name is missing"),
    ],
)
def test_a_fault_is_named_and_stops_only_the_work_below_it(broken, words):
    cluster = snapshot(NODE, *TREE, *broken)
    assert any(words in problem.message for problem in cluster.forest.problems)
    assert verdict(workload(gpus=1, team="lab"), cluster).outcome is Outcome.INVALID
    assert verdict(workload(gpus=4, team="vision"), cluster).admits
    assert verdict(workload(gpus=5, team="vision"), cluster).outcome is Outcome.OVER_QUOTA


@pytest.mark.parametrize("team", ["", "vision"])
def test_a_tree_with_no_root_admits_nobody(team):
    found = verdict(workload(gpus=1, team=team), snapshot(NODE, VISION, DEFAULT))
    assert found.outcome is Outcome.INVALID


STRAYS = {
    "its parent is missing": [quota("speech", "root", tree="app")],
    "it is a root alone": [quota("speech", tree="app")],
    "it has two roots": [quota("a", tree="app"), quota("speech", tree="app")],
    "it has a default": [quota(name, "root", tree="app") for name in ("speech", "default")],
    "it is a default alone": [quota("default", tree="app"), quota("speech", tree="other")],
    "it is its own parent": [quota("speech", "speech", tree="app")],
    "it cannot be read": [quota("", tree="app", fault="bad"), quota("speech", "x", tree="app")],
}


@pytest.mark.parametrize("stray", STRAYS.values(), ids=STRAYS)
@pytest.mark.parametrize("label", [TEAM_LABEL, "teams"])
def test_a_stray_tree_holds_up_only_the_teams_that_it_names(stray, label):
    stray = [replace(one, amounts=amounts(cpu="1m")) for one in stray]
    cluster = snapshot(NODE, *TREE, *stray, settings=ruled("vision", "speech"))

    def starts(team, gpus):
        work = workload(gpus=gpus, cpu=1, labels={label: team, "app": "web"})
        return verdict(work, cluster).admits

    assert (starts("vision", 4), starts("vision", 5), starts("speech", 1)) == (True, False, False)
    assert cluster.forest.problems


@pytest.mark.parametrize("team", ["", "vision"])
def test_a_stray_holds_up_nobody_else_where_there_is_no_other_tree(team):
    cluster = snapshot(NODE, quota("speech", "root", gpus=1))
    assert verdict(workload(gpus=16, team=team), cluster).admits
    assert not verdict(workload(gpus=1, team="speech"), cluster).admits


@pytest.mark.parametrize("labels", [{TEAM_LABEL: "rich"}, {"mine": "rich"}])
@pytest.mark.parametrize(("tree", "most"), [(TREE, 4), ([ROOT, VISION], 0)])
def test_a_stray_gives_nobody_more(labels, tree, most):
    cluster = snapshot(NODE, *tree, quota("rich", gpus=99, tree="mine"))
    assert not verdict(workload(gpus=most + 1, labels=labels), cluster).admits


@pytest.mark.parametrize("left", [ROOT, VISION])
@pytest.mark.parametrize("beside", [[], FUNDS])
def test_a_tree_that_was_whole_still_binds_work_that_names_no_team(left, beside):
    cluster = snapshot(NODE, replace(left, last_parent=left.parent), *beside)
    assert verdict(workload(gpus=1), cluster).outcome is Outcome.INVALID


def test_a_default_team_alone_limits_everybody():
    cluster = snapshot(NODE, quota("default", gpus=2))
    assert [verdict(workload(gpus=n), cluster).admits for n in (2, 3)] == [True, False]
    assert not verdict(workload(gpus=3, team="any"), cluster).admits


def test_a_broken_node_takes_no_resource_from_the_rest_of_its_tree():
    broken = quota("lab", "rot", memory="1Gi", cpu_unit=CpuUnit.MILLICORES)
    root = quota("root", gpus=4, cpu=4, cpu_unit=CpuUnit.BARE)
    cluster = snapshot(NODE, root, VISION, broken, quota("vision", "root", gpus=2, memory="1Gi"))
    assert verdict(workload(gpus=1, cpu=4, memory="2Gi", team="vision"), cluster).admits


def test_a_mistyped_parent_frees_no_room_at_the_hard_node_above():
    school = quota("school", "root", gpus=2, hard=True)
    teams = quota("lab", "shcool", last_parent="school"), quota("class", "school")
    running = workload(gpus=2, phase=Phase.RUNNING, teams=(("teams", "lab"),))
    cluster = snapshot(NODE, *TREE, school, *teams, running)
    assert verdict(workload(gpus=1, team="class"), cluster).outcome is Outcome.WAITS_FOR_QUOTA
    assert verdict(workload(gpus=2, team="vision"), cluster).admits


@pytest.mark.parametrize("source", ["a", "z"])
def test_of_two_definitions_under_one_parent_the_stricter_holds(source):
    strict = quota("lab", "root", gpus=1, hard=True, source="m")
    cluster = snapshot(NODE, ROOT, strict, quota("lab", "root", gpus=4, source=source))
    assert verdict(workload(gpus=1, team="lab"), cluster).admits
    assert verdict(workload(gpus=2, team="lab"), cluster).outcome is Outcome.OVER_QUOTA
    assert {problem.source for problem in cluster.forest.problems} == {"m", source}


@pytest.mark.parametrize("remains", [[], [quota("lab", "rot")]], ids=["removed", "cut off"])
def test_work_whose_team_is_lost_still_counts_against_the_root(remains):
    running = workload(gpus=4, phase=Phase.RUNNING, teams=(("teams", "lab"),))
    cluster = snapshot(NODE, *TREE, *remains, running)
    assert verdict(workload(gpus=1), cluster).outcome is Outcome.WAITS_FOR_QUOTA


def test_only_a_tree_past_the_greatest_depth_is_refused():
    chain = [quota("0"), *(quota(str(n), str(n - 1)) for n in range(1, MAX_DEPTH + 1))]
    assert not build_forest(chain[:-1]).problems
    assert "levels deep" in build_forest(chain).problems[0].message


@pytest.mark.parametrize("trees", [1, 1000])
def test_every_missing_parent_is_reported_but_few_are_searched_for(trees):
    roots = [quota("root", tree=f"t{n}") for n in range(trees)]
    lost = [quota(f"team-{n}", f"root{n}", tree=f"t{n % trees}") for n in range(3000)]
    messages = [problem.message for problem in build_forest(roots + lost).problems]
    assert sum("does not exist" in message for message in messages) == 3000
    assert sum('Did you mean "root"?' in message for message in messages) == 5
