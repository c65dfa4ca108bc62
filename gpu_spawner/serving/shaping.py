"""Giving runtimes and InferenceServices the right resources and placement."""

from copy import deepcopy

from gpu_spawner.core.gpus import NVIDIA, tolerations_for
from gpu_spawner.core.settings import Settings
from gpu_spawner.formats.gpu_pod import gpus_of, model_in, set_gpus, tolerate, untolerate
from gpu_spawner.formats.inference_service import Component
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.serving_runtime import Runtime, model_index
from gpu_spawner.serving.merging import Pods

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_WITHOUT_GPUS = {
    "weight": 1,
    "preference": {
        "matchExpressions": [{"key": f"{NVIDIA}.present", "operator": "NotIn", "values": ["true"]}]
    },
}


def render(runtime: Runtime, count: int, resource: str, settings: Settings) -> Json:
    """The runtime with this many GPUs on its model container, and none anywhere else."""
    manifest = deepcopy(runtime.manifest)
    for pod in _pods_in(manifest["spec"]):
        containers = pod.get("containers", [])
        model = model_index([container.get("name", "") for container in containers])
        present = [name for container in containers for name in gpus_of(container, settings)]
        gpus = {resource or next(iter(present), NVIDIA): count} if count else {}
        for index, container in enumerate(containers):
            set_gpus(container, gpus if index == model else {}, settings)
            # Open Data Hub's dashboard wrote these inside each container, where they are pruned.
            container.pop("affinity", None)
            container.pop("tolerations", None)
        _place(pod, list(gpus), settings, had=present)
    return manifest


def complete_runtime(spec: Json, settings: Settings) -> None:
    """Fill in what the GPUs that are written there need. A runtime that names none is left alone."""
    for pod in _pods_in(spec):
        containers = pod.get("containers", [])
        if any([_complete(container, settings, keep_zero=False) for container in containers]):  # noqa: C419
            _place(pod, [name for c in containers for name in gpus_of(c, settings)], settings)


def complete_block(
    block: Json, component: Component, runtime: Runtime | None, settings: Settings
) -> bool:
    """The same for a component's containers. The result is whether they name a GPU."""
    inherits = bool(runtime and settings.gpus(runtime.spec.requests("spec")))
    model = [block[component.model_key]] if component.model_key in block else []
    containers = [*model, *(c for pod in _pods_in(block) for c in pod.get("containers", ()))]
    return any([_complete(container, settings, keep_zero=inherits) for container in containers])  # noqa: C419


def place_block(block: Json, runtime: Runtime | None, pods: list[Pods], settings: Settings) -> None:
    inherited = _pods_in(runtime.manifest["spec"]) if runtime else []
    for index, (target, merged) in enumerate(zip(_pods_in(block), pods, strict=False)):
        base = inherited[index] if index < len(inherited) else {}
        gpus = list(settings.gpus(merged.spec.requests(merged.where)))
        # A component's tolerations replace its runtime's, so those must be carried along.
        if not target.get("tolerations") and base.get("tolerations"):
            target["tolerations"] = deepcopy(base["tolerations"])
        _place(target, gpus, settings)


def _pods_in(spec: Json) -> list[Json]:
    return [spec, spec["workerSpec"]] if "workerSpec" in spec else [spec]


def _complete(container: Json, settings: Settings, keep_zero: bool) -> bool:
    """Copy a lone limit or request to the other side. Two that differ are left to be refused."""
    resources = container.get("resources", {})
    sides = [resources.get(side, {}) for side in ("requests", "limits")]
    named = {
        name: amount for side in sides for name, amount in side.items() if settings.is_gpu(name)
    }
    if named and not (keep_zero or gpus_of(container, settings)):
        # Even a limit of zero makes KServe pick its GPU image.
        set_gpus(container, {}, settings)
    elif named:
        for side in ("requests", "limits"):
            resources[side] = named | resources.get(side, {})
    return bool(named)


def _place(pod: Json, gpus: list[str], settings: Settings, had: list[str] | None = None) -> None:
    for resource in gpus:
        tolerate(pod, tolerations_for(settings, resource, model_in(pod)))
    if not gpus:
        untolerate(pod, [t for name in had or [NVIDIA] for t in tolerations_for(settings, name)])
    affinity = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    others = [term for term in affinity.get(_PREFERRED, ()) if term != _WITHOUT_GPUS]
    affinity[_PREFERRED] = others if gpus else [*others, deepcopy(_WITHOUT_GPUS)]
    for holder, key in (
        (affinity, _PREFERRED),
        (pod["affinity"], "nodeAffinity"),
        (pod, "affinity"),
    ):
        if not holder[key]:
            del holder[key]
