"""An admin installs the chart. Each process has only the permissions that it ships with."""

from contextlib import ExitStack

import requests

from gpu_spawner.demo.process import LOOPBACK, free_ports, is_listening
from gpu_spawner.demo.stand_ins.machines import pool_manifest
from tests.deploy.helm import (
    STOCK_RULES,
    Release,
    hub_entry,
    hub_on_our_image,
    label,
    refusals,
)
from tests.support.dispatcher import reaches
from tests.support.manifests import pod, quota, subtree
from tests.support.serving import EXAMPLES, load
from tests.support.versions import on_jupyterhub_5
from tests.support.waiting import eventually
from tests.support.webhook import Tenant, models_namespace, replica, why_waiting


def test_the_chart_runs_a_hub_and_models_on_one_quota(cluster, machine_controller, tmp_path):
    models = models_namespace(cluster)
    label(cluster, models, {"gpu-spawner/serving": "enabled", "gpu-spawner/queue": "required"})
    label(cluster, cluster.namespace, {"gpu-spawner/queue": "required"})
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(
        *load(EXAMPLES / "runtimes.yaml"),
        *quota(2, {"default": 2}),
        pool_manifest("gpus", maximum=1, gpus=1, boot_seconds=0),
    )
    tenant, account = Tenant(cluster, models), cluster.kubeconfig_for(STOCK_RULES)
    ports = dict(zip(("dispatcher", "webhook"), free_ports(2), strict=True))
    values = {
        "hubs": [hub_entry(account, cluster.namespace)],
        "dispatcher": {"namespaces": [models], "scaleUp": True},
        "webhook": {"enabled": True, "url": f"https://{LOOPBACK}:{ports['webhook']}"},
    }
    release = Release(cluster, tmp_path)
    release.install(values)

    def answers_its_probe(component):
        [container] = release.get("Deployment", component)["spec"]["template"]["spec"]["containers"]
        probe = container["livenessProbe"]["httpGet"]
        url = f"{probe['scheme'].lower()}://{LOOPBACK}:{ports[component]}{probe['path']}"
        with requests.Session() as session:
            session.trust_env = False
            return session.get(url, verify=tmp_path / "webhook/tls/ca.crt", timeout=30).ok

    with ExitStack() as stack:
        processes = [stack.enter_context(release.run(*one)) for one in ports.items()]
        stack.callback(lambda: print(*(process.log.read_text() for process in processes)))
        env = on_jupyterhub_5(release.env)
        hub = stack.enter_context(hub_on_our_image(cluster, tmp_path, account, env=env))
        eventually(lambda: all(map(is_listening, ports.values())))
        assert all(map(answers_its_probe, ports))
        assert "gpu-dispatcher" not in hub.api("GET", "/services").json()
        # Pod Security lets in the dispatcher's pod and both of the webhook's.
        eventually(lambda: len(cluster.list("Pod", release.namespace)) == 3)

        certificate = release.get("Secret", "webhook")["data"]
        release.install(values | {"settings": {"idleNodeTimeout": "1s"}})
        assert release.get("Secret", "webhook")["data"] == certificate
        eventually(lambda: "round the GPU queue" in tenant.refusal(pod("probe", 1, nodeName="n")))

        hub.start("ada", {"gpu": 1})
        hub.wait_until_ready("ada")
        eventually(lambda: cluster.get("ConfigMap", "jupyterhub-singleuser-profile-ada"))
        hub.start("bo", {"gpu": 1})
        hub.wait_until_ready("bo")
        assert cluster.get("MachineSet", "gpus")["spec"]["replicas"] == 1

        hub.start("cy", {"gpu": 1})
        eventually(lambda: cluster.get("AppWrapper", "jupyter-cy"))
        reaches(cluster, "jupyter-cy", reason="waits-for-quota")
        hub.stop("ada")
        hub.wait_until_ready("cy")

        tenant.apply(replica("model"))
        eventually(lambda: "Waiting for quota" in why_waiting(cluster.get("Pod", "model", models)))
        hub.stop("cy")
        eventually(lambda: cluster.get("Pod", "model", models)["status"]["phase"] == "Running")

        eventually(lambda: cluster.get("ConfigMap", "gpu-spawner-pools", release.namespace))
        hub.stop("bo")
        eventually(lambda: len(cluster.list("Node")) == 1)

        cluster.create(subtree("stray", {"lost": 1}, parent="rot"))
        eventually(lambda: any('"rot"' in event["message"] for event in cluster.list("Event")))
        eventually(lambda: cluster.get("QuotaSubtree", "stray").get("status"))

        for log in (hub.log(), *(process.log.read_text() for process in processes)):
            assert refusals(log) == []
