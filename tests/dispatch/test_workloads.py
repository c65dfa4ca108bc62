"""What a wrapper may hold, and how its run ends, with a real dispatcher."""

import json

import pytest

from tests.support.dispatcher import condition, finish, leave_time, reaches, status
from tests.support.manifests import config_map, deployment, job, pod, settings, wrapper
from tests.support.waiting import eventually

SERVICE = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": "peers"},
    "spec": {"clusterIP": "None"},
}
NEEDS_A_PARTNER = {
    "podAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"labelSelector": {"matchLabels": {"no": "such"}}, "topologyKey": "zone"}
        ]
    }
}


@pytest.fixture(autouse=True)
def two_gpus(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=2)
    start_dispatcher().says("Dispatching")


def test_all_pods_start_at_once_and_small_work_passes(cluster):
    cluster.create(wrapper("holder"))
    reaches(cluster, "holder", running=1)
    cluster.create(wrapper("gang", job("gang", 1, parallelism=2), SERVICE, config_map("data")))

    message = reaches(cluster, "gang", reason="waits-for-capacity")["message"]
    assert (
        message == "Insufficient resources: its 2 pods must start at once, and there is room for 1."
    )
    assert cluster.list("Job") == cluster.list("Service") == []
    version = cluster.get("AppWrapper", "gang")["metadata"]["resourceVersion"]
    cluster.create(wrapper("cpu-only", gpus=0))
    reaches(cluster, "cpu-only", running=1)
    assert cluster.get("AppWrapper", "gang")["metadata"]["resourceVersion"] == version

    cluster.delete("AppWrapper", "holder")
    reaches(cluster, "gang", running=2)
    assert cluster.get("Service", "peers")
    assert cluster.get("ConfigMap", "data")


def test_completion_and_failure_free_the_room_in_priority_order(cluster):
    cluster.create(wrapper("train", job("train", 1), deployment("board", 1)))
    reaches(cluster, "train", running=2)
    cluster.create_all(wrapper("low", gpus=2), wrapper("high", job("high", 2), priority=9))
    reaches(cluster, "high", reason="waits-for-capacity")

    (trainer,) = cluster.list("Pod", labels={"job-name": "train"})
    succeeded = {"status": {"phase": "Succeeded"}}
    cluster.patch("Pod", trainer["metadata"]["name"], succeeded, subresource="status")
    reaches(cluster, "train", state="Completed", queuejobstate="Completed")
    reaches(cluster, "high", running=1)
    assert cluster.get("Job", "train")
    assert cluster.get("Deployment", "board") is None
    assert status(cluster, "low")["state"] == "Pending"

    finish(cluster, "high", "Failed")
    reaches(cluster, "high", state="Failed", message="Job/high failed.")
    finish(cluster, "low")
    reaches(cluster, "low", state="Completed", Succeeded=1)


@pytest.mark.soak
def test_deadlines(cluster):
    cluster.create(settings(unschedulableTimeout="1s"))
    too_few = {"minAvailable": 2, "requeuing": {"timeInSeconds": 1, "maxNumRequeuings": 1}}
    cluster.create_all(
        wrapper("stuck", pod("stuck", 2, affinity=NEEDS_A_PARTNER)),
        wrapper("timed", gpus=2, schedulingSpec={"dispatchDuration": {"limit": 1}}),
        wrapper("short", deployment("short"), schedulingSpec=too_few),
    )

    stuck = reaches(cluster, "stuck", state="Pending", reason="unschedulable")
    assert "didn't match pod affinity" in condition(stuck, "PreemptCandidate")["message"]
    timed = reaches(cluster, "timed", state="Failed", reason="time-limit")
    assert condition(timed, "Failed")["reason"] == "DispatchDeadlineExceeded"
    reaches(cluster, "short", state="Failed", reason="too-few-pods", numberOfRequeueings=1)
    eventually(lambda: not (cluster.get("Pod", "timed") or cluster.get("Deployment", "short")))


def test_editing_a_running_wrapper_changes_nothing(cluster):
    limit = {"dispatchDuration": {"limit": 3600}}
    cluster.create(wrapper("edited", job("edited", 1), schedulingSpec=limit))
    reaches(cluster, "edited", running=1)
    larger = wrapper("edited", job("other", 1, parallelism=2))["spec"]
    cluster.patch("AppWrapper", "edited", {"spec": larger | {"schedulingSpec": None}})

    cluster.create(wrapper("next"))
    reaches(cluster, "next", running=1)
    assert status(cluster, "edited")["state"] == "Running"
    cluster.patch("Job", "edited", {"metadata": {"ownerReferences": None}})
    leave_time(cluster, "edited", 0)
    reaches(cluster, "edited", state="Failed", reason="time-limit")
    eventually(lambda: not cluster.get("Job", "edited"))


@pytest.mark.soak
def test_scaling_or_editing_what_a_wrapper_created_gains_nothing(cluster):
    cluster.create(wrapper("grow", deployment("web", 1), job("batch", completions=5)))
    reaches(cluster, "grow", running=2)

    cluster.patch("Deployment", "web", {"spec": {"replicas": 2}})
    cluster.patch("Job", "batch", {"spec": {"parallelism": 5}})
    eventually(lambda: cluster.get("Deployment", "web")["spec"]["replicas"] == 1)
    eventually(lambda: cluster.get("Job", "batch")["spec"]["parallelism"] == 1)

    cluster.kubectl("set", "image", "deployment/web", "main=newer")

    def images():
        pods = cluster.list("Pod", labels={"app": "web"})
        return [one["spec"]["containers"][0]["image"] for one in pods]

    eventually(lambda: images() == ["newer"])
    assert "numberOfRequeueings" not in reaches(cluster, "grow", state="Running")

    cluster.patch("Deployment", "web", {"spec": deployment("web", 2)["spec"]})
    assert "Deployment/web was edited" in reaches(cluster, "grow", reason="outgrown")["message"]
    eventually(lambda: not cluster.get("Deployment", "web"))


def test_a_wrapper_creates_only_what_it_may(cluster):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "allowed"}}
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "mine"}}
    elsewhere = config_map("elsewhere")
    elsewhere["metadata"]["namespace"] = "kube-system"
    cluster.create_all(
        settings(allowedKinds="[v1/Secret, rbac.authorization.k8s.io/v1/ClusterRole]"),
        config_map("taken", owner="someone"),
        wrapper("kind", role | {"kind": "Role"}),
        wrapper("namespace", elsewhere),
        wrapper("malformed", pod("malformed", cpu="lots")),
        wrapper("cluster-wide", role | {"kind": "ClusterRole"}),
        wrapper("taken", config_map("taken")),
        wrapper("dots", config_map("..")),
        wrapper("allowed", secret),
    )

    assert "Role is not an allowed kind" in reaches(cluster, "kind", reason="invalid")["message"]
    assert '"kube-system" is not' in reaches(cluster, "namespace", reason="invalid")["message"]
    assert "limits.cpu" in reaches(cluster, "malformed", reason="invalid")["message"]
    for name in ("cluster-wide", "taken", "dots"):
        reaches(cluster, name, state="Failed", reason="rejected", objects=None)
    assert cluster.get("ClusterRole", "mine") is None
    assert cluster.get("ConfigMap", "taken")["data"] == {"owner": "someone"}
    eventually(lambda: cluster.get("Secret", "allowed"))


def test_a_wrapper_past_a_limit_is_told_so_and_stops_nobody(cluster):
    # The API server stores all of these. The deepest is more than Python can decode.
    path = f"/apis/mcad.ibm.com/v1beta1/namespaces/{cluster.namespace}/appwrappers"
    for levels in (150, 700, 1500):
        text = json.dumps(wrapper(f"deep-{levels}", config_map("c", deep="HERE")))
        text = text.replace('"HERE"', "[" * levels + "]" * levels)
        cluster.kubectl("create", "--raw", path, "--filename=-", input=text)
    annotated = pod("annotated")
    annotated["metadata"]["labels"] = {"gpu-spawner/gated": "true"}
    deep = '{"unknown": ' + "[" * 5000 + "]" * 5000 + "}"
    annotated["metadata"]["annotations"] = {"gpu-spawner/status": deep}
    cluster.create(annotated)
    large = deployment("a", replicas=10_000), deployment("b")
    cluster.create_all(wrapper("large", *large), wrapper("sound"))

    reaches(cluster, "sound", running=1)
    assert "10,001 pods in all" in reaches(cluster, "large", reason="invalid")["message"]
    eventually(lambda: cluster.kubectl("get", "aw", "-o", "wide").count("100 levels deep") == 3)


def test_the_head_of_the_line_is_released_when_outside_pods_compete(cluster):
    cluster.create(pod("outsider", 2))
    eventually(lambda: cluster.get("Pod", "outsider")["spec"].get("nodeName"))
    cluster.create_all(wrapper("head", gpus=2), wrapper("behind", gpus=2))
    reaches(cluster, "behind", reason="waits-for-capacity")
    assert cluster.get("Pod", "head") is None

    cluster.create(pod("rival", 2))

    reaches(cluster, "head", state="Running", pending=1)
    assert status(cluster, "behind")["state"] == "Pending"


def test_a_deployment_that_is_called_complete_does_not_run_on(cluster):
    manifest = wrapper("sly", deployment("sly", 1))
    manifest["spec"]["resources"]["GenericItems"][0]["completionstatus"] = "Progressing"
    cluster.create(manifest)

    reaches(cluster, "sly", state="Completed")
    eventually(lambda: cluster.get("Deployment", "sly") is None)
