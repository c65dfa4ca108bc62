"""Pools as admins write them, and the plan that `simulate` prints for them."""

import json

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins.machines import pool_manifest
from tests.support.manifests import GPU, pod, settings, wrapper

CAPACITY = "capacity.cluster-autoscaler.kubernetes.io/"
OPENSHIFT = "machine.openshift.io/"
DECLARED = {
    "name": "gpu",
    "maxNodes": 2,
    "resources": {"cpu": 8, "memory": "32Gi", GPU: 1},
    "labels": {"pool": "gpu"},
}


def simulate(*objects, args=("--scale-up", "-o", "json")):
    content = yaml.safe_dump_all(objects)
    return CliRunner().invoke(main, ["simulate", "-f", "-", *args], input=content)


def annotated(annotations):
    pool = pool_manifest("gpu", maximum=2, gpus=1)
    pool["spec"]["template"]["spec"]["taints"] = []
    merged = pool["metadata"]["annotations"] | annotations
    pool["metadata"]["annotations"] = {k: v for k, v in merged.items() if v is not None}
    return pool


def test_instascales_wrapper_grows_its_pools_to_two_and_one(shared):
    files = [f"{shared}/cases/000-scale-up/{name}.yaml" for name in ("nodes", "pools", "too-big")]
    result = CliRunner().invoke(main, ["simulate", "--scale-up", "-o", "json", "-f", *files])
    [row] = json.loads(result.stdout)
    assert row["outcome"] == "needs-scale-up"
    assert row["adds"] == {"m6i-4xlarge": 2, "g4dn-4xlarge": 1}


@pytest.mark.parametrize(
    "pool", [annotated({}), settings(pools=yaml.safe_dump([DECLARED]), poolsComplete="true")]
)
def test_the_table_ends_with_the_plan(pool):
    result = simulate(pool, *map(wrapper, "abc"), args=["--scale-up"])
    assert result.stdout.count("needs-scale-up") == 2
    assert result.stdout.endswith("Pool gpu grows from 0 to 2 nodes.\n")


@pytest.mark.parametrize(
    ("annotations", "asked", "outcome"),
    [
        ({}, {"memory": "32Gi"}, "needs-scale-up"),
        ({}, {"memory": "33Gi"}, "never-fits"),
        ({f"{CAPACITY}memory": "64Gi"}, {"memory": "33Gi"}, "needs-scale-up"),
        ({f"{CAPACITY}gpu-type": "amd.com/gpu"}, {}, "never-fits"),
        ({f"{CAPACITY}labels": "a=1, b=2"}, {"nodeSelector": {"b": "2"}}, "needs-scale-up"),
        ({f"{CAPACITY}taints": "team=a:NoSchedule"}, {}, "never-fits"),
        ({"gpu-spawner/max-replicas": None}, {}, "no-gpus"),
    ],
)
def test_annotations_give_a_pools_shape(annotations, asked, outcome):
    result = simulate(annotated(annotations), wrapper("job", pod("job", 1, **asked)))
    assert json.loads(result.stdout)[0]["outcome"] == outcome


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("gpu-spawner/max-replicas", "-1"),
        ("gpu-spawner/max-replicas", ""),
        ("gpu-spawner/additions", "{"),
        (f"{OPENSHIFT}vCPU", None),
        (f"{OPENSHIFT}vCPU", "0"),
        (f"{OPENSHIFT}memoryMb", "64Gi"),
        (f"{OPENSHIFT}GPU", "-1"),
        (f"{OPENSHIFT}GPU", "one"),
        (f"{CAPACITY}labels", "gpu"),
        (f"{CAPACITY}taints", "gpu=true"),
    ],
)
def test_a_bad_annotation_is_named(key, value):
    result = simulate(annotated({key: value}))
    assert result.exit_code == 2
    assert key in result.stderr


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"resources": {GPU: 1}}, "resources"),
        ({"labels": {}}, "labels"),
        ({"maxNodes": -1}, "maxNodes"),
        ({"maxNode": 1}, "maxNode"),
    ],
)
def test_a_bad_declaration_is_named(change, named):
    result = simulate(settings(pools=yaml.safe_dump([DECLARED | change])))
    assert result.exit_code == 2
    assert "data.pools" in result.stderr
    assert named in result.stderr
