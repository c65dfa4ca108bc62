"""Where the cluster is and who we are in it: in-cluster credentials, else a kubeconfig."""

import os
from contextlib import suppress
from pathlib import Path

import yaml
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_UNUSABLE = (config.ConfigException, OSError, yaml.YAMLError, TypeError, AttributeError)

# How a hub hands KubeSpawner's `k8s_api_*` settings to the dispatcher that it runs.
OVERRIDES = {
    "host": "GPU_SPAWNER_K8S_API_HOST",
    "ssl_ca_cert": "GPU_SPAWNER_K8S_API_SSL_CA_CERT",
    "verify_ssl": "GPU_SPAWNER_K8S_API_VERIFY_SSL",
}

Kubeconfig = str | os.PathLike[str] | None


class NoCluster(Exception):
    """There are no credentials to try."""


async def load(kubeconfig: Kubeconfig = None) -> Configuration:
    configuration = await _find(kubeconfig)
    if host := os.environ.get(OVERRIDES["host"]):
        configuration.host = host
    if authority := os.environ.get(OVERRIDES["ssl_ca_cert"]):
        if not _exists(authority):
            raise NoCluster(f"There is no file at {authority}. Correct k8s_api_ssl_ca_cert.")
        configuration.ssl_ca_cert = authority
    if verify := os.environ.get(OVERRIDES["verify_ssl"]):
        configuration.verify_ssl = verify != str(False)
    return configuration


async def _find(kubeconfig: Kubeconfig) -> Configuration:
    configuration = Configuration()
    if not kubeconfig:
        with suppress(config.ConfigException):
            config.load_incluster_config(client_configuration=configuration)
            return configuration
    if not _exists(_path(kubeconfig)):
        raise NoCluster(f"There is no kubeconfig at {_path(kubeconfig)}. Set KUBECONFIG to one.")
    try:
        await config.load_kube_config(_path(kubeconfig), client_configuration=configuration)
    except _UNUSABLE as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise NoCluster(
            f"No usable kubeconfig at {_path(kubeconfig)} ({cause}). Set KUBECONFIG to one."
        ) from None
    return configuration


def own_namespace(kubeconfig: Kubeconfig = None) -> str:
    """Return the namespace of the shared settings and the Lease."""
    if named := named_namespace() or (not kubeconfig and pod_namespace()):
        return named
    with suppress(*_UNUSABLE):
        _, current = config.list_kube_config_contexts(_path(kubeconfig))
        return str((current or {})["context"].get("namespace") or "default")
    return "default"


def named_namespace() -> str:
    """Return our namespace if an admin has named it, as one does on installing the chart."""
    return os.environ.get("GPU_SPAWNER_NAMESPACE", "")


def pod_namespace() -> str:
    return _POD_NAMESPACE.read_text().strip() if _POD_NAMESPACE.exists() else ""


def _exists(paths: str) -> bool:
    return any(Path(one).expanduser().exists() for one in paths.split(os.pathsep))


def _path(kubeconfig: Kubeconfig) -> str:
    return str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
