"""Giving runtimes and InferenceServices the right resources."""

from collections.abc import Collection, Sequence
from copy import deepcopy

from gpu_spawner.core.fit.pod_defaults import tolerations_for
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.k8s.pod_edits import gpus_of, model_in, set_gpus, tolerate, untolerate
from gpu_spawner.formats.k8s.pod_spec import Requirements, Toleration
from gpu_spawner.formats.kind import Json, convert
from gpu_spawner.formats.kserve.inference_service import PROGRESS_DEADLINE, Component
from gpu_spawner.formats.kserve.serving_runtime import Runtime, model_index
from gpu_spawner.serving.pods import Pods


# WAS Giving runtimes and InferenceServices the right resources.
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
        place(pod, gpus, present or [NVIDIA], settings)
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
        carry_over(was, pod, *gpus, settings, inherited=inherited, ready=ready)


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


# WAS Tolerations and node affinity. They go on the pod, since Knative rejects them on its parents.
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_WITHOUT_GPUS = {
    "weight": 1,
    "preference": {
        "matchExpressions": [{"key": f"{NVIDIA}.present", "operator": "NotIn", "values": ["true"]}]
    },
}


def place(pod: Json, gpus: Collection[str], had: Collection[str], settings: Settings) -> None:
    """Let it onto the nodes with its `gpus`. With none, steer it away from those that it `had`."""
    for resource in gpus:
        tolerate(pod, tolerations_for(settings, resource, model_in(pod)))
    if not gpus:
        _untolerate(pod, had, settings)
    _prefer(pod, _own_terms(pod) if gpus else [*_own_terms(pod), deepcopy(_WITHOUT_GPUS)])


def carry_over(
    old: Json,
    new: Json,
    had: Collection[str],
    gpus: Collection[str],
    settings: Settings,
    *,
    inherited: list[Json],
    ready: bool,
) -> None:
    """Look after the placement that earlier releases wrote into a runtime or a model.

    Applying an unchanged file overwrites the lists that we added to, and KServe would roll the pods
    for that. So our entries are put back, but only where Knative cannot be objecting to them: the
    author uses the field too, or the model is `ready`. Elsewhere the author may remove them.
    """
    if had and not gpus:
        _untolerate(new, had, settings)
    elif gpus and not had:
        _prefer(new, _own_terms(new))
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
        _prefer(new, [*_terms(new), deepcopy(_WITHOUT_GPUS)])


def _untolerate(pod: Json, resources: Collection[str], settings: Settings) -> None:
    untolerate(pod, [one for name in resources for one in tolerations_for(settings, name)])


def _terms(pod: Json) -> list[Json]:
    return list(pod.get("affinity", {}).get("nodeAffinity", {}).get(_PREFERRED, ()))


def _own_terms(pod: Json) -> list[Json]:
    return [term for term in _terms(pod) if term != _WITHOUT_GPUS]


def _prefer(pod: Json, terms: list[Json]) -> None:
    affinity = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    affinity[_PREFERRED] = terms
    for holder, key in (
        (affinity, _PREFERRED),
        (pod["affinity"], "nodeAffinity"),
        (pod, "affinity"),
    ):
        if not holder[key]:
            del holder[key]


# WAS What people must be told about Knative, which is how KServe runs models by default.
_POD_FIELDS = ("affinity", "nodeSelector", "tolerations")

DEADLINE_WARNING = (
    "Knative fails a revision whose pods wait longer than its progress deadline, which is "
    f'10 minutes by default. To wait longer, add the annotation {PROGRESS_DEADLINE}: "24h".'
)


def flags_warning(spec: Json) -> str:
    """For a runtime. ModelMesh and multi-node models never run on Knative."""
    used = [field for field in _POD_FIELDS if spec.get(field)]
    if not used or spec.get("multiModel") or "workerSpec" in spec:
        return ""
    flags = " and ".join(f"kubernetes.podspec-{field.lower()}" for field in used)
    return (
        f"Knative, KServe's default mode, rejects this runtime's {' and '.join(used)} unless you "
        f'set {flags} to "enabled" in the ConfigMap knative-serving/config-features.'
    )
