"""One test's view of the cluster, through a client that shares no code with the product's."""

from __future__ import annotations

import builtins
import secrets
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from gpu_spawner.demo.api import Api
from gpu_spawner.demo.control_plane import ControlPlane
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.formats.appwrapper import crds
from gpu_spawner.formats.kind import Json
from tests.support.sweep import Resource, discover, sweep
from tests.support.waiting import eventually

#: Pass as `namespace` to list across the cluster.
ALL_NAMESPACES = ""

#: For a control plane that shares its cores: Go then spends a fifth less, for 200 MB more.
THRIFTY = {"GOGC": "400", "GOMAXPROCS": "1"}

_RBAC = "rbac.authorization.k8s.io"
_PREFERRED_GROUPS = {"", *(crd["spec"]["group"] for crd in crds.manifests())}


class Cluster:
    """Speaks plain dicts, and empties the cluster when its `with` block ends.

    `namespace` defaults to the test's own. `kind` is "Pod", or "AppWrapper.some.group" to choose
    among groups; unqualified, it means the core group, else ours, else the first that has it.
    A refused request raises `gpu_spawner.demo.api.ApiError`.
    """

    def __init__(self, plane: ControlPlane, directory: Path) -> None:
        self.plane = plane
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.kubeconfig = plane.write_kubeconfig(directory / "kubeconfig", namespace=self.namespace)
        self._directory = directory
        self._api = plane.api
        self._resources = self._discover()

    def __enter__(self) -> Self:
        self.ensure_namespace(self.namespace)
        return self

    def __exit__(self, *exc_info: object) -> None:
        # A test that failed during an outage must not take the rest with it.
        self.plane.start_api_server()
        sweep(self._api)

    def create(self, manifest: Json) -> Json:
        resource = self._resource(manifest["kind"], manifest["apiVersion"])
        namespace = manifest["metadata"].get("namespace", self.namespace)
        return self._api.create(resource.path(namespace), manifest)

    def create_all(self, *manifests: Json) -> None:
        for manifest in manifests:
            self.create(manifest)

    def get(self, kind: str, name: str, namespace: str | None = None) -> Json | None:
        return self._api.find(self._path(kind, namespace, name))

    def list(
        self, kind: str, namespace: str | None = None, labels: Mapping[str, str] | str | None = None
    ) -> builtins.list[Json]:
        if not isinstance(labels, str):
            labels = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        listing = self._api.get(self._path(kind, namespace), labelSelector=labels)
        # The items of a built-in kind's list do not say what they are.
        type_meta = {"apiVersion": listing["apiVersion"], "kind": kind.partition(".")[0]}
        return [type_meta | item for item in listing["items"]]

    def patch(
        self,
        kind: str,
        name: str,
        body: Json,
        namespace: str | None = None,
        subresource: str | None = None,
    ) -> Json:
        """Apply a JSON merge patch."""
        path = self._path(kind, namespace, name)
        return self._api.patch(f"{path}/{subresource}" if subresource else path, body)

    def delete(self, kind: str, name: str, namespace: str | None = None) -> None:
        """Delete as kubectl does, dependents included, without waiting. It may be gone already."""
        self._api.delete(self._path(kind, namespace, name), {"propagationPolicy": "Background"})

    def add_node(
        self,
        name: str,
        cpu: str = "8",
        memory: str = "32Gi",
        gpus: int = 0,
        labels: Mapping[str, str] | None = None,
        taints: Iterable[Json] | None = None,
        resources: Mapping[str, str] | None = None,
    ) -> Json:
        node = nodes.manifest(
            name,
            cpu=cpu,
            memory=memory,
            gpus=gpus,
            labels=labels,
            taints=taints,
            resources=resources,
        )
        return nodes.add(self._api, node)

    def report_gpus(self, node: str, gpus: int) -> None:
        nodes.report_gpus(self._api, node, gpus)

    def ensure_namespace(self, name: str) -> None:
        """Return once the namespace exists and accepts pods."""
        if not self.get("Namespace", name):
            self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        eventually(lambda: self.get("ServiceAccount", "default", name), timeout=90)

    def kubectl(self, *args: str | Path, input: str | None = None) -> str:
        """Return what kubectl prints, and fail the test if it fails."""
        result = subprocess.run(
            [
                self.plane.kubectl,
                f"--kubeconfig={self.kubeconfig}",
                f"--cache-dir={self._directory / 'kubectl-cache'}",
                *args,
            ],
            input=input,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 0, f"kubectl {args} failed: {result.stderr}"
        return result.stdout

    def apply(self, path: Path) -> None:
        """`kubectl apply`, then make any new nodes schedulable."""
        known = {node["metadata"]["uid"] for node in self.list("Node")}
        self.kubectl("apply", "--filename", path)
        for node in self.list("Node"):
            if node["metadata"]["uid"] not in known:
                nodes.untaint(self._api, node)

    def kubeconfig_for(
        self, rules: Iterable[Json] = (), cluster_rules: Iterable[Json] = ()
    ) -> Path:
        """A new service account's kubeconfig: `rules` in this namespace, `cluster_rules` in all."""
        name = f"account-{secrets.token_hex(4)}"
        self.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
        self._grant("Role", name, rules)
        self._grant("ClusterRole", name, cluster_rules)
        request = self._api.create(
            f"{self._path('ServiceAccount', None, name)}/token",
            {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}},
        )
        return self.plane.write_kubeconfig(
            self._directory / name, token=request["status"]["token"], namespace=self.namespace
        )

    def _grant(self, kind: str, account: str, rules: Iterable[Json]) -> None:
        header = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": account}}
        subject = {"kind": "ServiceAccount", "name": account, "namespace": self.namespace}
        role = {"apiGroup": _RBAC, "kind": kind, "name": account}
        self.create({**header, "kind": kind, "rules": [*rules]})
        self.create({**header, "kind": f"{kind}Binding", "subjects": [subject], "roleRef": role})

    def _path(self, kind: str, namespace: str | None, name: str | None = None) -> str:
        return self._resource(kind).path(self.namespace if namespace is None else namespace, name)

    def _resource(self, kind: str, api_version: str | None = None) -> Resource:
        def find() -> Resource | None:
            for resource in self._resources:
                named = kind in (resource.kind, f"{resource.kind}.{resource.group}")
                if named and api_version in (None, resource.api_version):
                    return resource
            # The test may have only just installed the CRD.
            self._resources = self._discover()
            return None

        return eventually(find)

    def _discover(self) -> builtins.list[Resource]:
        return sorted(discover(self._api), key=lambda one: one.group not in _PREFERRED_GROUPS)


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


def requests_served(cluster, counts):
    """How many requests it has answered for which `counts(labels)` is true."""
    lines = cluster.kubectl("get", "--raw", "/metrics").splitlines()
    totals = "\n".join(line for line in lines if line.startswith("apiserver_request_total{"))
    return sum(
        sample.value
        for family in text_string_to_metric_families(totals)
        for sample in family.samples
        if counts(sample.labels)
    )
