"""The pod templates inside a wrapper's objects: finding them, and what we write into them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gpu_spawner.core.fit.pod_defaults import missing_tolerations
from gpu_spawner.core.model.resources import NOTHING, PODS, Resources, is_extended
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.core.scheduling.flavors.quota_by_model import named_model
from gpu_spawner.formats.appwrapper.status import Status, read_selector
from gpu_spawner.formats.k8s.pod_edits import (
    avoid_nodes,
    prefer_nodes,
    require_nodes,
    set_runtime,
    tolerate,
)
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import FormatError, Json, Object, convert, replicas

# WAS A map inside a manifest of any kind, which knows its path so that an error can name the field.
T = TypeVar("T")


class Uncounted(FormatError):
    """Raised for an object whose own fields do not say how much of `resource` it will take."""

    def __init__(self, message: str, resource: str = PODS) -> None:
        super().__init__(message)
        self.resource = resource


@dataclass(frozen=True, slots=True)
class Pods:
    """Identical pods of one object."""

    first: PodSet  # those that it starts with
    most: int  # how many it may grow to by itself
    open_ended: Uncounted | None = None  # why there may be more than that

    def times(self, copies: int) -> "Pods":
        done = self.first.completions
        first = replace(
            self.first, count=self.first.count * copies, completions=done and done * copies
        )
        return replace(self, first=first, most=self.most * copies)


@dataclass(frozen=True, slots=True)
class Part:
    fields: Json
    path: str = ""

    def __bool__(self) -> bool:
        return bool(self.fields)

    def __truediv__(self, key: str) -> "Part":
        """The map under this key, which is empty if there is none."""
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

    def pods(self, count: int, most: int = 0, completions: int | None = None) -> Pods:
        """Of a pod template."""
        # Its metadata is written to after admission, when it is too late to refuse.
        convert(self.fields, Object, self.path)
        spec = self / "spec"
        typed = convert(spec.fields, PodSpec, spec.path)
        first = replace(typed.pod_set(spec.path), count=count, completions=completions)
        return Pods(first, max(count, most))


def has_devices(pods: Pods) -> bool:
    return bool(pods.first.device_claims) or any(map(is_extended, pods.first.requests))


def up_to(pods: Pods, most: int | None, field: str) -> Pods:
    """Pods that scale themselves, as far as `field` allows. None stands for no limit."""
    if most is not None:
        return replace(pods, most=max(pods.most, most))
    if has_devices(pods):
        device = pods.first.requests.scarcest_first()[0]
        why = Uncounted(f"{field}: it could grow without limit. Write the most it needs", device)
        return replace(pods, open_ended=why)
    return pods


# WAS The pod templates inside a wrapper's objects, and what we write into them.
SPARK = ("sparkoperator.k8s.io", "SparkApplication")
_SIZE_FIELDS = {
    ("apps", "Deployment"): "replicas",
    ("apps", "ReplicaSet"): "replicas",
    ("apps", "StatefulSet"): "replicas",
    ("batch", "Job"): "parallelism",
}


def group_kind(manifest: Json) -> tuple[str, str]:
    return str(manifest.get("apiVersion", "")).rpartition("/")[0], str(manifest.get("kind", ""))


def size_field(manifest: Json) -> str:
    """The field of its spec that says how many pods it has, for the kinds that have just one."""
    return _SIZE_FIELDS.get(group_kind(manifest), "")


def is_template(node: Json) -> bool:
    return isinstance(node.get("spec"), dict) and "containers" in node["spec"]


def find(manifest: Part) -> Iterator[tuple[Part, Part]]:
    """Each pod template, wherever it is, with the map that holds it."""
    return _find(manifest.fields, manifest.path, Part({}))


def _find(node: Any, path: str, owner: Part) -> Iterator[tuple[Part, Part]]:
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _find(item, f"{path}[{index}]", Part({}))
    elif isinstance(node, dict):
        part = Part(node, path)
        if is_template(node):
            yield part, owner
        # The API server drops a stray `containers` field, so one must not hide what lies below it.
        for key, value in node.items():
            yield from _find(value, f"{path}.{key}", part)


def confinement(manifest: Part) -> Json:
    """What its spec needs so that its controller never runs more GPU pods than were counted."""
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
    return fields if fields and any(has_devices(pod.pods(1)) for pod, _ in find(spec)) else {}


def prepare_gpu_pods(
    manifest: Json, settings: Settings, claimed: Resources = NOTHING
) -> list[Json]:
    """Give its GPU pods the tolerations that they were judged with, and the site's runtime.

    The result is their specs.
    """
    equipped = []
    for template, _ in find(Part(manifest)):
        spec = template.fields["spec"]
        pod_set = convert(spec, PodSpec).pod_set()
        if pod_set.device_claims:
            pod_set = replace(pod_set, requests=pod_set.requests + claimed)
        if settings.gpus(pod_set.requests):
            tolerate(spec, missing_tolerations(pod_set, settings))
            set_runtime(spec, settings.gpus(pod_set.requests), settings)
            equipped.append(spec)
    return equipped


def steer_cpu_pods_from(manifest: Json, nodes: Sequence[str], settings: Settings) -> None:
    """Have its pods that need no GPU prefer any node to these."""
    for template, _ in find(Part(manifest)) if nodes else ():
        spec = template.fields["spec"]
        if not (
            spec.get("resourceClaims") or settings.gpus(convert(spec, PodSpec).requests("spec"))
        ):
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


# WAS Writing into a GPU pod what was decided about its nodes when its workload was admitted.
def place_gpu_pod(spec: Json, status: Status) -> None:
    if pin := status.model_affinity and status.model_affinity.get(
        named_model(convert(spec, PodSpec).pod_set())
    ):
        require_nodes(spec, read_selector(pin))
    for fence in filter(None, (status.excluded_nodes, status.excluded_gpu_nodes)):
        require_nodes(spec, read_selector(fence))
    prefer_nodes(spec, status.nodes)


def exclude_nodes(manifest: Json, status: Status) -> None:
    """Keep all its pods, with GPUs or without, off the nodes that are due for maintenance."""
    for template, _ in find(Part(manifest)) if status.excluded_nodes else ():
        require_nodes(template.fields["spec"], read_selector(status.excluded_nodes))
