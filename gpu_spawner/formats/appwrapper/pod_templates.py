"""The pod templates inside a wrapper's objects: finding them, and what we write into them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gpu_spawner.core.fit.pod_defaults import missing_tolerations
from gpu_spawner.core.model.resources import NOTHING, Resources, is_extended
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.scheduling.flavors.quota_by_model import named_model
from gpu_spawner.formats.appwrapper.status import Status, read_selector
from gpu_spawner.formats.k8s.pod_edits import (
    avoid_nodes,
    containers,
    forbid_eviction,
    gpus_of,
    prefer_nodes,
    require_node,
    require_nodes,
    set_runtime,
    tolerate,
)
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import Json, Object, convert, replicas

T = TypeVar("T")

SPARK = ("sparkoperator.k8s.io", "SparkApplication")
_SIZE_FIELDS = {
    ("apps", "Deployment"): "replicas",
    ("apps", "ReplicaSet"): "replicas",
    ("apps", "StatefulSet"): "replicas",
    ("batch", "Job"): "parallelism",
}


@dataclass(frozen=True, slots=True)
class Part:
    """A map inside a manifest of any kind. It knows its path, so an error can name the field."""

    fields: Json
    path: str = ""

    def __bool__(self) -> bool:
        return bool(self.fields)

    def __truediv__(self, key: str) -> "Part":
        """Return the map under this key, which is empty if there is none."""
        found = self.fields.get(key, {})
        return Part(found if isinstance(found, dict) else self.get(key, {}), f"{self.path}.{key}")

    def get(self, key: str, default: T) -> T:
        return convert(self.fields.get(key, default), type(default), f"{self.path}.{key}")

    def each(self, key: str) -> Iterator["Part"]:
        for index, entry in enumerate(self.get(key, list[Any]())):
            path = f"{self.path}.{key}[{index}]"
            yield Part(convert(entry, Json, path), path)

    def count(self, key: str, default: int) -> int:
        return replicas(self.get(key, default), f"{self.path}.{key}")

    def walk(self) -> Iterator[tuple["Part", "Part"]]:
        """Yield this map and each one inside it, with the map that holds it, if that is no list."""
        return _walk(self.fields, self.path, Part({}))

    def pod_set(self) -> PodSet:
        """Read this map as a pod template."""
        # Its metadata is written to after admission, when it is too late to refuse.
        convert(self.fields, Object, self.path)
        spec = self / "spec"
        return convert(spec.fields, PodSpec, spec.path).pod_set(spec.path)


def _walk(node: Any, path: str, owner: Part) -> Iterator[tuple[Part, Part]]:
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _walk(item, f"{path}[{index}]", Part({}))
    elif isinstance(node, dict):
        yield (part := Part(node, path)), owner
        for key, value in node.items():
            yield from _walk(value, f"{path}.{key}", part)


def has_devices(pods: PodSet) -> bool:
    return bool(pods.device_claims) or any(map(is_extended, pods.requests))


def group_kind(manifest: Json) -> tuple[str, str]:
    return str(manifest.get("apiVersion", "")).rpartition("/")[0], str(manifest.get("kind", ""))


def size_field(manifest: Json) -> str:
    """Return the field of its spec that says how many pods it has, if it has just one."""
    return _SIZE_FIELDS.get(group_kind(manifest), "")


def is_template(node: Json) -> bool:
    return isinstance(node.get("spec"), dict) and "containers" in node["spec"]


def find(manifest: Part) -> Iterator[tuple[Part, Part]]:
    """Yield each pod template, wherever it is, with the map that holds it."""
    # The API server drops a stray `containers` field, so one must not hide what lies below it.
    return ((part, owner) for part, owner in manifest.walk() if is_template(part.fields))


def _pod_specs(manifest: Json) -> Iterator[Json]:
    return (template.fields["spec"] for template, _ in find(Part(manifest)))


def confinement(manifest: Part) -> Json:
    """Return the spec fields that keep its controller from running more GPU pods than counted."""
    kind, spec = group_kind(manifest.fields), manifest / "spec"
    fields: Json = {}
    if kind == ("apps", "Deployment") and (spec / "strategy").fields.get("type") != "Recreate":
        rolling = (spec / "strategy" / "rollingUpdate").fields
        if rolling.get("maxSurge") not in (0, "0%"):
            away = rolling.get("maxUnavailable", 0)
            # One of the two must be above zero, or a rollout could not begin.
            limits = {"maxSurge": 0, "maxUnavailable": 1 if away in (0, "0%") else away}
            fields = {"strategy": {"type": "RollingUpdate", "rollingUpdate": limits}}
    elif kind == ("batch", "CronJob") and spec.fields.get("concurrencyPolicy", "Allow") == "Allow":
        fields = {"concurrencyPolicy": "Forbid"}
    return fields if fields and any(has_devices(pod.pod_set()) for pod, _ in find(spec)) else {}


def prepare_gpu_pods(
    manifest: Json, settings: Settings, claimed: Resources = NOTHING
) -> list[Json]:
    """Give its GPU pods the site's tolerations and runtime, and return their specs."""
    gpu_specs = []
    for spec in _pod_specs(manifest):
        pod_set = convert(spec, PodSpec).pod_set()
        if pod_set.device_claims:
            pod_set = replace(pod_set, requests=pod_set.requests + claimed)
        if settings.gpus(pod_set.requests):
            tolerate(spec, missing_tolerations(pod_set, settings))
            set_runtime(spec, settings.gpus(pod_set.requests), settings)
            gpu_specs.append(spec)
    return gpu_specs


def protect_gpu_pods(manifest: Json, settings: Settings) -> None:
    """Keep autoscalers from evicting the GPU pods that it will create."""
    for part, _ in list(Part(manifest).walk()):
        spec = part.fields["spec"] if is_template(part.fields) else {}
        if spec.get("resourceClaims") or any(gpus_of(one, settings) for one in containers(spec)):
            part.fields["metadata"] = part.fields.get("metadata") or {}
            forbid_eviction(part.fields["metadata"])
        elif group_kind(part.fields) == SPARK:
            for role in (part / "spec" / "driver", part / "spec" / "executor"):
                if role / "gpu":
                    forbid_eviction(role.fields)


def limit_grace_period(manifest: Json, seconds: int) -> None:
    """Give its pods at most so long between SIGTERM and SIGKILL."""
    for spec in _pod_specs(manifest):
        asked = spec.get("terminationGracePeriodSeconds")
        if isinstance(asked, int | float) and asked > seconds:
            spec["terminationGracePeriodSeconds"] = seconds


def steer_cpu_pods_from(manifest: Json, nodes: Sequence[str], settings: Settings) -> None:
    """Have its pods that need no GPU prefer any node to these."""
    for spec in _pod_specs(manifest) if nodes else ():
        requests = convert(spec, PodSpec).requests("spec")
        if not (spec.get("resourceClaims") or settings.gpus(requests)):
            avoid_nodes(spec, nodes)


def mark(manifest: Json, labels: dict[str, str], annotations: dict[str, str]) -> None:
    """Put these on the object and on every pod that it will create."""
    objects = (manifest, *(template.fields for template, _ in find(Part(manifest))))
    targets = [one.setdefault("metadata", {}) for one in objects]
    if group_kind(manifest) == SPARK:
        targets += ((Part(manifest) / "spec" / role).fields for role in ("driver", "executor"))
    for meta in targets:
        meta["labels"] = {**meta.get("labels", {}), **labels}
        meta["annotations"] = {**meta.get("annotations", {}), **annotations}


def place_gpu_pod(spec: Json, status: Status) -> None:
    """Write into a GPU pod what was decided about its nodes when its workload was admitted."""
    by_model = status.model_affinity
    affinity = by_model.get(named_model(convert(spec, PodSpec).pod_set())) if by_model else None
    for selector in filter(None, (affinity, status.excluded_nodes, status.excluded_gpu_nodes)):
        require_nodes(spec, read_selector(selector))
    prefer_nodes(spec, status.nodes)


def restrict_nodes(manifest: Json, status: Status) -> None:
    """Keep all its pods, with GPUs or without, with their volumes and clear of maintenance."""
    for spec in _pod_specs(manifest) if status.volumenodes else ():
        for claim in convert(spec, PodSpec).claims():
            if node := status.volumenodes.get(claim):
                require_node(spec, node)
    for spec in _pod_specs(manifest) if status.excluded_nodes else ():
        require_nodes(spec, read_selector(status.excluded_nodes))
