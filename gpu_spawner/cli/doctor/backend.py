"""Checks of the back end: whether it runs, what it ignores, and the state of Kueue's queues."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpu_spawner.cli.doctor.site import FAILED, OK, WARNING, Finding, Result, Site
from gpu_spawner.core.model.resources import BY_MODEL, MEMORY
from gpu_spawner.core.quota.cohorts import Member
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.formats.appwrapper.quota_subtree import QUOTA_SUBTREES
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.budget import BUDGETS
from gpu_spawner.formats.dispatcher_state import LINES
from gpu_spawner.formats.kind import Kind, Resource
from gpu_spawner.formats.kueue.configuration import (
    CLUSTER_QUEUES,
    KUEUE,
    KUEUE_CONFIGS,
    KUEUE_LEASE,
    KUEUE_NAMESPACE,
    LOCAL_QUEUES,
    LocalQueue,
)
from gpu_spawner.formats.reservation import RESERVATIONS
from gpu_spawner.kube.cache import State
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue.backends.base import NO_QUEUE, Capability
from gpu_spawner.queue.backends.kueue import Kueue
from gpu_spawner.queue.backends.kueue_quota import (
    local_queue,
    no_local_queue,
    not_covered,
    uncovered,
)

_LIMIT_RANGES = Resource("v1", "LimitRange", "limitranges")
_INSTALL_CRDS = "Run `gpu-spawner crds | kubectl apply -f -`."


async def check_backend(site: Site) -> list[Finding]:
    return [
        ("crds", _crds(site)),
        ("backend", _backend(site)),
        *(("backend", (WARNING, text)) for text in _warnings(site)),
        ("dispatcher", _dispatcher(site)),
    ]


def _crds(site: Site) -> Result:
    if site.backend.lacks(Capability.DISPATCHER):
        return OK, f"Ours are not needed with {site.backend.title}."
    kinds: tuple[Kind[Any], ...] = (WRAPPERS, QUOTA_SUBTREES)
    if absent := [k.resource.kind for k in kinds if site.cluster.watch(k).state is State.ABSENT]:
        return FAILED, f"{' and '.join(absent)} missing. {_INSTALL_CRDS}"
    optional: tuple[Kind[Any], ...] = (RESERVATIONS, BUDGETS)
    if absent := [kind.resource.plural for kind in optional if site.cluster.absent(kind)]:
        which = " or for ".join(absent)
        return OK, f"Installed, but not the one for {which}. To have them: {_INSTALL_CRDS}"
    return OK, "Installed."


def _backend(site: Site) -> Result:
    backend, namespace = site.backend, site.namespace
    if problem := site.queue.selection.unmet(namespace) or ("" if backend.queues else NO_QUEUE):
        return FAILED, problem
    if not backend.usable:
        return FAILED, f"No back end can be used. Grant create on its objects in {namespace}."
    return OK, f"Namespace {namespace} uses {backend.title}."


def _dispatcher(site: Site) -> Result:
    if not site.backend.can(Capability.DISPATCHER):
        return OK, "Not needed with this back end."
    if fault := site.backend.fault(site.namespace):
        return FAILED, fault
    if lease := site.cluster.dispatcher(site.namespace):
        leads = f"{lease.holder} holds the Lease in namespace {lease.namespace}."
        if site.cluster.trouble(LINES):
            return WARNING, (
                f"{leads} Its line cannot be read, so each hub works that out again. Grant list "
                f"and watch on the ConfigMap {LINES.name}, as the chart does."
            )
        return OK, leads
    return FAILED, (
        f"No live Lease covers namespace {site.namespace}. Start the hub or `gpu-spawner "
        f"dispatcher`, or if one is running, read its log and set GPU_SPAWNER_NAMESPACE to its "
        f"namespace."
    )


def _warnings(site: Site) -> Iterator[str]:
    backend, settings = site.backend, site.cluster.settings
    for what in _ignored(site):
        yield f"{what} is ignored under {backend.title}. Remove it, or set `backend: builtin`."
    shares_fairly = settings.fair_share_half_life and not backend.lacks(Capability.FAIR_SHARE)
    if shares_fairly and not settings.trusted_user_namespaces:
        yield (
            "Nothing checks a wrapper's user, so authors who share a namespace can pass each "
            "other, and fair share treats them as one user against everybody else. Set "
            "`fairShareHalfLife` through the chart, which has users checked, or list the "
            "namespaces whose authors you trust in `trustedUserNamespaces`."
        )


def _ignored(site: Site) -> Iterator[str]:
    """Yield each thing that the site has set, and that needs a capability its back end lacks."""
    backend, settings = site.backend, site.cluster.settings
    for key, value, capability in (
        ("modelOrder", settings.model_order, Capability.PLACEMENT),
        ("fairShareHalfLife", settings.fair_share_half_life, Capability.FAIR_SHARE),
        ("batchTimeLimit", settings.batch_time_limit, Capability.BATCH_LIMITS),
        ("maxBatchTimeLimit", settings.max_batch_time_limit, Capability.BATCH_LIMITS),
    ):
        if value and backend.lacks(capability):
            yield f"The setting `{key}`"
    if backend.lacks(Capability.MODEL_QUOTA):
        for model in sorted(site.cluster.snapshot().forest.models):
            yield f"The quota on {BY_MODEL}{model}"
    # Each hub compares its own traits with the capabilities, since only it can read them.
    if backend.lacks(Capability.DISPATCHER):
        for trait in sorted({trait for hub in site.hubs for trait in hub.ignored}):
            yield f"The hub's `GPUSpawner.{trait}`"


async def check_kueue(site: Site) -> list[Finding]:
    if not site.backend.can(Capability.LOCAL_QUEUES):
        return []
    kueue = site.queue.selection.kueue
    problems = [*_default_team(site, kueue), *_queues(site, kueue, await _requests(site, kueue))]
    teams = ", ".join(sorted(kueue.teams(site.namespace)))
    return [
        ("kueue", await _running(kueue, site.namespace)),
        *(("queues", result) for result in problems or [(OK, f"Teams: {teams}.")]),
    ]


async def _running(kueue: Kueue, namespace: str) -> Result:
    if fault := kueue.fault(namespace):
        return FAILED, fault
    if lease := kueue.lease:
        return OK, f"{lease.holder} holds its Lease in namespace {lease.namespace}."
    # Kueue may run with no election, but only its own process serves this API.
    with suppress(ApiError):
        await kueue.cluster.client.resources(f"visibility.{KUEUE}")
        return OK, "Its visibility API answers."
    return FAILED, (
        f"Kueue is not running: no Lease {KUEUE_LEASE} was found, and its visibility API "
        f"does not answer. Look at `kubectl -n {KUEUE_NAMESPACE} get pods`."
    )


def _default_team(site: Site, kueue: Kueue) -> Iterator[Result]:
    namespace, teams = site.namespace, kueue.teams(site.namespace)
    team = local_queue(kueue.cluster.settings, namespace)
    if DEFAULT_TEAM in teams:
        yield (
            FAILED if site.hubs else WARNING,
            f"LocalQueue {namespace}/{DEFAULT_TEAM} takes every unlabelled pod and Deployment in "
            f"its namespace. That breaks `helm upgrade` of a hub, and sends servers with no GPU "
            f"to a flavor's nodes. Create it under another name, give that name first in the "
            f"setting `namespaces`, and delete this one.",
        )
    elif team not in teams:
        # A site where everybody has a team needs no default one.
        is_needed = team != DEFAULT_TEAM or not teams
        yield FAILED if is_needed else WARNING, no_local_queue(namespace, team, teams)


async def _requests(site: Site, kueue: Kueue) -> set[str]:
    """Return the resources other than GPUs that the namespace's servers request."""
    # Until a hub says otherwise, its servers request memory, as Zero to JupyterHub's do.
    found = {name for hub in site.hubs for name in hub.requests} if site.hubs else {MEMORY}
    with suppress(ApiError):
        for one in await kueue.cluster.client.select(_LIMIT_RANGES, site.namespace):
            for limit in one["spec"].get("limits") or ():
                found.update(limit.get("defaultRequest", ()))
    return {name for name in found if not kueue.cluster.settings.is_gpu(name)}


def _queues(site: Site, kueue: Kueue, requests: set[str]) -> Iterator[Result]:
    cluster = kueue.cluster
    if trouble := cluster.trouble(CLUSTER_QUEUES):
        yield WARNING, f"ClusterQueues cannot be checked: {trouble}"
        return
    users: dict[str, list[LocalQueue]] = {}
    for local in sorted(cluster.records(LOCAL_QUEUES), key=lambda one: one.name):
        if local.namespace == site.namespace:
            users.setdefault(local.cluster_queue, []).append(local)
    for name, local_queues in users.items():
        queue = cluster.watch(CLUSTER_QUEUES).records.get(name)
        if queue is None:
            key = f"{site.namespace}/{local_queues[0].name}"
            missing = f"LocalQueue {key} names ClusterQueue {name}, which is missing. Create it."
            yield FAILED, missing
        elif stopped := queue.stopped or next((q.stopped for q in local_queues if q.stopped), ""):
            yield FAILED, stopped
        elif lacking := _lacking(site, kueue, queue, requests):
            unread = (
                f" If Kueue is set to leave that out, let this command read its ConfigMap "
                f"{KUEUE_CONFIGS.name}."
            )
            yield FAILED, not_covered(queue, lacking) + ("" if kueue.config else unread)


def _lacking(site: Site, kueue: Kueue, queue: Member, requests: set[str]) -> list[str]:
    """Return what the queue must also cover. A team may have only some GPUs, so any kind does."""
    snapshot, config = site.state.snapshot, kueue.config

    def lacks(resources: set[str]) -> list[str]:
        return uncovered(queue, filter(config.must_cover, resources) if config else resources)

    gpus = {name for node in snapshot.nodes for name in snapshot.settings.gpus(node.allocatable)}
    gpus -= snapshot.dra_resources
    return lacks(requests | gpus if len(lacks(gpus)) == len(gpus) else requests)
