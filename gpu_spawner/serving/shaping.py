"""Giving runtimes and InferenceServices the right resources."""

from collections.abc import Sequence
from copy import deepcopy

from gpu_spawner.core.model.gpu_model import NVIDIA
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.k8s.gpu_pod import gpus_of, set_gpus
from gpu_spawner.formats.k8s.pod_spec import Requirements
from gpu_spawner.formats.kind import Json, convert
from gpu_spawner.formats.kserve.inference_service import Component
from gpu_spawner.formats.kserve.serving_runtime import Runtime, model_index
from gpu_spawner.serving import placement
from gpu_spawner.serving.merging import Pods


def render(runtime: Runtime, count: int, resource: str, settings: Settings) -> Json:
    """The runtime with this many GPUs on its model container, and none anywhere else.

    It may be applied where no webhook will place its pods, so it carries their placement.
    """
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
        placement.place(pod, gpus, present or [NVIDIA], settings)
    return manifest


def complete_runtime(spec: Json, settings: Settings) -> None:
    """Give each GPU an equal request and limit. A runtime that names none is left alone."""
    for pod in _pods_in(spec):
        for container in pod.get("containers", ()):
            _complete(container, settings, keep_zero=False)


def complete_block(block: Json, component: Component, inherits: bool, settings: Settings) -> None:
    """The same for a component's containers."""
    model = [block[component.model_key]] if component.model_key in block else []
    for container in (*model, *(c for pod in _pods_in(block) for c in pod.get("containers", ()))):
        # Only a written zero overrides GPUs that it would otherwise inherit.
        _complete(container, settings, keep_zero=inherits)


def carry_placement(
    old: tuple[Json, list[Pods]],
    new: tuple[Json, list[Pods]],
    settings: Settings,
    bases: Sequence[Json] = (),
    ready: bool = False,
) -> None:
    """For an edited block and its pods. `bases` are the specs that it inherits, nearest first."""
    before, after = (zip(_pods_in(block), pods, strict=False) for block, pods in (old, new))
    for index, ((was, had), (pod, has)) in enumerate(zip(before, after, strict=False)):
        alike = (one for base in bases for one in _pods_in(base)[index : index + 1])
        inherited: list[Json] = next(filter(None, (one.get("tolerations") for one in alike)), [])
        gpus = had.gpus_by_resource(settings), has.gpus_by_resource(settings)
        placement.carry_over(was, pod, *gpus, settings, inherited=inherited, ready=ready)


def follow_lowered_limits(old: object, new: object, settings: Settings) -> None:
    """Lower or remove a GPU request along with its limit, anywhere in an edited spec.

    `kubectl apply` keeps a request that we added, since the tenant's file never had it.
    """
    if isinstance(old, list) and isinstance(new, list):
        for before, after in zip(old, new, strict=False):
            follow_lowered_limits(before, after, settings)
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() & new.keys():
            if key == "resources" and isinstance(old[key], dict) and isinstance(new[key], dict):
                _follow(old[key], new[key], settings)
            else:
                follow_lowered_limits(old[key], new[key], settings)


def _follow(old: Json, new: Json, settings: Settings) -> None:
    was, now = (convert(one, Requirements, "resources") for one in (old, new))
    limits = now.limited("resources")
    for name, count in settings.gpus(was.limited("resources")).items():
        untouched = name in now.requests and now.requests[name] == was.requests.get(name)
        if untouched and name not in now.limits:
            del new["requests"][name]
        elif untouched and limits[name] < count:
            new["requests"][name] = now.limits[name]


def _pods_in(spec: Json) -> list[Json]:
    return [spec, spec["workerSpec"]] if "workerSpec" in spec else [spec]


def _complete(container: Json, settings: Settings, keep_zero: bool) -> None:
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
