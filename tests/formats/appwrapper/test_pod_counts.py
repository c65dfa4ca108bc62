"""Each kind is counted as its own controller makes pods."""

import pytest

from gpu_spawner.core.model.workload import demand_of
from gpu_spawner.formats.appwrapper import pod_templates
from gpu_spawner.formats.appwrapper.pod_templates import Part
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, item_kind
from gpu_spawner.formats.kind import Resource
from tests.support.manifests import GPU, config_map, deployment, job, pod_spec, wrapper

NONE, ONE, TWO = ({"spec": pod_spec(gpus)} for gpus in range(3))
FOUR_GPUS = {"limits": {GPU: 4}}


def of(kind, **spec):
    version, _, name = kind.rpartition("/")
    return {"apiVersion": version, "kind": name, "metadata": {"name": "x"}, "spec": spec}


def read(manifest, declared=None, status=None):
    wrapped = wrapper("w", manifest) | {"status": status}
    wrapped["spec"]["resources"]["GenericItems"][0]["custompodresources"] = declared
    return WRAPPERS.from_json(wrapped).workload


def ray(autoscaling=False, template=TWO, **group):
    return {
        "enableInTreeAutoscaling": autoscaling,
        "headGroupSpec": {"template": NONE},
        "workerGroupSpecs": [{"template": template, **group}],
    }


def ray_cluster(*args, **group):
    return of("ray.io/v1/RayCluster", **ray(*args, **group))


def roles(leader):
    return {leader: {"template": ONE}, "Worker": {"replicas": 2, "template": TWO}}


def groups(**group):
    group |= {"size": 3, "workerTemplate": TWO}
    return of("leaderworkerset.x-k8s.io/v1/LeaderWorkerSet", replicas=2, leaderWorkerTemplate=group)


def spark(**spec):
    executor = {"instances": 2, "memory": "4g", "gpu": {"name": GPU, "quantity": 2}}
    spec = {"driver": {"cores": 1}, "executor": executor} | spec
    return of("sparkoperator.k8s.io/v1beta2/SparkApplication", **spec)


def train_job(**trainer):
    return of("trainer.kubeflow.org/v1alpha1/TrainJob", trainer=trainer)


VOLCANO = of("batch.volcano.sh/v1alpha1/Job", tasks=[{"replicas": 8, "template": TWO}])
JOB_SET = of(
    "jobset.x-k8s.io/v1alpha2/JobSet",
    replicatedJobs=[{"replicas": 4, "template": {"spec": job("j", 2, 3, completions=2)["spec"]}}],
)
ELASTIC = {"pytorchReplicaSpecs": roles("Master"), "elasticPolicy": {"maxReplicas": 5}}
SPARK_CONF = {"spark.executor.instances": "3", "spark.executor.resource.gpu.amount": "1"}
COUNTS = {
    "Volcano": (VOLCANO, 16, 16),
    "JobSet": (JOB_SET, 16, 16),
    "ReplicaSet": (deployment("d", 2, 3) | {"kind": "ReplicaSet"}, 6, 6),
    "groups": (groups(), 12, 12),
    "groups with leaders": (groups(leaderTemplate=ONE), 10, 10),
    "MPI": (of("kubeflow.org/v2beta1/MPIJob", mpiReplicaSpecs=roles("Launcher")), 5, 5),
    "TensorFlow": (of("kubeflow.org/v1/TFJob", tfReplicaSpecs=roles("Chief")), 5, 5),
    "elastic PyTorch": (of("kubeflow.org/v1/PyTorchJob", **ELASTIC), 5, 11),
    "TrainJob": (train_job(numNodes=8, resourcesPerNode=FOUR_GPUS), 32, 32),
    "Ray hosts": (ray_cluster(replicas=2, numOfHosts=3, maxReplicas=9), 12, 12),
    "Ray's least": (ray_cluster(minReplicas=2), 4, 4),
    "Ray's most": (ray_cluster(replicas=5, maxReplicas=1), 2, 2),
    "Ray suspended": (ray_cluster(replicas=5, suspend=True), 0, 0),
    "Ray autoscaling": (ray_cluster(True, replicas=1, maxReplicas=3, numOfHosts=2), 4, 12),
    "Ray autoscaling without GPUs": (ray_cluster(True, NONE), 0, 0),
    "RayJob": (
        of("ray.io/v1/RayJob", rayClusterSpec=ray(replicas=2), submitterPodTemplate=ONE),
        5,
        5,
    ),
    "RayService": (of("ray.io/v1/RayService", rayClusterConfig=ray(True, maxReplicas=2)), 0, 4),
    "Spark": (spark(), 4, 4),
    "Spark's own settings": (spark(executor={}, sparkConf=SPARK_CONF), 3, 3),
    "dynamic Spark": (spark(dynamicAllocation={"enabled": True, "maxExecutors": 5}), 4, 10),
    "a wrapper": (
        of("workload.codeflare.dev/v1beta2/AppWrapper", components=[{"template": JOB_SET}]),
        16,
        16,
    ),
    "MCAD's wrapper": (wrapper("inner", VOLCANO), 16, 16),
    "another group's Job": (of("example.com/v1/Job", replicas=3, template=TWO), 6, 6),
    "a mention": (config_map("c", **{GPU: "4"}), 0, 0),
    "a toleration": (of("example.com/v1/Cache", tolerations=[{"key": GPU}]), 0, 0),
}


@pytest.mark.parametrize(("manifest", "first", "most"), COUNTS.values(), ids=COUNTS)
def test_room_is_found_for_the_first_pods_and_quota_for_the_most(manifest, first, most):
    work = read(manifest)
    assert (
        work.request.fault,
        demand_of(work.request.pod_sets)[GPU],
        work.request.demand[GPU],
    ) == ("", first, most)


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (train_job(numNodes=8), "spec.trainer"),
        (train_job(resourcesPerNode=FOUR_GPUS), "spec.trainer"),
        (ray_cluster(True, replicas=1), "workerGroupSpecs[0].maxReplicas"),
        (spark(dynamicAllocation={"enabled": True}), "dynamicAllocation.maxExecutors"),
        (of("example.com/v1/Run", resources=FOUR_GPUS), f"spec.resources.limits.{GPU}"),
        (of("example.com/v1/Run", head=NONE, workers=[FOUR_GPUS]), "spec.workers[0].limits"),
        (of("example.com/v1/Run", gpus=4), "spec.gpus"),
    ],
)
def test_what_cannot_be_counted_is_invalid_until_it_is_declared(manifest, field):
    for declared in (None, [{"replicas": 0, **FOUR_GPUS}]):
        fault = read(manifest, declared).request.fault
        assert field in fault
        assert "custompodresources" in fault
    work = read(manifest, [{"replicas": 8, **FOUR_GPUS}])
    assert (work.request.fault, work.request.demand[GPU]) == ("", 32)
    assert not read(manifest, status={"state": "Running"}).request.fault


def test_sparks_pods_have_memory_overhead_and_our_marks():
    manifest = spark()
    driver, executor = (
        pods.requests["memory"] // 2**20 for pods in read(manifest).request.pod_sets
    )
    assert (driver, executor) == (1024 + 384, 4096 + 409)
    pod_templates.mark(manifest, {"app": "ours"}, {})
    assert manifest["spec"]["executor"]["labels"] == {"app": "ours"}


@pytest.mark.parametrize(
    ("manifest", "fields"),
    [
        (deployment("d", 0), []),
        (deployment("d", 1), ["strategy"]),
        (of("apps/v1/Deployment", template=ONE, strategy={"type": "Recreate"}), []),
        (of("batch/v1/CronJob", jobTemplate=job("j", 1)), ["concurrencyPolicy"]),
        (of("batch/v1/CronJob", jobTemplate=job("j", 1), concurrencyPolicy="Replace"), []),
    ],
)
def test_gpu_pods_never_overlap_with_their_successors(manifest, fields):
    confined = pod_templates.confinement(Part(manifest))
    assert list(confined) == fields
    assert not pod_templates.confinement(Part(manifest | {"spec": manifest["spec"] | confined}))


@pytest.mark.parametrize(
    ("phase", "conditions"),
    [("Running", set()), ("Completed", {"complete"}), ("Failed", {"failed"})],
)
def test_a_volcano_job_ends_by_its_phase(phase, conditions):
    kind = item_kind(Resource("batch.volcano.sh/v1alpha1", "Job", "jobs"))
    assert (
        kind.from_json(VOLCANO | {"status": {"state": {"phase": phase}}}).conditions == conditions
    )


def test_a_declaration_cannot_be_less_than_what_it_starts_with():
    token = [{"replicas": 1, "requests": {GPU: 1}}]
    assert read(ray_cluster(True, minReplicas=16, numOfHosts=2), token).request.demand[GPU] == 64
