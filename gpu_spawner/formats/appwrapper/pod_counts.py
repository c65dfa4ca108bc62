"""The pods that an object will run, counted as the controller of its kind makes them."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from gpu_spawner.core.model.resources import CPU, MEMORY, Resources, is_extended, total
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.appwrapper import pod_templates
from gpu_spawner.formats.appwrapper.pod_templates import Part, Pods, Uncounted, up_to
from gpu_spawner.formats.kind import (
    MAX_INT,
    MAX_REPLICAS,
    FormatError,
    Quantities,
    amounts,
    bounded,
)

# WAS A SparkApplication's pods, which are described in Spark's terms and not by a pod template.
_JVM_SIZE = re.compile(r"([0-9]{1,12})(?:([kmgt])i?b?)?")
_LEAST_OVERHEAD = 384 * 2**20


def spark_pods(spec: Part) -> Iterator[Pods]:
    conf, dynamic = spec / "sparkConf", spec / "dynamicAllocation"

    def either(field: str) -> int:
        return dynamic.count(field, conf.count(f"spark.dynamicAllocation.{field}", 0))

    yield _role(spec, "driver", 1)
    count = (spec / "executor").count("instances", conf.count("spark.executor.instances", 1))
    if dynamic.get("enabled", False) or conf.get("spark.dynamicAllocation.enabled", False):
        count = max(count, either("initialExecutors"), either("minExecutors"))
        most = either("maxExecutors") or None
        yield up_to(_role(spec, "executor", count), most, f"{dynamic.path}.maxExecutors")
    else:
        yield _role(spec, "executor", count)


def _role(spec: Part, name: str, count: int) -> Pods:
    role, conf = spec / name, spec / "sparkConf"
    gpu, setting = role / "gpu", f"spark.{name}.resource.gpu"
    device = gpu.get("name", f"{conf.get(f'{setting}.vendor', 'nvidia.com')}/gpu")
    heap = _size(role, "memory", "1g")
    overhead = _size(role, "memoryOverhead", "0") or max(heap // 10, _LEAST_OVERHEAD)
    written: Quantities = {
        CPU: str(role.fields.get("coreRequest", role.count("cores", 1))),
        MEMORY: heap + overhead,
        device: max(gpu.count("quantity", 0), conf.count(f"{setting}.amount", 0)),
    }
    own = amounts(written, role.path).positive()
    # The operator writes these fields of the role over those of its optional template.
    template = role / "template"
    placed = {
        k: role.fields[k] for k in ("nodeSelector", "affinity", "tolerations") if k in role.fields
    }
    pods = Part({"spec": (template / "spec").fields | placed}, template.path).pods(count)
    return replace(pods, first=replace(pods.first, requests=pods.first.requests.at_least(own)))


def _size(role: Part, field: str, default: str) -> int:
    written = str(role.fields.get(field, default))
    if not (match := _JVM_SIZE.fullmatch(written.lower())):
        raise FormatError(f'{role.path}.{field}: "{written}" is not a size. Write 512m or 4g.')
    return int(match[1]) << 10 * " kmgt".index(match[2] or "m")


# WAS The pods that an object will run, counted as the controller of its kind makes them.
# A GPU's name in one of these says where a pod goes, and asks for nothing.
_NOT_REQUESTS = ("metadata", "nodeSelector", "affinity", "tolerations")
_is_gpu = Settings().is_gpu


def pods_of(manifest: Part) -> list[Pods]:
    """Raises Uncounted if the object does not say how large it is."""
    kind = pod_templates.group_kind(manifest.fields)
    if kind == ("", "Pod"):
        return [manifest.pods(1, completions=1)]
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
    """For any other kind: each pod template, times the number that stands beside it."""
    return [
        template.pods(max(owner.count("replicas", 1), owner.count("parallelism", 0)))
        for template, owner in pod_templates.find(manifest)
    ]


def _gpus_named(node: Any, path: str, loosely: bool) -> Iterator[tuple[str, str]]:
    """Where GPUs are asked for outside pod templates, and the resource that must be declared."""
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
                yield f"{path}.{key}", "pods"
            yield from _gpus_named(value, f"{path}.{key}", loosely)


def _replicated(spec: Part) -> Iterator[Pods]:
    yield (spec / "template").pods(spec.count("replicas", 1))


def _job(spec: Part) -> Iterator[Pods]:
    parallelism = spec.count("parallelism", 1)
    completions = bounded(spec.get("completions", parallelism), f"{spec.path}.completions")
    yield (spec / "template").pods(min(parallelism, completions), completions=completions)


def _cron_job(spec: Part) -> Iterator[Pods]:
    """Its room is kept between runs."""
    job = spec / "jobTemplate" / "spec"
    for pods in _job(job):
        yield (job / "template").pods(pods.most)


def _job_set(spec: Part) -> Iterator[Pods]:
    for jobs in spec.each("replicatedJobs"):
        for pods in _job(jobs / "template" / "spec"):
            yield pods.times(jobs.count("replicas", 1))


def _leader_worker_set(spec: Part) -> Iterator[Pods]:
    groups, group = spec.count("replicas", 1), spec / "leaderWorkerTemplate"
    workers = max(1, group.count("size", 1))  # the size includes the leader
    if leader := group / "leaderTemplate":
        workers -= 1
        yield leader.pods(groups)
    yield (group / "workerTemplate").pods(groups * workers)


def _volcano_job(spec: Part) -> Iterator[Pods]:
    for task in spec.each("tasks"):
        yield from _replicated(task)


def _training_job(spec: Part) -> Iterator[Pods]:
    elastic = spec / "elasticPolicy"
    most = max(elastic.count("maxReplicas", 0), elastic.count("minReplicas", 0))
    for roles in (spec / key for key in spec.fields if key.endswith("ReplicaSpecs")):
        for name in roles.fields:
            role, grows = roles / name, name.lower() == "worker"
            yield (role / "template").pods(role.count("replicas", 1), most if grows else 0)


def _train_job(spec: Part) -> Iterator[Pods]:
    trainer = spec / "trainer"
    resources = trainer / "resourcesPerNode"
    why = f"{trainer.path} leaves its size to its runtime. Write numNodes and resourcesPerNode"
    if not resources:
        raise Uncounted(why)
    node = Part({"spec": {"containers": [{"resources": resources.fields}]}}, resources.path)
    pods = node.pods(trainer.count("numNodes", 1))
    pods = replace(pods, first=replace(pods.first, takes_affinity=False))
    scarcest = pods.first.requests.scarcest_first()[0]
    yield (
        pods if "numNodes" in trainer.fields else replace(pods, open_ended=Uncounted(why, scarcest))
    )


def _ray_cluster(spec: Part) -> Iterator[Pods]:
    if not spec:
        return
    yield (spec / "headGroupSpec" / "template").pods(1)
    for group in spec.each("workerGroupSpecs"):
        if group.get("suspend", False):
            continue
        least, field = group.count("minReplicas", 0), f"{group.path}.maxReplicas"
        most = bounded(group.get("maxReplicas", MAX_INT), field)
        pods = (group / "template").pods(max(least, min(most, group.count("replicas", 0))))
        if spec.get("enableInTreeAutoscaling", False):
            pods = up_to(pods, most if most <= MAX_REPLICAS else None, field)
        yield pods.times(max(1, group.count("numOfHosts", 1)))


def _ray_job(spec: Part) -> Iterator[Pods]:
    yield from _ray_cluster(spec / "rayClusterSpec")
    submitter = spec / "submitterPodTemplate"
    if submitter and spec.get("submissionMode", "K8sJobMode") == "K8sJobMode":
        yield submitter.pods(1)


def _spark(spec: Part) -> Iterator[Pods]:
    for pods in spark_pods(spec):
        yield replace(pods, first=replace(pods.first, takes_affinity=False))


def _wrapper(spec: Part) -> Iterator[Pods]:
    """In either format: upstream's later one, or MCAD's."""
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
