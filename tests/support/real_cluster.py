"""A cluster that somebody else runs, from which a test removes only what it made."""

import secrets

from gpu_spawner.demo.api import Api
from tests.support.cluster import Cluster


class RealCluster(Cluster):
    def __init__(self, kubeconfig):
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.kubeconfig = kubeconfig
        self._api = Api(kubeconfig)
        self._resources = self._discover()
        self._made = []

    def __exit__(self, *exc_info):
        with self._api:
            for kind, meta in reversed(self._made):
                self.delete(kind, meta["name"], meta.get("namespace"))

    def create(self, manifest):
        made = super().create(manifest)
        group = made["apiVersion"].rpartition("/")[0]
        self._made.append((f"{made['kind']}.{group}".rstrip("."), made["metadata"]))
        return made
