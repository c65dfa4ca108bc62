from dataclasses import replace

import pytest

from gpu_spawner.core.model.cluster import Pool
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.scheduling.queries.explain import quota_problems
from tests.support.records import GPU, node, quota, snapshot

A100 = "nvidia.com/A100"
NODE = node(gpus=8)
ROOT = quota("root", gpus=8, source="ns/root")
ALONE = replace(ROOT, name="default")


def warnings(*records, **fields):
    return [one.message for one in quota_problems(snapshot(*records, **fields)) if one.warning]


def limiting(resource):
    return replace(ALONE, amounts=Resources({resource: 8}))


@pytest.mark.parametrize(
    ("below", "words"),
    [
        ([quota("a", "root", gpus=4), quota("b", "root", gpus=4)], None),
        ([quota("a", "root", gpus=8), quota("a1", "a", gpus=8)], None),
        (
            [quota("a", "root", gpus=5), quota("b", "root", gpus=4, hard=True)],
            f'ns/root: the guarantees under "root" add up to 9 {GPU}, but it has 8',
        ),
        ([quota("a", "root", gpus=1), quota("a1", "a", gpus=2)], 'raise "a" to 2'),
        ([quota("a", "root", cpu="500m")], "cpu, but it has 0"),
        ([quota("a", "root", fault="bad quantity"), quota("a1", "a", gpus=2)], None),
        ([quota("a", "rot", gpus=9)], None),
    ],
)
def test_guarantees_must_fit_in_their_parent(below, words):
    assert [words in one for one in warnings(NODE, ROOT, *below)] == ([True] if words else [])


@pytest.mark.parametrize(
    ("resource", "fix"),
    [(A100, f'Did you mean "{GPU}"?'), ("cpus", 'mean "cpu"?'), ("cards", f"one of: {GPU}.")],
)
def test_a_resource_that_nothing_has_is_named_once_with_a_fix(resource, fix):
    root = limiting(resource)
    [message] = warnings(NODE, root, replace(root, name="team", parent=root.name))
    assert f'ns/root: no node or pool has "{resource}"' in message
    assert message.endswith(fix)


@pytest.mark.parametrize(
    "fields",
    [
        {"pools": [Pool("p", "p", node(resources={A100: 1}), 2)]},
        {"pools": [Pool("p", "p", node(), 2, fault="bad quantity")]},
        {"settings": Settings(faults={"pools": "bad quantity"})},
        {"dra_resources": frozenset({A100})},
        {"autoscaler": True},
        {"capacity_unseen": "nodes cannot be read"},
    ],
)
def test_a_resource_that_may_yet_come_is_no_alarm(fields):
    assert warnings(NODE, limiting(A100), **fields) == []


def test_nor_is_one_that_is_unhealthy_or_left_unsaid():
    assert warnings(node(unhealthy=Resources({GPU: 1})), ALONE) == []
    assert warnings(NODE, limiting("ephemeral-storage")) == []
    assert warnings(ALONE) == []


def test_a_root_with_no_teams_is_said_to_limit_nobody_else():
    [message] = warnings(NODE, ROOT)
    assert 'limits only the team "root"' in message


def test_a_complete_list_of_pools_settles_it_under_an_autoscaler():
    assert warnings(NODE, limiting(A100), autoscaler=True, settings=Settings(pools_complete=True))
