"""The pods that an LLMInferenceService would run: KServe's presets, its baseRefs, then itself."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

from msgspec.structs import replace

from gpu_spawner.core.model.gpu_setting import Mode
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.kserve.llm_inference_service import (
    LlmConfig,
    LlmService,
    LlmSpec,
    Stage,
    read_spec,
)
from gpu_spawner.formats.kserve.serving_runtime import Runtime, ServingPod
from gpu_spawner.serving.merging import Pods

KSERVE_NAMESPACE = "kserve"


@dataclass(frozen=True, slots=True)
class Merged:
    pods: list[Pods]
    ceilings: list[Runtime]  # the configs that have a GPU setting
    missing: list[str]  # the baseRefs that name no config


def merged(
    service: LlmService, configs: Collection[LlmConfig], trusted: Collection[str] | None
) -> Merged:
    def named(name: str) -> list[LlmConfig]:
        """The one that KServe uses comes first. One that it displaces keeps its ceiling."""
        alike = [config for config in configs if config.runtime.name == name]
        own = [c for c in alike if c.runtime.namespace == service.namespace]
        shared = [
            config
            for config in alike
            if trusted is None or config.runtime.namespace in (KSERVE_NAMESPACE, *trusted)
        ]
        return own + shared

    def over(names: Iterable[str]) -> LlmSpec:
        bases = [found[0].spec for found in map(named, names) if found]
        return read_spec(reduce(_overlaid, [*bases, service.spec]))

    names = [*_presets(over(service.base_refs)), *service.base_refs]
    stages = over(names).stages
    runtimes = {config.runtime.title: config.runtime for name in names for config in named(name)}
    return Merged(
        [pods for where, stage in stages.items() for pods in _pods(where, stage)],
        [runtime for runtime in runtimes.values() if runtime.setting.mode is not Mode.UNSET],
        [name for name in service.base_refs if not named(name)],
    )


def _presets(spec: LlmSpec) -> Iterator[str]:
    """The configs that KServe applies unasked, which it picks by the shape of the service."""
    roles = {"prefill-": spec.prefill, "decode-": spec} if spec.prefill else {"": spec}
    for role, stage in roles.items():
        split = "data" if stage.data_parallel else "pipeline"
        shape = f"worker-{split}-parallel" if stage.worker else "template"
        yield f"kserve-config-llm-{role}{shape}"


def _pods(where: str, stage: Stage) -> Iterator[Pods]:
    leaders = 1 if stage.template else 0
    if stage.template:
        yield Pods(f"{where}.template", _model_first(stage.template), stage.least)
    if stage.worker and stage.size > leaders:
        count = stage.least * (stage.size - leaders)
        yield Pods(f"{where}.worker", _model_first(stage.worker), count)


def _model_first(pod: ServingPod) -> ServingPod:
    return replace(pod, containers=sorted(pod.containers, key=lambda one: one.name != "main"))


def _overlaid(base: Json, over: Json) -> Json:
    """A strategic merge, as far as it bears on GPUs: maps by key, and containers by name."""
    result = base | over
    for key in base.keys() & over.keys():
        old, new = base[key], over[key]
        if isinstance(old, dict) and isinstance(new, dict):
            result[key] = _overlaid(old, new)
        elif key in ("containers", "initContainers") and _are_objects(old) and _are_objects(new):
            by_name = ({str(one.get("name")): one for one in listed} for listed in (old, new))
            result[key] = list(_overlaid(*by_name).values())
    return result


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(one, dict) for one in value)
