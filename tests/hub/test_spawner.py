"""A server's life, through the REST API."""

import json

from tests.support.cluster import requests_served
from tests.support.dispatcher import reaches
from tests.support.manifests import GPU, GPU_TAINT, config_map
from tests.support.waiting import eventually


def lists_the_cluster(labels):
    large = labels["resource"] in ("nodes", "pods", "appwrappers")
    return large and (labels["verb"], labels["scope"]) == ("LIST", "cluster")


def test_a_gpu_server_goes_through_the_queue_and_leaves_nothing(cluster, start_hub):
    cluster.add_node("gpu", gpus=2, taints=[GPU_TAINT])
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "my-db"}}
    address = cluster.create(service | {"spec": {"ports": [{"port": 5432}]}})["spec"]["clusterIP"]
    cluster.create(config_map("site", db="sales"))
    hub = start_hub("""
        c.KubeSpawner.extra_container_config = {"envFrom": [{"configMapRef": {"name": "site"}}]}
        c.Spawner.environment = {
            "CLOUD_KEY": "hunter2",
            "BOTH": "$(CLOUD_KEY)",
            "URL": "ada:hunter2@$(MY_DB_SERVICE_HOST):$(MY_DB_SERVICE_PORT)/$(db)",
        }
    """)

    hub.start("ada", {"gpu": "1"})
    hub.wait_until_ready("ada")

    resources = cluster.get("Pod", "jupyter-ada")["spec"]["containers"][0]["resources"]
    assert resources["requests"][GPU] == resources["limits"][GPU] == "1"
    environment = hub.request("GET", "/user/ada/").json()
    assert environment["CLOUD_KEY"] == environment["BOTH"] == "hunter2"
    assert environment["URL"] == f"ada:hunter2@{address}:5432/sales"
    wrapper = json.dumps(cluster.get("AppWrapper", "jupyter-ada"))
    assert "hunter2" not in wrapper
    assert environment["JUPYTERHUB_API_TOKEN"] not in wrapper

    before = requests_served(cluster, lists_the_cluster)
    hub.start("bo", {"gpu": 1})
    hub.wait_until_ready("bo")
    assert requests_served(cluster, lists_the_cluster) == before

    hub.stop("ada")
    hub.stop("bo")
    assert [cluster.list(kind) for kind in ("AppWrapper", "Pod", "Secret")] == [[], [], []]


def test_a_server_with_no_gpu_is_a_plain_pod(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub("c.KubeSpawner.extra_resource_limits = {'nvidia.com/gpu': '0'}")

    hub.start("ada")
    hub.wait_until_ready("ada")

    pod = cluster.get("Pod", "jupyter-ada")
    assert "ownerReferences" not in pod["metadata"]
    assert GPU not in json.dumps(pod["spec"])
    assert hub.request("GET", "/user/ada/").json()["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert cluster.list("AppWrapper") == cluster.list("Secret") == []


def test_a_bad_count_is_refused_by_name_and_creates_nothing(cluster, start_hub, subtests):
    cluster.add_node("gpu", gpus=2)
    hub = start_hub("c.KubeSpawner.storage_pvc_ensure = True")

    for bad in (-1, 1.5, True, False, "two", "", "1e0", "١", [1], {"count": 1}, 10**30):  # noqa: RUF001
        with subtests.test(gpu=bad):
            assert '"gpu" must be a whole number from 0 to 2' in hub.refusal("ada", {"gpu": bad})

    for kind in ("AppWrapper", "Pod", "Secret", "PersistentVolumeClaim"):
        assert cluster.list(kind) == []
    assert cluster.get("ConfigMap", "jupyterhub-singleuser-profile-ada") is None


def test_what_is_deleted_by_hand_ends_its_server_or_its_start(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub("""
        c.Spawner.poll_interval = 1
        def never_starts(spawner, pod):
            if spawner.user.name == "stuck":
                missing = {"secretKeyRef": {"name": "missing", "key": "missing"}}
                pod.spec.containers[0].env.append({"name": "X", "valueFrom": missing})
            return pod
        c.KubeSpawner.modify_pod_hook = never_starts
        c.GPUSpawner.gpu_choice = True
    """)

    for kind in ("Pod", "AppWrapper"):
        hub.start("ada", {"gpu": 1})
        hub.wait_until_ready("ada")
        cluster.delete(kind, "jupyter-ada")
        eventually(lambda: hub.server("ada") is None)
        eventually(lambda: not any(cluster.list(kind) for kind in ("AppWrapper", "Pod", "Secret")))

    hub.start("stuck", {"gpu": 1})
    reaches(cluster, "jupyter-stuck", placed=True)
    events = hub.progress("stuck")
    next(events)
    cluster.delete("Pod", "jupyter-stuck")
    assert "It was removed from the cluster." in list(events)[-1]["message"]
