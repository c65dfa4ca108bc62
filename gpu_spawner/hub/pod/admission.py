"""Asking the API server what it would make of a pod, before the pod joins the line."""

from gpu_spawner.formats.k8s.dra_claims import GpuSource, gpu_sources, leave_user_scheduler
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.k8s.pod_edits import containers
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.kube.client import (
    ApiError,
    Client,
    is_rbac_refusal,
    is_temporary_refusal,
    refusal_reason,
)
from gpu_spawner.kube.cluster import Cluster, ensure_claim_template

_PLACEMENT = ("tolerations", "nodeSelector", "affinity")


class NameTaken(Exception):
    """A pod from an earlier start is still there."""


async def dry_run(client: Client, pod: Json) -> Json:
    """Return the pod as the API server's admission plugins and webhooks would change it.

    A lasting denial is raised now, so that the user does not wait in line for it. After any
    other error the pod is returned unchanged.
    """
    try:
        return await client.create(PODS.resource, pod, dry_run=True)
    except ApiError as error:
        if error.status == 409:
            raise NameTaken from None
        if error.transient or is_temporary_refusal(error.message):
            return pod
        if is_rbac_refusal(error.message):
            return pod
        raise Refusal(
            f"The cluster's rules do not allow this server: {refusal_reason(error.message)} "
            f"Change your choice, or ask your hub's admin."
        ) from None


async def give_gpus(cluster: Cluster, pod: Json, source: GpuSource) -> None:
    """Give the pod its source, and create the template of any claim that it has or may be given.

    A dispatcher then needs no right to create templates where it admits only servers.
    """
    spec, snapshot = pod["spec"], cluster.snapshot()
    possible = (source, *gpu_sources(spec, snapshot))
    template = next((one.template for one in possible if one.claim), None)
    source.give(spec, cluster.settings)
    leave_user_scheduler(spec, cluster.settings, snapshot.claims.inventory)
    try:
        if template:
            await ensure_claim_template(cluster, pod["metadata"]["namespace"], template)
    except ApiError as error:
        if source.claim:
            raise Refusal(
                "Your GPUs could not be requested. Try again, or tell your hub's admin: "
                f"{error.advice}"
            ) from None


def unnamed(pod: Json) -> Json:
    """The pod with a generated name, so that it can be dry-run while its own name is taken."""
    meta = dict(pod["metadata"])
    meta["generateName"] = f"{meta.pop('name')}-"
    return pod | {"metadata": meta}


def adopt(pod: Json, admitted: Json) -> None:
    """Copy placement and resources from the dry run, so that the dispatcher judges what we did."""
    spec = pod["spec"]
    spec |= {field: admitted["spec"][field] for field in _PLACEMENT if field in admitted["spec"]}
    resources = {one["name"]: one.get("resources") for one in containers(admitted["spec"])}
    for container in containers(spec):
        if found := resources.get(container["name"]):
            container["resources"] = found
