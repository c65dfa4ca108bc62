"""What the annotation allows, and that a tenant cannot lift it."""

import json

import pytest
import yaml

from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.demo.stand_ins.machines import pool_manifest
from gpu_spawner.formats.kserve.serving_runtime import GPU_SETTING
from tests.support.manifests import GPU, quota, settings
from tests.support.serving import (
    assert_verdict,
    container,
    limit,
    load,
    refusal,
    run,
    runtime,
    service,
)

NODE = nodes.manifest("gpu", gpus=6)
STRICT = settings(strictServing="true")
MESH = {"serving.kserve.io/deploymentMode": "ModelMesh"}


@pytest.fixture
def template(shared):
    """The dashboard's ConfigMap, with this setting and these GPUs in its override."""

    def varied(setting, gpus=None):
        [config_map] = load(shared / "cases/004-gpu-setting/servingruntimes-config.yaml")
        override = yaml.safe_load(config_map["data"]["override-config"])
        override["metadata"]["annotations"] = {} if setting is None else {GPU_SETTING: setting}
        if gpus:
            override["spec"]["containers"][0]["resources"]["limits"][GPU] = gpus
        config_map["data"]["override-config"] = yaml.safe_dump(override)
        return config_map

    return varied


def choices(*objects):
    return json.loads(run("options", objects, "-o", "json").stdout)[0]["choices"]


@pytest.mark.parametrize(
    ("setting", "offered", "most_asked", "most_written"),
    [
        ("1", [0, 1], 1, 1),
        ("5", [0, 1, 2, 3, 4, 5], 5, 5),
        ("0", [], 0, 0),
        ("hidden", [], 0, 6),
        (None, [], 6, 6),
        ("autodetect", [0, 1, 2, 3, 4, 5, 6], 6, 6),
        (1, [0, 1], 1, 1),
        (" 2 ", [0, 1, 2], 2, 2),
        (" Hidden", [], 0, 6),
        ("AUTODETECT", [0, 1, 2, 3, 4, 5, 6], 6, 6),
        ("two", [], 0, 0),
        ("-1", [], 0, 0),
    ],
)
def test_each_setting_on_a_node_of_six(template, setting, offered, most_asked, most_written):
    def allowed(objects):
        return [count for count in range(8) if not refusal(NODE, *objects(count))]

    named = {"runtime": "model-server"}
    asked = list(range(most_asked + 1))
    assert choices(template(setting), NODE) == offered
    assert allowed(lambda n: [template(setting), service(n, model=named)]) == asked
    assert allowed(lambda n: [template(setting), service(n)]) == asked
    assert allowed(lambda n: [template(setting, n)]) == list(range(most_written + 1))


def test_an_empty_override_leaves_the_default(template):
    config_map = template("1")
    config_map["data"]["override-config"] = ""
    assert choices(config_map) == []


def test_autodetect_counts_a_pool_at_zero():
    pool = pool_manifest("large", maximum=1, gpus=2)
    assert choices(runtime("autodetect"), nodes.manifest("small", gpus=1), pool) == [0, 1, 2]


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([runtime("1"), service(2)], "ClusterServingRuntime server allows at most 1. Ask for 1 or"),
        ([runtime("hidden", 2), service(2)], ""),
        ([runtime("hidden", 2), service()], ""),
        ([runtime("hidden", 2), service(1)], "has 2 of its own"),
        ([runtime(), service(1), STRICT], "in strict mode"),
        ([runtime(None, 1), service(), STRICT], ""),
        ([runtime("two"), service(1)], 'gpu-setting: "two", which means nothing'),
        ([runtime("two"), service()], ""),
        ([runtime("8"), service(7), NODE], "the largest that it may use (gpu) has 6"),
        ([runtime("8"), service(1), nodes.manifest("cpu")], "no node has nvidia.com/gpu"),
        (
            [
                runtime("2"),
                service(2, predictor={"minReplicas": 2}),
                NODE,
                *quota(3, {"default": 3}),
            ],
            "allows 3. Ask for less, or raise the quota. It uses ClusterServingRuntime server.",
        ),
    ],
)
def test_a_refusal_names_the_runtime_the_limit_and_the_fix(objects, expected):
    assert_verdict(refusal(*objects), expected)


@pytest.mark.parametrize(
    "objects",
    [
        [runtime("8", own=True), service(2)],
        [runtime(own=True), service(2)],
        [runtime("hidden", 2, own=True)],
        [runtime("8", own=True, name="mine"), service(2)],
        [runtime("8", own=True, name="mine"), service(2, model={"protocolVersion": "grpc-v2"})],
        [
            runtime("8", own=True, name="mine", multiModel=True),
            service(2, model={"runtime": "mine"}),
        ],
        [service(2, annotations={GPU_SETTING: "8"})],
        [service(2, annotations=MESH)],
        [service(annotations=MESH, transformer={"containers": [container(gpus=2)]})],
        [service(2, model={"runtime": "not-there-yet"})],
    ],
)
def test_a_tenant_cannot_lift_a_cluster_runtimes_gpu_limit(objects):
    admins = runtime("1", protocolVersions=["v1"])
    assert "ClusterServingRuntime server allows at most 1" in refusal(admins, *objects)


def test_a_tenant_cannot_lift_a_multi_model_gpu_limit(template):
    mesh = runtime("8", 2, own=True, name="mine", multiModel=True)
    copy = runtime("8", 2, own=True, name="model-server")
    assert "servingruntimes-config allows at most 1" in refusal(template("1"), mesh)
    assert "servingruntimes-config allows at most 1" in refusal(template("1"), copy)
    assert "server allows at most 1" in refusal(runtime("1", multiModel=True), mesh)


def test_a_tenant_may_lower_a_gpu_limit():
    assert choices(runtime("1", own=True), runtime("4")) == [0, 1]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"transformer": {"containers": [container(gpus=1)]}}, ""),
        ({"transformer": {"containers": [container(gpus=2)]}}, "spec.transformer: it asks for 2"),
        ({"explainer": {"art": limit(2)}}, "spec.explainer: it asks for 2"),
        ({"canary": [{"predictor": {"model": limit(2)}}]}, "spec.canary[0].predictor: it asks"),
        ({"predictor": {"containers": [container("sidecar", 1)]}}, "to kserve-container alone"),
        ({"predictor": {"initContainers": [container("warm", 1)]}}, "an init container asks"),
        ({"predictor": {"resourceClaims": [{"name": "gpu"}]}}, "resourceClaims cannot be counted"),
        (
            {"model": {"resources": {"requests": {GPU: 0}, "limits": {GPU: 1}}}},
            "a request of 0 nvidia.com/gpu and a limit of 1. Kubernetes needs them equal",
        ),
    ],
)
def test_every_place_that_can_hold_a_gpu_is_judged(parts, expected):
    assert_verdict(refusal(runtime("1"), service(**parts)), expected)


def asking(resource, **others):
    return service(model={"resources": {"limits": {resource: 1, **others}}})


@pytest.mark.parametrize("other", ["amd.com/gpu", "habana.ai/gaudi", "nvidia.com/mig-1g.5gb"])
def test_a_model_cannot_add_a_type_to_its_runtimes(other):
    both = f"asks for {other}, but ClusterServingRuntime server has {GPU} written in"
    assert both in refusal(runtime("2", 1), asking(other))
    assert not refusal(runtime("2", 1), asking(other, **{GPU: 0}))


def test_a_model_runs_on_one_vendors_gpus():
    assert f"amd.com/gpu and {GPU}" in refusal(runtime("2"), asking("amd.com/gpu", **{GPU: 1}))


def test_many_shares_are_refused_because_the_gpu_is_shared():
    node = nodes.manifest("gpu", gpus=16384)
    node["metadata"]["labels"] |= {f"{GPU}.sharing-strategy": "time-slicing"}

    assert "the GPU is shared" in refusal(runtime("autodetect"), service(4096), node)
    assert choices(runtime("autodetect"), node) == [0, 1]


def test_under_mps_a_gpu_limit_does_not_allow_a_second_share():
    node = nodes.manifest("gpu", gpus=4)
    node["metadata"]["labels"] |= {f"{GPU}.sharing-strategy": "mps"}

    assert "the GPU is shared" in refusal(runtime("4"), service(2), node)
    assert not refusal(runtime("4"), service(1), node)


def test_a_model_under_hami_is_judged_on_its_gpus_alone():
    part = {"nvidia.com/gpumem": 3000, "nvidia.com/gpucores": 30}

    assert not refusal(runtime("2"), asking(GPU, **part), NODE)
    assert "asks for 3 GPUs" in refusal(runtime("2"), asking(GPU, **part | {GPU: 3}), NODE)


def test_no_list_of_choices_is_longer_than_a_setting_can_ask_for():
    assert choices(runtime("autodetect"), nodes.manifest("gpu", gpus=16384))[-1] == 1024


def test_a_custom_predictor_has_a_gpu_limit_only_in_strict_mode():
    custom = service() | {"spec": {"predictor": {"containers": [container(gpus=4)]}}}
    assert not refusal(runtime("1"), custom)
    assert "uses no runtime" in refusal(runtime("1"), custom, STRICT)
