"""Making the ResourceClaimTemplates that our own pods name."""

from gpu_spawner.formats.k8s.resource_claim import CLAIM_TEMPLATES
from gpu_spawner.formats.kind import Json
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster


async def ensure_template(cluster: Cluster, namespace: str, template: Json) -> None:
    cache, name = cluster.watch(CLAIM_TEMPLATES), template["metadata"]["name"]
    if f"{namespace}/{name}" in cache.records:
        return
    manifest = template | {"metadata": {"name": name, "namespace": namespace}}
    try:
        cache.assume(await cluster.client.create(CLAIM_TEMPLATES.resource, manifest))
    except ApiError as error:
        if error.status != 409:
            raise
        if made := await cluster.client.get(CLAIM_TEMPLATES.resource, namespace, name):
            cache.assume(made)
