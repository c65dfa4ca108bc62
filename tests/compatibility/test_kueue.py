"""What a release submitted under Kueue is what we submit, and we still know it for ours."""

import pytest

from gpu_spawner.demo.control_plane import ControlPlane
from gpu_spawner.queue import Request, State, connect
from tests.compatibility.samples import stored
from tests.compatibility.shapes import cut_to
from tests.support import kueue, minimal_crds, upstream_crds
from tests.support.cluster import THRIFTY, Cluster
from tests.support.waiting import eventually, until

CRDS = {"AppWrapper": minimal_crds.KUEUE + minimal_crds.APPWRAPPER, "Pod": minimal_crds.KUEUE}
CONTAINER = {"name": "main", "image": "busybox", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "work"},
    "spec": {"containers": [CONTAINER]},
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """Apart from the session's, where other tests expect no Kueue."""
    directory = tmp_path_factory.mktemp("control-plane")
    with ControlPlane(directory, CRDS["AppWrapper"], THRIFTY) as plane:
        yield plane


@pytest.fixture(scope="module", params=CRDS)
def kind(request, plane):
    upstream_crds.install(plane.api, CRDS[request.param])
    return request.param


@pytest.fixture
def cluster(plane, kind, tmp_path):
    with Cluster(plane, tmp_path) as cluster:
        cluster.add_node("gpu", gpus=1)
        cluster.create_all(*kueue.queues(cluster, "vision", 1))
        yield cluster


@pytest.fixture
def released(kind):
    return stored(kind, "work", "format-1-kueue.yaml")


def request(cluster):
    return Request(
        name="work",
        namespace=cluster.namespace,
        objects=[POD],
        team="vision",
        time_limit=3600,
        requeue=False,
    )


async def test_a_request_is_submitted_as_it_was(cluster, kind, released):
    async with connect(cluster.kubeconfig) as queue:
        await queue.submit(request(cluster))

    assert cut_to(released, cluster.get(kind, "work")) == released


async def test_what_was_submitted_keeps_its_place_and_can_be_cancelled(cluster, kind, released):
    uid = cluster.create(released)["metadata"]["uid"]
    async with connect(cluster.kubeconfig) as queue:
        await until(queue.follow("work", cluster.namespace), State.WAITING)
        await queue.submit(request(cluster))
        assert cluster.get(kind, "work")["metadata"]["uid"] == uid

        await queue.cancel("work", cluster.namespace)

    eventually(lambda: not cluster.get(kind, "work"))
