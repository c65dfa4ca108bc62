"""Edits to a pod: its GPUs, tolerations, node affinity and what autoscalers may do to it."""

import re
from collections.abc import Iterable, Sequence

from gpu_spawner.core.fit.nodes import HOSTNAME
from gpu_spawner.core.fit.pod_defaults import tolerations_for
from gpu_spawner.core.model.constraints import NODE_NAME, Requirement, Selector, Toleration
from gpu_spawner.core.model.gpus import MODEL_LABELS, vendor_of
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.k8s.pod_spec import Requirements, volume_label
from gpu_spawner.formats.k8s.pod_spec import Toleration as TolerationFields
from gpu_spawner.formats.kind import Json, convert

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
# Projects that share out GPUs have resource names of their own, such as aliyun.com/gpu-mem,
# volcano.sh/vgpu-number and tencent.com/vcuda-core. KAI Scheduler reads annotations instead.
SHARE_RESOURCE = re.compile("gpu|cuda|nvidia")
SHARE_ANNOTATIONS = frozenset({"gpu-fraction", "gpu-memory"})
_NO_EVICTION = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


def containers(spec: Json) -> list[Json]:
    return [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]


def normalize_gpus(spec: Json, settings: Settings, annotations: Iterable[str] = ()) -> None:
    """Make a pod's spec say one thing about GPUs, however they were put there.

    With GPUs it gets an equal request and limit, tolerations and the runtime. Else it sees none.
    """
    has_fraction = not SHARE_ANNOTATIONS.isdisjoint(annotations)
    wanted: dict[str, int] = {}
    for container in containers(spec):
        gpus = gpus_of(container, settings)
        set_gpus(container, gpus, settings)
        wanted |= gpus
        # CUDA images set this to "all", which shows a container with no GPUs all of its node's.
        if not (gpus or has_fraction or _may_get_gpu_otherwise(container)):
            others = [var for var in container.get("env") or () if var["name"] != VISIBLE_DEVICES]
            container["env"] = [*others, {"name": VISIBLE_DEVICES, "value": "void"}]
    for resource in wanted:
        tolerate(spec, tolerations_for(settings, resource, model_in(spec)))
    if wanted or has_fraction or any(map(_shares_in, containers(spec))):
        set_runtime(spec, wanted, settings)


def _may_get_gpu_otherwise(container: Json) -> bool:
    return bool((container.get("resources") or {}).get("claims") or _shares_in(container))


def _shares_in(container: Json) -> list[str]:
    limits = convert(container.get("resources") or {}, Requirements).limited("resources")
    return list(filter(SHARE_RESOURCE.search, limits.positive()))


def set_runtime(spec: Json, gpus: Iterable[str], settings: Settings) -> None:
    """Give a GPU pod the site's RuntimeClass, unless it names its own.

    A class that is named after a vendor, as `nvidia` is, does not exist on other vendors' nodes.
    """
    name = settings.runtime_class_name
    vendors = set(filter(None, map(vendor_of, gpus)))
    suits = not (vendors and vendor_of(name)) or vendor_of(name) in vendors
    if name and suits and not spec.get("runtimeClassName"):
        spec["runtimeClassName"] = name


def names_gpus(spec: Json, settings: Settings) -> bool:
    """Return whether any container has a GPU key, even one of zero."""
    return any(
        settings.is_gpu(resource)
        for container in containers(spec)
        for side in ("requests", "limits")
        for resource in (container.get("resources") or {}).get(side) or ()
    )


def model_in(spec: Json) -> str:
    selector = spec.get("nodeSelector") or {}
    return next((str(selector[label]) for label in MODEL_LABELS if label in selector), "")


def gpus_of(container: Json, settings: Settings) -> dict[str, int]:
    where = f"container {container.get('name')}: resources"
    found = convert(container.get("resources") or {}, Requirements, where)
    return settings.gpus(found.requested(where).at_least(found.limited(where)))


def set_gpus(container: Json, gpus: dict[str, int], settings: Settings) -> None:
    resources = container.get("resources") or {}
    for side in ("requests", "limits"):
        others = {r: n for r, n in (resources.get(side) or {}).items() if not settings.is_gpu(r)}
        if side in resources or gpus:
            resources[side] = others | {resource: str(count) for resource, count in gpus.items()}
    if resources:
        container["resources"] = resources


def tolerate(spec: Json, tolerations: list[Toleration]) -> None:
    written = spec.get("tolerations") or []
    present = {one.read() for one in convert(written, list[TolerationFields], "tolerations")}
    spec["tolerations"] = [*written, *(_written(one) for one in tolerations if one not in present)]


def untolerate(spec: Json, tolerations: list[Toleration]) -> None:
    keys = {toleration.key for toleration in tolerations}
    if kept := [one for one in spec.get("tolerations", ()) if one.get("key") not in keys]:
        spec["tolerations"] = kept
    else:
        spec.pop("tolerations", None)


def _written(toleration: Toleration) -> Json:
    fields = ("key", "operator", "value", "effect")
    return {field: getattr(toleration, field) for field in fields if getattr(toleration, field)}


def forbid_eviction(meta: Json) -> None:
    """Tell each autoscaler not to evict the pod to pack nodes, unless it has been told already."""
    meta["annotations"] = _NO_EVICTION | (meta.get("annotations") or {})


def require_nodes(spec: Json, selector: Selector) -> None:
    """Keep the pod to these nodes, on top of whatever its node affinity requires already."""
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
    required["nodeSelectorTerms"] = [
        _narrowed(term, added)
        for term in required.get("nodeSelectorTerms") or [{}]
        for added in selector.terms
    ]


def require_node(spec: Json, name: str) -> None:
    require_nodes(spec, Selector.of_labels({NODE_NAME: name}))


def follow_claim(spec: Json, claim: str, follows: bool) -> None:
    """Keep the pod on the node of the other pods that have this claim's label, or cease to.

    kube-scheduler lets a pod that matches its own affinity go anywhere while no other pod does.
    """
    labels = {volume_label(claim): "true"}
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": HOSTNAME}
    affinity = spec.get("affinity", {}).get("podAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", [])
    if follows and term not in terms:
        affinity["requiredDuringSchedulingIgnoredDuringExecution"] = [*terms, term]
        spec.setdefault("affinity", {})["podAffinity"] = affinity
    elif term in terms and not follows:
        terms.remove(term)


def _narrowed(term: Json, requirements: Iterable[Requirement]) -> Json:
    term = dict(term)
    for one in requirements:
        field = "matchFields" if one.key == NODE_NAME else "matchExpressions"
        written: Json = {"key": one.key, "operator": one.operator}
        if one.values:
            written["values"] = list(one.values)
        if written not in term.get(field, ()):
            term[field] = [*term.get(field, ()), written]
    return term


def prefer_nodes(spec: Json, nodes: Sequence[str]) -> None:
    """Steer the pod to these nodes, without ever holding it back."""
    for name in nodes:
        _prefer(spec, "In", [name])


def avoid_nodes(spec: Json, nodes: Sequence[str]) -> None:
    """Steer the pod away from these nodes, without ever holding it back."""
    _prefer(spec, "NotIn", nodes)


def _prefer(spec: Json, operator: str, nodes: Sequence[str]) -> None:
    """Add one preferred term. The API server allows one name a field, and all must match."""
    fields = [{"key": NODE_NAME, "operator": operator, "values": [name]} for name in nodes]
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    preferred = affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
    preferred.append({"weight": 100, "preference": {"matchFields": fields}})
