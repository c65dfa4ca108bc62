"""Real Helm, and the chart's processes run on loopback under their own service accounts."""

import base64
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import yaml

from gpu_spawner.demo import binaries
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.process import LOOPBACK
from tests.support.forked import ForkedProcess
from tests.support.hub import HubDriver, hub_config

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "chart"
IMAGE = {"image": {"repository": "gpu-spawner"}}
# What Zero to JupyterHub grants its hub.
STOCK_RULES = [
    {
        "apiGroups": [""],
        "resources": ["pods", "persistentvolumeclaims", "secrets", "services"],
        "verbs": ["get", "watch", "list", "create", "delete"],
    },
    {"apiGroups": [""], "resources": ["events"], "verbs": ["get", "watch", "list"]},
]


@contextmanager
def hub_on_our_image(cluster, directory, account, config="", env=None):
    """A hub with the drop-in config that deploy/hub.Dockerfile adds."""
    (drop_ins := directory / "jupyterhub_config.d").mkdir()
    shutil.copy(DEPLOY / "hub-config.py", drop_ins)
    config = hub_config(config, lab=False)
    hub = Hub(
        directory / "hub",
        account,
        cluster.namespace,
        config=config,
        env=env,
        drop_ins=drop_ins,
        run=ForkedProcess,
    )
    try:
        with hub:
            yield HubDriver(hub)
    finally:
        print(hub.log.read_text())


class HelmError(Exception):
    pass


def program():
    return binaries.install(["kubernetes-helm==3.19.0"]) / "helm"


def helm(*args, values=None, env=None):
    command = [program(), *args]
    if values is not None:
        command.append("--values=-")
    result = subprocess.run(
        command, input=json.dumps(values), env=env or {}, capture_output=True, text=True, timeout=90
    )
    if result.returncode:
        raise HelmError(result.stderr)
    return result.stdout


def render(values):
    """The chart's objects in the namespace "queue", by kind and name."""
    args = ["template", CHART, "--namespace=queue", "--kube-version=1.34.0"]
    found = filter(None, yaml.safe_load_all(helm(*args, values=IMAGE | values)))
    return {(one["kind"], one["metadata"]["name"]): one for one in found}


def hub_entry(kubeconfig, namespace, **fields):
    """The entry in `hubs` for an account that `Cluster.kubeconfig_for` made."""
    return {"namespace": namespace, "serviceAccount": kubeconfig.name, **fields}


class Release:
    """In a namespace of its own, which enforces the restricted Pod Security level."""

    def __init__(self, cluster, directory):
        self.namespace = f"{cluster.namespace}-queue"
        self.env = {"GPU_SPAWNER_NAMESPACE": self.namespace}
        self._cluster = cluster
        self._directory = directory
        label(cluster, self.namespace, {"pod-security.kubernetes.io/enforce": "restricted"})

    def install(self, values, chart=CHART):
        """Install or upgrade."""
        if (webhook := values.get("webhook", {})).get("enabled"):
            assert LOOPBACK in webhook["url"], "the API server must never call a Service"
        env = {"HOME": str(self._directory), "KUBECONFIG": str(self._cluster.kubeconfig)}
        args = ["upgrade", "--install", "gpu-spawner", chart, f"--namespace={self.namespace}"]
        helm(*args, values=IMAGE | values, env=env)

    def get(self, kind, component):
        return self._cluster.get(kind, f"gpu-spawner-{component}", self.namespace)

    def run(self, component, port):
        """Run a Deployment's container, with its own arguments, account and mounted Secrets."""
        pod = self.get("Deployment", component)["spec"]["template"]["spec"]
        [container] = pod["containers"]
        root = self._directory / component
        root.mkdir()
        secrets = {one["name"]: one["secret"]["secretName"] for one in pod.get("volumes", ())}
        for volume in container.get("volumeMounts", ()):
            secret = self._cluster.get("Secret", secrets[volume["name"]], self.namespace)
            mount(secret, root / volume["mountPath"].lstrip("/"))
        token = self._cluster.kubectl(
            "create", "token", pod["serviceAccountName"], f"--namespace={self.namespace}"
        )
        kubeconfig = self._cluster.plane.write_kubeconfig(
            root / "kubeconfig", token=token.strip(), namespace=self.namespace
        )
        local = {
            "--host=0.0.0.0": f"--host={LOOPBACK}",
            f"--port={container['ports'][0]['containerPort']}": f"--port={port}",
        }
        assert local.keys() <= set(container["args"])
        args = [local.get(arg, arg.replace("=/", f"={root}/")) for arg in container["args"]]
        return ForkedProcess(
            component,
            [sys.executable, "-m", "gpu_spawner.cli", *args],
            log=root / "log",
            env={"KUBECONFIG": str(kubeconfig)},
        )


def label(cluster, namespace, labels):
    cluster.ensure_namespace(namespace)
    cluster.patch("Namespace", namespace, {"metadata": {"labels": labels}})


def mount(secret, directory):
    """As with a kubelet, the directory appears whole."""
    staging = directory.with_suffix(".new")
    staging.mkdir()
    for name, content in secret["data"].items():
        (staging / name).write_bytes(base64.b64decode(content))
    staging.rename(directory)


def refusals(log):
    """The lines that tell of a missing permission."""
    signs = ("is forbidden: user", "permission to")
    return [line for line in log.splitlines() if any(sign in line.lower() for sign in signs)]
