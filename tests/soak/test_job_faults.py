"""Background jobs while the hub, the dispatcher, the API server or a node fails."""

import base64
import random

import pytest

from tests.support.jobs import JOBS_ON, Jobs, until_file
from tests.support.manifests import settings
from tests.support.waiting import eventually

JOB = "gpu-spawner/job"
NO_DISPATCHER = "gpu_spawner.hub.configure(c, dispatcher=False)\n"
COUNT = 'echo $GPU_JOB_ID >> "$HOME/runs"'


@pytest.fixture
def jobs_of(cluster, kubelet):
    return lambda hub, user="ada": Jobs(hub, user, kubelet.directory / cluster.namespace)


def pod_name(cluster, id_):
    [pod] = eventually(lambda: cluster.list("Pod", labels={JOB: str(id_)}))
    return pod["metadata"]["name"]


def runs(user):
    file = user.home / "runs"
    return sorted(map(int, file.read_text().split())) if file.exists() else []


def test_each_job_runs_once_however_often_the_hub_is_killed(cluster, start_hub, jobs_of):
    cluster.add_node("gpu", gpus=4)
    hub, rng = start_hub(JOBS_ON), random.Random(1)
    ada = jobs_of(hub)
    ada.submit(["sh", "-c", COUNT], array="1-60")
    for kills in range(1, 6):
        wanted = 10 * kills - rng.randrange(5)
        eventually(lambda wanted=wanted: len(runs(ada)) >= wanted)
        hub.restart(kill=True)
    eventually(lambda: {job["state"] for job in ada.all()} == {"succeeded"}, timeout=180)
    assert runs(ada) == list(range(1, 61))
    eventually(lambda: not any(map(cluster.list, ("AppWrapper", "Pod", "Secret"))))


def test_a_job_ends_and_frees_its_gpu_with_no_dispatcher(
    cluster, start_hub, start_dispatcher, jobs_of
):
    cluster.add_node("gpu", gpus=1)
    dispatcher, ada = start_dispatcher(), jobs_of(start_hub(JOBS_ON + NO_DISPATCHER))
    ada.submit(until_file("go", COUNT), array="1-2")
    ada.reaches(1, "running")
    dispatcher.kill()
    (ada.home / "go").touch()
    ada.reaches(1, "succeeded")
    ada.reaches(2, "waiting", "your job will wait until it is")
    start_dispatcher()
    ada.reaches(2, "succeeded")
    assert runs(ada) == [1, 2]


def test_an_outage_loses_no_job_and_queues_none_that_was_refused(cluster, start_hub, jobs_of):
    cluster.add_node("gpu", gpus=1)
    ada = jobs_of(start_hub(JOBS_ON))
    ada.submit(until_file("go", COUNT), array="1-5")
    ada.reaches(1, "running")
    cluster.plane.stop_api_server()
    ada.reaches(1, "running", "may be out of date")
    for method, path in (("POST", ""), ("DELETE", "/5")):
        answer = ada.send(method, path, json={"command": ["true"]})
        assert (answer.status_code, "Try again" in answer.text) == (503, True)
    (ada.home / "go").touch()
    cluster.plane.start_api_server()
    ada.reaches(5, "succeeded", timeout=180)
    assert runs(ada) == [job["id"] for job in ada.all()] == [1, 2, 3, 4, 5]


def test_a_failure_in_the_cluster_is_told_in_the_users_words(cluster, start_hub, jobs_of, subtests):
    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(poolsComplete="true"))
    hub = start_hub(JOBS_ON + "c.Spawner.start_timeout = 2")
    ada = jobs_of(hub)

    def running(**fields):
        return ada.reaches(ada.run(until_file("never"), **fields), "running")["id"]

    def report(id_, phase, state):
        name = pod_name(cluster, id_)
        [status] = cluster.get("Pod", name)["status"]["containerStatuses"]
        patch = {"phase": phase, "containerStatuses": [status | {"state": state}]}
        cluster.patch("Pod", name, {"status": patch}, subresource="status")

    with subtests.test("the time limit"):
        ada.reaches(ada.run(until_file("never"), duration=3), "failed", "reached its time limit")
    with subtests.test("out of memory"):
        report(id_ := running(), "Failed", {"terminated": {"exitCode": 137, "reason": "OOMKilled"}})
        ada.reaches(id_, "failed", "It ran out of memory.", exit_code=137)
    with subtests.test("an image that cannot be pulled"):
        report(id_ := running(), "Running", {"waiting": {"reason": "ImagePullBackOff"}})
        ada.reaches(id_, "failed", "cannot be pulled. Choose another")
    with subtests.test("a wrapper that an admin deletes"):
        cluster.delete("AppWrapper", pod_name(cluster, id_ := running(requeue=True)))
        ada.reaches(id_, "failed", "It was removed from the cluster.")
    with subtests.test("a pod that somebody rewrites in its Secret while the hub is down"):
        first, id_ = running(), ada.run(["true"])
        later = ada.run(["true"], after=[id_])
        hub.process.kill()
        [secret] = (
            one for one in cluster.list("Secret") if one["metadata"]["name"].endswith(f"-{later}")
        )
        pod = base64.b64decode(secret["data"]["pod"]).decode().replace("Never", "Always")
        cluster.patch("Secret", secret["metadata"]["name"], {"stringData": {"pod": pod}})
        hub.process.start()
        ada.cancel(first)
        ada.reaches(later, "failed", "Submit it again.")
    with subtests.test("a lost node"):
        name = pod_name(cluster, id_ := running())
        cluster.delete("Node", "gpu")
        eventually(lambda: not hub.api("GET", "/gpus").json()["nodes"])
        cluster.kubectl("delete", "pod", name, "--force")
        ada.reaches(id_, "failed", "Its machine was lost.")


def test_jobs_are_off_by_default_and_those_that_run_are_seen_out(cluster, start_hub, jobs_of):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(JOBS_ON)
    ada = jobs_of(hub)
    ada.submit(until_file("go"), array="1-5")
    hub.process.config = hub.process.config.replace(JOBS_ON, "")
    hub.restart()
    assert "turned off here" in ada.refusal()
    (ada.home / "go").touch()
    ada.reaches(5, "succeeded")


def test_a_lost_list_leaves_no_wrapper_and_stops_no_command(cluster, start_hub, jobs_of):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(JOBS_ON)
    ada = jobs_of(hub)
    ada.submit(until_file("go", COUNT), array="1-3")
    ada.reaches(1, "running")
    hub.process.kill()
    cluster.kubectl("delete", "configmap", "-l", "gpu-spawner/jobs")
    hub.process.start()
    eventually(lambda: len(cluster.list("AppWrapper")) == 1, timeout=120)
    (ada.home / "go").touch()
    eventually(lambda: not cluster.list("AppWrapper"), timeout=120)
    assert runs(ada) == [1]


def test_a_user_who_has_a_job_is_not_idle(cluster, start_hub, jobs_of):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(JOBS_ON)
    jobs_of(hub).run(until_file("never"))
    before = hub.user("ada")["last_activity"]
    eventually(lambda: hub.user("ada")["last_activity"] > before)


def test_gpus_that_come_with_a_profile_and_jobs_that_come_with_a_hook(cluster, start_hub, jobs_of):
    cluster.add_node("gpu", gpus=2)
    hub = start_hub("""
        two = {"extra_resource_limits": {"nvidia.com/gpu": "2"}}
        c.KubeSpawner.profile_list = [{"display_name": "Two", "kubespawner_override": two}]
        c.Spawner.auth_state_hook = lambda spawner, _: setattr(spawner, "max_jobs_per_user", 9)
    """)
    ada = jobs_of(hub)
    assert [ada.submit(["true"], gpu=gpu)[0]["gpus"] for gpu in (None, 2, 0)] == [2, 2, 0]
    assert "this one has 2" in ada.refusal(gpu=1)
    assert 'Leave out the option "gpu_model"' in ada.refusal(gpu_model="T4")
    hub.start("ada")
    hub.wait_until_ready("ada")
    hub.restart()
    assert hub.api("GET", "/gpu/server/ada/").json()["runs_jobs"]
