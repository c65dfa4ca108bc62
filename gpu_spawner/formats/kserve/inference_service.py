"""KServe's InferenceServices."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec

from gpu_spawner.formats.k8s.pod_spec import Requirements
from gpu_spawner.formats.kind import (
    Condition,
    Fields,
    Json,
    Kind,
    Object,
    Resource,
    Scalar,
    bounded,
    convert,
    replicas,
)
from gpu_spawner.formats.kserve.serving_runtime import AT_MOST_100, ModelFormat, ServingPod, Workers

SERVICE_LABEL = "serving.kserve.io/inferenceservice"
MESH_LABEL = "modelmesh-service"
PROGRESS_DEADLINE = "serving.knative.dev/progress-deadline"

# KServe rewrites each of these blocks to `model`, with the block's name as the format.
_LEGACY = (
    "sklearn",
    "xgboost",
    "tensorflow",
    "pytorch",
    "triton",
    "onnx",
    "huggingface",
    "pmml",
    "lightgbm",
    "paddle",
)
MODEL_KEYS = ("model", *_LEGACY)
_EXPLAINERS = ("art", "alibi")


class Model(Fields):
    model_format: ModelFormat = msgspec.field(default_factory=ModelFormat)
    runtime: str = ""
    protocol_version: str = ""
    resources: Requirements = msgspec.field(default_factory=Requirements)


class ComponentSpec(ServingPod):
    min_replicas: int | None = None
    max_replicas: int = 0
    annotations: dict[str, Scalar] = {}
    worker_spec: Workers | None = None


@dataclass(frozen=True, slots=True)
class Component:
    """A predictor, transformer, explainer or canary: pods with replicas of their own."""

    path: tuple[str | int, ...]  # under `spec`
    spec: ComponentSpec
    replicas: int
    model: Model | None = None  # only for those that use a runtime
    model_key: str = ""

    @property
    def is_canary(self) -> bool:
        return self.path[0] == "canary"

    @property
    def where(self) -> str:
        return _where(self.path)


def _where(path: tuple[str | int, ...]) -> str:
    return "spec" + "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path)


@dataclass(frozen=True, slots=True)
class Service:
    namespace: str
    name: str
    components: tuple[Component, ...]  # the stable predictor comes first
    model_mesh: bool = False  # its model is loaded into pods that belong to the runtime
    knative: bool = False
    has_deadline: bool = False  # it sets its own progress deadline, for every component
    ready: bool = False

    @property
    def title(self) -> str:
        return f"InferenceService {self.namespace}/{self.name}".replace(" /", " ")


class _Canary(Fields):
    predictor: Json = {}
    traffic_percent: int = 0


class _Spec(Fields):
    predictor: Json
    transformer: Json | None = None
    explainer: Json | None = None
    canary: Annotated[list[_Canary], AT_MOST_100] = []


class _Status(Fields):
    deployment_mode: str = ""
    conditions: list[Condition] = []


class _Service(Object):
    spec: Json = {}
    status: _Status = msgspec.field(default_factory=_Status)


def _read(service: _Service) -> Service:
    meta, spec = service.metadata, convert(service.spec, _Spec, "spec")
    stable = _predictor(("predictor",), spec.predictor, 1)
    components = [stable]
    for index, canary in enumerate(spec.canary):
        percent = bounded(canary.traffic_percent, f"spec.canary[{index}].trafficPercent", most=100)
        share = math.ceil(stable.replicas * percent / 100)
        inherited = {key: value for key, value in spec.predictor.items() if key != "minReplicas"}
        overlaid = _overlay(inherited, canary.predictor)
        components.append(_predictor(("canary", index, "predictor"), overlaid, share))
    for name, block in (("transformer", spec.transformer), ("explainer", spec.explainer)):
        if block:
            built_in = [block[key] for key in _EXPLAINERS if key in block]
            components.append(_component((name,), {"containers": built_in} | block, 1))
    # KServe writes this annotation itself wherever the cluster's default is not Knative.
    mode = meta.annotation("serving.kserve.io/deploymentMode")
    return Service(
        meta.namespace,
        meta.name,
        tuple(components),
        model_mesh=mode == "ModelMesh",
        knative=(service.status.deployment_mode or mode) in ("", "Knative", "Serverless")
        and not stable.spec.worker_spec,
        has_deadline=PROGRESS_DEADLINE in meta.annotations,
        ready=any(one.type == "Ready" and one.true for one in service.status.conditions),
    )


def _overlay(base: Json, over: Json) -> Json:
    return base | {
        key: _overlay(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in over.items()
    }


def _component(path: tuple[str | int, ...], block: Json, default_replicas: int) -> Component:
    where = _where(path)
    spec = convert(block, ComponentSpec, where)
    spec.pod_set(where)
    if spec.worker_spec:
        spec.worker_spec.check(f"{where}.workerSpec")
    replicas(spec.max_replicas, f"{where}.maxReplicas")
    least = default_replicas if spec.min_replicas is None else spec.min_replicas
    # Even one that scales to zero needs a replica to answer at all.
    return Component(path, spec, max(1, replicas(least, f"{where}.minReplicas")))


def _predictor(path: tuple[str | int, ...], block: Json, default_replicas: int) -> Component:
    component = _component(path, block, default_replicas)
    key = next((key for key in MODEL_KEYS if key in block), None)
    if key is None:
        return component
    model = convert(block[key], Model, f"{component.where}.{key}")
    model.resources.requested(f"{component.where}.{key}.resources")
    if key != "model":
        model.model_format = ModelFormat(name=key)
    speaks_v2 = key in ("onnx", "huggingface") or model.model_format.name in ("triton", "vLLM")
    model.protocol_version = model.protocol_version or ("v2" if speaks_v2 else "v1")
    return Component(path, component.spec, component.replicas, model, key)


SERVICES = Kind(Resource("serving.kserve.io/v1beta1", "InferenceService"), _Service, _read)
