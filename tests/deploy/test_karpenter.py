"""With the chart's own rights, work keeps off a reserved node and Karpenter adds another."""

import json
import subprocess

import yaml

from gpu_spawner.demo.process import free_ports
from tests.compatibility.commands import on_cluster
from tests.deploy.helm import Release
from tests.support.autoscaler import Karpenter
from tests.support.dispatcher import reaches
from tests.support.manifests import GPU, job, pod, wrapper
from tests.support.reserving import run
from tests.support.waiting import eventually

MARKS = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


def test_karpenter_adds_a_node_for_work_that_must_avoid_one(
    cluster, tmp_path, monkeypatch, subtests
):
    Karpenter.install(cluster)
    for name in ("due", "free"):
        cluster.add_node(name, gpus=1, labels=Karpenter.LABELS)
    resources = {"cpu": 8, "memory": "32Gi", GPU: 1}
    pool = {"name": "t4", "maxNodes": 4, "resources": resources, "labels": Karpenter.LABELS}

    with subtests.test("doctor names a node that lacks the label"):
        found = [row["message"] for row in on_cluster("doctor", cluster) if row["check"] == "pools"]
        assert "Node due lacks the label gpu-spawner/hostname" in found[0]

    release = Release(cluster, tmp_path)
    settings = {"pools": yaml.safe_dump([pool])}
    release.install({"dispatcher": {"namespaces": [cluster.namespace]}, "settings": settings})
    monkeypatch.setenv("GPU_SPAWNER_NAMESPACE", release.namespace)

    with release.run("dispatcher", *free_ports(1)), Karpenter(cluster.plane.api, maximum=4):
        eventually(
            lambda: "gpu-spawner/hostname" in cluster.get("Node", "due")["metadata"]["labels"]
        )
        assert run(cluster, "reserve fan --node due --from now").exit_code == 0
        cluster.create(wrapper("pair", job("pair", gpus=1, parallelism=2), pod("helper")))
        reaches(cluster, "pair", running=3)
    pods = {one["metadata"]["name"]: one for one in cluster.list("Pod")}
    helper = pods.pop("helper")
    assert {one["spec"]["nodeName"] for one in pods.values()} == {"free", "t4-0"}

    with subtests.test("its GPU pods are not to be evicted"):
        assert all(MARKS.items() <= one["metadata"]["annotations"].items() for one in pods.values())
        assert MARKS.keys().isdisjoint(helper["metadata"]["annotations"])

    def refusal(patch):
        account = f"system:serviceaccount:{release.namespace}:gpu-spawner-dispatcher"
        command = [cluster.plane.kubectl, f"--kubeconfig={cluster.kubeconfig}", f"--as={account}"]
        # kubectl reads the node first, which the dispatcher may not.
        command += ["--as-group=system:masters"]
        command += [f"--cache-dir={tmp_path / 'cache'}", "patch", "node", "due", "--dry-run=server"]
        return subprocess.run([*command, "-p", json.dumps(patch)], capture_output=True).stderr

    with subtests.test("the dispatcher may change nothing else of a node"):
        assert b"may change only" in eventually(lambda: refusal({"spec": {"unschedulable": True}}))
        for meta in ({"labels": {"a": "b"}}, {"labels": {"karpenter.sh/nodepool": None}}):
            assert b"may change only" in refusal({"metadata": meta})
        assert b"may change only" in refusal({"metadata": {"annotations": {"a": "b"}}})
        assert not refusal({"metadata": {"labels": {"gpu-spawner/hostname": None}}})
