"""The pods that an object will run, counted as the controller of its kind makes them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from gpu_spawner.core.model.resources import CPU, MEMORY, Resources, total
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.formats.appwrapper import pod_templates, uncounted
from gpu_spawner.formats.appwrapper.pod_templates import Part
from gpu_spawner.formats.appwrapper.uncounted import Uncounted, device_of
from gpu_spawner.formats.kind import (
    MAX_INT,
    MAX_REPLICAS,
    FormatError,
    Quantities,
    amounts,
    bounded,
)

_PLACEMENT = ("nodeSelector", "affinity", "tolerations")
# These groups' kinds, such as ConfigMap and ResourceClaim, speak of GPUs and replicas but add none.
_PASSIVE_GROUPS = ("", "autoscaling.k8s.io", "resource.k8s.io")
_DASK = "kubernetes.dask.org"
DASK_JOB = (_DASK, "DaskJob")
# The fields that have the least and the most replicas.
_AUTOSCALERS = {
    ("autoscaling", "HorizontalPodAutoscaler"): ("minReplicas", "maxReplicas"),
    ("keda.sh", "ScaledObject"): ("minReplicaCount", "maxReplicaCount"),
    (_DASK, "DaskAutoscaler"): ("minimum", "maximum"),
}
_JVM_SIZE = re.compile(r"([0-9]{1,12})(?:([kmgt])i?b?)?")
_LEAST_OVERHEAD = 384 * 2**20


@dataclass(frozen=True, slots=True)
class Autoscaler:
    """An object that sets the replicas of another."""

    path: str
    target: str  # the path of that other object, or "" if the wrapper does not hold it
    least: int
    most: int | None  # None for no limit
    field: str  # the path of `most`


@dataclass(frozen=True, slots=True)
class Pods:
    """Identical pods of one object."""

    first: PodSet  # those that it starts with
    most: int  # how many it may grow to by itself
    open_ended: Uncounted | None = None  # why there may be more than that
    per_replica: int = 0  # how many of them each replica has, if an autoscaler can set the replicas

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
        problem = f"{field}: it could grow without limit"
        why = Uncounted(problem, "Write the most it needs", device_of(self.first))
        return replace(self, open_ended=why)

    def scaled_by(self, autoscaler: Autoscaler) -> "Pods":
        if not self.per_replica:
            return self
        first = replace(
            self.first, count=max(self.first.count, autoscaler.least * self.per_replica)
        )
        pods = replace(self, first=first, most=max(self.most, first.count))
        return pods.up_to(autoscaler.most and autoscaler.most * self.per_replica, autoscaler.field)


@dataclass(frozen=True, slots=True)
class Count:
    """An object's pods, and each reason why it may take more than they show."""

    pods: Sequence[Pods]
    uncounted: Sequence[Uncounted] = ()
    known: bool = False  # its kind's own rules gave them

    @property
    def exact(self) -> bool:
        return self.known and not self.uncounted

    @property
    def largest(self) -> Resources:
        return total(one.first.requests * one.most for one in self.pods)


def _pods(
    template: Part, count: int, most: int = 0, completions: int | None = None, per_replica: int = 0
) -> Pods:
    first = replace(template.pod_set(), count=count, completions=completions)
    return Pods(first, max(count, most), per_replica=per_replica)


def count_of(manifest: Part, autoscalers: Sequence[Autoscaler] = ()) -> Count:
    """Return an object's pods, as far as the autoscalers in its wrapper may take them."""
    if own := next((one for one in autoscalers if one.path == manifest.path), None):
        problem = f"{own.field} scales an object that is not in this wrapper"
        return Count([], [] if own.target else [Uncounted(problem, "Put that object here")])
    found = _unscaled(manifest)
    pods, missed = found.pods, list(found.uncounted)
    for autoscaler in (one for one in autoscalers if one.target == manifest.path):
        pods = [one.scaled_by(autoscaler) for one in pods]
        if not any(one.per_replica for one in pods):
            missed.append(Uncounted(f"{autoscaler.field} scales pods that we cannot count"))
    return Count(pods, [*(one.open_ended for one in pods if one.open_ended), *missed], found.known)


def _unscaled(manifest: Part) -> Count:
    kind, spec = pod_templates.group_kind(manifest.fields), manifest / "spec"
    if kind == ("", "Pod"):
        return Count([_pods(manifest, 1, completions=1)])
    if kind in _WRAPPERS:
        return _wrapper(spec)
    if rules := _COUNTS.get(kind):
        try:
            pods = list(rules(spec))
        except Uncounted as why:
            return Count(guess(manifest), [why])
        # The API server drops any other field of Kubernetes' own kinds.
        missed = [] if kind[0] in ("apps", "batch") else list(uncounted.in_known_kind(manifest))
        return Count(pods, missed, known=True)
    pods = guess(manifest)
    if kind[0] in _PASSIVE_GROUPS:
        return Count(pods)
    by_owner: dict[str, list[PodSet]] = {}
    for (_, owner), one in zip(pod_templates.find(manifest), pods, strict=True):
        by_owner.setdefault(owner.path, []).append(one.first)
    return Count(pods, list(uncounted.in_unknown_kind(manifest, by_owner)))


def guess(manifest: Part) -> list[Pods]:
    """Return the pods of an unknown kind: each template, times the number beside it."""
    return [
        _pods(template, max(by.count("replicas", 1), by.count("parallelism", 0)), per_replica=1)
        for template, by in pod_templates.find(manifest)
    ]


def autoscalers_among(manifests: Sequence[Part]) -> list[Autoscaler]:
    """Return those of a wrapper's objects that are autoscalers."""
    found = []
    for manifest in manifests:
        if bounds := _AUTOSCALERS.get(pod_templates.group_kind(manifest.fields)):
            spec, (low, high) = manifest / "spec", bounds
            field, target = f"{spec.path}.{high}", _target(manifest, manifests)
            most = bounded(spec.get(high, MAX_INT), field)
            least, limit = min(spec.count(low, 0), most), most if most <= MAX_REPLICAS else None
            found.append(Autoscaler(manifest.path, target, least, limit, field))
    return found


def _target(autoscaler: Part, manifests: Sequence[Part]) -> str:
    """Return the path of the object that it scales, or "" if that is none of these."""
    reference = autoscaler / "spec" / "scaleTargetRef"
    kinds, name = [reference.get("kind", "Deployment")], reference.get("name", "")
    if autoscaler.fields["kind"] == "DaskAutoscaler":
        # A DaskJob gives its own name to its cluster.
        kinds, name = ["DaskCluster", "DaskJob"], (autoscaler / "spec").get("cluster", "")
    of_kind = (one for one in manifests if one.fields.get("kind") in kinds)
    return next((one.path for one in of_kind if (one / "metadata").get("name", "") == name), "")


def _replicated(spec: Part) -> Iterator[Pods]:
    yield _pods(spec / "template", spec.count("replicas", 1), per_replica=1)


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
        yield _pods(leader, groups, per_replica=1)
    yield _pods(group / "workerTemplate", groups * workers, per_replica=workers)


def _volcano_job(spec: Part) -> Iterator[Pods]:
    for task in spec.each("tasks"):
        yield from _replicated(task)


def _training_job(spec: Part) -> Iterator[Pods]:
    elastic = spec / "elasticPolicy"
    most = max(elastic.count("maxReplicas", 0), elastic.count("minReplicas", 0))
    for roles in (spec / key for key in spec.fields if key.endswith("ReplicaSpecs")):
        for name in roles.fields:
            role, grows = roles / name, name.lower() == "worker"
            count = role.count("replicas", 1)
            yield _pods(role / "template", count, most if grows else 0, per_replica=int(grows))


def _train_job(spec: Part) -> Iterator[Pods]:
    trainer = spec / "trainer"
    resources = trainer / "resourcesPerNode"
    why = f"{trainer.path} leaves its size to its runtime", "Write numNodes and resourcesPerNode"
    if not resources:
        raise Uncounted(*why)
    node = Part({"spec": {"containers": [{"resources": resources.fields}]}}, resources.path)
    pods = _pods(node, trainer.count("numNodes", 1))
    pods = replace(pods, first=replace(pods.first, takes_affinity=False))
    unsized = None if "numNodes" in trainer.fields else Uncounted(*why, device_of(pods.first))
    yield replace(pods, open_ended=unsized)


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


def _dask_workers(spec: Part) -> Iterator[Pods]:
    worker = spec / "worker"  # a pod template, which has its own `replicas`
    yield _pods(worker, worker.count("replicas", 1), per_replica=1)


def _dask_cluster(spec: Part) -> Iterator[Pods]:
    yield _pods(spec / "scheduler", 1)
    yield from _dask_workers(spec)


def _dask_job(spec: Part) -> Iterator[Pods]:
    yield from _dask_cluster(spec / "cluster" / "spec")
    yield _pods(spec / "job", 1, completions=1)


def _wrapper(spec: Part) -> Count:
    """Return the pods of a wrapper in either format: upstream's later one, or MCAD's."""
    held = [component / "template" for component in spec.each("components")]
    held += (item / "generictemplate" for item in (spec / "resources").each("GenericItems"))
    autoscalers = autoscalers_among(held)
    counts = [count_of(manifest, autoscalers) for manifest in held]
    pods = [pods for count in counts for pods in count.pods]
    return Count(pods, [why for count in counts for why in count.uncounted], known=True)


_WRAPPERS = (("workload.codeflare.dev", "AppWrapper"), ("mcad.ibm.com", "AppWrapper"))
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
    (_DASK, "DaskCluster"): _dask_cluster,
    (_DASK, "DaskWorkerGroup"): _dask_workers,
    DASK_JOB: _dask_job,
}
