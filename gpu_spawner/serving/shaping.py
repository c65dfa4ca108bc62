"""Giving runtimes and InferenceServices the right resources and placement."""

from copy import deepcopy

from gpu_spawner.core.fit.devices import NVIDIA, tolerations_for
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.k8s.gpu_pod import gpus_of, model_in, set_gpus, tolerate, untolerate
from gpu_spawner.formats.k8s.pod_spec import Requirements
from gpu_spawner.formats.kind import Json, convert
from gpu_spawner.formats.kserve.inference_service import Component
from gpu_spawner.formats.kserve.serving_runtime import Runtime, model_index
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


def complete_runtime(spec: Json, settings: Settings, had_gpus: bool = False) -> None:
    """Fill in what its GPUs need. A runtime that names none, and had none, is left alone."""
    for pod in _pods_in(spec):
        containers = pod.get("containers", [])
        if _complete_all(containers, settings, keep_zero=False) or had_gpus:
            _place(pod, [name for c in containers for name in gpus_of(c, settings)], settings)


def complete_block(block: Json, component: Component, inherits: bool, settings: Settings) -> bool:
    """The same for a component's containers. The result is whether they name a GPU."""
    model = [block[component.model_key]] if component.model_key in block else []
    containers = [*model, *(c for pod in _pods_in(block) for c in pod.get("containers", ()))]
    # Only a written zero overrides GPUs that it would otherwise inherit.
    return _complete_all(containers, settings, keep_zero=inherits)


def place_block(block: Json, bases: list[Json], pods: list[Pods], settings: Settings) -> None:
    """`bases` are the specs that it inherits from, nearest first."""
    for index, (target, merged) in enumerate(zip(_pods_in(block), pods, strict=False)):
        alike = [target, *(pod for base in bases for pod in _pods_in(base)[index : index + 1])]
        # A component's tolerations replace those that it inherits, so they are carried along.
        if tolerations := next(filter(None, (pod.get("tolerations") for pod in alike)), None):
            target["tolerations"] = deepcopy(tolerations)
        _place(target, list(merged.gpus_by_resource(settings)), settings)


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


def _complete_all(containers: list[Json], settings: Settings, keep_zero: bool) -> bool:
    named = [_complete(container, settings, keep_zero) for container in containers]
    return any(named)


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
