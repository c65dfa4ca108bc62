"""Which kinds the API server serves, and at which paths."""

from dataclasses import dataclass

from gpu_spawner.demo.api import Api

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
