"""A hub with the account, role and pod of Zero to JupyterHub's chart, and an admin's slips."""

import json

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.process import free_ports
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from tests.deploy.helm import Release, hub_on_our_image, label
from tests.support.manifests import GPU_TAINT, pod
from tests.support.versions import on_jupyterhub_5
from tests.support.waiting import eventually

# What the chart's own config sets, of the things that bear on GPUs.
CONFIG = """
c.KubeSpawner.scheduler_name = "jupyterhub-user-scheduler"
c.KubeSpawner.init_containers = [
    {"name": "block-cloud-metadata", "image": "tools", "securityContext": {"privileged": True}}
]
c.KubeSpawner.profile_list = [
    {"display_name": "Usual", "slug": "usual", "default": True},
    # Nothing here runs the user-scheduler.
    {
        "display_name": "Large",
        "slug": "large",
        "kubespawner_override": {"scheduler_name": None, "cpu_guarantee": 2},
    },
]
c.GPUSpawner.heavy_cpu = 1
"""
STOCK_SPAWNER = """
c.JupyterHub.spawner_class = "kubespawner.KubeSpawner"
c.KubeSpawner.extra_resource_limits = {"nvidia.com/gpu": 1}
"""


@pytest.fixture
def objects(shared):
    found = yaml.safe_load_all((shared / "contracts" / "z2jh-objects.yaml").read_text())
    return {(one["kind"], one["metadata"]["name"]): one for one in found}


@pytest.fixture
def account(cluster, objects, tmp_path):
    binding = objects["RoleBinding", "hub"]
    subjects = [one | {"namespace": cluster.namespace} for one in binding["subjects"]]
    cluster.create_all(
        objects["ServiceAccount", "hub"], objects["Role", "hub"], binding | {"subjects": subjects}
    )
    token = cluster.kubectl("create", "token", "hub").strip()
    return cluster.plane.write_kubeconfig(
        tmp_path / "kubeconfig", token=token, namespace=cluster.namespace
    )


def test_no_slip_lets_a_gpu_server_round_the_queue(cluster, objects, account, tmp_path):
    cluster.add_node("cpu")
    cluster.add_node("dra", taints=[GPU_TAINT])
    cluster.create_all(DEVICE_CLASS, slice_manifest("dra", 2))
    labels = objects["Deployment", "hub"]["spec"]["template"]["metadata"]["labels"]

    def replace_hubs_pod(name):
        cluster.kubectl("delete", "pods", "--selector=component=hub")
        cluster.create(pod(name) | {"metadata": {"name": name, "labels": labels}})

    release = Release(cluster, tmp_path)

    def failures():
        args = ["doctor", "--namespace", cluster.namespace, "-o", "json"]
        done = CliRunner().invoke(main, args, env={"KUBECONFIG": str(account), **release.env})
        rows = json.loads(done.stdout)
        return {row["check"]: row["message"] for row in rows if row["result"] == "failed"}

    release.install({"hubs": [{"namespace": cluster.namespace, "serviceAccount": "other"}]})
    label(cluster, cluster.namespace, {"gpu-spawner/queue": "required"})
    replace_hubs_pod("hub-1")
    env = on_jupyterhub_5(release.env | {"HOSTNAME": "hub-1"})
    with (
        release.run("dispatcher", *free_ports(1)),
        hub_on_our_image(cluster, tmp_path, account, CONFIG, env) as hub,
    ):
        fix = "give `serviceAccount: hub` in that hub's entry"
        refusal = hub.refusal("ada", {"gpu": 1})
        assert f"system:serviceaccount:{cluster.namespace}:hub" in refusal
        assert fix in refusal
        assert fix in failures()["access"]
        assert fix in hub.log()
        hub.start("bo", {"profile": "large"})
        hub.wait_until_ready("bo")
        assert cluster.list("AppWrapper") == []

        release.install({"hubs": [{"namespace": cluster.namespace}]})
        eventually(lambda: failures() == {}, timeout=90)
        eventually(lambda: "may not use" not in hub.page_as("admin", "/hub/gpus").text)
        eventually(lambda: "2 of 2 free" in hub.page_as("ada", "/hub/spawn").text)
        hub.start("ada", {"gpu": 1})
        hub.wait_until_ready("ada")
        [claim] = cluster.list("ResourceClaim")
        assert len(claim["status"]["allocation"]["devices"]["results"]) == 1
        assert cluster.get("Pod", "jupyter-ada")["spec"]["schedulerName"] == "default-scheduler"

        hub.process.config += STOCK_SPAWNER
        hub.restart()
        replace_hubs_pod("hub-2")
        assert "No live hub" in failures()["hub"]
        hub.start("cy")
        eventually(lambda: "GPUs in this namespace are given out by a queue" in hub.log())
        assert not cluster.get("Pod", "jupyter-cy")
        assert hub.server("ada")["ready"]
