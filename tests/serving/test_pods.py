"""The runtime that KServe would select, and the pods that it would make."""

from itertools import product

import pytest

from gpu_spawner.formats.kserve.inference_service import SERVICES
from tests.support.manifests import GPU
from tests.support.serving import (
    EXAMPLES,
    completed,
    container,
    limit,
    load,
    policy,
    runtime,
    service,
)


def selected(runtimes, manifest):
    predictor = SERVICES.from_json(manifest).components[0]
    found = policy(*runtimes).runtimes("").select(predictor)
    return found and found.name


def pods(runtimes, manifest):
    """A (number of pods, GPUs of each) pair for each kind of pod."""
    rules = policy(*runtimes)
    found = rules.pods_of(SERVICES.from_json(manifest))
    return [(one.count, one.gpus(rules.settings)) for one in found]


@pytest.fixture(scope="module")
def kserve(shared):
    """The runtimes that KServe installs by default."""
    paths = (shared / "kserve-samples/runtimes").glob("*.yaml")
    return load(*(path for path in paths if "openvino" not in path.name))


@pytest.mark.parametrize(
    ("sample", "name", "expected"),
    [
        ("huggingface-llama2", "kserve-huggingfaceserver", [(1, 1)]),
        ("huggingface-multinode", "kserve-huggingfaceserver-multinode", [(1, 1), (1, 1)]),
        ("huggingface-named-runtime", None, [(1, 1)]),
        ("huggingface-scale-to-zero", "kserve-huggingfaceserver", [(1, 1)]),
        ("tensorflow-autoscale", "kserve-tensorflow-serving", [(1, 1)]),
        ("tensorflow-gke-accelerator", "kserve-tensorflow-serving", [(1, 1)]),
        ("tensorflow-gpu", "kserve-tensorflow-serving", [(1, 1)]),
        ("torchserve-v1", "kserve-torchserve", [(1, 1)]),
        ("torchserve-v2-bert", "kserve-torchserve", [(1, 1)]),
    ],
)
def test_kserves_own_samples(shared, kserve, sample, name, expected):
    [manifest] = load(shared / f"kserve-samples/inferenceservices/{sample}.yaml")
    once = completed(kserve, manifest)

    assert selected(kserve, manifest) == name
    assert pods(kserve, manifest) == pods(kserve, once) == expected
    assert not policy(*kserve).judge_service(SERVICES.from_json(once)).refusal
    assert once["spec"]["predictor"].keys() == manifest["spec"]["predictor"].keys()
    assert completed(kserve, once) == once


@pytest.mark.parametrize("block", ["onnx", "triton"])
def test_a_legacy_block_names_the_format_and_the_protocol(kserve, block):
    legacy = service() | {"spec": {"predictor": {block: limit(1)}}}
    assert selected(kserve, legacy) == "kserve-tritonserver"


def listing(name, **fields):
    formats = [{"name": "onnx", "autoSelect": True, **fields}]
    return runtime(name=name, supportedModelFormats=formats)


def created(name, year):
    metadata = {"name": name, "creationTimestamp": f"{year}-01-01T00:00:00Z"}
    return runtime() | {"metadata": metadata}


@pytest.mark.parametrize(
    ("loser", "winner"),
    [
        (listing("a", priority=9), runtime(name="b", own=True)),
        (listing("a", priority=1), listing("b", priority=2)),
        (listing("a"), listing("b", priority=1)),
        (runtime(name="a"), runtime(name="b", protocolVersions=["v1"])),
        (created("a", 2020), created("b", 2021)),
        (runtime(name="c"), runtime(name="b")),
        (runtime(name="a", disabled=True), runtime(name="b")),
        (runtime(name="a", multiModel=True), runtime(name="b")),
        (runtime(name="a", workerSpec={}), runtime(name="b")),
        (runtime(name="a", protocolVersions=["v2"]), runtime(name="b")),
        (runtime(name="a", serves="ONNX"), runtime(name="b")),
        (listing("a", autoSelect=False), runtime(name="b")),
    ],
)
def test_selection_follows_kserves_order(loser, winner):
    assert selected([loser, winner], service()) == "b"


def test_a_version_or_a_name_narrows_the_selection():
    runtimes = [listing("a", version="1"), listing("b", version=2)]
    assert selected(runtimes, service(model={"modelFormat": {"name": "onnx", "version": 2}})) == "b"
    assert selected(runtimes, service(model={"runtime": "b"})) == "b"


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (service(), [(1, 2)]),
        (service(1), [(1, 1)]),
        (service(0), [(1, 0)]),
        (service(predictor={"minReplicas": 3}), [(3, 2)]),
        (service(transformer={"containers": [container()]}), [(1, 2), (1, 0)]),
        (service(predictor={"minReplicas": 4}, canary=[{"trafficPercent": 30}]), [(4, 2), (2, 2)]),
        (service(annotations={"serving.kserve.io/deploymentMode": "ModelMesh"}), []),
    ],
)
def test_a_model_inherits_its_runtimes_gpus_unless_it_names_a_count(manifest, expected):
    runtimes = [runtime(gpus=2)]
    assert pods(runtimes, completed(runtimes, manifest)) == expected


def test_a_canary_keeps_a_zero():
    canaries = [{"predictor": {"model": limit(0)}}, {"trafficPercent": 10}]
    done = completed([runtime()], service(1, canary=canaries))
    assert pods([runtime()], done) == [(1, 1), (1, 0), (1, 1)]


def test_our_examples_are_selected_over_kserves_own(shared):
    stock = load(*(shared / "kserve-samples/runtimes").glob("*.yaml"))
    examples = load(EXAMPLES / "runtimes.yaml")
    for example in examples:
        spec = example["spec"]
        for listed, protocol in product(spec["supportedModelFormats"], spec["protocolVersions"]):
            model = {"modelFormat": {"name": listed["name"]}, "protocolVersion": protocol}
            assert selected(stock + examples, service(model=model)) == example["metadata"]["name"]


@pytest.mark.parametrize(
    ("head", "worker", "backend", "expected"),
    [
        ({}, {}, "", [(1, 1), (5, 1)]),
        ({"limits": {GPU: 4}}, {}, "", [(1, 1), (5, 1)]),
        ({"requests": {GPU: 4}}, {}, "", [(1, 4), (2, 1)]),
        ({}, {"requests": {GPU: 8}}, "", [(1, 6)]),
        ({}, {"requests": {GPU: 4}}, "", [(1, 2), (1, 4)]),
        ({"requests": {GPU: 2}}, {"requests": {GPU: 2}}, "", [(1, 2), (2, 2)]),
        ({}, {}, "mp", [(1, 3), (1, 3)]),
    ],
)
def test_six_gpus_are_spread_over_nodes_as_kserve_would(head, worker, backend, expected):
    multi_node = runtime(
        workerSpec={"containers": [container("worker-container") | {"resources": worker}]},
        annotations={"multinode/executor-backend": backend},
    )
    sizes = {"workerSpec": {"tensorParallelSize": 3, "pipelineParallelSize": 2}}
    assert pods([multi_node], service(model={"resources": head}, predictor=sizes)) == expected
