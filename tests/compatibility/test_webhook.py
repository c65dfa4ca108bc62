"""The real webhook: its routes, the label that turns it on, and what a gated pod carries."""

import json

import requests

from tests.compatibility.samples import stored
from tests.compatibility.shapes import keys
from tests.support.manifests import quota
from tests.support.waiting import eventually
from tests.support.webhook import installed, replica


def test_a_model_server_is_gated_and_then_admitted(cluster, start_dispatcher, tmp_path):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*quota(1, {"default": 1}))
    released = stored("Pod", "model")["metadata"]
    with installed(cluster, tmp_path) as (webhook, tenant, dispatcher):
        for route in ("healthz", "metrics"):
            assert requests.get(f"{webhook.url}/{route}", verify=webhook.cert).status_code == 200
        namespace = cluster.get("Namespace", tenant.namespace)
        assert namespace["metadata"]["labels"]["gpu-spawner/serving"] == "enabled"

        gated, _ = tenant.apply(replica("model"))
        assert gated["spec"]["schedulingGates"] == [{"name": "gpu-spawner/quota"}]
        assert gated["metadata"]["labels"].items() >= released["labels"].items()

        def annotations():
            return cluster.get("Pod", "model", tenant.namespace)["metadata"]["annotations"]

        def status_keys(found):
            return keys(json.loads(found.get("gpu-spawner/status", "{}")))

        start_dispatcher(kubeconfig=dispatcher)
        eventually(lambda: status_keys(annotations()) >= status_keys(released["annotations"]))
        assert annotations().keys() >= released["annotations"].keys()
