"""Checks of what the chart installs: our rights and settings, the hub and the webhook."""

from contextlib import suppress
from typing import Any

from gpu_spawner.cli.doctor.site import FAILED, OK, WARNING, Finding, Result, Site
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.core.model.settings import covers
from gpu_spawner.formats.budget import BUDGETS
from gpu_spawner.formats.k8s.lease import LEASES
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Kind, Resource
from gpu_spawner.formats.settings import SETTINGS
from gpu_spawner.formats.snapshot import KINDS
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.kube.hub_reports import HubReport
from gpu_spawner.queue.backends.base import Capability
from gpu_spawner.serving.registration import NAMESPACE_LABEL

_WEBHOOKS = Resource(
    "admissionregistration.k8s.io/v1",
    "ValidatingWebhookConfiguration",
    "validatingwebhookconfigurations",
    False,
)
_NAMESPACES = Resource("v1", "Namespace", "namespaces", namespaced=False)


async def check_access(site: Site) -> list[Finding]:
    return [
        ("access", _access(site)),
        *(("access", _hub_access(hub)) for hub in site.hubs if hub.lacks),
        ("settings", _settings(site.cluster)),
        ("hub", await _hub(site)),
    ]


async def _hub(site: Site) -> Result:
    known = site.cluster.settings.hub_namespaces
    if site.hubs and not any(covers(pattern, site.namespace) for pattern in known):
        return FAILED, (
            f"A hub runs servers in namespace {site.namespace}, but the gpu-spawner chart does not "
            "know of it, so they are taken for batch work. Add that hub to the chart's `hubs`."
        )
    if site.hubs:
        return OK, f"A hub runs GPUSpawner for namespace {site.namespace}."
    if not (site.had_a_hub or await _has_a_hubs_pod(site)):
        return WARNING, (
            f"No hub was found in namespace {site.namespace}. That is right for one that has "
            "only batch work or models. Otherwise, give the hub's namespace with --namespace."
        )
    return FAILED, (
        f"No live hub in namespace {site.namespace} runs GPUSpawner, so its servers are not "
        "queued. With Zero to JupyterHub, set hub.image in your config.yaml to your build of "
        "deploy/hub.Dockerfile. Check that no later config sets another spawner_class, and that "
        "the hub's account is the one in `hubs` in the gpu-spawner chart."
    )


async def _has_a_hubs_pod(site: Site) -> bool:
    # Zero to JupyterHub labels its hub's pod so, whatever the release is called.
    with suppress(ApiError):
        client, labels = site.cluster.client, "component=hub,release"
        return bool(await client.select(PODS.resource, site.namespace, labels=labels))
    return False


def _access(site: Site) -> Result:
    kinds: list[Kind[Any]] = [kind for kind in (*KINDS, LEASES) if not kind.optional]
    if site.backend.lacks(Capability.BUDGETS):
        kinds.remove(BUDGETS)
    unread = sorted({kind.resource.plural for kind in kinds if site.cluster.trouble(kind)})
    faults = [site.backend.refusal] if site.backend.refusal else []
    if unread:
        faults.append(f"These cannot be read: {', '.join(unread)}. Grant list and watch on them.")
    if faults:
        return FAILED, " ".join(faults)
    return OK, "Everything that a verdict needs can be read."


def _hub_access(hub: HubReport) -> Result:
    return WARNING, (
        f"A hub may not {', or '.join(hub.lacks)}. Its jobs, or its admins' controls, "
        f"reservations and budgets, need these rights. Upgrade the chart, or grant them."
    )


def _settings(cluster: Cluster) -> Result:
    if fault := cluster.settings.fault or cluster.trouble(SETTINGS):
        return FAILED, fault
    return OK, f"Read from namespace {cluster.client.namespace}."


async def check_webhook(site: Site) -> list[Finding]:
    return [("webhook", await _webhook(site.cluster.client))]


async def _webhook(client: Client) -> Result:
    # A dry run has the API server call it, which tries its address and its certificate too.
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
