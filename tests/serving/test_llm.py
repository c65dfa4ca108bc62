"""An LLMInferenceService: the pods that KServe would make of it, and the GPU limits on them."""

import pytest

from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.formats.kserve.llm_inference_service import LLM_CONFIGS, LLM_SERVICES
from gpu_spawner.serving.pods import of_llm_service
from tests.support.claims import MEMORY, choice, claiming, template
from tests.support.manifests import quota, settings
from tests.support.serving import (
    assert_verdict,
    container,
    llm,
    llm_config,
    llm_pod,
    load,
    policy,
    refusal,
    run,
)

PRESET = "kserve-config-llm-template"
STRICT = settings(strictServing="true")

DRA = [nodes.manifest("gpu"), nodes.slice_manifest("gpu", 4), nodes.DEVICE_CLASS]
AT_MOST_2 = llm_config(PRESET, "2")


def managed(count=None, selector=None, **spec):
    """A model that has KServe write its claim."""
    written = {"device-class": nodes.DRIVER, "device-count": count, "cel-selector": selector}
    annotations = {f"serving.kserve.io/exp-dra-{key}": value for key, value in written.items()}
    return llm(**spec) | {"metadata": {"name": "chat", "annotations": annotations}}


def claims(name, called="gpus"):
    spec = claiming(llm_pod(None), name)
    return spec | {"resourceClaims": [{"name": called, "resourceClaimTemplateName": name}]}


def pods(manifest, *configs):
    """A (number of pods, GPUs of each) pair for each kind of pod."""
    known = [LLM_CONFIGS.from_json(config) for config in configs]
    found = of_llm_service(LLM_SERVICES.from_json(manifest), known, trusted=()).pods
    return [(one.count, one.gpus(policy().settings)) for one in found]


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (llm(2, replicas=3), [(3, 2)]),
        (llm(2, scaling={"minReplicas": 2}), [(2, 2)]),
        (llm(2, parallelism={"data": 4}), [(1, 2)]),
        (llm(2, worker=llm_pod(4), parallelism={"pipeline": 3}, replicas=2), [(2, 2), (4, 4)]),
        (llm(template=None, worker=llm_pod(4), parallelism={"data": 8, "dataLocal": 4}), [(2, 4)]),
        (llm(2, prefill={"replicas": 2, "template": llm_pod(1)}), [(1, 2), (2, 1)]),
        (llm(refs=["large"]), [(2, 4)]),
        (llm(1, refs=["large"]), [(2, 1)]),
        (llm(refs=["foreign", "absent"]), [(1, 0)]),
    ],
)
def test_its_pods_are_counted_as_kserve_makes_them(manifest, expected):
    large = llm_config("large", replicas=2, template=llm_pod(4))
    foreign = llm_config("foreign", namespace="other-tenant", template=llm_pod(8))
    assert pods(manifest, large, foreign) == expected


def test_kserves_own_sample(shared):
    [manifest] = load(shared / "kserve-samples/llminferenceservices/deepseek-multinode.yaml")
    assert pods(manifest) == [(1, 8), (1, 8)]


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([llm(8)], ""),
        ([llm(8), nodes.manifest("gpu", gpus=4)], "(gpu) has 4"),
        (
            [llm(2, replicas=2), nodes.manifest("gpu", gpus=4), *quota(3, {"default": 3})],
            "allows 3",
        ),
        ([llm(2), llm_config(PRESET, "1")], f"kserve/{PRESET} allows at most 1"),
        ([llm(2), llm_config(PRESET, "1"), llm_config(PRESET, "8", namespace="")], "at most 1"),
        ([llm(2), llm_config("unused", "1")], ""),
        (
            [
                llm(prefill={"template": llm_pod(2)}),
                llm_config("kserve-config-llm-prefill-template", "1"),
            ],
            "spec.prefill.template: it asks for 2",
        ),
        ([llm(1), STRICT], "Name a config under spec.baseRefs"),
        ([llm(refs=["late"]), STRICT], "Create that config first"),
        ([llm(1, refs=["small"]), llm_config("small", "1"), STRICT], ""),
        ([llm(template={"containers": [container("proxy"), container("main", 1)]})], ""),
        ([llm(template={"containers": [container("proxy", 1), container("main")]})], "main alone"),
    ],
)
def test_it_is_held_to_capacity_quota_and_its_configs(objects, expected):
    assert_verdict(refusal(*objects), expected)


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        ([managed("2"), AT_MOST_2], ""),
        ([managed(" +03 "), AT_MOST_2], "it asks for 3 GPUs in one pod"),
        ([managed(), llm_config(PRESET, "0")], "it asks for 1 GPU in one pod"),
        ([managed("3", template=None), AT_MOST_2], "it asks for 3"),
        ([managed("8")], "has 4"),
        ([managed("1", f"\n{MEMORY}.compareTo(quantity('20Gi')) >= 0\n")], ""),
        ([managed("2", replicas=2), *quota(3, {"default": 3})], "allows 3"),
        ([managed("2", prefill={"replicas": 1}), *quota(3, {"default": 3})], "allows 3"),
        (
            [managed("2", worker=llm_pod(0), parallelism={"data": 2}), *quota(3, {"default": 3})],
            "allows 3",
        ),
        ([llm(template=claims("two")), AT_MOST_2], ""),
        ([llm(template=claims("three")), AT_MOST_2], "it asks for 3"),
        ([llm(template=claims("three"), replicas=2), *quota(4, {"default": 4})], "allows 4"),
        ([llm(template=claims("absent")), AT_MOST_2], "absent does not exist"),
        ([managed("1", template=claims("two")), AT_MOST_2], "it asks for 3"),
        ([managed("4", template=claims("two", "managed-device")), AT_MOST_2], ""),
        ([llm(template=claims("two")), llm_config(PRESET, "2", template=claims("three"))], ""),
        (
            [llm(template=claims("two")), llm_config(PRESET, "2", template=claims("two", "more"))],
            "it asks for 4",
        ),
    ],
)
def test_claimed_gpus_count_against_its_gpu_limit_and_quota(objects, expected):
    templates = template("two", choice(2)), template("three", choice(3))
    assert_verdict(refusal(*objects, *DRA, *templates), expected)


@pytest.mark.parametrize(("before", "after", "refused"), [("2", "3", True), ("4", "3", False)])
def test_an_edit_of_the_annotation_is_refused_only_if_it_adds_gpus(before, after, refused):
    new, old = (LLM_SERVICES.from_json(managed(count)) for count in (after, before))
    assert bool(policy(*DRA, AT_MOST_2).judge_llm(new, old).refusal) is refused


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (managed("0"), "exp-dra-device-count"),
        (managed("two"), "exp-dra-device-count"),
        (managed("1", "true\n" * 33), "exp-dra-cel-selector"),
        (llm("many"), "spec.template.containers[0].resources"),
        (llm(prefill={"replicas": -1}), "spec.prefill.replicas"),
        (llm(parallelism={"dataLocal": -1}), "spec.parallelism.dataLocal"),
    ],
)
def test_bad_input_names_the_field(manifest, field):
    result = run("check", [manifest])
    assert (result.exit_code, field in result.stderr) == (2, True)


def test_a_config_that_is_not_there_yet_is_a_warning():
    result = run("check", [llm(1, refs=["late"])])
    assert (result.exit_code, "no LLMInferenceServiceConfig late" in result.stdout) == (0, True)
