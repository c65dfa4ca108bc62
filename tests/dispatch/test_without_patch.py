"""A dispatcher that may not patch what it creates."""

from tests.support.dispatcher import reaches
from tests.support.manifests import ALLOW_ANYTHING, deployment, wrapper
from tests.support.waiting import eventually

ALL_BUT_PATCH = ALLOW_ANYTHING | {"verbs": ["get", "list", "watch", "create", "update", "delete"]}


def test_work_that_cannot_be_scaled_back_is_queued_again(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=4)
    start_dispatcher(kubeconfig=cluster.kubeconfig_for(cluster_rules=[ALL_BUT_PATCH]))
    cluster.create(wrapper("grow", deployment("web", 1)))
    reaches(cluster, "grow", running=1)

    cluster.patch("Deployment", "web", {"spec": {"replicas": 4}})

    reaches(cluster, "grow", state="Pending", reason="outgrown")
    eventually(lambda: not cluster.get("Deployment", "web"))
