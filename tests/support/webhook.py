"""The real webhook behind the real API server, and a tenant who has only kubectl."""

import json
import subprocess
from contextlib import contextmanager

import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.serving import Webhook
from gpu_spawner.serving.registration import NAMESPACE_LABEL
from tests.support.manifests import pod
from tests.support.waiting import eventually


def rule(verbs, *resources):
    return {"apiGroups": ["*"], "resources": list(resources), "verbs": verbs.split()}


READ = rule("list watch", "*")
DISPATCH = [
    READ,
    rule("get create update", "leases", "configmaps", "events", "appwrappers/status"),
    rule("get create delete", "pods", "jobs"),
    rule("patch", "pods"),
    rule("get patch update", "machinesets", "machinesets/scale", "quotasubtrees/status"),
]
TENANT = rule(
    "get list create update patch delete",
    *("pods", "pods/status", "deployments", "inferenceservices", "servingruntimes", "appwrappers"),
    "llminferenceservices",
)


class Tenant:
    def __init__(self, cluster, namespace):
        self.namespace = namespace
        kubeconfig = cluster.kubeconfig_for(cluster_rules=[TENANT])
        self._command = [
            cluster.plane.kubectl,
            f"--kubeconfig={kubeconfig}",
            f"--cache-dir={kubeconfig.parent / 'kubectl-cache'}",
            f"--namespace={namespace}",
        ]

    def kubectl(self, *args, input=None):
        return subprocess.run(
            [*self._command, *args], input=input, capture_output=True, text=True, timeout=60
        )

    def try_apply(self, manifest, *args):
        arguments = ["apply", "--validate=false", "--output=json", "--filename=-", *args]
        return self.kubectl(*arguments, input=json.dumps(manifest))

    def apply(self, manifest, *args):
        """The object as it was stored, and the warnings."""
        result = self.try_apply(manifest, *args)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), result.stderr

    def refusal(self, manifest):
        result = self.try_apply(manifest, "--dry-run=server")
        return result.stderr if result.returncode else ""

    def patch(self, kind, name, body, *args):
        return self.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps(body), *args)


def models_namespace(cluster):
    """Not the test's own namespace, which is the webhook's and so is never reviewed."""
    return f"{cluster.namespace}-models"


@contextmanager
def installed(cluster, directory):
    """Yield the webhook, a tenant of a reviewed namespace, and the dispatcher's kubeconfig."""
    rights = [READ, rule("get create", "resourceclaimtemplates")]
    with Webhook(directory, cluster.kubeconfig_for(cluster_rules=rights)) as webhook:
        namespace = models_namespace(cluster)
        cluster.ensure_namespace(namespace)
        cluster.patch(
            "Namespace", namespace, {"metadata": {"labels": {NAMESPACE_LABEL: "enabled"}}}
        )
        tenant = Tenant(cluster, namespace)
        dispatcher = cluster.kubeconfig_for(cluster_rules=DISPATCH)
        user = f"system:serviceaccount:{cluster.namespace}:{dispatcher.name}"
        options = [
            f"--namespace={cluster.namespace}",
            f"--ca={webhook.cert}",
            f"--url={webhook.url}",
        ]
        config = CliRunner().invoke(
            main, ["serving", "webhook-config", *options, f"--dispatcher={user}"]
        )
        cluster.create_all(*yaml.safe_load_all(config.stdout))
        try:
            webhook.wait_until_ready()
            eventually(
                lambda: "round the GPU queue" in tenant.refusal(pod("probe", 1, nodeName="n"))
            )
            yield webhook, tenant, dispatcher
        finally:
            # pytest shows this only for a test that fails.
            print(webhook.process.log.read_text())


def replica(name, gpus=1, of="model", **fields):
    """A pod as KServe labels it."""
    manifest = pod(name, gpus, **fields)
    manifest["metadata"]["labels"] = {"serving.kserve.io/inferenceservice": of}
    return manifest


def why_waiting(found):
    """What the dispatcher says of a pod that is still behind the gate."""
    status = json.loads(found["metadata"].get("annotations", {}).get("gpu-spawner/status", "{}"))
    return status.get("message", "") if found["spec"].get("schedulingGates") else ""
