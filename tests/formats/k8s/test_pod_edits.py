import pytest

from gpu_spawner.core.model.constraints import Requirement, Selector, Toleration
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.appwrapper.pod_templates import protect_gpu_pods
from gpu_spawner.formats.k8s.pod_edits import normalize_gpus, require_nodes
from tests.support.manifests import GPU, pod

VOID = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
BY_MODEL = Settings(
    tolerations={
        "*": (Toleration("all", "Exists"),),
        "A100": (Toleration("big", "Exists"),),
        "T4": (Toleration("small", "Exists"),),
    }
)


def settled(resources, settings=BY_MODEL, **fields):
    spec = {"containers": [{"name": "main", "resources": resources}, {"name": "side"}], **fields}
    normalize_gpus(spec, settings)
    return spec


@pytest.mark.parametrize(
    "resources",
    [
        {"limits": {GPU: 2}},
        {"requests": {GPU: "2"}},
        {"requests": {GPU: "1"}, "limits": {GPU: "2000m"}},
    ],
)
def test_request_and_limit_are_made_equal(resources):
    main, side = settled(resources)["containers"]
    assert main == {"name": "main", "resources": {"requests": {GPU: "2"}, "limits": {GPU: "2"}}}
    assert side == {"name": "side", "env": [VOID]}


@pytest.mark.parametrize("zero", [0, "0"])
def test_zero_gpus_leave_no_trace(zero):
    spec = settled({"limits": {GPU: zero, "cpu": 1}})
    assert spec["containers"][0]["resources"] == {"limits": {"cpu": 1}}
    assert spec["containers"][0]["env"] == [VOID]
    assert "tolerations" not in spec


@pytest.mark.parametrize(
    ("selector", "keys"),
    [({}, [GPU, "all", "big", "small"]), ({"nvidia.com/gpu.product": "T4"}, [GPU, "all", "small"])],
)
def test_tolerations_follow_the_model_and_are_added_once(selector, keys):
    spec = settled({"limits": {GPU: 1}}, nodeSelector=selector)
    normalize_gpus(spec, BY_MODEL)
    assert [toleration["key"] for toleration in spec["tolerations"]] == keys


@pytest.mark.parametrize(
    ("limits", "hidden"),
    [
        ({"aliyun.com/gpu-mem": 4}, False),
        ({"volcano.sh/vgpu-number": 1}, False),
        ({"nvidia.com/gpumem": 3000}, False),
        ({"tencent.com/vcuda-core": 50}, False),
        ({"aliyun.com/gpu-mem": 0}, True),
        ({"smarter-devices/fuse": 1}, True),
    ],
)
def test_a_container_with_a_share_from_another_project_is_left_alone(limits, hidden):
    main, side = settled({"limits": limits})["containers"]
    assert main.get("env") == ([VOID] if hidden else None)
    assert side["env"] == [VOID]


@pytest.mark.parametrize("annotation", ["gpu-fraction", "gpu-memory"])
def test_a_pod_with_a_fraction_from_kai_is_left_alone(annotation):
    spec = {"containers": [{"name": "main"}]}
    normalize_gpus(spec, BY_MODEL, {annotation: "1"})
    assert spec == {"containers": [{"name": "main"}]}


@pytest.mark.parametrize(
    ("gpus", "own", "runtime"),
    [(1, {}, "nvidia"), (1, {"runtimeClassName": "kata"}, "kata"), (0, {}, None)],
)
def test_a_gpu_pod_gets_the_runtime_class_unless_it_names_one(gpus, own, runtime):
    spec = settled({"limits": {GPU: gpus}}, Settings(runtime_class_name="nvidia"), **own)
    assert spec.get("runtimeClassName") == runtime


@pytest.mark.parametrize(
    ("name", "resource", "given"),
    [
        ("nvidia", "amd.com/gpu", False),
        ("nvidia-cdi", "nvidia.com/mig-1g.5gb", True),
        ("nvidia", "aliyun.com/gpu-mem", True),
        ("sandboxed", "amd.com/gpu", True),
    ],
)
def test_a_vendors_runtime_class_is_not_given_to_another_vendors_pods(name, resource, given):
    spec = settled({"limits": {resource: 1}}, Settings(runtime_class_name=name))
    assert spec.get("runtimeClassName") == (name if given else None)


def test_labels_are_avoided_in_each_of_a_pods_own_terms():
    zones = [{"key": "zone", "operator": "In", "values": [zone]} for zone in "ab"]
    required = {"nodeSelectorTerms": [{"matchExpressions": [zone]} for zone in zones]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    require_nodes({"affinity": affinity}, Selector(((Requirement("shared", "DoesNotExist"),),)))
    absent = {"key": "shared", "operator": "DoesNotExist"}
    assert required["nodeSelectorTerms"] == [{"matchExpressions": [zone, absent]} for zone in zones]


DISRUPT, EVICT = "karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"


@pytest.mark.parametrize(
    ("fields", "own", "expected"),
    [
        ({"gpus": 1}, None, {DISRUPT: "true", EVICT: "false"}),
        ({"resourceClaims": [{"name": "gpu"}]}, {}, {DISRUPT: "true", EVICT: "false"}),
        ({"gpus": 1}, {EVICT: "true"}, {DISRUPT: "true", EVICT: "true"}),
        ({"gpus": 1}, {DISRUPT: "false"}, {DISRUPT: "false", EVICT: "false"}),
        ({"gpus": 0}, {}, {}),
    ],
)
def test_a_gpu_pod_is_not_to_be_evicted_unless_it_says_otherwise(fields, own, expected):
    manifest = pod("work", **fields)
    manifest["metadata"]["annotations"] = own
    protect_gpu_pods(manifest, Settings())
    assert manifest["metadata"]["annotations"] == expected


def test_sparks_gpu_executors_are_not_to_be_evicted():
    spec = {"driver": {"cores": 1}, "executor": {"gpu": {"name": GPU, "quantity": 1}}}
    header = {"apiVersion": "sparkoperator.k8s.io/v1beta2", "kind": "SparkApplication"}
    protect_gpu_pods(header | {"spec": spec}, Settings())
    assert spec["executor"]["annotations"] == {DISRUPT: "true", EVICT: "false"}
    assert spec["driver"] == {"cores": 1}
