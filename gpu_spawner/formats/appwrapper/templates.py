"""The objects inside a wrapper: the pods that each will run, and how they are marked as ours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_spawner.core.model.constraints import NODE_NAME
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import FormatError, Json, Object, convert

MAX_REPLICAS = 10_000


@dataclass(frozen=True, slots=True)
class _Template:
    pod: Json  # with `metadata` and `spec`
    owner: Json  # the map that holds it, and says how many there are
    path: str


def _templates(node: Any, path: str, owner: Json) -> Iterator[_Template]:
    """Pod templates wherever they are, so that kinds which the admin allows need no code."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _templates(item, f"{path}[{index}]", {})
    elif isinstance(node, dict):
        if isinstance(node.get("spec"), dict) and "containers" in node["spec"]:
            yield _Template(node, owner, path)
        # The API server drops a stray `containers` field, so one must not hide what lies below it.
        for key, value in node.items():
            yield from _templates(value, f"{path}.{key}", node)


def pod_sets(manifest: Json, where: str) -> list[PodSet]:
    found = []
    for template in _templates(manifest, where, {}):
        path, owner_path = f"{template.path}.spec", template.path.rpartition(".")[0]
        # `mark` writes to its metadata after admission, when it is too late to refuse.
        convert(template.pod, Object, template.path)
        pod_set = convert(template.pod["spec"], PodSpec, path).pod_set(path)
        count, completions = 1, None
        if manifest.get("kind") == "Pod":
            completions = 1
        elif manifest.get("kind") == "Job":
            parallelism = _count(template.owner, "parallelism", owner_path, 1)
            completions = _completions(template.owner, owner_path, parallelism)
            count = min(parallelism, completions)
        else:
            # Kinds that hold a Job's spec, such as CronJob, count their pods as a Job does.
            count = max(
                _count(template.owner, "replicas", owner_path, 1),
                _count(template.owner, "parallelism", owner_path, 0),
            )
        found.append(replace(pod_set, count=count, completions=completions))
    return found


def _count(owner: Json, field: str, where: str, default: int) -> int:
    return replicas(convert(owner.get(field, default), int, f"{where}.{field}"), f"{where}.{field}")


def _completions(job: Json, where: str, default: int) -> int:
    completions = convert(job.get("completions", default), int, f"{where}.completions")
    if completions < 0:
        raise FormatError(f"{where}.completions: {completions} is negative. Write 0 or more.")
    return completions


def replicas(count: int, where: str) -> int:
    if not 0 <= count <= MAX_REPLICAS:
        raise FormatError(f"{where}: {count} is out of range. Write 0 to {MAX_REPLICAS}.")
    return count


def spare(manifest: Json, nodes: Sequence[str], settings: Settings) -> None:
    """Have its pods that need no GPU prefer any node to these."""
    elsewhere = [{"key": NODE_NAME, "operator": "NotIn", "values": [name]} for name in nodes]
    for template in _templates(manifest, "", {}) if nodes else ():
        spec = template.pod["spec"]
        if not settings.gpus(convert(spec, PodSpec).requests("spec")):
            affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
            preferred = affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
            preferred.append({"weight": 100, "preference": {"matchFields": elsewhere}})


def mark(manifest: Json, labels: dict[str, str], annotations: dict[str, str]) -> None:
    """Put these on the object and on every pod that it will create."""
    for target in (manifest, *(template.pod for template in _templates(manifest, "", {}))):
        meta = target.setdefault("metadata", {})
        meta["labels"] = {**meta.get("labels", {}), **labels}
        meta["annotations"] = {**meta.get("annotations", {}), **annotations}
