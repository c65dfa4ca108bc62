import pytest

from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.formats.appwrapper.status import Terms
from gpu_spawner.formats.appwrapper.wrapper import GPU_MEMORY, GPU_MODEL, WRAPPERS, annotations_for
from tests.support.manifests import GPU, wrapper


def read(annotations):
    return WRAPPERS.from_json(wrapper("train", annotations=annotations)).workload


@pytest.mark.parametrize(
    ("annotations", "need"),
    [
        ({}, GpuNeed()),
        ({GPU_MEMORY: " 40Gi "}, GpuNeed(memory=40960)),
        ({GPU_MEMORY: "40G"}, GpuNeed(memory=38147)),
        ({GPU_MEMORY: ""}, GpuNeed()),
        ({GPU_MODEL: "A100, Tesla-T4,A100,"}, GpuNeed(("A100", "Tesla-T4"))),
    ],
)
def test_annotations_give_the_need_and_admission_keeps_it(annotations, need):
    found = read(annotations)

    assert found.request.pod_sets[0].need == need
    assert read(annotations_for(need)).request.pod_sets[0].need == need
    assert Terms.of(found, 0).applied_to(read({})).request.pod_sets[0].need == need


@pytest.mark.parametrize("written", ["40", "40 GB", "-1Gi", "lots", "9Ei"])
def test_bad_memory_names_the_annotation_and_the_fix(written):
    assert read({GPU_MEMORY: written}).request.fault == (
        f'annotation gpu-spawner/gpu-memory: "{written}" is not an amount of GPU memory. '
        f"Write one such as 40Gi."
    )


@pytest.mark.parametrize(
    ("api_version", "kind", "spec"),
    [
        (
            "trainer.kubeflow.org/v1alpha1",
            "TrainJob",
            {"trainer": {"numNodes": 1, "resourcesPerNode": {"limits": {GPU: 1}}}},
        ),
        (
            "sparkoperator.k8s.io/v1beta2",
            "SparkApplication",
            {"driver": {}, "executor": {"instances": 1, "gpu": {"name": GPU, "quantity": 1}}},
        ),
    ],
)
def test_a_need_that_could_not_be_kept_is_refused(api_version, kind, spec):
    item = {"apiVersion": api_version, "kind": kind, "metadata": {"name": "train"}, "spec": spec}

    found = WRAPPERS.from_json(wrapper("train", item, annotations={GPU_MEMORY: "40Gi"}))

    assert found.fault.startswith(f"annotation {GPU_MEMORY} cannot apply to {kind}/train")
