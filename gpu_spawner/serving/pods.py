"""The pods that would really run: a runtime merged with an InferenceService, as KServe does it."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce

from msgspec.structs import replace

from gpu_spawner.core.fit.dra_inventory import Need
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.settings import Mode, Settings
from gpu_spawner.formats.k8s.pod_spec import Requirements
from gpu_spawner.formats.kind import MAX_REPLICAS, FormatError, Json, amounts
from gpu_spawner.formats.kserve.inference_service import Component, ComponentSpec, Model
from gpu_spawner.formats.kserve.llm_inference_service import (
    LlmConfig,
    LlmService,
    LlmSpec,
    Stage,
    read_spec,
)
from gpu_spawner.formats.kserve.serving_runtime import NamedContainer, Runtime, ServingPod, Workers


# WAS The pods that would really run: a runtime merged with an InferenceService, as KServe does it.
@dataclass(frozen=True)
class Pods:
    """Identical pods."""

    where: str  # the field that a message should point at
    spec: ServingPod
    count: int
    claimed: Need = field(default_factory=Need)  # by one pod, once its claims have been looked up

    def gpus(self, settings: Settings) -> int:
        """Of one pod. Where a request and its limit differ, the larger counts."""
        return sum(self.gpus_by_resource(settings).values())

    def gpus_by_resource(self, settings: Settings) -> dict[str, int]:
        return settings.gpus(self._amounts)

    @cached_property
    def _amounts(self) -> Resources:
        written = self.spec.requests(self.where).at_least(self.spec.limits(self.where))
        return written + self.claimed.amounts


def of_runtime(runtime: Runtime) -> list[Pods]:
    """What it runs when an InferenceService adds nothing."""
    spec = runtime.spec
    count = max(1, spec.replicas) if spec.multi_model else 1
    workers = [Pods("spec.workerSpec", spec.worker_spec, 1)] if spec.worker_spec else []
    return [Pods("spec", spec, count), *workers]


def own_gpus(runtime: Runtime, settings: Settings) -> set[int]:
    """The counts that the runtime's author has chosen for its pods."""
    pods = of_runtime(runtime)
    if runtime.spec.worker_spec:
        plain = Component(("predictor",), ComponentSpec(worker_spec=Workers()), 1, Model())
        pods += of_component(plain, runtime, settings)
    return {one.gpus(settings) for one in pods}


def of_component(component: Component, runtime: Runtime | None, settings: Settings) -> list[Pods]:
    spec, where, count = component.spec, component.where, component.replicas
    if not component.model:
        return [Pods(where, spec, count)]
    base = runtime.spec if runtime else ServingPod()
    head = _merged(base, spec, component.model.resources)
    if not (spec.worker_spec and runtime and runtime.spec.worker_spec):
        return [Pods(where, head, count)]
    worker = _merged(runtime.spec.worker_spec, spec.worker_spec, Requirements())
    resource = next(iter(_requested(head, settings) or _requested(worker, settings)), NVIDIA)
    sizes = _multi_node(
        spec.worker_spec, runtime, *(sum(_requested(p, settings).values()) for p in (head, worker))
    )
    head_gpus, workers, worker_gpus = sizes
    pods = [Pods(where, _with_gpus(head, resource, head_gpus), count)]
    if workers:
        worker = _with_gpus(worker, resource, worker_gpus)
        pods.append(Pods(f"{where}.workerSpec", worker, workers * count))
    return pods


def _merged(base: ServingPod, over: ServingPod, model: Requirements) -> ServingPod:
    affinity = over.affinity and over.affinity.node_affinity
    requires = affinity and affinity.required_during_scheduling_ignored_during_execution
    containers = list(base.containers) or [NamedContainer(name="kserve-container")]
    index = base.model_index
    containers[index] = _overlaid(containers[index], model)
    for container in over.containers:
        names = [one.name for one in containers]
        if container.name in names:
            at = names.index(container.name)
            containers[at] = _overlaid(containers[at], container.resources)
        else:
            containers.append(container)
    return ServingPod(
        containers=containers,
        init_containers=over.init_containers,
        node_selector=base.node_selector | over.node_selector,
        affinity=over.affinity if requires else base.affinity,
        tolerations=over.tolerations or base.tolerations,
        priority_class_name=over.priority_class_name,
        volumes=[*base.volumes, *over.volumes],
        resource_claims=over.resource_claims or base.resource_claims,
    )


def _overlaid(container: NamedContainer, over: Requirements) -> NamedContainer:
    """Requests and limits merge apart, key by key, so a GPU key that is left out is inherited."""
    base = container.resources
    merged = Requirements(requests=base.requests | over.requests, limits=base.limits | over.limits)
    return replace(container, resources=merged)


def _requested(pod: ServingPod, settings: Settings) -> dict[str, int]:
    """KServe sizes a multi-node model by requests, and ignores limits."""
    return settings.gpus(amounts(pod.containers[pod.model_index].resources.requests, "requests"))


def _multi_node(asked: Workers, runtime: Runtime, head: int, worker: int) -> tuple[int, int, int]:
    """The head's GPUs, the number of workers and each one's GPUs, as KServe overwrites them."""
    default = runtime.spec.worker_spec or Workers()
    tensor = asked.tensor_parallel_size or default.tensor_parallel_size or 1
    pipeline = asked.pipeline_parallel_size or default.pipeline_parallel_size or 1
    total = tensor * pipeline
    if min(tensor, pipeline) < 1 or total > MAX_REPLICAS:
        raise FormatError(
            f"workerSpec: tensorParallelSize and pipelineParallelSize must be 1 or more, and "
            f"multiply to at most {MAX_REPLICAS}."
        )
    if runtime.spec.annotations.get("multinode/executor-backend") == "mp":
        return tensor, pipeline - 1, tensor
    if not worker:
        return head or 1, max(total - (head or 1), 0), 1
    if max(head, worker) >= total:
        return total, 0, 0
    workers = math.ceil(total / worker) - 1
    return head or total - workers * worker, workers, worker


def _with_gpus(pod: ServingPod, resource: str, count: int) -> ServingPod:
    containers = list(pod.containers)
    gpus = Requirements(requests={resource: count}, limits={resource: count})
    containers[pod.model_index] = _overlaid(containers[pod.model_index], gpus)
    return replace(pod, containers=containers)


def mixed(
    pods: Pods, component: Component | None, runtime: Runtime | None, settings: Settings
) -> str:
    """A type that a model asks for is added to its runtime's, and does not replace it."""
    types = sorted(pods.gpus_by_resource(settings))
    if len(types) < 2:
        return ""
    if component and runtime:
        own = {
            name
            for one in of_component(component, None, settings)
            for name in one.gpus_by_resource(settings)
        }
        asked = [name for name in types if name in own]
        if asked and (inherited := [name for name in types if name not in own]):
            return (
                f"{pods.where}: it asks for {asked[0]}, but {runtime.title} has {inherited[0]} "
                f"written in, and the pod would need both. Add {inherited[0]}: 0 to its limits, "
                f"or name a runtime for {asked[0]}."
            )
    if len({name.partition("/")[0] for name in types}) > 1:
        return (
            f"{pods.where}: it asks for {' and '.join(types)}, but a model server runs on one "
            f"vendor's GPUs. Keep one."
        )
    return ""


def misplaced(pods: Pods, settings: Settings) -> Iterator[str]:
    """What is wrong with how its GPUs are written, whatever their number."""
    spec = pods.spec
    listed = [
        (c.name or f"containers[{i}]", c, i == spec.model_index)
        for i, c in enumerate(spec.containers)
    ]
    for name, container, is_model in [
        *listed,
        *(("an init container", c, False) for c in spec.init_containers),
    ]:
        requests, limits = container.resources.requested(name), container.resources.limited(name)
        for resource in settings.gpus(requests.at_least(limits)):
            if not is_model:
                model = listed[spec.model_index][0] if listed else "the model container"
                yield f"{pods.where}: {name} asks for {resource}. Give GPUs to {model} alone."
            elif requests[resource] != limits[resource]:
                yield (
                    f"{pods.where}: {name} has a request of {requests[resource]} {resource} and a "
                    f"limit of {limits[resource]}. Kubernetes needs them equal, so set both to "
                    f"one number."
                )


# WAS The pods that an LLMInferenceService would run: KServe's presets, its baseRefs, then itself.
KSERVE_NAMESPACE = "kserve"


@dataclass(frozen=True, slots=True)
class Merged:
    pods: list[Pods]
    ceilings: list[Runtime]  # the configs that have a GPU setting
    missing: list[str]  # the baseRefs that name no config


def of_llm_service(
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
        return read_spec(reduce(_strategic_merge, [*bases, service.spec]))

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


def _strategic_merge(base: Json, over: Json) -> Json:
    """A strategic merge, as far as it bears on GPUs: maps by key, and containers by name."""
    result = base | over
    for key in base.keys() & over.keys():
        old, new = base[key], over[key]
        if isinstance(old, dict) and isinstance(new, dict):
            result[key] = _strategic_merge(old, new)
        elif key in ("containers", "initContainers") and _are_objects(old) and _are_objects(new):
            by_name = ({str(one.get("name")): one for one in listed} for listed in (old, new))
            result[key] = list(_strategic_merge(*by_name).values())
    return result


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(one, dict) for one in value)
