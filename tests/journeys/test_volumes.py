"""Servers and jobs that share a home volume, placed by the real kube-scheduler."""

from tests.support import manifests
from tests.support.dispatcher import reaches
from tests.support.jobs import JOBS_ON, Jobs, until_file
from tests.support.volumes import (
    GPU_TAINT,
    HOMES,
    give_home,
    job_nodes,
    node_of,
    phase_of,
    with_home,
)
from tests.support.waiting import eventually

SITE = """
c.GPUSpawner.gpu_choice = True
c.KubeSpawner.cpu_guarantee = 1

def before_start(spawner):
    if spawner.user.name == "nojobs":
        spawner.max_jobs_per_user = 0

c.Spawner.pre_spawn_hook = before_start
"""


def test_the_kubelet_starts_no_pod_whose_disk_is_on_another_node(cluster, kubelet):
    cluster.add_node("one"), cluster.add_node("two")
    give_home(cluster, "ada", "ReadWriteOnce")
    cluster.create(with_home("ada", "first", nodeName="one"))
    eventually(lambda: phase_of(cluster, "first") == "Running")
    cluster.create(with_home("ada", "second", nodeName="two"))
    [status] = eventually(lambda: cluster.get("Pod", "second")["status"].get("containerStatuses"))
    assert status["state"]["waiting"]["reason"] == "ContainerCreating"
    cluster.delete("Pod", "first")
    eventually(lambda: phase_of(cluster, "second") == "Running")


def test_servers_and_jobs_share_a_home(cluster, start_either_hub, kubelet, subtests):
    cluster.add_node("cpu")
    for name in ("gpu-a", "gpu-b"):
        cluster.add_node(name, cpu="4", gpus=2, taints=[GPU_TAINT])
    modes = {"ada": "ReadWriteOnce", "bob": "ReadWriteOncePod", "nojobs": "ReadWriteOnce"}
    for user, mode in modes.items():
        give_home(cluster, user, mode)
    give_home(cluster, "dee", "ReadWriteOnce")
    give_home(cluster, "cy", "ReadWriteOnce", driver="nfs.example.com")
    cluster.create(
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSIDriver",
            "metadata": {"name": "nfs.example.com"},
            "spec": {"attachRequired": False},
        }
    )
    hub = start_either_hub(JOBS_ON + HOMES + SITE)
    homes = kubelet.directory / cluster.namespace
    ada, bob, cy = (Jobs(hub, user, homes) for user in ("ada", "bob", "cy"))

    def start(user):
        hub.start(user, {"gpu": 0})
        hub.wait_until_ready(user)
        return node_of(cluster, f"jupyter-{user}")

    with subtests.test("a job waits for a server on a machine with no GPU, and offers to stop it"):
        assert start("ada") == "cpu"
        first = ada.run(until_file("done"))
        [stop] = ada.reaches(first, "waiting", "Waiting for your server to stop")["actions"]
        assert stop["label"] == "Stop my server and run it"

    with subtests.test("a volume that is not attached lets a job run anywhere, and it passes"):
        assert start("cy") == "cpu"
        cy.reaches(cy.run(["true"]), "succeeded")
        assert "affinity" not in cluster.get("Pod", "jupyter-cy")["spec"]

    with subtests.test("the button runs the job, and the user's next job goes beside it"):
        assert ada.send("POST", f"/{first}/stop-server").ok
        ada.reaches(first, "running")
        second = ada.run(until_file("done"))
        ada.reaches(second, "running")
        [gpu_node] = set(job_nodes(cluster, "ada"))

    with subtests.test("a server with no room beside the jobs is refused, and told of them"):
        cluster.create(manifests.pod("filler", cpu="2", nodeName=gpu_node))
        eventually(lambda: phase_of(cluster, "filler") == "Running")
        said = hub.refusal("ada", {"gpu": 0})
        assert f"Your job {first} has your home folder" in said
        assert "has no room for this server" in said
        assert "has no room for this server" in hub.page_as("ada", "/hub/spawn").text
        cluster.delete("Pod", "filler")
        eventually(lambda: not cluster.get("Pod", "filler"))

    with subtests.test("a server with no GPU joins them on their tainted machine"):
        assert start("ada") == gpu_node

    with subtests.test("a third job waits for room there, though another machine is free"):
        third = ada.run(["true"])
        ada.reaches(third, "waiting", "Waiting for room on one machine")
        (ada.home / "done").touch()
        ada.reaches(third, "succeeded")
        hub.stop("ada")

    with subtests.test("a home for one pod takes one job at a time, and no server meanwhile"):
        one, two = (job["id"] for job in bob.submit(until_file("done"), array="1-2"))
        bob.reaches(one, "running")
        bob.reaches(two, "waiting", "only one of them at a time")
        assert f"Your job {one} is using your home folder" in hub.refusal("bob", {"gpu": 0})
        (bob.home / "done").touch()
        bob.reaches(two, "succeeded")

    with subtests.test("with jobs off a server's pod is as it was, unless it would hang"):
        start("nojobs")
        pod = cluster.get("Pod", "jupyter-nojobs")
        assert "affinity" not in pod["spec"]
        assert not any("volume" in label for label in pod["metadata"]["labels"])
        hub.stop("nojobs")
        cluster.add_node("busy", cpu="2")
        cluster.create(with_home("nojobs", "backup", nodeName="busy"))
        eventually(lambda: phase_of(cluster, "backup") == "Running")
        assert start("nojobs") == "busy"

    with subtests.test("a server that queues borrows no toleration, and waits for the holder"):
        cluster.add_node("private", gpus=2, taints=[{"key": "private", "effect": "NoSchedule"}])
        holder = with_home(
            "dee", "theirs", nodeName="private", tolerations=[{"operator": "Exists"}]
        )
        holder["metadata"]["annotations"] = {"gpu-spawner/user": "dee"}
        cluster.create(holder)
        eventually(lambda: phase_of(cluster, "theirs") == "Running")
        hub.start("dee", {"gpu": 1})
        queued = eventually(lambda: cluster.get("AppWrapper", "jupyter-dee"))
        assert "private" not in str(queued["spec"])
        cluster.delete("Pod", "theirs")
        assert node_of(cluster, "jupyter-dee") in ("gpu-a", "gpu-b")

    with subtests.test("the dispatcher holds batch work to the node of its volume"):
        cluster.create(manifests.wrapper("batch", with_home("nojobs", "batch")))
        reaches(cluster, "batch", placed=True, volumenodes={"home-nojobs": "busy"})
        assert node_of(cluster, "batch") == "busy"
