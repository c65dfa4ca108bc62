"""KServe's LLMInferenceServices, and the configs that they are merged over."""

import re
from dataclasses import dataclass
from typing import Annotated

import msgspec

from gpu_spawner.core.model.dra import ClaimUse
from gpu_spawner.formats.k8s.dra_claims import CLAIM_TEMPLATES
from gpu_spawner.formats.kind import (
    Fields,
    FormatError,
    Json,
    Kind,
    Meta,
    Object,
    Resource,
    convert,
    replicas,
    without_blanks,
)
from gpu_spawner.formats.kserve.serving_runtime import AT_MOST_100, Runtime, ServingPod, runtime_of

PART_OF_LABEL, PART_OF = "app.kubernetes.io/part-of", "llminferenceservice"
NAME_LABEL = "app.kubernetes.io/name"
MANAGED_CLAIM = "managed-device"  # the name, in a pod, of the claim that annotations ask for
_DRA = "serving.kserve.io/exp-dra-"
DEVICE_CLASS = f"{_DRA}device-class"  # the annotation that turns that claim on

_MOST_SELECTORS = 32  # as in the API

# Every KServe that has these kinds serves this version, and the later one has the same pods.
_API = "serving.kserve.io/v1alpha1"


class Parallelism(Fields):
    data: int = 0
    data_local: int = 0
    pipeline: int = 0


class _Scaling(Fields):
    min_replicas: int = 1


class Stage(Fields):
    """The pods that decode, or those that prefill."""

    replicas: int | None = None
    scaling: _Scaling = msgspec.field(default_factory=_Scaling)
    parallelism: Parallelism = msgspec.field(default_factory=Parallelism)
    template: ServingPod | None = None
    worker: ServingPod | None = None

    @property
    def least(self) -> int:
        """Its fewest replicas. Even one that is scaled to zero needs one to answer at all."""
        return max(1, self.scaling.min_replicas if self.replicas is None else self.replicas)

    @property
    def data_parallel(self) -> bool:
        return bool(self.parallelism.data or self.parallelism.data_local)

    @property
    def size(self) -> int:
        """The pods of one replica, its leader included."""
        split = self.parallelism
        size = split.data // (split.data_local or 1) if self.data_parallel else split.pipeline
        return max(1, size) if self.worker else 1

    def check(self, where: str) -> None:
        replicas(self.replicas or 0, f"{where}.replicas")
        replicas(self.scaling.min_replicas, f"{where}.scaling.minReplicas")
        replicas(self.parallelism.data, f"{where}.parallelism.data")
        replicas(self.parallelism.data_local, f"{where}.parallelism.dataLocal")
        replicas(self.parallelism.pipeline, f"{where}.parallelism.pipeline")
        replicas(self.least * self.size, f"{where}: replicas times the pods of each")
        for name, pod in (("template", self.template), ("worker", self.worker)):
            if pod:
                pod.pod_set(f"{where}.{name}")


class _Reference(Fields):
    name: str = ""


class LlmSpec(Stage):
    prefill: Stage | None = None
    base_refs: Annotated[list[_Reference], AT_MOST_100] = []

    @property
    def stages(self) -> dict[str, Stage]:
        """Each stage, by the path of its fields."""
        return {"spec": self} | ({"spec.prefill": self.prefill} if self.prefill else {})


def read_spec(written: Json) -> LlmSpec:
    spec = convert(written, LlmSpec, "spec")
    for where, stage in spec.stages.items():
        stage.check(where)
    return spec


@dataclass(frozen=True, slots=True)
class LlmService:
    namespace: str
    name: str
    spec: Json
    base_refs: tuple[str, ...]
    managed_claim: ClaimUse | None = None  # KServe adds it to each of its pods

    @property
    def title(self) -> str:
        return f"LLMInferenceService {self.namespace}/{self.name}".replace(" /", " ")


@dataclass(frozen=True, slots=True)
class LlmConfig:
    runtime: Runtime  # a config stands where an InferenceService has its runtime
    spec: Json


class _Written(Object):
    spec: Json = {}


def _read_service(found: _Written) -> LlmService:
    meta, spec = found.metadata, without_blanks(found.spec)
    names = tuple(reference.name for reference in read_spec(spec).base_refs)
    return LlmService(meta.namespace, meta.name, spec, names, _managed_claim(meta))


def _managed_claim(meta: Meta) -> ClaimUse | None:
    """Return the claim whose template KServe would make from these annotations."""
    if DEVICE_CLASS not in meta.annotations:
        return None
    count = meta.annotation(f"{_DRA}device-count").strip() or "1"
    if not re.fullmatch(r"\+?0{0,9}[1-9][0-9]{0,8}", count):
        raise FormatError(
            f'annotation {_DRA}device-count: "{count[:40]}" is not a number of devices. '
            f"Write 1 or more."
        )
    lines = (line.strip() for line in meta.annotation(f"{_DRA}cel-selector").split("\n"))
    selectors = [{"cel": {"expression": line}} for line in lines if line]
    if len(selectors) > _MOST_SELECTORS:
        raise FormatError(
            f"annotation {_DRA}cel-selector is too long. Use at most {_MOST_SELECTORS} lines."
        )
    device_class = meta.annotation(DEVICE_CLASS).strip()
    exactly = {"deviceClassName": device_class, "count": int(count), "selectors": selectors}
    template = {"spec": {"spec": {"devices": {"requests": [{"exactly": exactly}]}}}}
    return ClaimUse(requests=CLAIM_TEMPLATES.from_json(template).requests)


def _read_config(found: _Written) -> LlmConfig:
    spec = without_blanks(found.spec)
    read_spec(spec)
    pod = spec.get("template") or spec.get("worker") or {}
    return LlmConfig(runtime_of("LLMInferenceServiceConfig", found.metadata, pod), spec)


def _salvage_config(document: Json, _: str) -> LlmConfig:
    """Dropping an unreadable config would drop its GPU limit."""
    return _read_config(_Written(metadata=convert(document, Object).metadata))


LLM_SERVICES = Kind(Resource(_API, "LLMInferenceService"), _Written, _read_service, optional=True)
LLM_CONFIGS = Kind(
    Resource(_API, "LLMInferenceServiceConfig"),
    _Written,
    _read_config,
    _salvage_config,
    optional=True,
)
