"""Every other cluster test relies on these promises."""

import pytest

from gpu_spawner.demo.api import Api, ApiError
from tests.support.cluster import ALL_NAMESPACES, Cluster
from tests.support.waiting import eventually

LEFTOVERS = """
apiVersion: v1
kind: Node
metadata: {name: applied}
status:
  allocatable: {cpu: "1", pods: "10"}
---
apiVersion: batch/v1
kind: Job
metadata: {name: job, namespace: elsewhere}
spec:
  template:
    spec: {restartPolicy: Never, containers: [{name: main, image: unused}]}
---
apiVersion: mcad.ibm.com/v1beta1
kind: AppWrapper
metadata: {name: held, finalizers: [example.com/never]}
spec: {resources: {}}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: urgent}
value: 10
"""


def test_a_test_leaves_nothing_for_the_next(cluster, tmp_path):
    (tmp_path / "leftovers.yaml").write_text(LEFTOVERS)
    with Cluster(cluster.plane, tmp_path) as earlier:
        earlier.ensure_namespace("elsewhere")
        earlier.apply(tmp_path / "leftovers.yaml")
        eventually(
            lambda: any(pod["status"].get("podIP") for pod in earlier.list("Pod", "elsewhere"))
        )

    for kind in ("Node", "Job", "Pod", "AppWrapper"):
        assert cluster.list(kind, ALL_NAMESPACES) == []
    assert {each["metadata"]["name"] for each in cluster.list("PriorityClass")} == {
        "system-cluster-critical",
        "system-node-critical",
    }


def test_a_service_account_may_do_only_what_its_rules_allow(cluster):
    kubeconfig = cluster.kubeconfig_for(
        rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}],
        cluster_rules=[{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}],
    )

    with Api(kubeconfig) as api:
        assert api.get(f"/api/v1/namespaces/{cluster.namespace}/pods")["items"] == []
        assert api.get("/api/v1/nodes")["items"] == []
        with pytest.raises(ApiError, match="403"):
            api.get("/api/v1/pods")
