"""Whether the serving webhook answers."""

from gpu_spawner.cli.doctor.site import FAILED, OK, WARNING, Finding, Result, Site
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Resource
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.serving.registration import NAMESPACE_LABEL

_WEBHOOKS = Resource(
    "admissionregistration.k8s.io/v1",
    "ValidatingWebhookConfiguration",
    "validatingwebhookconfigurations",
    False,
)
_NAMESPACES = Resource("v1", "Namespace", "namespaces", namespaced=False)


async def check(site: Site) -> list[Finding]:
    return [("webhook", await _webhook(site.queue.cluster.client))]


async def _webhook(client: Client) -> Result:
    """A dry run has the API server call it, which tries its address and its certificate too."""
    try:
        if not await client.get(_WEBHOOKS, "", "gpu-spawner"):
            return OK, "Not installed. Only model servers need it."
        labelled = await client.select(_NAMESPACES, labels=f"{NAMESPACE_LABEL}=enabled")
        if not labelled:
            return WARNING, f"No namespace uses it. Label one {NAMESPACE_LABEL}=enabled."
        container = {"name": "probe", "image": "probe", "resources": {"limits": {NVIDIA: 1}}}
        meta = {"generateName": "gpu-spawner-doctor-", "namespace": labelled[0]["metadata"]["name"]}
        await client.create(
            PODS.resource, {"metadata": meta, "spec": {"containers": [container]}}, dry_run=True
        )
    except ApiError as error:
        if error.transient:
            return (
                FAILED,
                f"It does not answer: {error.message}. "
                "Check its pods, its Service and its certificate.",
            )
        if "gpu-spawner.internal" not in error.message:
            if error.status == 403:
                return OK, "Not checked. For model servers, run this as a cluster admin."
            return WARNING, f"It could not be tried. {error.advice}"
    return OK, "It answers."
