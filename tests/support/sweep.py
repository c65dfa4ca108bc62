"""Find the kinds that the API server serves, and empty the cluster of them between tests.

That is far quicker than starting another. Namespaces and CRDs stay: each takes seconds to delete.
"""

from dataclasses import dataclass

from gpu_spawner.demo.api import Api, ApiError
from gpu_spawner.formats.kind import Json
from tests.support.waiting import eventually

_AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


@dataclass(frozen=True, slots=True)
class Resource:
    group: str
    version: str
    kind: str
    plural: str
    namespaced: bool

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        scope = f"namespaces/{namespace}" if self.namespaced and namespace else None
        parts = ("apis" if self.group else "api", self.api_version, scope, self.plural, name)
        return "/" + "/".join(filter(None, parts))


def discover(api: Api) -> list[Resource]:
    """Every served resource: the core group first, and a group's preferred version first."""
    return [
        Resource(
            group=group["metadata"].get("name", ""),
            version=version["version"],
            kind=resource["responseKind"]["kind"],
            plural=resource["resource"],
            namespaced=resource["scope"] == "Namespaced",
        )
        for root in ("/api", "/apis")
        for group in api.get(root, accept=_AGGREGATED)["items"]
        for version in group["versions"]
        for resource in version.get("resources", ())
    ]


_METADATA_ONLY = "application/json;g=meta.k8s.io;v=v1;as=PartialObjectMetadataList"
_AT_ONCE = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}

# These go first, since they can refuse the deletion of everything else.
_ADMISSION = (
    "MutatingWebhookConfiguration",
    "ValidatingWebhookConfiguration",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingAdmissionPolicy",
)
# Owners come before what they would create again.
_BUILT_IN = (
    "CronJob",
    "Job",
    "Deployment",
    "ReplicaSet",
    "StatefulSet",
    "DaemonSet",
    "Pod",
    "Node",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "ResourceSlice",
    "DeviceClass",
    "PersistentVolumeClaim",
    "PersistentVolume",
    "StorageClass",
    "CSIDriver",
    "PriorityClass",
    "RuntimeClass",
    "ResourceQuota",
    "LimitRange",
    "Service",
    "ConfigMap",
    "Secret",
    "Lease",
    "RoleBinding",
    "Role",
    "ClusterRoleBinding",
    "ClusterRole",
    "ServiceAccount",
)
_MADE_BY_CONTROLLERS = {"Job", "ReplicaSet", "Pod", "ResourceClaim", "PersistentVolumeClaim"}
# The controller manager puts one of each in every namespace.
_IN_EVERY_NAMESPACE = {"ConfigMap": "kube-root-ca.crt", "ServiceAccount": "default"}


def sweep(api: Api) -> None:
    """Delete what tests create, custom resources included, in every namespace."""
    resources = _in_deletion_order(api)

    def finds_nothing() -> bool:
        nonlocal resources
        used = [resource for resource in resources if _delete_all(api, resource)]
        resources = [one for one in resources if one in used or one.kind in _MADE_BY_CONTROLLERS]
        return not used

    # A controller can create something behind us, so only a pass that finds nothing is the last.
    eventually(finds_nothing, timeout=120)


def _in_deletion_order(api: Api) -> list[Resource]:
    crds = api.get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", accept=_METADATA_ONLY)
    custom_names = {crd["metadata"]["name"] for crd in crds["items"]}
    custom: dict[str, Resource] = {}
    built_in: dict[str, Resource] = {}
    for resource in discover(api):
        if (name := f"{resource.plural}.{resource.group}") in custom_names:
            custom.setdefault(name, resource)
        else:
            built_in.setdefault(resource.kind, resource)
    return [
        *(built_in[kind] for kind in _ADMISSION),
        *custom.values(),
        *(built_in[kind] for kind in _BUILT_IN),
    ]


def _delete_all(api: Api, resource: Resource) -> int:
    kept = _IN_EVERY_NAMESPACE.get(resource.kind)
    query = {"fieldSelector": f"metadata.name!={kept}"} if kept else {}
    listing = api.get(resource.path(), accept=_METADATA_ONLY, **query)
    found = [item["metadata"] for item in listing["items"] or ()]
    leftovers = [metadata for metadata in found if not _is_the_api_servers_own(metadata)]
    for metadata in leftovers:
        path = resource.path(metadata.get("namespace"), metadata["name"])
        try:
            api.delete(path, _AT_ONCE)
            if metadata.get("finalizers"):
                api.patch(path, {"metadata": {"finalizers": None}})
        except ApiError as error:
            # Gone already, or held by an admission rule whose deletion has yet to take effect.
            if error.status not in (400, 403, 404, 409, 422, 500):
                raise
    return len(leftovers)


def _is_the_api_servers_own(metadata: Json) -> bool:
    return any(entry["manager"] == "kube-apiserver" for entry in metadata.get("managedFields", ()))
