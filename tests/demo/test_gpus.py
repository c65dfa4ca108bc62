import pytest

from gpu_spawner.demo.stand_ins.gpus import gpus_of, home_of
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from tests.support import claims
from tests.support.waiting import eventually


@pytest.mark.parametrize("source", ["claim", "template"])
def test_a_pod_has_the_gpus_that_it_claims_by_name_or_from_a_template(cluster, source):
    cluster.add_node("node")
    gpus = getattr(claims, source)("gpus", claims.choice(2))
    spec = claims.claiming(
        {"containers": [{"name": "main", "image": "unused"}]}, **{source: "gpus"}
    )
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "train"}, "spec": spec}
    cluster.create_all(DEVICE_CLASS, slice_manifest("node", gpus=2), gpus, pod)

    eventually(lambda: cluster.get("Pod", "train")["status"]["phase"] == "Running")

    assert len(gpus_of(cluster.plane.api, cluster.get("Pod", "train"))) == 2


def test_a_users_servers_and_jobs_share_a_home_and_other_pods_have_their_own(tmp_path):
    def home(name, **labels):
        return home_of({"metadata": {"namespace": "hub", "name": name, "labels": labels}}, tmp_path)

    ada = {"hub.jupyter.org/username": "ada"}
    assert home("job-ada-1", **ada) == home("jupyter-ada", **ada) == tmp_path / "hub/jupyter-ada"
    assert home("train") == tmp_path / "hub/train"
