"""The pods that KServe would run for a runtime, an InferenceService or an LLMInferenceService.

The merging here follows KServe's controller, as far as it bears on GPUs.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce

from msgspec.structs import replace

from gpu_spawner.core.fit.dra_inventory import Need
from gpu_spawner.core.model.dra import ClaimUse
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.settings import Mode, Settings
from gpu_spawner.formats.k8s.pod_spec import Requirements
from gpu_spawner.formats.kind import MAX_REPLICAS, FormatError, Json, amounts
from gpu_spawner.formats.kserve.inference_service import Component
from gpu_spawner.formats.kserve.llm_inference_service import (
    MANAGED_CLAIM,
    LlmConfig,
    LlmService,
    LlmSpec,
    Stage,
    read_spec,
)
from gpu_spawner.formats.kserve.serving_runtime import NamedContainer, Runtime, ServingPod, Workers

_KSERVE_NAMESPACE = "kserve"
_MERGED_BY_NAME = ("containers", "initContainers", "resourceClaims")


@dataclass(frozen=True)
class Pods:
    """Identical pods."""

    where: str  # the field that a message should point at
    spec: ServingPod
    count: int
    claimed: Need = field(default_factory=Need)  # by one pod, once its claims have been looked up
    added_claims: tuple[ClaimUse, ...] = ()  # that KServe will add to those in `spec`

    def gpus(self, settings: Settings) -> int:
        """Return one pod's GPUs. Where a request and its limit differ, the larger counts."""
        return sum(self.gpus_by_resource(settings).values())

    def gpus_by_resource(self, settings: Settings) -> dict[str, int]:
        return settings.gpus(self._amounts)

    @cached_property
    def _amounts(self) -> Resources:
        written = self.spec.requests(self.where).at_least(self.spec.limits(self.where))
        return written + self.claimed.devices


@dataclass(frozen=True, slots=True)
class Resolved:
    """A component of an InferenceService, the runtime that KServe selects for it, and its pods."""

    component: Component
    runtime: Runtime | None
    pods: list[Pods]


def of_runtime(runtime: Runtime) -> list[Pods]:
    """Return the pods that a runtime runs when an InferenceService adds nothing."""
    spec = runtime.spec
    count = max(1, spec.replicas) if spec.multi_model else 1
    workers = [Pods("spec.workerSpec", spec.worker_spec, 1)] if spec.worker_spec else []
    return [Pods("spec", spec, count), *workers]


def of_component(component: Component, runtime: Runtime | None, settings: Settings) -> list[Pods]:
    """Return a component's pods, merged over its runtime: the head's, then any workers'."""
    spec, where, count = component.spec, component.where, component.replicas
    if not component.model:
        return [Pods(where, spec, count)]
    base = runtime.spec if runtime else ServingPod()
    head = _merged(base, spec, component.model.resources)
    if not (spec.worker_spec and runtime and runtime.spec.worker_spec):
        return [Pods(where, head, count)]
    worker = _merged(runtime.spec.worker_spec, spec.worker_spec, Requirements())
    of_head, of_worker = _requested(head, settings), _requested(worker, settings)
    resource = next(iter(of_head or of_worker), NVIDIA)
    head_gpus, workers, worker_gpus = _multi_node_sizes(
        spec.worker_spec, runtime, sum(of_head.values()), sum(of_worker.values())
    )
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
    """Merge requests and limits apart, key by key, so a GPU key that is left out is inherited."""
    base = container.resources
    merged = Requirements(requests=base.requests | over.requests, limits=base.limits | over.limits)
    return replace(container, resources=merged)


def _requested(pod: ServingPod, settings: Settings) -> dict[str, int]:
    """Return the GPUs by which KServe sizes a multi-node model: requests, and not limits."""
    return settings.gpus(amounts(pod.containers[pod.model_index].resources.requests, "requests"))


def _multi_node_sizes(
    asked: Workers, runtime: Runtime, head: int, worker: int
) -> tuple[int, int, int]:
    """Return the head's GPUs, the number of workers and each one's GPUs, as KServe sets them."""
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


@dataclass(frozen=True, slots=True)
class MergedLlm:
    pods: list[Pods]
    configs: list[Runtime]  # those with a GPU setting, which limit it
    missing: list[str]  # the baseRefs that name no config


def of_llm_service(
    service: LlmService, configs: Collection[LlmConfig], trusted: Collection[str] | None
) -> MergedLlm:
    """Merge KServe's presets, then the service's baseRefs, then the service itself."""

    def named(name: str) -> list[LlmConfig]:
        """Return the config that KServe uses, and then those it displaces, which still limit it."""
        alike = [config for config in configs if config.runtime.name == name]
        own = [c for c in alike if c.runtime.namespace == service.namespace]
        shared = [
            config
            for config in alike
            if trusted is None or config.runtime.namespace in (_KSERVE_NAMESPACE, *trusted)
        ]
        return own + shared

    def over(names: Iterable[str]) -> LlmSpec:
        bases = [found[0].spec for found in map(named, names) if found]
        return read_spec(reduce(_strategic_merge, [*bases, service.spec]))

    names = [*_presets(over(service.base_refs)), *service.base_refs]
    stages = over(names).stages
    runtimes = {config.runtime.title: config.runtime for name in names for config in named(name)}
    return MergedLlm(
        [
            pods
            for where, stage in stages.items()
            for pods in _of_stage(where, stage, service.managed_claim)
        ],
        [runtime for runtime in runtimes.values() if runtime.setting.mode is not Mode.UNSET],
        [name for name in service.base_refs if not named(name)],
    )


def _presets(spec: LlmSpec) -> Iterator[str]:
    """Yield the names of the configs that KServe applies unasked, by the service's shape."""
    roles = {"prefill-": spec.prefill, "decode-": spec} if spec.prefill else {"": spec}
    for role, stage in roles.items():
        split = "data" if stage.data_parallel else "pipeline"
        shape = f"worker-{split}-parallel" if stage.worker else "template"
        yield f"kserve-config-llm-{role}{shape}"


def _of_stage(where: str, stage: Stage, managed: ClaimUse | None) -> Iterator[Pods]:
    def pods(role: str, spec: ServingPod, count: int) -> Pods:
        has_own = any(claim.name == MANAGED_CLAIM for claim in spec.resource_claims)
        added = (managed,) if managed and not has_own else ()
        return Pods(f"{where}.{role}", _model_first(spec), count, added_claims=added)

    leaders = 1 if stage.template else 0
    # With neither, its pod is all from a preset that we have not seen. It gets the claim too.
    if stage.template or (managed and not stage.worker):
        yield pods("template", stage.template or ServingPod(), stage.least)
    if stage.worker and stage.size > leaders:
        yield pods("worker", stage.worker, stage.least * (stage.size - leaders))


def _model_first(pod: ServingPod) -> ServingPod:
    return replace(pod, containers=sorted(pod.containers, key=lambda one: one.name != "main"))


def _strategic_merge(base: Json, over: Json) -> Json:
    """Merge as Kubernetes does, as far as it bears on GPUs: maps by key, and lists by name."""
    result = base | over
    for key in base.keys() & over.keys():
        old, new = base[key], over[key]
        if isinstance(old, dict) and isinstance(new, dict):
            result[key] = _strategic_merge(old, new)
        elif key in _MERGED_BY_NAME and _are_objects(old) and _are_objects(new):
            by_name = ({str(one.get("name")): one for one in listed} for listed in (old, new))
            result[key] = list(_strategic_merge(*by_name).values())
    return result


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(one, dict) for one in value)
