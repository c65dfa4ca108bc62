import pytest

from gpu_spawner.core.quota.tree import build_forest
from gpu_spawner.formats.appwrapper.quota_subtree import CPU_UNIT, QUOTA_SUBTREES
from gpu_spawner.formats.k8s.pod_constraints import RESOURCE_QUOTAS
from gpu_spawner.formats.kind import convert
from tests.support.manifests import GPU, subtree
from tests.support.records import node, snapshot, verdict, workload


def forest(*manifests):
    return build_forest(n for one in manifests for n in QUOTA_SUBTREES.from_json(one).nodes)


def cpu(name, amount, parent="root", unit=None, **fields):
    manifest = subtree(name, {name: {"cpu": amount}}, parent) | fields
    manifest["metadata"]["annotations"] = {CPU_UNIT: unit}
    return manifest


def root(amount, **fields):
    return cpu("root", amount, parent=None, **fields)


TEAM = cpu("team", 500)
MILLICORES, CORES = 500, 500_000


@pytest.mark.parametrize(
    ("others", "amount", "warns"),
    [
        pytest.param([root(1000)], MILLICORES, True, id="bare, with a large root"),
        pytest.param([root("1000")], MILLICORES, True, id="quoted"),
        pytest.param([root(999)], CORES, False, id="a small root"),
        pytest.param([root(1000), cpu("x", "1m")], CORES, False, id="one has a suffix"),
        pytest.param([root(1000, unit="cores")], CORES, False, id="annotated as cores"),
        pytest.param([root(800, unit="millicores")], MILLICORES, False, id="or as millicores"),
        pytest.param([root(1000, apiVersion="quota.codeflare.dev/v1")], CORES, False, id="later"),
        pytest.param([root(1000), cpu("x", "lots")], MILLICORES, True, id="a bad quantity"),
        pytest.param([root(1000), cpu("x", "1m", "rot")], MILLICORES, True, id="an orphan"),
        pytest.param([root(1000), root("8000m")], MILLICORES, True, id="a duplicate"),
        pytest.param([root(999), cpu("x", 1000, None)], CORES, False, id="a stray root"),
    ],
)
def test_the_whole_tree_decides_what_a_bare_cpu_amount_means(others, amount, warns):
    found = forest(TEAM, *others)
    assert found.trees["teams"].nodes["team"].amounts["cpu"] == amount
    assert any(p.warning and CPU_UNIT in p.message for p in found.problems) is warns


def test_an_annotated_amount_is_scaled_once():
    nodes = forest(TEAM, root(800, unit="millicores")).trees["teams"].nodes
    assert nodes["root"].amounts["cpu"] == 800


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (root("lots"), 'spec.children[0].quotas.requests.cpu: "lots"'),
        (root(-1), "spec.children[0].quotas.requests.cpu"),
        (root(1, unit="threads"), "neither cores nor millicores"),
        (subtree("s", {"": 1}), "spec.children[0].name is missing"),
    ],
)
def test_a_bad_field_is_named(manifest, words):
    assert words in forest(manifest).problems[0].message


def test_a_subtree_that_names_no_tree_is_ignored():
    assert not forest(subtree("s", {"root": 1}, tree=None)).trees


def test_an_unreadable_subtree_opens_no_limit():
    salvaged = QUOTA_SUBTREES.salvage(root(1) | {"spec": "x"}, "spec: Expected `object`.")
    cluster = snapshot(node(gpus=1), *salvaged.nodes)
    assert not verdict(workload(gpus=1), cluster).admits
    assert "spec: Expected" in cluster.forest.problems[0].message


def resource_quota(**spec):
    manifest = {"metadata": {"name": "cap"}, "spec": spec, "status": {"used": {"limits.cpu": "1"}}}
    return RESOURCE_QUOTAS.read(convert(manifest, RESOURCE_QUOTAS.fields))


def test_a_resource_quota_keeps_the_keys_that_kubernetes_enforces():
    hard = {"limits.cpu": "2", "count/pods": "3", f"requests.{GPU}": 4, GPU: 1, f"limits.{GPU}": 1}
    found = resource_quota(hard=hard)
    assert found.hard == {"limits.cpu": 2000, "count/pods": 3, f"requests.{GPU}": 4}
    assert found.used == {"limits.cpu": 1000}


def test_a_scoped_resource_quota_is_left_to_the_api_server():
    assert resource_quota(hard={"pods": 0}, scopes=["BestEffort"]) is None
