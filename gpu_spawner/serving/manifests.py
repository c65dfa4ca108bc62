"""The edits that we make to runtimes, models and their pods: GPU requests, and placement.

Tolerations and node affinity go on the pod, since Knative rejects them on its parents.
"""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any, cast

from gpu_spawner.core.fit.pod_defaults import tolerations_for
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.k8s.pod_edits import gpus_of, model_in, set_gpus, tolerate, untolerate
from gpu_spawner.formats.k8s.pod_spec import Requirements, Toleration
from gpu_spawner.formats.kind import Json, convert
from gpu_spawner.formats.kserve.serving_runtime import Runtime, model_index
from gpu_spawner.serving.pods import Pods, Resolved, of_runtime

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_WITHOUT_GPUS = {
    "weight": 1,
    "preference": {
        "matchExpressions": [{"key": f"{NVIDIA}.present", "operator": "NotIn", "values": ["true"]}]
    },
}


def render(runtime: Runtime, count: int, resource: str, settings: Settings) -> Json:
    """Return the runtime with this many GPUs on its model container, and none anywhere else.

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
        place(pod, gpus, present or [NVIDIA], settings)
    return manifest


def flags_warning(spec: Json) -> str:
    """Return the flags that a runtime needs of Knative. ModelMesh and multi-node need none."""
    used = [field for field in ("affinity", "nodeSelector", "tolerations") if spec.get(field)]
    if not used or spec.get("multiModel") or "workerSpec" in spec:
        return ""
    flags = " and ".join(f"kubernetes.podspec-{field.lower()}" for field in used)
    return (
        f"Knative, KServe's default mode, rejects this runtime's {' and '.join(used)} unless you "
        f'set {flags} to "enabled" in the ConfigMap knative-serving/config-features.'
    )


def complete_runtime(spec: Json, settings: Settings) -> None:
    """Give each GPU an equal request and limit. A runtime that names none is left alone."""
    for container in _containers_in(spec):
        _complete(container, settings, keep_zero=False)


def complete_service(spec: Json, resolved: Sequence[Resolved], settings: Settings) -> None:
    """Give each GPU of an InferenceService an equal request and limit."""
    for one in resolved:
        component, block = one.component, _block_of(spec, one)
        of_its_runtime = of_runtime(one.runtime) if one.runtime else []
        # Only a written zero overrides GPUs that it would otherwise inherit.
        inherits = component.is_canary or any(pods.gpus(settings) for pods in of_its_runtime)
        model = [block[component.model_key]] if component.model_key in block else []
        for container in (*model, *_containers_in(block)):
            _complete(container, settings, keep_zero=inherits)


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


def place(pod: Json, gpus: Collection[str], had: Collection[str], settings: Settings) -> None:
    """Let a pod onto the nodes with its `gpus`. With none, steer it off those that it `had`."""
    for resource in gpus:
        tolerate(pod, tolerations_for(settings, resource, model_in(pod)))
    if not gpus:
        _untolerate(pod, had, settings)
    _prefer_no_gpus(pod, not gpus)


def carry_service_placement(
    old: tuple[Json, Sequence[Resolved]],
    new: tuple[Json, Sequence[Resolved]],
    settings: Settings,
    ready: bool,
) -> None:
    """Apply `carry_placement` to each component of an InferenceService's old and new spec."""
    (old_spec, before), (spec, after) = old, new
    earlier = {one.component.path: one for one in before}
    for one in after:
        if was := earlier.get(one.component.path):
            bases = [spec["predictor"]] if one.component.is_canary else []
            bases += [one.runtime.manifest["spec"]] if one.runtime else []
            edit = (_block_of(old_spec, was), was.pods), (_block_of(spec, one), one.pods)
            carry_placement(*edit, settings, bases, ready)


def carry_placement(
    old: tuple[Json, list[Pods]],
    new: tuple[Json, list[Pods]],
    settings: Settings,
    bases: Sequence[Json] = (),
    ready: bool = False,
) -> None:
    """Keep, across an edit, the placement that earlier releases wrote into a runtime or a model.

    `old` and `new` are a spec with its pods. `bases` are the specs that it inherits, nearest first.
    """
    before, after = (zip(_pods_in(block), pods, strict=False) for block, pods in (old, new))
    for index, ((was, had), (pod, has)) in enumerate(zip(before, after, strict=False)):
        alike = (one for base in bases for one in _pods_in(base)[index : index + 1])
        inherited: list[Json] = next(filter(None, (one.get("tolerations") for one in alike)), [])
        gpus = had.gpus_by_resource(settings), has.gpus_by_resource(settings)
        _carry_over(was, pod, *gpus, settings, inherited=inherited, ready=ready)


def _carry_over(
    old: Json,
    new: Json,
    had: Collection[str],
    gpus: Collection[str],
    settings: Settings,
    *,
    inherited: list[Json],
    ready: bool,
) -> None:
    """Restore our placement in one pod's spec, or clear it if its GPUs have come or gone.

    Applying an unchanged file overwrites the lists that we added to, and KServe would roll the pods
    for that. So our entries are put back, but only where Knative cannot be objecting to them: the
    author uses the field too, or the model is `ready`. Elsewhere the author may remove them.
    """
    if had and not gpus:
        _untolerate(new, had, settings)
    elif gpus and not had:
        _prefer_no_gpus(new, False)
    elif gpus:
        was, written = old.get("tolerations", []), new.get("tolerations", [])
        ours = {one for name in gpus for one in tolerations_for(settings, name, model_in(new))}
        before, after = (
            [one for one in listed if convert(one, Toleration).read() not in ours]
            for listed in (was, written or inherited)
        )
        if was and (written or ready) and before == after and all(one in was for one in written):
            new["tolerations"] = was
    elif (
        (ready or "affinity" in new)
        and _WITHOUT_GPUS in _terms(old)
        and _WITHOUT_GPUS not in _terms(new)
    ):
        _prefer_no_gpus(new, True)


def _untolerate(pod: Json, resources: Collection[str], settings: Settings) -> None:
    untolerate(pod, [one for name in resources for one in tolerations_for(settings, name)])


def _terms(pod: Json) -> list[Json]:
    return list(pod.get("affinity", {}).get("nodeAffinity", {}).get(_PREFERRED, ()))


def _prefer_no_gpus(pod: Json, wanted: bool) -> None:
    """Add or remove our preference for nodes without GPUs, and leave no empty field behind."""
    terms = [term for term in _terms(pod) if term != _WITHOUT_GPUS]
    affinity = pod.setdefault("affinity", {})
    of_nodes = affinity.setdefault("nodeAffinity", {})
    of_nodes[_PREFERRED] = [*terms, deepcopy(_WITHOUT_GPUS)] if wanted else terms
    for holder, key in ((of_nodes, _PREFERRED), (affinity, "nodeAffinity"), (pod, "affinity")):
        if not holder[key]:
            del holder[key]


def _block_of(spec: Json, resolved: Resolved) -> Json:
    block: Any = spec
    for step in resolved.component.path:
        block = block.setdefault(step, {}) if isinstance(block, dict) else block[step]
    return cast(Json, block)


def _containers_in(spec: Json) -> list[Json]:
    return [container for pod in _pods_in(spec) for container in pod.get("containers", ())]


def _pods_in(spec: Json) -> list[Json]:
    return [spec, spec["workerSpec"]] if "workerSpec" in spec else [spec]
