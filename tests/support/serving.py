"""KServe's objects, each with only what a test has reason to vary, and the commands on them."""

import json
from copy import deepcopy
from pathlib import Path

import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.formats import snapshot
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.kserve.serving_runtime import GPU_SETTING
from gpu_spawner.serving.policy import KINDS, Policy
from tests.support.manifests import GPU

EXAMPLES = Path(__file__).parents[2] / "serving"
TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}


def load(*paths):
    return [one for path in paths for one in yaml.load_all(path.read_text(), yaml.CSafeLoader)]


def limit(gpus):
    return {} if gpus is None else {"resources": {"limits": {GPU: gpus}}}


def container(name="kserve-container", gpus=None):
    return {"name": name, "image": "server", **limit(gpus)}


def runtime(setting=None, gpus=None, *, name="server", own=False, serves="onnx", **spec):
    """A cluster runtime, or with `own` a namespace's."""
    return {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": "ServingRuntime" if own else "ClusterServingRuntime",
        "metadata": {
            "name": name,
            "annotations": {} if setting is None else {GPU_SETTING: setting},
        },
        "spec": {
            "supportedModelFormats": [{"name": serves, "autoSelect": True}],
            "containers": [container(gpus=gpus)],
            **spec,
        },
    }


def service(gpus=None, *, name="model", model=None, predictor=None, annotations=None, **spec):
    model = {"modelFormat": {"name": "onnx"}, **limit(gpus), **(model or {})}
    return {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"predictor": {"model": model, **(predictor or {})}, **spec},
    }


def llm_pod(gpus):
    return {"containers": [container("main", gpus)]}


def llm(gpus=None, *, refs=(), **spec):
    spec = {"template": llm_pod(gpus), "baseRefs": [{"name": name} for name in refs], **spec}
    return {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": "LLMInferenceService",
        "metadata": {"name": "chat"},
        "spec": spec,
    }


def llm_config(name, setting=None, namespace="kserve", **spec):
    annotations = {} if setting is None else {GPU_SETTING: setting}
    return {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": "LLMInferenceServiceConfig",
        "metadata": {"name": name, "namespace": namespace, "annotations": annotations},
        "spec": spec,
    }


def policy(*objects):
    documents = [Document("test", one) for one in objects]
    return Policy(Files(documents, (*snapshot.KINDS, *KINDS)), capacity=None)


def completed(runtimes, manifest):
    manifest = deepcopy(manifest)
    policy(*runtimes).complete(manifest)
    return manifest


def run(command, objects, *args):
    content = objects if isinstance(objects, str) else yaml.safe_dump_all(objects)
    arguments = ["serving", command, "-f", "-", *args]
    return CliRunner().invoke(main, arguments, input=content, catch_exceptions=False)


def refusal(*objects):
    """What `check` refuses them for, or nothing."""
    result = run("check", objects, "-o", "json")
    refusals = [row["message"] for row in json.loads(result.stdout) if not row["allowed"]]
    assert result.exit_code == bool(refusals)
    return " ".join(refusals)


def assert_verdict(found, expected):
    """An empty `expected` means allowed. Otherwise it is part of the refusal."""
    __tracebackhide__ = True
    assert expected in found if expected else not found, found
