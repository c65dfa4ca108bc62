"""The labels, annotations and variables that admins and tenants write still have their effect.

Each name is spelled out here, since a test that imports it would follow a rename.
"""

import pytest

from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.demo.stand_ins.machines import pool_manifest
from tests.compatibility.commands import on_cluster, on_files
from tests.support.dispatcher import reaches
from tests.support.manifests import model, pod, quota, settings, subtree, wrapper
from tests.support.serving import runtime

NODE = nodes.manifest("gpu", cpu="8", memory="32Gi", gpus=4)
T4 = nodes.manifest("t4", cpu="8", memory="32Gi", gpus=4, labels=model("T4", 15360))


def marked(manifest, **metadata):
    return manifest | {"metadata": {"name": manifest["metadata"]["name"], **metadata}}


def simulated(*objects):
    [row] = on_files("simulate --scale-up", *objects)
    return row


def pool(name, maximum="1"):
    manifest = pool_manifest(name, maximum=0, gpus=1)
    manifest["metadata"]["annotations"]["gpu-spawner/max-replicas"] = maximum
    manifest["spec"]["template"]["spec"] = {"providerSpec": {"value": {"instanceType": name}}}
    return manifest


@pytest.mark.parametrize("label", ["groups", "gpu-spawner/team"])
@pytest.mark.parametrize(("team", "outcome"), [("large", "starts-now"), ("small", "over-quota")])
def test_a_tree_is_named_by_its_label_and_a_team_by_either_of_two(label, team, outcome):
    parts = quota(4, {"large": 3, "small": 1}, hard=["small"])
    tree = [marked(part, labels={"tree": "groups"}) for part in parts]
    work = marked(wrapper("work", gpus=2), labels={label: team})

    assert simulated(NODE, *tree, work)["outcome"] == outcome


@pytest.mark.parametrize(
    ("unit", "outcome"), [("cores", "starts-now"), ("millicores", "over-quota")]
)
def test_cpu_unit(unit, outcome):
    root = subtree("root", {"default": {"cpu": 500}})
    root["metadata"]["annotations"] = {"gpu-spawner/cpu-unit": unit}

    assert simulated(NODE, root, wrapper("work", pod("work", 1, cpu="1")))["outcome"] == outcome


@pytest.mark.parametrize(("maximum", "outcome"), [("2", "needs-scale-up"), ("1", "never-fits")])
def test_max_replicas(maximum, outcome):
    work = wrapper("work", pod("a", 1), pod("b", 1))

    assert simulated(pool("gpus", maximum), work)["outcome"] == outcome


@pytest.mark.parametrize("instance_type", ["first", "second"])
def test_orderedinstance(instance_type):
    work = marked(wrapper("work"), labels={"orderedinstance": instance_type})

    assert simulated(pool("first"), pool("second"), work)["adds"] == {instance_type: 1}


@pytest.mark.parametrize(
    ("name", "value", "outcome"),
    [
        ("gpu-spawner/gpu-memory", "15Gi", "starts-now"),
        ("gpu-spawner/gpu-memory", "40Gi", "never-fits"),
        ("gpu-spawner/gpu-model", "A100, T4", "starts-now"),
        ("gpu-spawner/gpu-model", "A100", "never-fits"),
    ],
)
def test_which_gpus(name, value, outcome):
    assert simulated(T4, wrapper("work", annotations={name: value}))["outcome"] == outcome


def test_quota_by_model():
    tree = quota(4, {"default": {"nvidia.com/gpu": 4, "gpu-model/T4": 1}}, hard=["default"])

    assert simulated(T4, *tree, wrapper("work", gpus=2))["outcome"] == "over-quota"


def test_gpu_setting():
    server = marked(runtime(), annotations={"opendatahub.io/gpu-setting": "3"})
    [row] = on_files("serving options", server)

    assert max(row["choices"]) == 3


def test_requeue(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=2)
    cluster.create_all(
        *quota(2, {"owner": 2, "borrower": 0}),
        wrapper("again", team="borrower"),
        wrapper("once", team="borrower", annotations={"gpu-spawner/requeue": "false"}),
    )
    start_dispatcher("--reclaim", "--reclaim-notice=0")
    for name in ("again", "once"):
        reaches(cluster, name, running=1)

    cluster.create(wrapper("owner", gpus=2, team="owner"))

    assert reaches(cluster, "once", state="Failed")["reason"] == "reclaimed"
    reaches(cluster, "again", state="Pending")


def test_the_namespace_of_the_settings(cluster):
    cluster.create(settings(timeLimit="no duration"))

    def result(**env):
        rows = on_cluster("doctor", cluster, **env)
        return next(row["result"] for row in rows if row["check"] == "settings")

    assert (result(), result(GPU_SPAWNER_NAMESPACE="default")) == ("failed", "ok")
