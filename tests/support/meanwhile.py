"""Looking at a server that works without its GPU, and keeping that GPU busy."""

from tests.support.dispatcher import reaches
from tests.support.manifests import wrapper

GPU = "nvidia.com/gpu"


def container(cluster, user):
    return cluster.get("Pod", f"jupyter-{user}")["spec"]["containers"][0]


def gpus(cluster, user):
    return int(container(cluster, user)["resources"].get("limits", {}).get(GPU, 0))


def uid(cluster, kind, user):
    return cluster.get(kind, f"jupyter-{user}")["metadata"]["uid"]


def occupy(cluster, name):
    cluster.create(wrapper(name))
    reaches(cluster, name, running=1)
