"""Home volumes, bound by the real controller, and the pods that mount them."""

from tests.support import manifests
from tests.support.waiting import eventually

HOMES = """
home = {"claimName": "home-{username}"}
c.KubeSpawner.volumes = [{"name": "home", "persistentVolumeClaim": home}]
"""
GPU_TAINT = {"key": manifests.GPU, "value": "present", "effect": "NoSchedule"}


def give_home(cluster, user, mode, driver="disk.example.com"):
    name = f"home-{user}"
    both = {"accessModes": [mode], "storageClassName": ""}
    volume = both | {
        "capacity": {"storage": "1Gi"},
        "csi": {"driver": driver, "volumeHandle": name},
        "claimRef": {"namespace": cluster.namespace, "name": name},
    }
    claim = both | {"resources": {"requests": {"storage": "1Gi"}}}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        cluster.create({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec})


def with_home(user, name, gpus=0, **fields):
    volumes = [{"name": "home", "persistentVolumeClaim": {"claimName": f"home-{user}"}}]
    return manifests.pod(name, gpus, volumes=volumes, **fields)


def node_of(cluster, name):
    return eventually(lambda: (cluster.get("Pod", name) or {}).get("spec", {}).get("nodeName"))


def job_nodes(cluster, user):
    pods = cluster.list("Pod", labels=f"gpu-spawner/job,hub.jupyter.org/username={user}")
    return [pod["spec"].get("nodeName") for pod in pods]


def phase_of(cluster, name):
    return cluster.get("Pod", name)["status"]["phase"]
