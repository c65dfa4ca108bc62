"""Model serving on a local control plane: KServe's kinds and our webhook, but no KServe."""

import base64
import sys
from importlib import resources
from pathlib import Path

import yaml

from gpu_spawner.demo.api import Api, schemaless_crd
from gpu_spawner.demo.control_plane import write_loopback_certificate
from gpu_spawner.demo.process import LOOPBACK, Component, free_ports, is_listening
from gpu_spawner.demo.stand_ins.nodes import GPU
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.kserve.inference_service import SERVICES
from gpu_spawner.formats.kserve.llm_inference_service import LLM_CONFIGS, LLM_SERVICES
from gpu_spawner.formats.kserve.serving_runtime import CLUSTER_RUNTIMES, RUNTIMES
from gpu_spawner.serving.registration import NAMESPACE_LABEL, configurations

CRDS = tuple(
    schemaless_crd(kind.resource)
    for kind in (RUNTIMES, CLUSTER_RUNTIMES, SERVICES, LLM_SERVICES, LLM_CONFIGS)
)

_MODELS = {"too-large": 3, "fits": 1}
_REGISTRY = "/apis/admissionregistration.k8s.io/v1"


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
    return list(yaml.safe_load_all((resources.files(__package__) / "examples" / name).read_text()))


class Webhook(Component):
    """The real `gpu-spawner serving webhook`. Entering does not wait for it to be ready."""

    def __init__(self, directory: Path, kubeconfig: Path) -> None:
        super().__init__(directory)
        self._kubeconfig = str(kubeconfig)
        [self.port] = free_ports(1)
        self.url = f"https://{LOOPBACK}:{self.port}"

    def _launch(self) -> None:
        self.cert, self.key = write_loopback_certificate(self.directory)
        command = [sys.executable, "-m", "gpu_spawner.cli", "serving", "webhook"]
        command += [f"--cert={self.cert}", f"--key={self.key}", f"--port={self.port}"]
        self.process = self._run(
            "The serving webhook", command, "webhook.log", KUBECONFIG=self._kubeconfig
        )

    def wait_until_ready(self) -> None:
        self.process.wait_until(lambda: is_listening(self.port))

    def register(self, api: Api, namespace: str, dispatcher: str) -> None:
        """Have the API server call it, for all but its own namespace and the dispatcher's user."""
        self.wait_until_ready()
        client = {"url": self.url, "caBundle": base64.b64encode(self.cert.read_bytes()).decode()}
        for manifest in configurations(client, namespace, [dispatcher]):
            api.create(f"{_REGISTRY}/{manifest['kind'].lower()}s", manifest)
