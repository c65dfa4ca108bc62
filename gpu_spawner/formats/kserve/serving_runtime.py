"""KServe's ServingRuntimes and ClusterServingRuntimes, and Open Data Hub's template for them."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from gpu_spawner.core.model.settings import GpuSetting
from gpu_spawner.formats import yaml_text
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, ConfigMap
from gpu_spawner.formats.k8s.pod_spec import Container, PodSpec
from gpu_spawner.formats.kind import (
    MAX_CONTAINERS,
    Fields,
    FormatError,
    Json,
    Kind,
    Meta,
    Object,
    Resource,
    Scalar,
    convert,
    replicas,
    seconds,
    texts,
    without_blanks,
)

GPU_SETTING = "opendatahub.io/gpu-setting"
MODEL_CONTAINERS = ("kserve-container", "worker-container")

# A review takes longer as these lists grow, and every other review waits while it runs.
AT_MOST_100 = msgspec.Meta(max_length=MAX_CONTAINERS)
_API = "serving.kserve.io/v1alpha1"


class NamedContainer(Container):
    name: str = ""


class ServingPod(PodSpec):
    """The part of a pod's spec that KServe's kinds have inline."""

    containers: Annotated[list[NamedContainer], AT_MOST_100] = []  # type: ignore[assignment]
    init_containers: Annotated[list[Container], AT_MOST_100] = []

    @property
    def model_index(self) -> int:
        return model_index([container.name for container in self.containers])


def model_index(names: list[str]) -> int:
    return next((index for index, name in enumerate(names) if name in MODEL_CONTAINERS), 0)


class Workers(ServingPod):
    pipeline_parallel_size: int | None = None
    tensor_parallel_size: int | None = None

    def check(self, where: str) -> None:
        self.pod_set(where)
        replicas(self.pipeline_parallel_size or 0, f"{where}.pipelineParallelSize")
        replicas(self.tensor_parallel_size or 0, f"{where}.tensorParallelSize")


class ModelFormat(Fields):
    name: str = ""
    version: Scalar = ""
    auto_select: bool = False
    priority: int | None = None


class RuntimeSpec(ServingPod):
    supported_model_formats: list[ModelFormat] = []
    protocol_versions: list[str] = []
    multi_model: bool = False
    disabled: bool = False
    replicas: int = 2  # ModelMesh's default
    worker_spec: Workers | None = None
    annotations: dict[str, Scalar] = {}


@dataclass(frozen=True, slots=True)
class Runtime:
    kind: str
    namespace: str
    name: str
    setting: GpuSetting
    spec: RuntimeSpec
    manifest: Json  # without what the API server adds
    created: float = 0
    template_in: str = ""  # the ConfigMap that it comes from

    @property
    def title(self) -> str:
        if self.template_in:
            return f"the runtime template in ConfigMap {self.template_in}"
        return f"{self.kind} {self.namespace}/{self.name}".replace(" /", " ")


class _Runtime(Object):
    spec: Json = {}


def runtime_of(kind: str, meta: Meta, spec: Json, template_in: str = "") -> Runtime:
    typed = convert(spec, RuntimeSpec, "spec")
    typed.pod_set()
    if typed.worker_spec:
        typed.worker_spec.check("spec.workerSpec")
    replicas(typed.replicas, "spec.replicas")
    annotations = texts(meta.annotations)
    annotations.pop("kubectl.kubernetes.io/last-applied-configuration", None)
    namespace = "" if kind == "ClusterServingRuntime" else meta.namespace
    kept = {
        "name": meta.name,
        "namespace": namespace,
        "labels": texts(meta.labels),
        "annotations": annotations,
    }
    metadata = {field: value for field, value in kept.items() if value}
    manifest = Resource(_API, kind).manifest(metadata, spec=without_blanks(spec))
    setting = GpuSetting.parse(annotations.get(GPU_SETTING))
    created = seconds(meta.creation_timestamp)
    return Runtime(kind, namespace, meta.name, setting, typed, manifest, created, template_in)


def _kind(kind: str, namespaced: bool) -> Kind[Runtime]:
    def read(found: _Runtime) -> Runtime:
        return runtime_of(kind, found.metadata, found.spec)

    def salvage(document: Json, _: str) -> Runtime:
        """Dropping an unreadable runtime would drop its GPU limit."""
        return runtime_of(kind, convert(document, Object).metadata, {})

    resource = Resource(_API, kind, namespaced=namespaced)
    return Kind(resource, _Runtime, read, salvage)


@dataclass(frozen=True, slots=True)
class Template:
    namespace: str
    runtime: Runtime
    fault: str = ""


def _read_template(config_map: ConfigMap) -> Template | None:
    """Read Open Data Hub's template, where a non-empty override replaces the whole default."""
    meta = config_map.metadata
    for key in ("override-config", "default-config"):
        try:
            written = config_map.data.get(key)
            if document := yaml_text.load(written) if isinstance(written, str) else written:
                found = convert(document, _Runtime)
                runtime = runtime_of("ServingRuntime", found.metadata, found.spec, meta.key)
                return Template(meta.namespace, runtime)
        except FormatError as error:
            # What cannot be read allows no GPUs, rather than any number.
            unreadable = Meta(
                name=meta.name, annotations={GPU_SETTING: f"(data.{key} is unreadable)"}
            )
            runtime = runtime_of("ServingRuntime", unreadable, {}, meta.key)
            return Template(meta.namespace, runtime, f"data.{key}: {error}")
    return None


RUNTIMES = _kind("ServingRuntime", namespaced=True)
CLUSTER_RUNTIMES = _kind("ClusterServingRuntime", namespaced=False)
TEMPLATES = Kind(CONFIG_MAPS, ConfigMap, _read_template, name="servingruntimes-config")
