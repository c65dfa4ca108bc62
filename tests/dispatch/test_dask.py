"""Dask's kinds with a real dispatcher. The tests make the pods that Dask's operator would."""

import pytest

from gpu_spawner.demo.api import schemaless_crd
from gpu_spawner.formats.kind import Resource
from tests.support.dispatcher import reaches
from tests.support.manifests import GPU, pod, pod_spec, settings, wrapper
from tests.support.waiting import eventually

GROUP = "kubernetes.dask.org"
API = f"{GROUP}/v1"
KINDS = ("DaskJob", "DaskAutoscaler")
JOB = {
    "job": {"spec": pod_spec(0)},
    "cluster": {"spec": {"scheduler": {"spec": pod_spec(0)}, "worker": {"spec": pod_spec(1)}}},
}


@pytest.fixture(autouse=True)
def dask(cluster, start_dispatcher):
    for kind in KINDS:
        cluster.create(schemaless_crd(Resource(API, kind)))
        cluster.kubectl("wait", "--for=condition=Established", f"crd/{kind.lower()}s.{GROUP}")
    cluster.create(settings(allowedKinds=str([f"{API}/{kind}" for kind in KINDS])))
    cluster.add_node("gpu", gpus=4)
    start_dispatcher().says("Dispatching")


def adaptive_job(name, maximum):
    def of(kind, spec):
        return Resource(API, kind).manifest({"name": name}, spec=spec)

    bounds = {"cluster": name, "minimum": 1, "maximum": maximum}
    return wrapper(name, of("DaskJob", JOB), of("DaskAutoscaler", bounds))


def add_worker(cluster, job, name):
    worker = eventually(lambda: cluster.get("DaskJob", job))["spec"]["cluster"]["spec"]["worker"]
    cluster.create(pod(name) | worker | {"metadata": worker["metadata"] | {"name": name}})


def test_a_job_holds_its_autoscalers_maximum_until_it_ends_and_may_not_pass_it(cluster):
    cluster.create_all(adaptive_job("fit", 2), adaptive_job("greedy", 1))
    add_worker(cluster, "fit", "fit-1")
    add_worker(cluster, "fit", "fit-2")
    assert reaches(cluster, "fit", running=2)["charged"][GPU] == 2
    cluster.patch("DaskJob", "fit", {"status": {"jobStatus": "Successful"}})
    reaches(cluster, "fit", state="Completed")
    eventually(lambda: not cluster.get("DaskAutoscaler", "fit"))

    add_worker(cluster, "greedy", "greedy-1")
    add_worker(cluster, "greedy", "greedy-2")
    assert "DaskJob/greedy" in reaches(cluster, "greedy", reason="outgrown")["message"]
