"""KServe's kinds with no schema, and the examples from the serving admin's guide."""

from importlib import resources
from pathlib import Path

import yaml

from gpu_spawner.demo.api import Api
from gpu_spawner.demo.crd import schemaless_crd
from gpu_spawner.demo.nodes import GPU
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.kserve.inference_service import SERVICES
from gpu_spawner.formats.kserve.llm_inference_service import LLM_CONFIGS, LLM_SERVICES
from gpu_spawner.formats.kserve.serving_runtime import CLUSTER_RUNTIMES, RUNTIMES
from gpu_spawner.serving.registration import NAMESPACE_LABEL

CRDS = tuple(
    schemaless_crd(kind.resource)
    for kind in (RUNTIMES, CLUSTER_RUNTIMES, SERVICES, LLM_SERVICES, LLM_CONFIGS)
)

_MODELS = {"too-large": 3, "fits": 1}


def add_examples(api: Api, namespace: str, directory: Path) -> None:
    """Create the runtimes and a reviewed namespace, and write models to try in `directory`."""
    metadata = {"name": namespace, "labels": {NAMESPACE_LABEL: "enabled"}}
    api.create("/api/v1/namespaces", {"metadata": metadata})
    for runtime in _example("runtimes.yaml"):
        api.create("/" + "/".join(CLUSTER_RUNTIMES.resource.path()), runtime)
    directory.mkdir()
    for name, gpus in _MODELS.items():
        [model] = _example("inference-service.yaml")
        model["metadata"] = {"name": name, "namespace": namespace}
        model["spec"]["predictor"]["model"]["resources"]["limits"][GPU] = gpus
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(model, sort_keys=False))


def _example(name: str) -> list[Json]:
    return list(yaml.safe_load_all((resources.files(__package__) / name).read_text()))
