"""CRDs for the kinds whose real controllers the demo does not run."""

from gpu_spawner.formats.kind import Json, Resource


def schemaless_crd(resource: Resource, **version_fields: object) -> Json:
    version = {
        "name": resource.api_version.rpartition("/")[2],
        "served": True,
        "storage": True,
        "schema": {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        },
        **version_fields,
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.plural}.{resource.group}"},
        "spec": {
            "group": resource.group,
            "scope": "Namespaced" if resource.namespaced else "Cluster",
            "names": {"kind": resource.kind, "plural": resource.plural},
            "versions": [version],
        },
    }
