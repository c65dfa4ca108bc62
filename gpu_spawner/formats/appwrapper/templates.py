"""The pod templates inside a wrapper's objects, and what we write into them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gpu_spawner.core.fit.as_created import missing_tolerations
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.appwrapper.part import Part, has_devices
from gpu_spawner.formats.k8s.gpu_pod import set_runtime, tolerate
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.k8s.steering import avoid
from gpu_spawner.formats.kind import Json, convert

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


def equip(manifest: Json, settings: Settings, claimed: Resources = NOTHING) -> list[Json]:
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


def spare(manifest: Json, nodes: Sequence[str], settings: Settings) -> None:
    """Have its pods that need no GPU prefer any node to these."""
    for template, _ in find(Part(manifest)) if nodes else ():
        spec = template.fields["spec"]
        if not (
            spec.get("resourceClaims") or settings.gpus(convert(spec, PodSpec).requests("spec"))
        ):
            avoid(spec, nodes)


def mark(manifest: Json, labels: dict[str, str], annotations: dict[str, str]) -> None:
    """Put these on the object and on every pod that it will create."""
    objects = (manifest, *(template.fields for template, _ in find(Part(manifest))))
    targets = [one.setdefault("metadata", {}) for one in objects]
    if group_kind(manifest) == SPARK:
        targets += ((Part(manifest) / "spec" / role).fields for role in ("driver", "executor"))
    for meta in targets:
        meta["labels"] = {**meta.get("labels", {}), **labels}
        meta["annotations"] = {**meta.get("annotations", {}), **annotations}
