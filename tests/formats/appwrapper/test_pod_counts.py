"""Each kind is counted as its own controller makes pods."""

import pytest

from gpu_spawner.core.model.workload import demand_of
from gpu_spawner.formats.appwrapper import pod_templates
from gpu_spawner.formats.appwrapper.pod_templates import Part
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, item_kind
from gpu_spawner.formats.kind import Resource
from tests.support.claims import choice, claiming, template
from tests.support.manifests import GPU, config_map, deployment, job, pod_spec, wrapper

NONE, ONE, TWO = ({"spec": pod_spec(gpus)} for gpus in range(3))
FOUR_GPUS = {"limits": {GPU: 4}}


def of(kind, **spec):
    version, _, name = kind.rpartition("/")
    return {"apiVersion": version, "kind": name, "metadata": {"name": "x"}, "spec": spec}


def read(manifest, declared=None, status=None, beside=()):
    wrapped = wrapper("w", manifest, *beside) | {"status": status}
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


def dask(template=TWO, **worker):
    return {"scheduler": ONE, "worker": template | worker}


def dask_cluster(*args, **worker):
    return of(f"{DASK}/DaskCluster", **dask(*args, **worker))


def hpa(kind="Deployment", **spec):
    target = {"kind": kind, "name": "x"}
    return of("autoscaling/v2/HorizontalPodAutoscaler", scaleTargetRef=target, **spec)


def keda(**spec):
    return of("keda.sh/v1alpha1/ScaledObject", scaleTargetRef={"name": "x"}, **spec)


def adaptive(**spec):
    return of(f"{DASK}/DaskAutoscaler", cluster="x", **spec)


def other(**spec):
    return of("example.com/v1/Run", **spec)


def argo(**step):
    return of("argoproj.io/v1alpha1/Workflow", templates=[{"name": "a", **step}])


def flink(**spec):
    return of("flink.apache.org/v1beta1/FlinkDeployment", **spec)


def knative(template=ONE, **scale):
    annotations = {f"autoscaling.knative.dev/{end}-scale": n for end, n in scale.items()}
    revision = template | {"metadata": {"annotations": annotations}}
    return of("serving.knative.dev/v1/Service", template=revision)


def annotated(manifest, annotations):
    return manifest | {"metadata": {"name": "x", "annotations": annotations}}


DASK = "kubernetes.dask.org/v1"
DASK_JOB = of(f"{DASK}/DaskJob", job=ONE, cluster={"spec": dask(replicas=3)})
CLAIMING = {"spec": claiming(pod_spec(0), "one")}
GANG = {"schedulingPolicy": {"minAvailable": 3, "minResources": {GPU: 5}}}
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
    "DaskCluster": (dask_cluster(replicas=8), 17, 17),
    "Dask's default of one worker": (dask_cluster(), 3, 3),
    "Dask with no workers": (dask_cluster(replicas=0), 1, 1),
    "DaskJob": (DASK_JOB, 8, 8),
    "DaskWorkerGroup": (of(f"{DASK}/DaskWorkerGroup", worker=TWO | {"replicas": 8}), 16, 16),
    "adaptive Dask in a wrapper": (wrapper("inner", dask_cluster(), adaptive(maximum=4)), 3, 9),
    "a gang's least resources": (
        of("kubeflow.org/v1/TFJob", tfReplicaSpecs=roles("Chief"), runPolicy=GANG),
        5,
        5,
    ),
    "Ray's logical GPUs": (
        ray_cluster(replicas=1, rayStartParams={"num-gpus": "2"}, resources={"GPU": "2"}),
        2,
        2,
    ),
    "a wrapper": (
        of("workload.codeflare.dev/v1beta2/AppWrapper", components=[{"template": JOB_SET}]),
        16,
        16,
    ),
    "MCAD's wrapper": (wrapper("inner", VOLCANO), 16, 16),
    "another group's Job": (of("example.com/v1/Job", replicas=3, template=TWO), 6, 6),
    "a mention": (config_map("c", **{GPU: "4"}), 0, 0),
    "a manifest as text": (config_map("c", job=f"replicas: 8\nlimits: {{{GPU}: 4}}"), 0, 0),
    "a claim's template": (template("t", choice(4)), 0, 0),
    "a PodGroup": (of("scheduling.volcano.sh/v1beta1/PodGroup", minResources={GPU: 4}), 0, 0),
    "an alert": (other(expr=f'kube_node_status_capacity{{resource="{GPU}"}} == 0'), 0, 0),
    "kubectl's copy": (annotated(other(template=ONE), {"applied": f'{{"{GPU}":1}}'}), 1, 1),
    "bounds within the replicas": (other(replicas=3, minReplicas=2, template=TWO), 6, 6),
    "GPUs repeated beside their template": (other(gpusPerNode=2, template=TWO), 2, 2),
    "one replica": (other(worker=TWO | {"replicas": 1}), 2, 2),
    "numbers of other things": (
        other(template=TWO, batchSize=64, retryCount=3, gpuMemory=40, storage={"size": "9Gi"}),
        2,
        2,
    ),
    "Argo Rollout": (
        of("argoproj.io/v1alpha1/Rollout", replicas=3, revisionHistoryLimit=5, template=TWO),
        6,
        6,
    ),
    "Argo without GPUs": (argo(parallelism=8, container={"image": "a/b"}), 0, 0),
    "Flink without GPUs": (flink(podTemplate=NONE, job={"parallelism": 4}), 0, 0),
    "Knative held to one pod": (knative(max="1"), 1, 1),
    "a DaemonSet without GPUs": (of("apps/v1/DaemonSet", template=NONE), 0, 0),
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
        (other(head=NONE, workers={"numGPUs": "4"}), "spec.workers.numGPUs"),
        (other(head=ONE, gpusPerNode=4), "spec.gpusPerNode"),
        (other(worker=ONE | {"replicas": 8}), "spec.worker.replicas"),
        (other(worker=ONE | {"resources": FOUR_GPUS}), "spec.worker.resources.limits"),
        (other(replicas=8, **ONE["spec"]), "spec.replicas"),
        (other(replicas=2, groups=[{"parallelism": 4, "template": ONE}]), "spec.replicas"),
        (other(replicas=4, size=2, template=ONE), "spec.size"),
        (other(replicas=1, maxReplicas=8, template=ONE), "spec.maxReplicas"),
        (other(template=ONE, autoscaling={"max": 8}), "spec.autoscaling.max"),
        (other(template=ONE, numNodes=8), "spec.numNodes"),
        (other(template=ONE, workerReplicas="{{n}}"), "spec.workerReplicas"),
        (other(runtime="large", replicaCount=1), "spec.replicaCount"),
        (other(resourceClaims=CLAIMING["spec"]["resourceClaims"]), "spec.resourceClaims"),
        (other(template=CLAIMING, workers=8), "spec.workers"),
        (argo(container={"resources": FOUR_GPUS}), "templates[0].container.resources"),
        (argo(podSpecPatch=f'{{"limits": {{"{GPU}": "{{{{n}}}}"}}}}'), "podSpecPatch"),
        (argo(resource={"manifest": f"limits:\n  {GPU}: 4"}), "resource.manifest"),
        (flink(taskManager={"replicas": 1, "podTemplate": ONE}), "spec does not say how many"),
        (flink(podTemplate=ONE, job={"parallelism": 8}), "spec.job.parallelism"),
        (
            flink(podTemplate=NONE, flinkConfiguration={"external-resource.gpu.amount": "1"}),
            "external-resource.gpu.amount",
        ),
        (knative(max="8"), "max-scale"),
        (knative(max="0"), "spec does not say how many"),
        (of("apps/v1/DaemonSet", template=ONE), "spec does not say how many"),
        (
            of("keda.sh/v1alpha1/ScaledJob", jobTargetRef={"template": ONE}, maxReplicaCount=8),
            "spec.maxReplicaCount",
        ),
        (
            of("sparkoperator.k8s.io/v1beta2/ScheduledSparkApplication", template=spark()["spec"]),
            "spec.template.executor.gpu",
        ),
        (spark(driver={"sidecars": [{"resources": FOUR_GPUS}]}), "spec.driver.sidecars[0]"),
        (
            train_job(numNodes=2, resourcesPerNode={"claims": [{"name": "gpu"}]}),
            "resourcesPerNode.claims",
        ),
        (
            annotated(
                of("serving.kserve.io/v1alpha1/LLMInferenceService"),
                {"serving.kserve.io/exp-dra-device-class": "gpu.nvidia.com"},
            ),
            "exp-dra-device-class",
        ),
        (wrapper("inner", other(worker=ONE | {"replicas": 8})), "spec.worker.replicas"),
        (hpa(maxReplicas=8), "spec.maxReplicas scales an object that is not in this wrapper"),
        (adaptive(maximum=8), "spec.maximum scales an object that is not in this wrapper"),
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


def test_a_declaration_must_have_the_gpus_of_the_pods_that_were_not_counted():
    fault = read(other(worker=ONE | {"replicas": 8}), [{"requests": {"cpu": 1}}]).request.fault
    assert f"Declare its pods and their {GPU} in spec.resources.GenericItems[0].custom" in fault


def test_a_declaration_of_cpus_alone_does_not_cover_gpus_with_no_resource_name():
    fault = read(other(gpus=16), [{"replicas": 1, "limits": {"cpu": 1}}]).request.fault
    assert "declare its pods and their GPUs in" in fault


SCALED = {
    "Dask": (dask_cluster(), adaptive(minimum=4, maximum=8), 9, 17),
    "Dask above its maximum": (dask_cluster(replicas=5), adaptive(minimum=9, maximum=2), 11, 11),
    "DaskJob": (DASK_JOB, adaptive(minimum=0, maximum=5), 8, 12),
    "Dask under an HPA": (dask_cluster(), hpa("DaskCluster", maxReplicas=3), 3, 7),
    "HPA": (deployment("x", 2), hpa(minReplicas=2, maxReplicas=5), 4, 10),
    "groups": (groups(leaderTemplate=ONE), hpa("LeaderWorkerSet", maxReplicas=3), 10, 15),
    "an unknown kind": (other(template=TWO), hpa("Run", maxReplicas=3), 2, 6),
    "KEDA": (deployment("x", 2), keda(maxReplicaCount=3, fallback={"replicas": 2}), 2, 6),
    "KEDA without GPUs": (deployment("x", 0), keda(), 0, 0),
}


@pytest.mark.parametrize(("manifest", "autoscaler", "first", "most"), SCALED.values(), ids=SCALED)
def test_an_object_is_charged_for_its_autoscalers_maximum(manifest, autoscaler, first, most):
    for objects in ((manifest, autoscaler), (autoscaler, manifest)):
        request = read(objects[0], beside=objects[1:]).request
        assert request.fault == ""
        assert (demand_of(request.pod_sets)[GPU], request.demand[GPU]) == (first, most)


@pytest.mark.parametrize(
    ("manifest", "autoscaler", "field"),
    [
        (dask_cluster(), adaptive(minimum=1), "spec.maximum"),
        (deployment("x", 1), keda(), "spec.maxReplicaCount"),
        (other(profile="large"), hpa("Run", maxReplicas=8), "spec.maxReplicas"),
    ],
)
def test_what_an_autoscaler_leaves_open_is_declared_on_its_target(manifest, autoscaler, field):
    fault = read(manifest, beside=[autoscaler]).request.fault
    assert f"GenericItems[1].generictemplate.{field}" in fault
    assert "GenericItems[0].custompodresources" in fault
    request = read(manifest, [{"replicas": 8, **FOUR_GPUS}], beside=[autoscaler]).request
    assert (request.fault, request.demand[GPU]) == ("", 32)


@pytest.mark.parametrize(("declared", "pods"), [(None, 5), (3, 5), (7, 7)])
def test_claims_are_charged_once_for_each_pod_that_an_autoscaler_may_add(declared, pods):
    scaled = of("apps/v1/Deployment", template=CLAIMING)
    work = read(scaled, declared and [{"replicas": declared}], beside=[hpa(maxReplicas=5)])
    assert sum(one.count + one.growth for one in work.request.pod_sets) == pods


@pytest.mark.parametrize("maximum", [-1, "many"])
def test_a_bad_maximum_is_named_but_stops_nothing_that_runs(maximum):
    beside = [adaptive(maximum=maximum)]
    assert "[1].generictemplate.spec.maximum" in read(dask_cluster(), beside=beside).request.fault
    assert not read(dask_cluster(), status={"state": "Running"}, beside=beside).request.fault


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
