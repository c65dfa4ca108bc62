"""The pods that an object will run, counted as the controller of its kind makes them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gpu_spawner.core.model.resources import CPU, MEMORY, PODS, Resources, is_extended, total
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.formats.appwrapper import pod_templates
from gpu_spawner.formats.appwrapper.pod_templates import Part
from gpu_spawner.formats.kind import (
    MAX_INT,
    MAX_REPLICAS,
    FormatError,
    Quantities,
    amounts,
    bounded,
)

_PLACEMENT = ("nodeSelector", "affinity", "tolerations")
# A GPU's name in one of these says where a pod goes, and asks for nothing.
_NOT_REQUESTS = ("metadata", *_PLACEMENT)
_is_gpu = Settings().is_gpu
_JVM_SIZE = re.compile(r"([0-9]{1,12})(?:([kmgt])i?b?)?")
_LEAST_OVERHEAD = 384 * 2**20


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

    def up_to(self, most: int | None, field: str) -> "Pods":
        """Return these pods as scaling themselves, as far as `field` allows. None is no limit."""
        if most is not None:
            return replace(self, most=max(self.most, most))
        if not pod_templates.has_devices(self.first):
            return self
        device = self.first.requests.scarcest_first()[0]
        why = Uncounted(f"{field}: it could grow without limit. Write the most it needs", device)
        return replace(self, open_ended=why)


def _pods(template: Part, count: int, most: int = 0, completions: int | None = None) -> Pods:
    return Pods(replace(template.pod_set(), count=count, completions=completions), max(count, most))


def pods_of(manifest: Part) -> list[Pods]:
    """Return an object's pods. Raise Uncounted if it does not say how large it is."""
    kind = pod_templates.group_kind(manifest.fields)
    if kind == ("", "Pod"):
        return [_pods(manifest, 1, completions=1)]
    if count := _COUNTS.get(kind):
        return list(count(manifest / "spec"))
    found = guess(manifest)
    # Kinds of the core group, such as ConfigMap and ResourceQuota, name GPUs without using any.
    for path, resource in _gpus_named(manifest.fields, manifest.path, not found) if kind[0] else ():
        raise Uncounted(f"{path} asks for GPUs outside any pod template. Move them there", resource)
    return found


def is_known(manifest: Part) -> bool:
    return pod_templates.group_kind(manifest.fields) in _COUNTS


def largest(pods: Iterable[Pods]) -> Resources:
    return total(one.first.requests * one.most for one in pods)


def guess(manifest: Part) -> list[Pods]:
    """Return the pods of an unknown kind: each template, times the number beside it."""
    return [
        _pods(template, max(owner.count("replicas", 1), owner.count("parallelism", 0)))
        for template, owner in pod_templates.find(manifest)
    ]


def _gpus_named(node: Any, path: str, loosely: bool) -> Iterator[tuple[str, str]]:
    """Yield where GPUs are asked for outside pod templates, and the resource to declare."""
    if isinstance(node, list):
        for index, entry in enumerate(node):
            yield from _gpus_named(entry, f"{path}[{index}]", loosely)
    elif isinstance(node, dict) and not pod_templates.is_template(node):
        among_amounts = path.endswith((".limits", ".requests"))
        for key, value in node.items():
            if key in _NOT_REQUESTS or not value or value == "0":
                continue
            if _is_gpu(key) or (among_amounts and is_extended(key)):
                yield f"{path}.{key}", key
            elif loosely and (key.lower() in ("gpu", "gpus") or _is_gpu(str(value)[:64])):
                yield f"{path}.{key}", PODS
            yield from _gpus_named(value, f"{path}.{key}", loosely)


def _replicated(spec: Part) -> Iterator[Pods]:
    yield _pods(spec / "template", spec.count("replicas", 1))


def _job(spec: Part) -> Iterator[Pods]:
    parallelism = spec.count("parallelism", 1)
    completions = bounded(spec.get("completions", parallelism), f"{spec.path}.completions")
    yield _pods(spec / "template", min(parallelism, completions), completions=completions)


def _cron_job(spec: Part) -> Iterator[Pods]:
    """Yield one run's pods, with no completions, since its room is kept between runs."""
    job = spec / "jobTemplate" / "spec"
    for pods in _job(job):
        yield _pods(job / "template", pods.most)


def _job_set(spec: Part) -> Iterator[Pods]:
    for jobs in spec.each("replicatedJobs"):
        for pods in _job(jobs / "template" / "spec"):
            yield pods.times(jobs.count("replicas", 1))


def _leader_worker_set(spec: Part) -> Iterator[Pods]:
    groups, group = spec.count("replicas", 1), spec / "leaderWorkerTemplate"
    workers = max(1, group.count("size", 1))  # the size includes the leader
    if leader := group / "leaderTemplate":
        workers -= 1
        yield _pods(leader, groups)
    yield _pods(group / "workerTemplate", groups * workers)


def _volcano_job(spec: Part) -> Iterator[Pods]:
    for task in spec.each("tasks"):
        yield from _replicated(task)


def _training_job(spec: Part) -> Iterator[Pods]:
    elastic = spec / "elasticPolicy"
    most = max(elastic.count("maxReplicas", 0), elastic.count("minReplicas", 0))
    for roles in (spec / key for key in spec.fields if key.endswith("ReplicaSpecs")):
        for name in roles.fields:
            role, grows = roles / name, name.lower() == "worker"
            yield _pods(role / "template", role.count("replicas", 1), most if grows else 0)


def _train_job(spec: Part) -> Iterator[Pods]:
    trainer = spec / "trainer"
    resources = trainer / "resourcesPerNode"
    why = f"{trainer.path} leaves its size to its runtime. Write numNodes and resourcesPerNode"
    if not resources:
        raise Uncounted(why)
    node = Part({"spec": {"containers": [{"resources": resources.fields}]}}, resources.path)
    pods = _pods(node, trainer.count("numNodes", 1))
    pods = replace(pods, first=replace(pods.first, takes_affinity=False))
    scarcest = pods.first.requests.scarcest_first()[0]
    yield (
        pods if "numNodes" in trainer.fields else replace(pods, open_ended=Uncounted(why, scarcest))
    )


def _ray_cluster(spec: Part) -> Iterator[Pods]:
    if not spec:
        return
    yield _pods(spec / "headGroupSpec" / "template", 1)
    for group in spec.each("workerGroupSpecs"):
        if group.get("suspend", False):
            continue
        least, field = group.count("minReplicas", 0), f"{group.path}.maxReplicas"
        most = bounded(group.get("maxReplicas", MAX_INT), field)
        pods = _pods(group / "template", max(least, min(most, group.count("replicas", 0))))
        if spec.get("enableInTreeAutoscaling", False):
            pods = pods.up_to(most if most <= MAX_REPLICAS else None, field)
        yield pods.times(max(1, group.count("numOfHosts", 1)))


def _ray_job(spec: Part) -> Iterator[Pods]:
    yield from _ray_cluster(spec / "rayClusterSpec")
    submitter = spec / "submitterPodTemplate"
    if submitter and spec.get("submissionMode", "K8sJobMode") == "K8sJobMode":
        yield _pods(submitter, 1)


def _spark(spec: Part) -> Iterator[Pods]:
    conf, dynamic = spec / "sparkConf", spec / "dynamicAllocation"

    def either(field: str) -> int:
        return dynamic.count(field, conf.count(f"spark.dynamicAllocation.{field}", 0))

    yield _spark_role(spec, "driver", 1)
    count = (spec / "executor").count("instances", conf.count("spark.executor.instances", 1))
    if dynamic.get("enabled", False) or conf.get("spark.dynamicAllocation.enabled", False):
        count = max(count, either("initialExecutors"), either("minExecutors"))
        most = either("maxExecutors") or None
        yield _spark_role(spec, "executor", count).up_to(most, f"{dynamic.path}.maxExecutors")
    else:
        yield _spark_role(spec, "executor", count)


def _spark_role(spec: Part, name: str, count: int) -> Pods:
    """Return the driver's or executors' pods, which Spark's own fields describe."""
    role, conf = spec / name, spec / "sparkConf"
    gpu, setting = role / "gpu", f"spark.{name}.resource.gpu"
    device = gpu.get("name", f"{conf.get(f'{setting}.vendor', 'nvidia.com')}/gpu")
    heap = _jvm_size(role, "memory", "1g")
    overhead = _jvm_size(role, "memoryOverhead", "0") or max(heap // 10, _LEAST_OVERHEAD)
    written: Quantities = {
        CPU: str(role.fields.get("coreRequest", role.count("cores", 1))),
        MEMORY: heap + overhead,
        device: max(gpu.count("quantity", 0), conf.count(f"{setting}.amount", 0)),
    }
    own = amounts(written, role.path).positive()
    # The operator writes these fields of the role over those of its optional template.
    template = role / "template"
    placed = {key: role.fields[key] for key in _PLACEMENT if key in role.fields}
    pods = _pods(Part({"spec": (template / "spec").fields | placed}, template.path), count)
    requests = pods.first.requests.at_least(own)
    return replace(pods, first=replace(pods.first, requests=requests, takes_affinity=False))


def _jvm_size(role: Part, field: str, default: str) -> int:
    written = str(role.fields.get(field, default))
    if not (match := _JVM_SIZE.fullmatch(written.lower())):
        raise FormatError(f'{role.path}.{field}: "{written}" is not a size. Write 512m or 4g.')
    return int(match[1]) << 10 * " kmgt".index(match[2] or "m")


def _wrapper(spec: Part) -> Iterator[Pods]:
    """Yield the pods of a wrapper in either format: upstream's later one, or MCAD's."""
    for component in spec.each("components"):
        yield from pods_of(component / "template")
    for item in (spec / "resources").each("GenericItems"):
        yield from pods_of(item / "generictemplate")


_TRAINING_JOBS = ("PyTorchJob", "TFJob", "XGBoostJob", "PaddleJob", "JAXJob", "MPIJob")
_COUNTS: dict[tuple[str, str], Callable[[Part], Iterator[Pods]]] = {
    ("apps", "Deployment"): _replicated,
    ("apps", "ReplicaSet"): _replicated,
    ("apps", "StatefulSet"): _replicated,
    ("batch", "Job"): _job,
    ("batch", "CronJob"): _cron_job,
    ("batch.volcano.sh", "Job"): _volcano_job,
    ("jobset.x-k8s.io", "JobSet"): _job_set,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): _leader_worker_set,
    **{("kubeflow.org", kind): _training_job for kind in _TRAINING_JOBS},
    ("trainer.kubeflow.org", "TrainJob"): _train_job,
    ("ray.io", "RayCluster"): _ray_cluster,
    ("ray.io", "RayJob"): _ray_job,
    ("ray.io", "RayService"): lambda spec: _ray_cluster(spec / "rayClusterConfig"),
    pod_templates.SPARK: _spark,
    ("workload.codeflare.dev", "AppWrapper"): _wrapper,
    ("mcad.ibm.com", "AppWrapper"): _wrapper,
}
