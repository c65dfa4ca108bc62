"""Loading Kubernetes credentials as KubeSpawner does."""

from collections.abc import Callable
from typing import Any

from kubespawner.clients import load_config


def load_credentials(trait_value: Callable[[str], Any]) -> None:
    """Set kubernetes_asyncio's default configuration from the spawner's `k8s_api_*` traits.

    KubeSpawner caches this call by its arguments, so its own later call changes nothing.
    """
    load_config(
        host=trait_value("k8s_api_host"),
        ssl_ca_cert=trait_value("k8s_api_ssl_ca_cert"),
        verify_ssl=trait_value("k8s_api_verify_ssl"),
    )
